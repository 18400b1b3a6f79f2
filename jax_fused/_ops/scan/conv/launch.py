"""Plans and launches the convolution's kernels for one shard. op.py has the shapes."""

import functools
from collections.abc import Collection

import jax

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import marks_of
from jax_fused._ops.scan.common.slots import live_slots
from jax_fused._ops.scan.conv import configs, neighbours
from jax_fused._ops.scan.conv.halo import halo
from jax_fused._ops.scan.conv.options import Options
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    segment_ids: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    x, width, marks = arrays["x"], len(arrays["weight"]), marks_of(segment_ids, options.time)
    (batch, length, channels), config = x.shape, configs.FORWARD.config(backend, x.shape)
    state = jax.ShapeDtypeStruct((batch, width - 1, channels), x.dtype)
    inputs = {
        **arrays,
        "initial_state": halo(options.time, marks, width, x, arrays.get("initial_state")),
        "earlier": None if marks is None else neighbours.earlier(marks, width),
    }
    outputs = {"y": like(x), "final_state": state if "final_state" in wanted else None}
    grid = (batch, cdiv(length, config.block_t), cdiv(channels, config.block_d))
    results = launch(
        configs.FORWARD, backend, config, grid, inputs, outputs, has_silu=options.has_silu
    )
    return {name: x if name == "y" else options.time.only_on(-1, x) for name, x in results.items()}


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    segment_ids: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    time, marks = options.time, marks_of(segment_ids, options.time)
    if time.count == 1:
        return _gradients(backend, options, marks, arrays)
    from_inputs = functools.partial(halo, time, marks, len(arrays["weight"]))
    first, pull_back = jax.vjp(from_inputs, arrays["x"], arrays.get("initial_state"))
    assert first is not None
    arrays["initial_state"] = first
    if "d_final_state" in arrays:
        arrays["d_final_state"] = time.only_on(-1, arrays["d_final_state"])
    gradients = _gradients(backend, options, marks, arrays)
    d_x, d_initial_state = pull_back(gradients["d_initial_state"])
    return gradients | {"d_x": gradients["d_x"] + d_x, "d_initial_state": d_initial_state}


def _gradients(
    backend: Backend, options: Options, marks: jax.Array | None, arrays: Arrays
) -> Arrays:
    x, width = arrays["x"], len(arrays["weight"])
    (batch, length, channels), config = x.shape, configs.BACKWARD_WEIGHTS.config(backend, x.shape)
    d_final_state, slices = arrays.pop("d_final_state", None), cdiv(length, config.slice_len)
    # Programs write their parts of a sum side by side. Atomics would vary the bits between runs.
    parts = {
        f"d_{name}": float32(batch * slices, *arrays[name].shape)
        for name in ("weight", "bias")
        if name in arrays
    }
    inputs = {**arrays, "earlier": None if marks is None else neighbours.earlier(marks, width)}
    outputs = {"d_linear": like(x) if options.has_silu else None, **parts}
    grid = (batch, slices, cdiv(channels, config.block_d))
    results = launch(configs.BACKWARD_WEIGHTS, backend, config, grid, inputs, outputs)

    config = configs.BACKWARD_INPUTS.config(backend, x.shape)
    slots = length + (width - 1) * ("initial_state" in arrays)
    inputs = {
        "weight": arrays["weight"],
        "later": None if marks is None else neighbours.later(marks, width),
        "d_linear": results.get("d_linear", arrays["d_y"]),
        "d_final_state": d_final_state,
    }
    outputs = {"d_x": like(x), "d_initial_state": like(arrays.get("initial_state"))}
    grid = (batch, cdiv(slots, config.block_t), cdiv(channels, config.block_d))
    of_inputs = launch(configs.BACKWARD_INPUTS, backend, config, grid, inputs, outputs)
    return of_inputs | {name: results[name].sum(0) for name in parts}


def step(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    x, config = arrays["x"], configs.STEP.config(backend, arrays["x"].shape)
    grid = (len(x), cdiv(x.shape[1], config.block_d))
    outputs = {"y": like(x), "new_state": like(arrays["state"])}
    kernel = configs.POOLED_STEP if "state_indices" in arrays else configs.STEP
    if "state_indices" in arrays:
        arrays["slots"] = live_slots(arrays.pop("state_indices"), arrays["state"])
    return launch(kernel, backend, config, grid, arrays, outputs, has_silu=options.has_silu)
