"""Times decoding and per-token adapters on the device, beside their peers and their floor."""

from collections.abc import Callable, Iterator
from typing import Any

from harness.case import Arrays, Case
from harness.measure import checked_error, copy_bytes_per_microsecond
from harness.passes import compiled, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from jax_fused._tune.timing import device_milliseconds
from ops import serving_cases

HEADER = """\
| Case | Shape | Ours, µs | Best peer | Peer, µs | Speed-up | Floor, µs | Floor / ours |
|---|---|--:|---|--:|--:|--:|--:|"""


def prepare(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    ways = {"ours": case.ours, case.peer_name: case.peer, **case.variants}
    if "w" in arrays:
        ways["floor"] = lambda x, w, **_: x @ w
    programs = {name: compiled(forward, function, arrays) for name, function in ways.items()}
    return _measure(case, programs, compiled_reference(case, forward, arrays), arrays)


def _measure(case: Case, programs: dict, reference: Callable, arrays: Arrays) -> Iterator[Row]:
    expected, peers = reference(widened(arrays)), [case.peer_name, *case.variants]
    for name in ("ours", *peers):
        checked_error(f"{case.name}, {name}", programs[name](arrays), expected)
    us = {name: 1e3 * ms for name, ms in device_milliseconds(programs, (arrays,), 5).items()}
    if "floor" not in us:
        us["floor"] = serving_cases.cached_bytes(arrays) / copy_bytes_per_microsecond()
    yield {"case": case.name, "shape": case.shape, "us": us, "best": min(peers, key=us.__getitem__)}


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


SUITE = Suite("serving", _jobs, compiled_first(prepare), table(HEADER, cells))
