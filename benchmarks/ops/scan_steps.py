"""How fast a decoding step moves its state, beside a loop that only reads and writes it."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from harness.case import Arrays, Case
from harness.measure import checked_error
from harness.suite import Row, Suite, each, table
from jax_fused._tune.timing import median_milliseconds
from ops import delta_cases, scan_cases

HEADER = """\
| Step | State | Step, µs | Copy, µs | Copy, GB/s | Share of the copy's bandwidth |
|---|---|--:|--:|--:|--:|"""
_ALL_STATES = 2**30  # Bytes. A call steps through this many layers' states, so none stays in L2.
_MOST_LAYERS = 64


def measure(case: Case, small: bool) -> Row:
    step, arrays = case.ours, case.make_inputs()
    state = arrays.pop("state")
    checked_error(case.name, step(state, **arrays), case.reference(state, **arrays))
    fed = "x" if "x" in arrays else "value"
    layers = 2 if small else min(max(_ALL_STATES // state.nbytes, 1), _MOST_LAYERS)

    def through_layers(function: Callable) -> Callable[[], Any]:
        @functools.partial(jax.jit, donate_argnums=0)
        def run(states: list[jax.Array], arrays: Arrays) -> tuple:
            """Each layer feeds the next. To return every output would time the host's allocator."""
            x, new_states = arrays[fed], []
            for state in states:
                x, new_state = function(state, **arrays | {fed: x})
                new_states.append(new_state)
            return x, new_states

        states = [state + i for i in range(layers)]

        def call() -> list[jax.Array]:
            _, states[:] = run(states, arrays)
            return states

        return call

    calls = {
        "step": through_layers(step),
        "copy": through_layers(lambda state, **_: (None, -state)),
    }
    microseconds = {kind: ms * 1e3 / layers for kind, ms in median_milliseconds(calls).items()}
    return {"step": case.name, "shape": state.shape, "bytes": state.nbytes, "us": microseconds}


def cells(row: Row) -> list[Any]:
    step, copy = row["us"]["step"], row["us"]["copy"]
    figures = (
        f"{step:.1f}",
        f"{copy:.1f}",
        f"{2e-3 * row['bytes'] / copy:.0f}",
        f"{copy / step:.0%}",
    )
    return [row["step"], " x ".join(map(str, row["shape"])), *figures]


def _jobs(small: bool) -> dict[str, tuple[Case, bool]]:
    cases = *scan_cases.steps(small), *delta_cases.steps(small)
    return {case.name: (case, small) for case in cases}


SUITE = Suite("scan-steps", _jobs, each(lambda job: [measure(*job)]), table(HEADER, cells))
