"""Trains a small byte-level Mamba on packed paragraphs, and then generates from it step by step."""

import argparse
import functools
import pathlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import training
from jax_fused.flax import Mamba, Mamba2
from text_data import batches, project_docs, read_text

WIDTH, LAYERS, STATE, VOCABULARY = 64, 2, 16, 256
BATCH, LENGTH = 8, 128
START, PADDING = 0, -1  # No text holds a NUL, so it can open each document.
BLOCKS = {"mamba": Mamba, "mamba2": functools.partial(Mamba2, head_size=32)}


class Model(nnx.Module):
    def __init__(self, block: str, implementation: str | None = None) -> None:
        rngs = nnx.Rngs(0)
        options = {"state_size": STATE, "implementation": implementation, "rngs": rngs}
        self.embedding = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, use_scale=False, rngs=rngs)
        self.blocks = nnx.List(BLOCKS[block](WIDTH, **options) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, states: list | None = None) -> tuple[jax.Array, list]:
        """Returns the logits and each block's state. With `states`, the tokens are one step's."""
        ids = jnp.where(tokens == PADDING, -1, jnp.cumsum(tokens == START, axis=-1))
        stream, new_states = self.embedding(tokens), []
        for i, block in enumerate(self.blocks):
            if states:
                update, state = block.step(self.norm(stream), states[i])
            else:
                update, state = block(self.norm(stream), segment_ids=ids, return_state=True)
            stream += update
            new_states.append(state)
        return self.head(self.norm(stream)), new_states


def packed(text: bytes) -> np.ndarray:
    """Each paragraph is a document."""
    paragraphs = filter(None, map(bytes.strip, re.split(rb"\n\s*\n", text)))
    return np.frombuffer(b"".join(bytes([START]) + x for x in paragraphs), np.uint8)


def generate(
    model: Model, prompts: Sequence[bytes], count: int, temperature: float = 0.6
) -> np.ndarray:
    """One call reads all the prompts. Then each token is a step, which updates the states."""

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(model: Model, logits: jax.Array, states: Any, key: jax.Array) -> tuple:
        tokens = jax.random.categorical(key, logits / temperature)
        return tokens, *model(tokens, states)

    longest = max(map(len, prompts))
    rows = [[PADDING] * (longest - len(prompt)) + [START, *prompt] for prompt in prompts]
    logits, states = jax.jit(Model.__call__)(model, jnp.array(rows))
    logits, columns = logits[:, -1], []
    for key in jax.random.split(jax.random.key(0), count):
        tokens, logits, states = step(model, logits, states, key)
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

    prompts = [x.encode(errors="surrogateescape") for x in args.prompt or ["The kernel", "Each"]]
    with training.reporting_implementations():
        model, losses = training.train(
            functools.partial(training.loss, lambda model, _, tokens: model(tokens)[0]),
            Model(args.block, args.implementation),
            None,
            data,
            steps=args.steps,
            learning_rate=1e-2,
        )
        samples = generate(model, prompts, args.sample_tokens)
    print(training.describe_losses(losses))
    for prompt, tokens in zip(prompts, samples, strict=True):
        document = prompt + tokens.tobytes().partition(bytes([START]))[0]
        print(f"Sample: {document.decode(errors='replace')!r}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    main()
