"""Trains a small language model, with attention, LoRA and a scan, on this project's docs."""

import argparse
import functools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
import training
from text_data import batches, project_docs

WIDTH, HEADS, STATE, RANK, VOCABULARY = 96, 3, 8, 8, 256
BATCH, LENGTH = 16, 64
PROMPT = b"The kernel"


def initial_parameters() -> tuple[dict, dict]:
    """The trained ones, and the frozen random base of the feed-forward layer."""
    generator = np.random.default_rng(0)

    def dense(inputs: int, outputs: int) -> jax.Array:
        return jnp.asarray(generator.normal(0, inputs**-0.5, (inputs, outputs)), jnp.float32)

    trained = {
        "embedding": dense(VOCABULARY, WIDTH) * VOCABULARY**0.5,
        "scan_in": dense(WIDTH, 3 * WIDTH + 2 * STATE),
        "A_log": jnp.tile(jnp.log(jnp.arange(1.0, STATE + 1)), (WIDTH, 1)),
        "dt_bias": jnp.linspace(-3, 0, WIDTH),
        "scan_out": dense(WIDTH, WIDTH),
        "attention_in": dense(WIDTH, 3 * WIDTH),
        "attention_out": dense(WIDTH, WIDTH),
        "a": dense(WIDTH, RANK),
        "b": jnp.zeros((RANK, 4 * WIDTH)),
        "down": dense(4 * WIDTH, WIDTH),
        "head": dense(WIDTH, VOCABULARY),
    }
    return trained, {"up": dense(WIDTH, 4 * WIDTH)}


def model(trained: dict, frozen: dict, tokens: jax.Array, implementation: str | None) -> jax.Array:
    """A Mamba layer, an attention layer, and a feed-forward layer with an adapter."""
    norm = jax.nn.standardize
    stream = trained["embedding"][tokens]

    ends = np.cumsum([WIDTH, WIDTH, WIDTH, STATE])
    x, dt, z, B, C = jnp.split(norm(stream) @ trained["scan_in"], ends, axis=-1)
    A = -jnp.exp(trained["A_log"])
    options = {"dt_bias": trained["dt_bias"], "dt_softplus": True, "implementation": implementation}
    stream += jax_fused.selective_scan(x, dt, A, B, C, z=z, **options) @ trained["scan_out"]

    heads = (norm(stream) @ trained["attention_in"]).reshape(*tokens.shape, 3 * HEADS, -1)
    attended = jax_fused.dot_product_attention(
        *jnp.split(heads, 3, axis=2), is_causal=True, implementation=implementation
    )
    stream += attended.reshape(stream.shape) @ trained["attention_out"]

    wide = jax_fused.lora_matmul(
        norm(stream), frozen["up"], trained["a"], trained["b"], implementation=implementation
    )
    stream += jax.nn.gelu(wide) @ trained["down"]
    return norm(stream) @ trained["head"]


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=training.positive_integer, default=600)
    parser.add_argument("--implementation", choices=["triton", "xla"], help="default: by platform")
    args = parser.parse_args(argv)

    data = batches(project_docs(), BATCH, LENGTH)
    run = functools.partial(model, implementation=args.implementation)
    trained, frozen = initial_parameters()
    with training.reporting_implementations():
        trained, losses = training.train(
            functools.partial(training.loss, run),
            trained,
            frozen,
            data,
            steps=args.steps,
            learning_rate=1e-2,
        )
    print(training.describe_losses(losses))
    sampled = bytes(training.sample(run, trained, frozen, PROMPT, LENGTH - len(PROMPT)))
    print(f"Sample: {sampled.decode(errors='replace')!r}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    main()
