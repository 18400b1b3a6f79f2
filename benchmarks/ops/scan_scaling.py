"""Each scan with and without packed documents, at its usual length and at ten times it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from harness.case import Case, packed_ids
from harness.measure import checked_error
from harness.passes import UNTIMED, both, forward
from harness.suite import Row, Suite, each, table
from jax_fused._tune.timing import median_milliseconds
from ops import scan_cases

HEADER = """\
| Case | Shape | Pass | Time, ms | Packed, ms | Packing adds | Scratch, MiB |
|---|---|---|--:|--:|--:|--:|"""


def measure(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    batch, length = arrays["x"].shape[:2]
    ids = jnp.asarray(packed_ids(batch * length).reshape(batch, length))
    inputs = {"whole": arrays, "packed": arrays | {"segment_ids": ids}}
    d_out = jax.random.normal(jax.random.key(99), arrays["x"].shape, "bfloat16")
    train = functools.partial(both, case.trained)
    with jax.default_matmul_precision("highest"):
        plain = functools.partial(case.ours, implementation="xla")
        reference = jax.jit(functools.partial(train, plain), compiler_options=UNTIMED)
        expected = {kind: reference(x, d_out) for kind, x in inputs.items()}

    def timed(name: str, run: Callable, *others: jax.Array) -> Row:
        calls = {}
        for kind, x in inputs.items():
            compiled = jax.jit(functools.partial(run, case.ours)).lower(x, *others).compile()
            calls[kind] = functools.partial(compiled, x, *others)
            wanted = expected[kind] if others else expected[kind][0]
            checked_error(f"{case.name}, {kind}, {name}", calls[kind](), wanted)
        row = {"case": case.name, "shape": case.shape, "pass": name}
        scratch = max(call.func.memory_analysis().temp_size_in_bytes for call in calls.values())
        return row | {"ms": median_milliseconds(calls, rounds=5), "scratch_mib": scratch / 2**20}

    yield timed("forward", forward)
    yield timed("both", train, d_out)


def cells(row: Row) -> list[Any]:
    whole, packed = row["ms"]["whole"], row["ms"]["packed"]
    figures = f"{whole:.3f}", f"{packed:.3f}", f"{packed / whole - 1:.0%}"
    return [row["case"], row["shape"], row["pass"], *figures, f"{row['scratch_mib']:.0f}"]


def _jobs(small: bool) -> dict[str, tuple[Case, Case]]:
    scans = scan_cases.small_scans if small else scan_cases.scans
    return {pair[0].name: pair for pair in zip(scans(), scans(10), strict=True)}


def _both_lengths(pair: tuple[Case, Case]) -> list[Row]:
    return [row for case in pair for row in measure(case)]


SUITE = Suite("scan-lengths", _jobs, each(_both_lengths), table(HEADER, cells))
