"""Checks each op, and times it beside its peer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from harness.case import Case
from harness.measure import checked_error
from harness.passes import both, compiled, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from jax_fused._tune.timing import median_milliseconds
from ops import cases


def prepare(case: Case) -> Iterator[Row]:
    arrays = case.make_inputs()
    passes = [_prepare_pass(case, "forward", case.variants, forward, arrays)]
    if case.trained:
        out = jax.eval_shape(case.ours, **arrays)
        d_out = jax.random.normal(jax.random.key(99), out.shape, out.dtype)
        variants = case.variants | case.training_variants
        run = functools.partial(both, case.trained)
        passes.append(_prepare_pass(case, "both", variants, run, arrays, d_out))
    return (measure() for measure in passes)


def _prepare_pass(case: Case, name: str, variants: dict, run: Callable, *inputs: Any) -> Callable:
    sides = {"ours": case.ours, "peer": case.peer, **variants}
    programs = {side: compiled(run, function, *inputs) for side, function in sides.items()}
    reference = compiled_reference(case, run, *inputs)
    return functools.partial(_measure, case, name, programs, reference, inputs)


def _measure(case: Case, name: str, programs: dict, reference: Callable, inputs: tuple) -> Row:
    expected = reference(*widened(inputs))
    calls = {side: functools.partial(program, *inputs) for side, program in programs.items()}
    variants = [side for side in programs if side not in ("ours", "peer")]
    row: Row = {"case": case.name, "shape": case.shape, "pass": name, "variants": variants}
    for side, program in programs.items():
        row[side] = {
            "error": checked_error(f"{case.name}, {name}, {side}", calls[side](), expected),
            "scratch_mib": program.memory_analysis().temp_size_in_bytes / 2**20,
            "ran_kernels": "jax_fused_launch" in program.as_text(),
        }
    for sides in (("ours", "peer"), variants):  # Apart, so no third warms the chip for the two.
        for side, milliseconds in median_milliseconds({x: calls[x] for x in sides}).items():
            row[side]["ms"] = milliseconds
    row["peer"]["name"] = case.peer_name
    return row


HEADER = (
    "| Case | Shape | Pass | Ours, ms | Peer | Peer, ms | Speed-up | Scratch, MiB: ours / peer "
    "| Other ways, ms |\n|---|---|---|--:|---|--:|--:|--:|---|"
)


def cells(row: Row) -> list[Any]:
    ours, peer = row["ours"], row["peer"]
    return [
        *(row[column] for column in ("case", "shape", "pass")),
        f"{ours['ms']:.3f}" + ("" if ours["ran_kernels"] else " (XLA path)"),
        peer["name"],
        f"{peer['ms']:.3f}",
        f"{peer['ms'] / ours['ms']:.2f}x",
        f"{ours['scratch_mib']:.0f} / {peer['scratch_mib']:.0f}",
        ", ".join(f"{name} {row[name]['ms']:.3f}" for name in row["variants"]),
    ]


def _jobs(small: bool) -> dict[str, Case]:
    return {case.name: case for case in (cases.small() if small else cases.full_size())}


SUITE = Suite("peers", _jobs, compiled_first(prepare), table(HEADER, cells))
