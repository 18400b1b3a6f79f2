"""Each scan with and without packed documents, at its usual length and at ten times it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import scan_cases
from case import Case, packed_ids
from measure import checked_error, median_milliseconds
from passes import both, forward
from tables import Row, argument_parser, chosen_names, parsed_for_gpu, write_table

HEADER = """\
| Case | Shape | Pass | Time, ms | Packed, ms | Packing adds | Scratch, MiB |
|---|---|---|--:|--:|--:|--:|"""


def measure(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    batch, length = arrays["x"].shape[:2]
    ids = jnp.asarray(packed_ids(batch * length).reshape(batch, length))
    inputs = {"whole": arrays, "packed": arrays | {"segment_ids": ids}}
    d_out = jax.random.normal(jax.random.key(99), arrays["x"].shape, "bfloat16")
    train, plain = functools.partial(both, case.trained), {"implementation": "xla"}
    with jax.default_matmul_precision("highest"):
        reference = jax.jit(functools.partial(train, functools.partial(case.ours, **plain)))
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    args = parsed_for_gpu(parser, argv)
    scans = scan_cases.small_scans if args.small else scan_cases.scans
    names = chosen_names(parser, args.only, (case.name for case in scans()))
    chosen = (x for pair in zip(scans(), scans(10), strict=True) for x in pair if x.name in names)
    write_table(
        args.output / "scan_scaling", HEADER, (y for x in chosen for y in measure(x)), cells
    )


if __name__ == "__main__":
    main()
