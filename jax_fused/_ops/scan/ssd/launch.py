"""Plans and launches the kernels of Mamba-2's scan for one shard. op.py has the shapes.

XLA prepares the steps and their decays, which are small, and takes their gradients back to dt.
It also applies the gate, in both passes, for which the kernels have no registers to spare.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import marks_of, without_padding
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import gated, inner_dtype
from jax_fused._ops.scan.common.time_slices import entering_states
from jax_fused._ops.scan.ssd import tiles as tables
from jax_fused._ops.scan.ssd.decays import running_sums, step_gradients
from jax_fused._ops.scan.ssd.reference import steps_and_exponents
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.scan.ssd.kernels"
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
        inputs: Mapping[str, jax.Array | None],
        outputs: Mapping[str, jax.ShapeDtypeStruct | None],
        *,
        tiles: tables.Tiles,
        **constants: Any,
    ) -> Arrays:
        assert self.options.precision is not None
        tf32 = self.backend.uses_tf32(self.arrays["x"].dtype, self.options.precision)
        return launch(
            f"{_KERNELS}.{kernel}:ssd_scan_{kernel}",
            self.backend,
            grid=grid,
            inputs={**inputs, **self.pick("decays", "marks")},
            outputs=outputs,
            constants={"tf32": tf32, "tiles": tiles, **constants},
            warps=tiles.warps,
            stages=tiles.stages,
            only_kept=["checkpoints"],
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


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    x, marks = arrays["x"], marks_of(arrays.get("segment_ids"), options.time)
    steps = steps_and_exponents(options, marks, **_of_steps(arrays))
    call = _Call(backend, options, _prepared(arrays, marks, *steps))
    walked = _walk(call, saves="checkpoints" in wanted, reverse=False)
    if "z" not in arrays:
        return walked
    y = gated(walked["y"].astype(arrays["A"].dtype), arrays["z"], marks)
    return walked | {"y": y.astype(x.dtype), "ungated": walked["y"]}


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    marks = marks_of(arrays.get("segment_ids"), options.time)
    steps, pull_back = jax.vjp(
        lambda inputs: steps_and_exponents(options, marks, **inputs), _of_steps(arrays)
    )
    of_gate = _through_gate(arrays, marks)
    call = _Call(backend, options, _prepared(arrays, marks, *steps) | of_gate)
    walked = _walk(call, saves=True, reverse=True)
    gradients = {"d_x": walked["y"], "d_initial_state": walked["final_state"]}
    gradients |= of_gate | _sum_over_heads(call, walked["checkpoints"])
    d_steps = step_gradients(call.arrays["decays"], gradients, arrays["x"].shape[1])
    gradients |= {f"d_{name}": x for name, x in pull_back(d_steps)[0].items()}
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
    if marks is not None:
        # In a matrix product an overflow would reach other documents, so only d_z shows it.
        largest = float(jnp.finfo(d_y.dtype).max)
        d_z = jnp.where(jnp.abs(d_ungated) > largest, jnp.nan, d_z)
        d_ungated = jnp.clip(d_ungated, -largest, largest)
    return {"d_ungated": d_ungated.astype(d_y.dtype), "d_z": d_z}


def _prepared(
    arrays: Arrays, marks: jax.Array | None, step: jax.Array, exponent: jax.Array
) -> Arrays:
    dtype = arrays["x"].dtype
    shared = {name: without_padding(arrays[name], marks).astype(dtype) for name in "BC"}
    decays = running_sums(step, exponent, tables.chunk_size(dtype, arrays["B"].shape[-1]))
    return arrays | shared | {"decays": decays} | ({} if marks is None else {"marks": marks})


def _walk(call: _Call, *, saves: bool, reverse: bool) -> Arrays:
    arrays, x, time = call.arrays, call.arrays["x"], call.options.time
    batch, _, groups, heads, head_size = x.shape
    tiles = tables.walk_tiles(call.backend.target, x, call.state[-1])
    span = tables.chunks_per_span(x, tiles)
    spans, others = cdiv(call.chunks, span), (groups, heads, cdiv(head_size, tiles.columns))
    signal, writer, reader, first = (
        ("d_ungated", "C", "B", "d_final_state") if reverse else ("x", "B", "C", "initial_state")
    )
    written = {"signal": arrays[signal], "writer": arrays[writer]}
    launch_walk = functools.partial(call.launch, tiles=tiles, span_chunks=span, reverse=reverse)

    def summarise(count: int) -> Arrays:
        outputs = {
            "sums": float32(batch, count, *call.state),
            "span_decays": float32(batch, count, groups, heads),
        }
        return launch_walk("summary", (batch, count, *others), written, outputs)

    inputs = written | {
        "reader": arrays[reader],
        "D": arrays.get("D"),
        "entering": entering_states(
            call.backend, time, arrays.get(first), spans, summarise, reverse=reverse
        ),
    }
    checkpoints = jax.ShapeDtypeStruct((batch, call.chunks, *call.state), inner_dtype(x))
    is_gated = "z" in arrays and not reverse
    outputs = {
        "y": jax.ShapeDtypeStruct(x.shape, inner_dtype(x) if is_gated else x.dtype),
        "final_state": float32(batch, *call.state),
        "checkpoints": checkpoints if saves else None,
    }
    walked = launch_walk("walk", (batch, spans, *others), inputs, outputs)
    return walked | {"final_state": time.only_on(0 if reverse else -1, walked["final_state"])}


def _sum_over_heads(call: _Call, d_checkpoints: jax.Array) -> Arrays:
    arrays, (groups, heads, head_size, state_size) = call.arrays, call.state
    x, target = arrays["x"], call.backend.target
    chunks = (len(x), call.chunks, groups)
    parts = tables.head_parts(heads, math.prod(chunks))
    inputs = call.pick("x", "B", "C", "d_ungated")

    tiles = tables.pair_tiles(target, x, state_size)
    by_step = call.parts_by_step(cdiv(head_size, tiles.columns))
    outputs = {
        "d_overlaps": jax.ShapeDtypeStruct(
            (parts, *chunks, tiles.chunk, tiles.chunk), inner_dtype(x)
        ),
        "d_D": float32(len(x) * call.chunks, *arrays["D"].shape) if "D" in arrays else None,
        **dict.fromkeys(["d_step", "d_exponent"], by_step),
    }
    of_pairs = call.launch("backward_pairs", (*chunks, parts), inputs, outputs, tiles=tiles)

    tiles = tables.state_tiles(target, x, state_size)
    n_blocks = cdiv(state_size, tiles.state)
    by_step = call.parts_by_step(cdiv(head_size, tiles.columns) * n_blocks)
    inputs |= call.pick("checkpoints")
    inputs |= {"d_checkpoints": d_checkpoints, "d_overlaps": of_pairs["d_overlaps"]}
    outputs = {
        **dict.fromkeys(["d_B", "d_C"], float32(parts, *arrays["B"].shape)),
        **dict.fromkeys(["from_start", "to_end"], by_step),
    }
    grid = (*chunks, parts, n_blocks)
    return of_pairs | call.launch("backward_states", grid, inputs, outputs, tiles=tiles)
