"""How many binaries an op needs for many sizes, and what a new size costs. It needs no GPU."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jax_fused
from harness.case import Case
from harness.passes import both, forward
from harness.suite import Row, Suite, each, table
from ops import delta_cases, expert_cases, scan_cases, serving_cases
from ops.adapter_cases import adapter_case
from ops.attention_cases import attention_case
from ops.lowering import images_in, in_fresh_process

LENGTHS = [100, 128, 197, 256, 384, 500, 777, 1000, 1024, 1500]
LENGTHS += [2048, 3001, 4096, 5000, 6144, 8192, 10_000, 12_345, 16_384, 20_000]
BATCHES = (1, 2, 3, 8, 1, 5)
HEADER = """\
| Op | Binaries | All sizes from a cold cache, s | A new size, s: median | Slowest |
|---|--:|--:|--:|--:|"""


def _attention(is_causal: bool, b: int, t: int) -> Case:
    return attention_case("", (b, t, t, 32, 8, 128), is_causal=is_causal, scale=100 / t)


OPS: dict[str, Callable[[int, int], Case]] = {
    "attention, causal": functools.partial(_attention, True),
    "attention, full": functools.partial(_attention, False),
    "paged decoding": lambda b, t: serving_cases.decode_case(
        "", b, t // 16 * 16, np.ones(b, np.int32), page_size=16
    ),
    "LoRA": lambda b, t: adapter_case("LoRA", b * t, 4096, 4096, 16),
    "LoRA with dropout": lambda b, t: adapter_case("LoRA with dropout", b * t, 4096, 4096, 16),
    "DoRA": lambda b, t: adapter_case("DoRA", b * t, 4096, 4096, 16),
    "32 adapters": lambda b, t: serving_cases.multi_lora_case(b * t, 32),
    "grouped matmul": lambda b, t: expert_cases.grouped_case(expert_cases.Sizes(), b * t),
    "layer of experts": lambda b, t: expert_cases.layer_case(expert_cases.Sizes(), b * t),
    "selective scan": lambda b, t: scan_cases.scan_case("", b, t, 4096),
    "SSD": lambda b, t: scan_cases.ssd_case(b, t, 64, 64, 128),
    "gated delta rule": lambda b, t: delta_cases.delta_case("", b, t, 32, 128, 16),
    "convolution": lambda b, t: scan_cases.convolution_case(b, t, 4096),
}


def _lowerings(name: str, lengths: list[int]) -> Iterator[tuple[float, set[str]]]:
    for i, length in enumerate(lengths):
        case = OPS[name](BATCHES[i % len(BATCHES)], length)
        arrays = jax.eval_shape(case.make_inputs)
        inputs = (arrays, jax.eval_shape(case.ours, **arrays)) if case.trained else (arrays,)
        run = functools.partial(both, case.trained) if case.trained else forward
        start = time.perf_counter()
        with jax_fused.compile_for("sm_90"):
            traced = jax.jit(functools.partial(run, case.ours)).trace(*inputs)
        lowered = traced.lower(lowering_platforms=("cuda",))
        yield time.perf_counter() - start, images_in(lowered)


def _sweep(name: str, lengths: list[int], cache: str) -> Row:
    os.environ["TRITON_CACHE_DIR"] = cache
    jax.config.update("jax_platforms", "cpu")
    binaries: set[str] = set()
    total, without_compiling = 0.0, []
    for seconds, images in _lowerings(name, lengths):
        total += seconds
        without_compiling += [seconds] * (images <= binaries)
        binaries |= images
    return {"op": name, "binaries": len(binaries), "seconds": total, "new": without_compiling}


def measure(name: str, lengths: list[int]) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        return in_fresh_process(_sweep, name, lengths, cache)


def cells(row: Row) -> list[Any]:
    new = f"{statistics.median(row['new']):.2f}", f"{max(row['new']):.2f}"
    return [row["op"], row["binaries"], f"{row['seconds']:.1f}", *new]


def _jobs(small: bool) -> dict[str, tuple]:
    return {name: (name, [100, 101] if small else LENGTHS) for name in OPS}


SUITE = Suite(
    "binaries", _jobs, each(lambda x: [measure(*x)]), table(HEADER, cells), needs_gpu=False
)
