"""Each scan with and without packed documents, at its usual length and at ten times it.

At the usual length, a case's variants take turns with it. They are timed, and not checked.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from harness.case import Arrays, Case, packed_ids
from harness.measure import checked_error
from harness.passes import UNTIMED, both, compiled, forward
from harness.suite import Row, Suite, compiled_first, table
from harness.workers import in_threads
from jax_fused._tune.timing import median_milliseconds
from ops import delta_cases, scan_cases

HEADER = """\
| Case | Shape | Pass | Time, ms | Packed, ms | Packing adds | Scratch, MiB |
|---|---|---|--:|--:|--:|--:|"""
PEERS_HEADER = HEADER.replace("|\n", "| Peer, ms |\n") + "---|"


def _prepare(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    out = jax.eval_shape(case.ours, **arrays)
    batch, length = out.shape[:2]
    ids = jnp.asarray(packed_ids(batch * length).reshape(batch, length))
    inputs = {"whole": arrays, "packed": arrays | {"segment_ids": ids}}
    d_out = jax.random.normal(jax.random.key(99), out.shape, "bfloat16")
    train = functools.partial(both, case.trained)

    def passes(function: Any, x: Arrays) -> dict[str, Any]:
        return {
            "forward": functools.partial(compiled(forward, function, x), x),
            "both": functools.partial(compiled(train, function, x, d_out), x, d_out),
        }

    def programs_for(kind: str) -> dict[str, Any]:
        if kind in case.variants:
            return passes(case.variants[kind], arrays)
        x, plain = inputs[kind], functools.partial(case.ours, implementation="xla")
        with jax.default_matmul_precision("highest"):
            reference = jax.jit(functools.partial(train, plain)).lower(x, d_out)
        checked = {"reference": functools.partial(reference.compile(UNTIMED), x, d_out)}
        return checked | passes(case.ours, x)

    kinds = [*inputs, *case.variants]
    return _measure(case, dict(zip(kinds, in_threads(programs_for, kinds), strict=True)))


def _measure(case: Case, programs: dict[str, dict]) -> Iterator[Row]:
    ours = {kind: own for kind, own in programs.items() if "reference" in own}
    for kind, own in ours.items():
        expected = own["reference"]()
        checked_error(f"{case.name}, {kind}, forward", own["forward"](), expected[0])
        checked_error(f"{case.name}, {kind}, both", own["both"](), expected)
    for name in ("forward", "both"):
        calls = {kind: own[name] for kind, own in programs.items()}
        row = {"case": case.name, "shape": case.shape, "pass": name}
        scratch = max(calls[kind].func.memory_analysis().temp_size_in_bytes for kind in ours)
        yield row | {"ms": median_milliseconds(calls, rounds=5), "scratch_mib": scratch / 2**20}


def cells(row: Row) -> list[Any]:
    whole, packed = row["ms"]["whole"], row["ms"]["packed"]
    figures = f"{whole:.3f}", f"{packed:.3f}", f"{packed / whole - 1:.0%}"
    return [row["case"], row["shape"], row["pass"], *figures, f"{row['scratch_mib']:.0f}"]


def cells_with_peers(row: Row) -> list[Any]:
    peers = (
        f"{name} {ms:.3f}" for name, ms in row["ms"].items() if name not in ("whole", "packed")
    )
    return [*cells(row), ", ".join(peers)]


def _jobs(cases: ModuleType, small: bool) -> dict[str, list[Case]]:
    scans = cases.small_scans if small else cases.scans
    longer = [dataclasses.replace(case, variants={}) for case in scans(10)]
    return {x.name: [x, *(own for own in longer if own.name == x.name)] for x in scans()}


def _both_lengths(cases: list[Case]) -> Iterator[Row]:
    return itertools.chain(*in_threads(_prepare, cases))


_MEASURE = compiled_first(_both_lengths)
SUITE = Suite("scan-lengths", functools.partial(_jobs, scan_cases), _MEASURE, table(HEADER, cells))
CHUNKED = Suite(
    "chunked-scans",
    functools.partial(_jobs, delta_cases),
    _MEASURE,
    table(PEERS_HEADER, cells_with_peers),
)
