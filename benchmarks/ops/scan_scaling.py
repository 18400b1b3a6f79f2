"""Each scan with and without packed documents, at its usual length and at ten times it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from harness.case import Arrays, Case, packed_ids
from harness.measure import checked_error
from harness.passes import UNTIMED, both, compiled, forward
from harness.suite import Row, Suite, compiled_first, table
from harness.workers import in_threads
from jax_fused._tune.timing import median_milliseconds
from ops import scan_cases

HEADER = """\
| Case | Shape | Pass | Time, ms | Packed, ms | Packing adds | Scratch, MiB |
|---|---|---|--:|--:|--:|--:|"""


def _prepare(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    batch, length = arrays["x"].shape[:2]
    ids = jnp.asarray(packed_ids(batch * length).reshape(batch, length))
    inputs = {"whole": arrays, "packed": arrays | {"segment_ids": ids}}
    d_out = jax.random.normal(jax.random.key(99), arrays["x"].shape, "bfloat16")
    train = functools.partial(both, case.trained)

    def programs_for(x: Arrays) -> dict[str, Any]:
        plain = functools.partial(case.ours, implementation="xla")
        with jax.default_matmul_precision("highest"):
            reference = jax.jit(functools.partial(train, plain)).lower(x, d_out)
        return {
            "reference": functools.partial(reference.compile(UNTIMED), x, d_out),
            "forward": functools.partial(compiled(forward, case.ours, x), x),
            "both": functools.partial(compiled(train, case.ours, x, d_out), x, d_out),
        }

    return _measure(case, dict(zip(inputs, in_threads(programs_for, inputs.values()), strict=True)))


def _measure(case: Case, programs: dict[str, dict]) -> Iterator[Row]:
    for kind, own in programs.items():
        expected = own["reference"]()
        checked_error(f"{case.name}, {kind}, forward", own["forward"](), expected[0])
        checked_error(f"{case.name}, {kind}, both", own["both"](), expected)
    for name in ("forward", "both"):
        calls = {kind: own[name] for kind, own in programs.items()}
        row = {"case": case.name, "shape": case.shape, "pass": name}
        scratch = max(call.func.memory_analysis().temp_size_in_bytes for call in calls.values())
        yield row | {"ms": median_milliseconds(calls, rounds=5), "scratch_mib": scratch / 2**20}


def cells(row: Row) -> list[Any]:
    whole, packed = row["ms"]["whole"], row["ms"]["packed"]
    figures = f"{whole:.3f}", f"{packed:.3f}", f"{packed / whole - 1:.0%}"
    return [row["case"], row["shape"], row["pass"], *figures, f"{row['scratch_mib']:.0f}"]


def _jobs(small: bool) -> dict[str, tuple[Case, Case]]:
    scans = scan_cases.small_scans if small else scan_cases.scans
    return {pair[0].name: pair for pair in zip(scans(), scans(10), strict=True)}


def _both_lengths(pair: tuple[Case, Case]) -> Iterator[Row]:
    return itertools.chain(*in_threads(_prepare, pair))


SUITE = Suite("scan-lengths", _jobs, compiled_first(_both_lengths), table(HEADER, cells))
