"""Continues several prompts in one batch, each with its own PEFT adapter, from a paged cache."""

import argparse
import dataclasses
import functools
import itertools
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

import adapter_stack
import llama_checkpoint
import paged_llama
import training
from llama import Llama

BASE = "base"
RANDOM_RANKS = {
    "The capital of France is": None,
    "Once upon a time, in a village by the sea,": 4,
    "def fibonacci(n):": 8,
    "Water boils when": 16,
}


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--request",
        nargs=2,
        action="append",
        metavar=("ADAPTER", "PROMPT"),
        help=f"a PEFT folder or '{BASE}', and a text; give one for each sequence "
        "(default: four prompts, three with random adapters)",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    add("--tokens", type=training.positive_integer, default=32, help="new ones (default: 32)")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    add("--implementation", choices=["triton", "xla"], help="default: by platform")
    return parser


def random_requests(folder: pathlib.Path, weights: dict) -> list[tuple[str, str]]:
    def adapter(rank: int) -> str:
        return str(adapter_stack.write_random(folder / f"random-rank-{rank}", weights, rank))

    return [(adapter(rank) if rank else BASE, prompt) for prompt, rank in RANDOM_RANKS.items()]


def equals_alone(
    model: Llama, weights: dict, stacks: dict, prompt: list[int], adapter: int, result: np.ndarray
) -> bool:
    """Whether the model picks each of these tokens too, with no cache and no other sequence."""
    own = {
        name: (x.a[:, adapter], x.b[:, adapter] * x.scale[:, adapter, None, None])
        for name, x in (stacks if adapter >= 0 else {}).items()
    }
    plain = jax.jit(dataclasses.replace(model, lora_scale=1.0, implementation="xla"))
    logits = plain(own, weights, np.array([[*prompt, *result[:-1]]]))
    return np.array_equal(logits[0, len(prompt) - 1 :].argmax(-1), result)


def tokens_per_second(generate: Callable[[], np.ndarray]) -> float:
    generate()  # It may compile.
    start = time.perf_counter()
    return generate().size / (time.perf_counter() - start)


def main(argv: Sequence[str] | None = None) -> np.ndarray:
    parser = argument_parser()
    args = parser.parse_args(argv)
    try:
        folder = llama_checkpoint.find_folder(args.model)
        tokenizer = llama_checkpoint.load_tokenizer(folder)
        model, weights = llama_checkpoint.load_model(folder, args.dtype)
        with tempfile.TemporaryDirectory() as scratch:
            requests = args.request or random_requests(pathlib.Path(scratch), weights)
            folders = list(dict.fromkeys(name for name, _ in requests if name != BASE))
            stacks = adapter_stack.load_stacks(list(map(pathlib.Path, folders)), weights)
        prompts = [llama_checkpoint.encode_prompt(tokenizer, text) for _, text in requests]
        llama_checkpoint.check_tokens(weights, itertools.chain(*prompts))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    ids = [-1 if name == BASE else folders.index(name) for name, _ in requests]

    def generate(implementation: str | None) -> np.ndarray:
        chosen = dataclasses.replace(model, implementation=implementation)
        return paged_llama.generate(chosen, weights, stacks, prompts, ids, args.tokens)

    special = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    # With TF32, near ties would fall one way in a batch and the other way alone.
    with jax.default_matmul_precision("highest"):
        with training.reporting_implementations():
            results = generate(args.implementation)
        for (name, text), prompt, i, result in zip(requests, prompts, ids, results, strict=True):
            until_end = itertools.takewhile(lambda token: token not in special, result.tolist())
            is_same = equals_alone(model, weights, stacks, prompt, i, result)
            print(f"{pathlib.Path(name).name} ({'the same' if is_same else 'different'} alone):")
            print(f"  {text!r} {tokenizer.decode(list(until_end))!r}", flush=True)
        for implementation in dict.fromkeys([args.implementation, "xla"]):
            speed = tokens_per_second(functools.partial(generate, implementation))
            print(f"implementation={implementation}: {speed:.1f} tokens per second", flush=True)
    return results


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    main()
