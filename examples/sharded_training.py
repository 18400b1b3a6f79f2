"""Trains a model that uses all three ops, data- and tensor-parallel, on the GPUs or on 8 CPUs.

Each layer is split as in Megatron: its first matmul by columns and its last by rows. Between the
two, each device works on its own heads or channels, and one all-reduce ends the layer.
"""

import argparse
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_fused
import training
from text_data import batches, project_docs

WIDTH, HEADS, KEY_HEADS, STATE, RANK, VOCABULARY = 64, 4, 2, 8, 8, 256
SEQUENCES, LENGTH = 16, 64  # The batch is rounded up to a multiple of the data axis.
CPU_DEVICES = 8

WHOLE, ROWS, COLUMNS, STREAM = P(), P("model"), P(None, "model"), P("data")


def initial_parameters() -> tuple[dict, dict]:
    """The trained ones, and the frozen base of the feed-forward layer."""
    generator = np.random.default_rng(0)

    def dense(inputs: int, outputs: int, spec: P, scale: float = 1.0) -> jax.Array:
        weight = generator.normal(0, scale * inputs**-0.5, (inputs, outputs))
        return jax.device_put(weight.astype(np.float32), spec)

    key_width = WIDTH // HEADS * KEY_HEADS
    rates = np.tile(np.log(np.arange(1, STATE + 1, dtype=np.float32)), (WIDTH, 1))
    trained = {
        "embedding": dense(VOCABULARY, WIDTH, WHOLE, VOCABULARY**0.5),
        **{name: dense(WIDTH, WIDTH, COLUMNS) for name in ("x", "dt", "z", "query")},
        **{name: dense(WIDTH, STATE, WHOLE) for name in ("B", "C")},
        "A_log": jax.device_put(rates, ROWS),
        "dt_bias": jax.device_put(np.linspace(-3, 0, WIDTH, dtype=np.float32), ROWS),
        # There may be fewer kv heads than shards, so every shard has them all.
        **{name: dense(WIDTH, key_width, WHOLE) for name in ("key", "value")},
        **{name: dense(WIDTH, WIDTH, ROWS) for name in ("scan_out", "attention_out")},
        "up_a": dense(WIDTH, RANK, WHOLE),
        "up_b": dense(RANK, 4 * WIDTH, COLUMNS, scale=0),
        "down_a": dense(4 * WIDTH, RANK, ROWS),
        "down_b": dense(RANK, WIDTH, WHOLE, scale=0),
        "head": dense(WIDTH, VOCABULARY, WHOLE),
    }
    return trained, {"up": dense(WIDTH, 4 * WIDTH, COLUMNS), "down": dense(4 * WIDTH, WIDTH, ROWS)}


def mamba_layer(p: dict, inputs: jax.Array, implementation: str | None) -> jax.Array:
    x, dt, z, B, C = (inputs @ p[name] for name in ("x", "dt", "z", "B", "C"))
    options = {"dt_bias": p["dt_bias"], "dt_softplus": True, "implementation": implementation}
    y = jax_fused.selective_scan(x, dt, -jnp.exp(p["A_log"]), B, C, z=z, **options)
    return jnp.matmul(y, p["scan_out"], out_sharding=STREAM)


def attention_layer(p: dict, inputs: jax.Array, implementation: str | None) -> jax.Array:
    def heads(name: str) -> jax.Array:
        return (inputs @ p[name]).reshape(*inputs.shape[:2], -1, WIDTH // HEADS)

    out = jax_fused.dot_product_attention(
        heads("query"), heads("key"), heads("value"), is_causal=True, implementation=implementation
    )
    return jnp.matmul(out.reshape(inputs.shape), p["attention_out"], out_sharding=STREAM)


def feed_forward_layer(p: dict, inputs: jax.Array, implementation: str | None) -> jax.Array:
    def adapted(x: jax.Array, name: str) -> jax.Array:
        a, b = p[f"{name}_a"], p[f"{name}_b"]
        return jax_fused.lora_matmul(x, p[name], a, b, implementation=implementation)

    return adapted(jax.nn.gelu(adapted(inputs, "up")), "down")  # "down" does its own all-reduce.


def model(trained: dict, frozen: dict, tokens: jax.Array, implementation: str | None) -> jax.Array:
    stream = trained["embedding"].at[tokens].get(out_sharding=STREAM)
    for layer in (mamba_layer, attention_layer, feed_forward_layer):
        stream += layer(trained | frozen, jax.nn.standardize(stream), implementation)
    return jax.nn.standardize(stream) @ trained["head"]


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    positive = training.positive_integer
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--data", type=positive, help="data shards; default: the other devices")
    parser.add_argument("--model", type=positive, help="model shards; default: 2 if it fits")
    parser.add_argument("--implementation", choices=["triton", "xla"], help="default: by platform")
    args = parser.parse_args(argv)

    devices = jax.devices()
    shards = args.model or (2 if len(devices) >= 2 * (args.data or 1) else 1)
    replicas = args.data or max(len(devices) // shards, 1)
    if HEADS % shards != 0:
        parser.error(f"--model {shards} must divide the {HEADS} heads.")
    if replicas * shards > len(devices):
        parser.error(f"a {replicas} x {shards} mesh needs more than the {len(devices)} devices.")
    mesh = jax.make_mesh(
        (replicas, shards), ("data", "model"), devices=devices[: replicas * shards]
    )
    print(f"Mesh: {replicas} data x {shards} model, on {devices[0].device_kind}")

    data = batches(project_docs(), math.ceil(SEQUENCES / replicas) * replicas, LENGTH)
    run = functools.partial(model, implementation=args.implementation)
    with jax.set_mesh(mesh), training.reporting_implementations():
        sharded = (jax.device_put(batch, STREAM) for batch in data)
        _, losses = training.train(
            functools.partial(training.loss, run),
            *initial_parameters(),
            sharded,
            steps=args.steps,
            learning_rate=1e-2,
        )
    print(training.describe_losses(losses))
    return losses


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)  # JAX still prefers GPUs, if any.
    main()
