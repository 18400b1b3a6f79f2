"""Times decoding and per-token adapters on the device, beside their peers and their floor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

import serving_cases
from case import Arrays, Case
from measure import checked_error, device_milliseconds
from passes import compiled_reference, forward, widened
from tables import Row, argument_parser, chosen_names, parsed_for_gpu, write_table

HEADER = """\
| Case | Shape | Ours, µs | Best peer | Peer, µs | Speed-up | Floor, µs | Floor / ours |
|---|---|--:|---|--:|--:|--:|--:|"""


def _floor(arrays: Arrays) -> tuple[Callable, float]:
    """A program, and the share of its time that is the floor. A copy moves each byte twice."""
    if "w" in arrays:
        return lambda arrays: arrays["x"] @ arrays["w"], 1.0
    return lambda arrays: [-x for name, x in arrays.items() if name.startswith(("key", "val"))], 0.5


def measure(case: Case) -> Row:
    arrays = case.make_inputs()
    expected = compiled_reference(case, forward, arrays)(widened(arrays))
    peers = {case.peer_name: case.peer, **case.variants}
    programs = {}
    for name, function in ({"ours": case.ours} | peers).items():
        programs[name] = jax.jit(functools.partial(forward, function))
        checked_error(f"{case.name}, {name}", programs[name](arrays), expected)
    floor, share = _floor(arrays)
    times = device_milliseconds(programs | {"floor": jax.jit(floor)}, (arrays,), rounds=5)
    us = {name: 1e3 * ms * (share if name == "floor" else 1) for name, ms in times.items()}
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    args = parsed_for_gpu(parser, argv)
    every = [*serving_cases.decoding(args.small), *serving_cases.adapters(args.small)]
    known = {case.name: case for case in every}
    rows = (measure(known[name]) for name in chosen_names(parser, args.only, known))
    write_table(args.output / "serving", HEADER, rows, cells)


if __name__ == "__main__":
    main()
