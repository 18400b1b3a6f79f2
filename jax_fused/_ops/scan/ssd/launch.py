"""Plans and launches the kernels of Mamba-2's scan for one shard. op.py has the shapes.

XLA prepares the steps and their exponents, which are small, and takes their gradients back to dt.
It also applies the gate, in both passes, for which the kernels have no registers to spare.
"""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.decays import by_chunk, running_sums, step_gradients
from jax_fused._ops.scan.common.documents import CONTINUES, marks_by_kernel, without_padding
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import gated, inner_dtype, with_length
from jax_fused._ops.scan.common.slots import Documents, launch_in_pool
from jax_fused._ops.scan.common.time_slices import entering_states
from jax_fused._ops.scan.common.tma import four_axes
from jax_fused._ops.scan.ssd import configs
from jax_fused._ops.scan.ssd.reference import steps_and_exponents
from jax_fused._runtime.settings import Backend

_OF_STEPS = ("dt", "A", "dt_bias")


@dataclasses.dataclass(frozen=True)
class _Call:
    """One pass, with all that its kernels may read."""

    backend: Backend
    options: Options
    arrays: Arrays

    def config(self, kernel: Kernel[configs.SsdConfig]) -> configs.SsdConfig:
        return kernel.config(self.backend, self.arrays["x"], self.state[-1])

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], inputs: dict, outputs: dict, **constants: Any
    ) -> Arrays:
        assert self.options.precision is not None
        if kernel is not configs.SCAN_SM90:
            dtype = self.arrays["x"].dtype
            constants["tf32"] = self.backend.uses_tf32(dtype, self.options.precision)
        inputs = inputs | self.pick("decays", "marks")
        config = self.config(kernel)
        seen_as = four_axes(kernel, config, inputs | outputs)
        return launch(kernel, self.backend, config, grid, inputs, outputs, seen_as, **constants)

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
    x, marks = arrays["x"], marks_by_kernel(backend, arrays.get("segment_ids"), options.time)
    steps = steps_and_exponents(options, marks, **_of_steps(arrays))
    call = _Call(backend, options, _prepared(backend, arrays, marks, *steps))
    scanned = _scan(call, saves="checkpoints" in wanted, reverse=False)
    if "z" not in arrays:
        return scanned
    y = gated(scanned["y"].astype(arrays["A"].dtype), arrays["z"], marks)
    return scanned | {"y": y.astype(x.dtype), "ungated": scanned["y"]}


def in_pool(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    """The kernel reads x and writes y where they lie. Only the small arrays are cut into pieces."""
    assert options.precision is not None
    x, config = arrays["x"], configs.SCAN.config(backend, arrays["x"], arrays["B"].shape[-1])
    documents = Documents.of(arrays, config.chunk)
    inputs = documents.for_kernel(config.chunk)
    marks = jnp.minimum(inputs["marks"], CONTINUES)
    of_steps = _of_steps(arrays) | {"dt": documents.in_one_row(arrays["dt"])}
    steps = steps_and_exponents(options, marks, **of_steps)
    inputs |= running_sums(backend, *steps, None, config.chunk)
    inputs |= {name: documents.in_one_row(arrays[name]).astype(x.dtype) for name in "BC"}
    inputs |= {name: arrays[name] for name in ("x", "D", "initial_state") if name in arrays}
    scanned = launch_in_pool(
        configs.SCAN,
        backend,
        config,
        (*x.shape[2:4], cdiv(x.shape[4], config.block_p)),
        inputs,
        jax.ShapeDtypeStruct(x.shape, inner_dtype(x) if "z" in arrays else x.dtype),
        reverse=False,
        tf32=backend.uses_tf32(x.dtype, options.precision),
    )
    if "z" not in arrays:
        return scanned
    of_tokens = documents.pieces.joined(marks.reshape(-1, config.chunk), x.shape[1])[None]
    y = gated(scanned["y"].astype(arrays["A"].dtype), arrays["z"], of_tokens)
    return scanned | {"y": y.astype(x.dtype)}


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    marks = marks_by_kernel(backend, arrays.get("segment_ids"), options.time)
    steps, pull_back = jax.vjp(
        lambda inputs: steps_and_exponents(options, marks, **inputs), _of_steps(arrays)
    )
    of_gate = _through_gate(arrays, marks)
    call = _Call(backend, options, _prepared(backend, arrays, marks, *steps) | of_gate)
    scanned = _scan(call, saves=True, reverse=True)
    gradients = {"d_x": scanned["y"], "d_initial_state": scanned["final_state"]}
    gradients |= _sum_over_heads(call, scanned["checkpoints"]) | of_gate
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
        largest = float(jnp.finfo(inner_dtype(d_y)).max)
        d_z = jnp.where(jnp.abs(d_ungated) > largest, jnp.nan, d_z)
        d_ungated = jnp.clip(d_ungated, -largest, largest)
    if d_y.dtype == jnp.float16:
        return _scaled_into_float16(arrays, marks, d_ungated) | {"d_z": d_z}
    return {"d_ungated": d_ungated.astype(d_y.dtype), "d_z": d_z}


def _scaled_into_float16(arrays: Arrays, marks: jax.Array | None, d_ungated: jax.Array) -> Arrays:
    """A gate may take the gradient out of range, so each step of each head gets its own scale."""
    x = without_padding(arrays["x"], marks)
    gains = jnp.abs(d_ungated).max(-1, initial=2.0**-100)
    scaled = {
        "d_ungated": (d_ungated / gains[..., None]).astype(x.dtype),
        "gains": by_chunk(gains, configs.chunk_size(x.dtype, arrays["B"].shape[-1])),
    }
    # The kernel's sum for D is one matrix product over time, which has no place for the gains.
    return scaled | ({"d_D": (d_ungated * x).sum(1)} if "D" in arrays else {})


def _prepared(
    backend: Backend, arrays: Arrays, marks: jax.Array | None, step: jax.Array, exponent: jax.Array
) -> Arrays:
    """B and C are small, and get whole chunks: their masks would make the scan's kernel spill."""
    dtype = arrays["x"].dtype
    chunk = configs.chunk_size(dtype, arrays["B"].shape[-1])
    length = cdiv(arrays["x"].shape[1], chunk) * chunk
    shared = {
        name: with_length(without_padding(arrays[name], marks).astype(dtype), length, 1)
        for name in "BC"
    }
    shared |= {f"given_{name}": arrays[name].astype(dtype) for name in "BC"}
    shared |= running_sums(backend, step, exponent, None, chunk)
    return arrays | shared | ({} if marks is None else {"marks": marks})


def _scan(call: _Call, *, saves: bool, reverse: bool) -> Arrays:
    arrays, x, time = call.arrays, call.arrays["x"], call.options.time
    batch, _, groups, heads, head_size = x.shape
    config = call.config(configs.SCAN)
    slices = cdiv(call.chunks, config.slice_chunks)
    others = (groups, heads, cdiv(head_size, config.block_p))
    written = {
        "x": arrays["d_ungated" if reverse else "x"],
        "B": arrays["C" if reverse else "B"],
        "gains": arrays.get("gains"),
    }
    first = arrays.get("d_final_state" if reverse else "initial_state")

    def summarise(count: int) -> Arrays:
        outputs = {
            "sums": float32(batch, count, *call.state),
            "slice_decays": float32(batch, count, groups, heads),
        }
        grid, direction = (batch, count, *others), run_time(int(reverse))
        return call.launch(configs.SUMMARY, grid, written, outputs, reverse=direction)

    shape = (batch, slices, *call.state)
    inputs = written | {
        "C": arrays["B" if reverse else "C"],
        "D": arrays.get("D"),
        "entering": entering_states(call.backend, time, first, shape, summarise, reverse=reverse),
    }
    checkpoints = jax.ShapeDtypeStruct((batch, call.chunks, *call.state), inner_dtype(x))
    is_gated = "z" in arrays and not reverse
    outputs = {
        "y": jax.ShapeDtypeStruct(x.shape, inner_dtype(x) if is_gated else x.dtype),
        "final_state": float32(batch, *call.state),
        "checkpoints": checkpoints if saves else None,
    }
    kernel = configs.SCAN
    if configs.SCAN_SM90.supports(call.backend, x, call.state[-1]):
        kernel = configs.SCAN_SM90  # It hides padding itself.
        inputs["B"], inputs["C"] = (arrays[f"given_{name}"] for name in ("CB" if reverse else "BC"))
        del inputs["gains"]
    scanned = call.launch(kernel, (batch, slices, *others), inputs, outputs, reverse=reverse)
    return scanned | {"final_state": time.only_on(0 if reverse else -1, scanned["final_state"])}


def _sum_over_heads(call: _Call, d_checkpoints: jax.Array) -> Arrays:
    arrays, (groups, heads, head_size, state_size) = call.arrays, call.state
    x = arrays["x"]
    chunks = (len(x), call.chunks, groups)
    parts = configs.head_splits(call.backend, heads, math.prod(chunks))
    inputs = call.pick("x", "B", "C", "d_ungated", "gains")

    config = call.config(configs.BACKWARD_PAIRS)
    by_step = call.parts_by_step(cdiv(head_size, config.block_p))
    sums_d_D = "D" in arrays and "d_D" not in arrays
    outputs = {
        "d_overlaps": jax.ShapeDtypeStruct(
            (parts, *chunks, config.chunk, config.chunk), inner_dtype(x)
        ),
        "d_D": float32(len(x) * call.chunks, *arrays["D"].shape) if sums_d_D else None,
        **dict.fromkeys(["d_step", "d_exponent"], by_step),
    }
    of_pairs = call.launch(configs.BACKWARD_PAIRS, (*chunks, parts), inputs, outputs)

    config = call.config(configs.BACKWARD_STATES)
    n_blocks = cdiv(state_size, config.block_n)
    by_step = call.parts_by_step(cdiv(head_size, config.block_p) * n_blocks)
    inputs |= call.pick("checkpoints")
    inputs |= {"d_checkpoints": d_checkpoints, "d_overlaps": of_pairs["d_overlaps"]}
    outputs = {
        **dict.fromkeys(["d_B", "d_C"], float32(parts, *x.shape[:3], state_size)),
        **dict.fromkeys(["from_start", "to_end"], by_step),
    }
    grid = (*chunks, parts, n_blocks)
    return of_pairs | call.launch(configs.BACKWARD_STATES, grid, inputs, outputs)
