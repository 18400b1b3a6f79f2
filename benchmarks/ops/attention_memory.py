"""Attention's device memory, forward and backward, at one length and at ten times it."""

import functools
from typing import Any

import jax

from harness.passes import both
from harness.suite import Row, Suite, each, table
from jax_fused._tune.timing import median_milliseconds
from ops.attention_cases import attention_case, check_last_queries

HEADER = """\
| Case | Tokens | Inputs and results, MiB | Scratch, MiB | Time, ms |
|---|--:|--:|--:|--:|"""


def measure(name: str, length: int, heads: tuple[int, int, int]) -> Row:
    case = attention_case(name, (1, length, length, *heads), is_packed=name == "packed")
    arrays = case.make_inputs()
    d_out = jax.random.normal(jax.random.key(99), arrays["query"].shape, "bfloat16")
    run = jax.jit(functools.partial(both, case.trained, case.ours)).lower(arrays, d_out).compile()
    check_last_queries(f"{name}, {length}", run(arrays, d_out), arrays, d_out)
    memory = run.memory_analysis()
    return {
        "case": name,
        "tokens": length,
        "arrays_mib": (memory.argument_size_in_bytes + memory.output_size_in_bytes) / 2**20,
        "scratch_mib": memory.temp_size_in_bytes / 2**20,
        "ms": median_milliseconds({name: functools.partial(run, arrays, d_out)}, rounds=1)[name],
    }


def cells(row: Row) -> list[Any]:
    return [
        row["case"],
        row["tokens"],
        *(f"{row[x]:.1f}" for x in ("arrays_mib", "scratch_mib", "ms")),
    ]


def _jobs(small: bool) -> dict[str, list[tuple]]:
    length, heads = (64, (2, 1, 8)) if small else (8192, (32, 8, 128))
    return {x: [(x, length, heads), (x, 10 * length, heads)] for x in ("causal", "packed")}


SUITE = Suite("memory", _jobs, each(lambda job: (measure(*x) for x in job)), table(HEADER, cells))
