"""Both passes of rows so long that they promote their sums or measure delta, beside cuDNN."""

import functools
from typing import Any

import jax

from harness.case import in_float16, normal
from harness.passes import both
from harness.suite import Row, Suite, each, table
from jax_fused._tune.timing import median_milliseconds
from ops.attention_cases import attention_case, check_last_queries

HEADER = """\
| Tokens | Heads | Dtype | Ours, ms | cuDNN, ms | Speed-up |
|--:|--:|---|--:|--:|--:|"""
# In each dtype, the first promotes, and the second also measures delta.
_SIZES = {"bfloat16": [(32768, 4), (262144, 1)], "float16": [(16384, 16), (65536, 2)]}


def measure(dtype: str, length: int, heads: int) -> Row:
    case = attention_case("causal", (1, length, length, heads, heads, 128))
    arrays = (in_float16(case) if dtype == "float16" else case).make_inputs()
    d_out = normal(99, *arrays["query"].shape, dtype=dtype)
    ways = {"ours": case.ours, "peer": case.peer}
    steps = {k: jax.jit(functools.partial(both, case.trained, f)) for k, f in ways.items()}
    calls = {k: functools.partial(step, arrays, d_out) for k, step in steps.items()}
    check_last_queries(f"{dtype}, {length}", calls["ours"](), arrays, d_out)
    times = median_milliseconds(calls, rounds=5, calls_per_round=2)
    return {"tokens": length, "heads": heads, "dtype": dtype, "ms": times}


def cells(row: Row) -> list[Any]:
    ours, peer = row["ms"]["ours"], row["ms"]["peer"]
    figures = f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.2f}x"
    return [row["tokens"], row["heads"], row["dtype"], *figures]


def _jobs(small: bool) -> dict[str, tuple]:
    sizes = {"bfloat16": [(64, 1)]} if small else _SIZES  # `jax.nn` has no float16 on a CPU.
    return {f"{dtype}, {x[0]} tokens": (dtype, *x) for dtype in sizes for x in sizes[dtype]}


SUITE = Suite("long-rows", _jobs, each(lambda job: [measure(*job)]), table(HEADER, cells))
