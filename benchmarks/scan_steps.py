"""How fast a decoding step moves its state, beside a loop that only reads and writes it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

import cases
import jax_fused
from measure import checked_error, median_milliseconds
from tables import Row, argument_parser, chosen_names, parsed_for_gpu, write_table

HEADER = """\
| Step | State | Step, µs | Copy, µs | Copy, GB/s | Share of the copy's bandwidth |
|---|---|--:|--:|--:|--:|"""
_ALL_STATES = 2**30  # Bytes. A call steps through this many layers' states, so none stays in L2.
_MOST_LAYERS = 64


def inputs(name: str, batch: int, heads: int) -> tuple[Callable, jax.Array, cases.Arrays]:
    """The step, its state and its other arrays."""
    if name == "causal_conv1d_step":
        arrays = {"x": cases.normal(0, batch, 64 * heads), "weight": cases.normal(1, 4, 64 * heads)}
        step = functools.partial(jax_fused.causal_conv1d_step, activation="silu")
        return step, cases.normal(2, batch, 3, 64 * heads), arrays
    if name == "ssd_step":
        case = cases.ssd_case(batch, 1, heads, 64, 128)
    else:
        case = cases.scan_case(name, batch, 1, 64 * heads)
    arrays = {key: x[:, 0] if x.ndim > 2 else x for key, x in case.make_inputs().items()}
    state = cases.normal(8, *arrays["x"].shape, arrays["B"].shape[-1], dtype="float32")
    return functools.partial(getattr(jax_fused, name), dt_softplus=True), state, arrays


def measure(name: str, small: bool) -> Row:
    step, state, arrays = inputs(name, *((2, 1) if small else (256, 64)))
    checked_error(name, step(state, **arrays), step(state, **arrays, implementation="xla"))
    layers = 2 if small else min(max(_ALL_STATES // state.nbytes, 1), _MOST_LAYERS)

    def through_layers(function: Callable) -> Callable[[], Any]:
        @functools.partial(jax.jit, donate_argnums=0)
        def run(states: list[jax.Array], arrays: cases.Arrays) -> list[tuple]:
            return [function(x, **arrays) for x in states]

        states = [state + i for i in range(layers)]

        def call() -> list[jax.Array]:
            states[:] = [new_state for _, new_state in run(states, arrays)]
            return states

        return call

    calls = {
        "step": through_layers(step),
        "copy": through_layers(lambda state, **_: (None, -state)),
    }
    microseconds = {kind: ms * 1e3 / layers for kind, ms in median_milliseconds(calls).items()}
    return {"step": name, "shape": state.shape, "bytes": state.nbytes, "us": microseconds}


def cells(row: Row) -> list[Any]:
    step, copy = row["us"]["step"], row["us"]["copy"]
    figures = (
        f"{step:.1f}",
        f"{copy:.1f}",
        f"{2e-3 * row['bytes'] / copy:.0f}",
        f"{copy / step:.0%}",
    )
    return [row["step"], " x ".join(map(str, row["shape"])), *figures]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    args = parsed_for_gpu(parser, argv)
    steps = ["selective_scan_step", "ssd_step", "causal_conv1d_step"]
    rows = (measure(name, args.small) for name in chosen_names(parser, args.only, steps))
    write_table(args.output / "scan_steps", HEADER, rows, cells)


if __name__ == "__main__":
    main()
