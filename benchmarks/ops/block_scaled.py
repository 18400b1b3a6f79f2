"""LoRA on a block-scaled base, beside the bare bfloat16 matmul and our LoRA on a bfloat16 base."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import jax_fused
from harness.case import Arrays, normal
from harness.measure import checked_error
from harness.passes import both, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from jax_fused._tune.timing import device_milliseconds
from ops.adapter_cases import adapter_case

HEADER = """\
| Base | Tokens | Pass | Ours, µs | Bare bfloat16, µs | Speed-up | LoRA on bfloat16, µs | Speed-up |
|---|--:|---|--:|--:|--:|--:|--:|"""
_FORMATS = {
    "int4": ("int4",),
    "NF4": ("nf4",),
    "MXFP4": ("mxfp4",),
    "fp8, groups of 128": ("float8_e4m3fn", 128),
}


class Point(NamedTuple):
    base: str
    sizes: tuple[int, int, int, int]  # Tokens, inputs, outputs and rank.
    is_training: bool


def prepare(point: Point) -> Iterator[Row]:
    case = adapter_case("LoRA", *point.sizes)
    arrays, d_out = case.make_inputs(), normal(99, point.sizes[0], point.sizes[2])
    packed = jax_fused.quantize(arrays["w"], *_FORMATS[point.base])
    inputs = arrays | {"w": packed.dequantize("bfloat16")}, d_out, packed

    def run(function: Callable, arrays: Arrays, d_out: jax.Array) -> Any:
        if point.is_training:
            return both(case.trained, function, arrays, d_out)
        return forward(function, arrays)

    ways = {
        "ours": lambda arrays, d_out, w: run(case.ours, arrays | {"w": w}, d_out),
        "bare": lambda arrays, d_out, _: run(lambda x, w, **_: x @ w, arrays, d_out),
        "dense": lambda arrays, d_out, _: run(case.ours, arrays, d_out),
    }
    programs = {way: jax.jit(f).lower(*inputs).compile() for way, f in ways.items()}
    reference = compiled_reference(case, run, *inputs[:2])
    return _measure(point, programs, reference, inputs)


def _measure(point: Point, programs: dict, reference: Callable, inputs: tuple) -> Iterator[Row]:
    checked_error(str(point), programs["ours"](*inputs), reference(*widened(inputs[:2])))
    us = {way: 1e3 * ms for way, ms in device_milliseconds(programs, inputs, rounds=5).items()}
    passes = "both" if point.is_training else "forward"
    yield {"base": point.base, "tokens": point.sizes[0], "pass": passes, "us": us}


def cells(row: Row) -> list[Any]:
    us = row["us"]
    peers = (
        x for way in ("bare", "dense") for x in (f"{us[way]:.1f}", f"{us[way] / us['ours']:.2f}x")
    )
    return [row["base"], row["tokens"], row["pass"], f"{us['ours']:.1f}", *peers]


def _jobs(small: bool) -> dict[str, Point]:
    if small:
        return {"NF4, 2 tokens": Point("NF4", (2, 64, 48, 4), True)}
    return {
        f"{base}, {tokens} tokens": Point(base, (tokens, 4096, 14336, 16), tokens == 8192)
        for base in _FORMATS
        for tokens in (1, 16, 64, 256, 8192)
        if base == "NF4" or tokens not in (64, 256)
    }


SUITE = Suite("block-scaled", _jobs, compiled_first(prepare), table(HEADER, cells))
