"""Trains a small byte-level Mamba on packed paragraphs, and then generates from it step by step."""

import argparse
import dataclasses
import functools
import pathlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mamba
import training
from text_data import batches, project_docs, read_text

WIDTH, LAYERS, STATE, VOCABULARY = 64, 2, 16, 256
BATCH, LENGTH = 8, 128
START, PADDING = 0, -1  # No text holds a NUL, so it can open each document.
BLOCKS = {
    "mamba": (mamba.mamba, mamba.initial_mamba),
    "mamba2": (mamba.mamba2, mamba.initial_mamba2),
}


@dataclasses.dataclass(frozen=True)
class Model:
    block: Callable
    implementation: str | None = None

    def __call__(self, parameters: dict, tokens: jax.Array, states: Any = None) -> tuple:
        """Returns the logits and each layer's state. Tokens are [batch, time], or one step's."""
        ids = None
        if tokens.ndim == 2:
            ids = jnp.where(tokens == PADDING, -1, jnp.cumsum(tokens == START, axis=1))
        block = functools.partial(self.block, segment_ids=ids, implementation=self.implementation)
        stream, new_states = parameters["embedding"][tokens], []
        for layer, state in zip(parameters["layers"], states or [None] * LAYERS, strict=True):
            update, state = block(layer, mamba.rms_norm(stream), state)
            stream += update
            new_states.append(state)
        return mamba.rms_norm(stream) @ parameters["head"], new_states


def initial_parameters(initial_block: Callable) -> dict:
    generator = np.random.default_rng(0)
    return {
        "embedding": mamba.dense(generator, VOCABULARY, WIDTH) * VOCABULARY**0.5,
        "layers": [initial_block(generator, WIDTH, STATE) for _ in range(LAYERS)],
        "head": mamba.dense(generator, WIDTH, VOCABULARY),
    }


def packed(text: bytes) -> np.ndarray:
    """Each paragraph is a document."""
    paragraphs = filter(None, map(bytes.strip, re.split(rb"\n\s*\n", text)))
    return np.frombuffer(b"".join(bytes([START]) + x for x in paragraphs), np.uint8)


def generate(
    model: Model, parameters: dict, prompts: Sequence[bytes], count: int, temperature: float = 0.6
) -> np.ndarray:
    """One call reads all the prompts. Then each token is a step, which updates the states."""

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(parameters: dict, logits: jax.Array, states: Any, key: jax.Array) -> tuple:
        tokens = jax.random.categorical(key, logits / temperature)
        return tokens, *model(parameters, tokens, states)

    longest = max(map(len, prompts))
    rows = [[PADDING] * (longest - len(prompt)) + [START, *prompt] for prompt in prompts]
    logits, states = jax.jit(model)(parameters, jnp.array(rows))
    logits, columns = logits[:, -1], []
    for key in jax.random.split(jax.random.key(0), count):
        tokens, logits, states = step(parameters, logits, states, key)
        columns.append(tokens)
    return np.stack(columns, 1).astype(np.uint8)


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=pathlib.Path, nargs="?", help="default: this project's docs")
    parser.add_argument("--block", choices=BLOCKS, default="mamba2", help="default: mamba2")
    parser.add_argument("--steps", type=training.positive_integer, default=400)
    parser.add_argument("--prompt", action="append", help="may be given several times")
    parser.add_argument("--sample-tokens", type=training.positive_integer, default=100)
    parser.add_argument("--implementation", choices=["triton", "xla"], help="default: by platform")
    args = parser.parse_args(argv)
    try:
        text = read_text(args.text).encode() if args.text else project_docs().tobytes()
        data = batches(packed(text), BATCH, LENGTH)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    block, initial_block = BLOCKS[args.block]
    model = Model(block, args.implementation)
    prompts = [x.encode(errors="surrogateescape") for x in args.prompt or ["The kernel", "Each"]]
    with training.reporting_implementations():
        parameters, losses = training.train(
            lambda parameters, _, tokens: model(parameters, tokens)[0],
            initial_parameters(initial_block),
            None,
            data,
            steps=args.steps,
            learning_rate=1e-2,
        )
        samples = generate(model, parameters, prompts, args.sample_tokens)
    print(training.describe_losses(losses))
    for prompt, tokens in zip(prompts, samples, strict=True):
        document = prompt + tokens.tobytes().partition(bytes([START]))[0]
        print(f"Sample: {document.decode(errors='replace')!r}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    main()
