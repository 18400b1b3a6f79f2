"""Times decoding and per-token adapters on the device, beside their peers and their floor."""

import functools
from typing import Any

import jax

from harness.case import Case
from harness.measure import checked_error, copy_bytes_per_microsecond
from harness.passes import compiled_reference, forward, widened
from harness.suite import Row, Suite, each, table
from jax_fused._tune.timing import device_milliseconds
from ops import serving_cases

HEADER = """\
| Case | Shape | Ours, µs | Best peer | Peer, µs | Speed-up | Floor, µs | Floor / ours |
|---|---|--:|---|--:|--:|--:|--:|"""


def measure(case: Case) -> Row:
    arrays = case.make_inputs()
    expected = compiled_reference(case, forward, arrays)(widened(arrays))
    peers = {case.peer_name: case.peer, **case.variants}
    programs = {}
    for name, function in ({"ours": case.ours} | peers).items():
        programs[name] = jax.jit(functools.partial(forward, function))
        checked_error(f"{case.name}, {name}", programs[name](arrays), expected)
    if "w" in arrays:
        programs["floor"] = jax.jit(lambda arrays: arrays["x"] @ arrays["w"])
    us = {name: 1e3 * ms for name, ms in device_milliseconds(programs, (arrays,), 5).items()}
    if "floor" not in us:
        us["floor"] = serving_cases.cached_bytes(arrays) / copy_bytes_per_microsecond()
    return {"case": case.name, "shape": case.shape, "us": us, "best": min(peers, key=us.get)}


def cells(row: Row) -> list[Any]:
    ours, peer, floor = (row["us"][name] for name in ("ours", row["best"], "floor"))
    against_peer = [row["best"], f"{peer:.1f}", f"{peer / ours:.2f}x"]
    return [
        row["case"],
        row["shape"],
        f"{ours:.1f}",
        *against_peer,
        f"{floor:.1f}",
        f"{floor / ours:.0%}",
    ]


def _jobs(small: bool) -> dict[str, Case]:
    return {x.name: x for x in (*serving_cases.decoding(small), *serving_cases.adapters(small))}


SUITE = Suite("serving", _jobs, each(lambda case: [measure(case)]), table(HEADER, cells))
