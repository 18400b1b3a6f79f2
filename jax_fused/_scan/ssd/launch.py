"""Plans and launches the kernels of Mamba-2's scan for one shard. op.py has the shapes.

XLA prepares the steps and their decays, which are small, and takes their gradients back to dt.
It also takes y's gradient back through the gate, for which the kernels have no registers to spare.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax

from jax_fused._abi.settings import Backend
from jax_fused._op.rule import Arrays
from jax_fused._scan.documents import marks_of, without_padding
from jax_fused._scan.options import Options
from jax_fused._scan.plain import gated
from jax_fused._scan.spans import entering_states
from jax_fused._scan.ssd import tiles as tables
from jax_fused._scan.ssd.decays import by_time, running_sums
from jax_fused._scan.ssd.reference import steps_and_exponents
from jax_fused._triton.arguments import cdiv
from jax_fused._triton.launch import float32, launch, like

_OF_STEPS = ("dt", "A", "dt_bias")


@dataclasses.dataclass(frozen=True)
class _Call:
    """One pass, with all that its kernels may read."""

    backend: Backend
    options: Options
    arrays: Arrays

    def launch(
        self,
        kernel: str,
        grid: tuple[int, ...],
        tiles: tables.Tiles,
        inputs: Mapping[str, jax.Array | None],
        outputs: Mapping[str, jax.ShapeDtypeStruct | None],
        **constants: Any,
    ) -> Arrays:
        assert self.options.precision is not None
        tf32 = self.backend.uses_tf32(self.arrays["x"].dtype, self.options.precision)
        return launch(
            f"jax_fused._scan.ssd.kernels.{kernel}:ssd_scan_{kernel}",
            self.backend,
            grid=grid,
            inputs={**inputs, **self.pick("decays", "marks")},
            outputs=outputs,
            constants={"tf32": tf32, "tiles": tiles, **constants},
            warps=tiles.warps,
            stages=tiles.stages,
        )

    def pick(self, *names: str) -> dict[str, jax.Array | None]:
        return {name: self.arrays.get(name) for name in names}

    @property
    def chunks(self) -> int:
        return self.arrays["decays"].shape[3]

    def parts_by_step(self, count: int) -> jax.ShapeDtypeStruct:
        """For a gradient that has one number for each step of each head."""
        *leading, _, chunk = self.arrays["decays"].shape
        return float32(count, *leading, chunk)

    @property
    def state(self) -> tuple[int, ...]:
        """The shape of one sequence's."""
        return (*self.arrays["x"].shape[2:], self.arrays["B"].shape[-1])

    def walk(self) -> tuple[tuple[int, ...], tables.Tiles, int]:
        """The grid, the tiles and the chunks in a span, of the kernels that carry a state."""
        x = self.arrays["x"]
        batch, _, groups, heads, head_size = x.shape
        tiles = tables.walk_tiles(self.backend.target, x, self.state[-1])
        span = tables.chunks_per_span(x, tiles)
        grid = (batch, cdiv(self.chunks, span), groups, heads, cdiv(head_size, tiles.columns))
        return grid, tiles, span


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    x, marks = arrays["x"], marks_of(arrays.get("segment_ids"))
    steps = steps_and_exponents(options, marks, **_of_steps(arrays))
    call = _Call(backend, options, _prepared(arrays, marks, *steps))
    grid, tiles, span = call.walk()
    saved = {
        "checkpoints": jax.ShapeDtypeStruct((len(x), call.chunks, *call.state), x.dtype),
        "ungated": like(x),
    }
    return call.launch(
        "forward",
        grid,
        tiles,
        call.pick("x", "B", "C", "D", "z") | {"entering": _entering(call, reverse=False)},
        {"y": like(x), "final_state": float32(len(x), *call.state)}
        | {name: result if name in wanted else None for name, result in saved.items()},
        span_chunks=span,
    )


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    marks = marks_of(arrays.get("segment_ids"))
    steps, pull_back = jax.vjp(
        lambda inputs: steps_and_exponents(options, marks, **inputs), _of_steps(arrays)
    )
    of_gate = _through_gate(arrays, marks)
    call = _Call(backend, options, _prepared(arrays, marks, *steps) | of_gate)
    gradients = _walk_back(call)
    gradients |= of_gate | _sum_over_heads(call, gradients["d_checkpoints"])
    d_steps = (by_time(gradients[name], arrays["x"].shape[1]) for name in ("d_step", "d_exponent"))
    gradients |= {f"d_{name}": x for name, x in pull_back(tuple(d_steps))[0].items()}
    # Programs wrote their parts of a sum side by side. Atomics would vary the bits between runs.
    return gradients | {f"d_{x}": gradients[f"d_{x}"].sum(0) for x in "BCD" if x in arrays}


def _of_steps(arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in _OF_STEPS if name in arrays}


def _through_gate(arrays: Arrays, marks: jax.Array | None) -> Arrays:
    d_y, wide = arrays["d_y"], arrays["A"].dtype
    if "z" not in arrays:
        return {"d_ungated": d_y}
    gate = functools.partial(gated, marks=marks)
    d_ungated, d_z = jax.vjp(gate, arrays["ungated"].astype(wide), arrays["z"])[1](d_y.astype(wide))
    return {"d_ungated": d_ungated.astype(d_y.dtype), "d_z": d_z}


def _prepared(
    arrays: Arrays, marks: jax.Array | None, step: jax.Array, exponent: jax.Array
) -> Arrays:
    dtype = arrays["x"].dtype
    shared = {name: without_padding(arrays[name], marks).astype(dtype) for name in "BC"}
    decays = running_sums(step, exponent, tables.chunk_size(dtype, arrays["B"].shape[-1]))
    return arrays | shared | {"decays": decays} | ({} if marks is None else {"marks": marks})


def _entering(call: _Call, *, reverse: bool) -> jax.Array | None:
    (batch, count, *others), tiles, span = call.walk()

    def summarise() -> Arrays:
        return call.launch(
            "summary",
            (batch, count - 1, *others),
            tiles,
            {
                "signal": call.arrays["d_ungated" if reverse else "x"],
                "writer": call.arrays["C" if reverse else "B"],
            },
            {
                "sums": float32(batch, count - 1, *call.state),
                "span_decays": float32(batch, count - 1, *call.state[:2]),
            },
            span_chunks=span,
            reverse=reverse,
        )

    first = call.arrays.get("d_final_state" if reverse else "initial_state")
    return entering_states(call.backend, first, count, summarise, reverse=reverse)


def _walk_back(call: _Call) -> Arrays:
    arrays, (grid, tiles, span) = call.arrays, call.walk()
    batch, spans, *_, blocks = grid
    inputs = call.pick("x", "B", "C", "D", "d_ungated")
    return call.launch(
        "backward",
        grid,
        tiles,
        inputs | {"d_entering": _entering(call, reverse=True)},
        {
            "d_x": like(arrays["x"]),
            "d_D": float32(batch * spans, *arrays["D"].shape) if "D" in arrays else None,
            "d_step": call.parts_by_step(blocks),
            "d_checkpoints": like(arrays["checkpoints"]),
            "d_initial_state": like(arrays["d_final_state"]),
        },
        span_chunks=span,
    )


def _sum_over_heads(call: _Call, d_checkpoints: jax.Array) -> Arrays:
    arrays, (groups, heads, head_size, state_size) = call.arrays, call.state
    tiles = tables.group_tiles(call.backend.target, arrays["x"], state_size)
    batch, n_blocks = len(arrays["x"]), cdiv(state_size, tiles.state)
    parts = tables.head_parts(heads, batch * call.chunks * groups * n_blocks)
    return call.launch(
        "backward_groups",
        (batch, call.chunks, groups, parts, n_blocks),
        tiles,
        call.pick("x", "B", "C", "checkpoints", "d_ungated") | {"d_checkpoints": d_checkpoints},
        {
            **dict.fromkeys(["d_B", "d_C"], float32(parts, *arrays["B"].shape)),
            "d_exponent": call.parts_by_step(cdiv(head_size, tiles.columns) * n_blocks),
        },
    )
