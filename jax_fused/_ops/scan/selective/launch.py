"""Plans and launches the scan kernels for one shard. op.py has the shapes."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import marks_of, without_padding
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import inner_dtype, with_length
from jax_fused._ops.scan.common.slots import Documents, launch_in_pool
from jax_fused._ops.scan.common.time_slices import entering_states
from jax_fused._ops.scan.selective import configs
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    initial_state: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    arrays = _marked(options, **arrays)
    batch, length, groups, channels = arrays["x"].shape
    state = arrays["A"].shape
    config = configs.FORWARD.config(backend, arrays["x"].shape, state[-1])
    entering = _entering(backend, options, arrays, initial_state, config.slice_len, reverse=False)
    checkpoints = float32(batch, cdiv(length, configs.CHUNK), groups, state[-1], channels)
    ungated = jax.ShapeDtypeStruct(arrays["x"].shape, inner_dtype(arrays["x"]))
    results = launch(
        configs.FORWARD,
        backend,
        config,
        (batch, cdiv(length, config.slice_len), groups, cdiv(channels, config.block_d)),
        {**arrays, "entering": entering},
        {
            "y": like(arrays["x"]),
            "final_state": float32(batch, *state),
            "checkpoints": checkpoints if "checkpoints" in wanted else None,
            "ungated": ungated if "ungated" in wanted else None,
        },
        softplus=options.dt_softplus,
    )
    return results | {"final_state": options.time.only_on(-1, results["final_state"])}


def in_pool(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    x, documents = arrays["x"], Documents.of(arrays, configs.CHUNK)
    config = configs.FORWARD.config(backend, x.shape, arrays["A"].shape[-1])
    inputs = {k: v for k, v in arrays.items() if k not in ("segment_ids", "state_indices")}
    inputs |= {name: documents.in_one_row(arrays[name]) for name in "BC"} | documents.for_kernel(1)
    grid = (x.shape[2], cdiv(x.shape[3], config.block_d))
    return launch_in_pool(
        configs.FORWARD, backend, config, grid, inputs, like(x), softplus=options.dt_softplus
    )


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    d_final_state: jax.Array,
    initial_state: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    del initial_state  # It is the first checkpoint.
    arrays = _marked(options, **arrays)
    batch, length, groups, channels = arrays["x"].shape
    config = configs.BACKWARD.config(backend, arrays["x"].shape, arrays["A"].shape[-1])
    slices, blocks = cdiv(length, config.slice_len), cdiv(channels, config.block_d)
    d_entering = _entering(backend, options, arrays, d_final_state, config.slice_len, reverse=True)
    arrays |= {"A": arrays["A"].mT, "d_entering": d_entering.mT}
    arrays["BC"] = _side_by_side(arrays.pop("B"), arrays.pop("C"))
    # Programs write their parts of a sum side by side. Atomics would vary the bits between runs.
    counts = dict.fromkeys(["A", "D", "dt_bias"], batch * slices) | {"BC": blocks}
    parts = {
        f"d_{name}": float32(count, *arrays[name].shape) if name in arrays else None
        for name, count in counts.items()
    }
    outputs = {f"d_{name}": like(arrays.get(name)) for name in ("x", "dt", "z")}
    outputs |= {"d_state": like(arrays["d_entering"]), **parts}
    grid, kernel = (batch, slices, groups, blocks), configs.BACKWARD
    constants = {"softplus": options.dt_softplus, "has_ptx": backend.is_nvidia}
    results = launch(kernel, backend, config, grid, arrays, outputs, None, **constants)
    gradients = {name: x.sum(0) if name in parts else x for name, x in results.items()}
    d_initial_state = options.time.only_on(0, gradients["d_state"][:, 0].mT)
    gradients |= {"d_A": gradients["d_A"].mT, "d_initial_state": d_initial_state}
    return gradients | _apart(gradients["d_BC"], length)


def _side_by_side(B: jax.Array, C: jax.Array) -> jax.Array:
    """From two of [b, t, g, n] to [b, chunks, g, n, 2 * CHUNK]: a row for one warp to read."""
    batch, length, *others = B.shape
    chunks = cdiv(length, configs.CHUNK)
    by_chunk = [
        with_length(x, chunks * configs.CHUNK, 1).reshape(batch, chunks, configs.CHUNK, *others)
        for x in (B, C)
    ]
    return jnp.moveaxis(jnp.concatenate(by_chunk, 2), 2, -1)


def _apart(d_BC: jax.Array, length: int) -> Arrays:
    # XLA's sum is several times slower where it is fused with the transposition.
    halves = jnp.split(jnp.moveaxis(jax.lax.optimization_barrier(d_BC), -1, 2), 2, 2)
    d_B, d_C = (with_length(jax.lax.collapse(x, 1, 3), length, 1) for x in halves)
    return {"d_B": d_B, "d_C": d_C}


def _marked(options: Options, segment_ids: jax.Array | None = None, **arrays: jax.Array) -> Arrays:
    """B and C lose their padding here, once, and not in every program."""
    if (marks := marks_of(segment_ids, options.time)) is None:
        return arrays
    return arrays | {"marks": marks} | {name: without_padding(arrays[name], marks) for name in "BC"}


def _entering(
    backend: Backend,
    options: Options,
    arrays: Arrays,
    first: jax.Array | None,
    slice_len: int,
    *,
    reverse: bool,
) -> jax.Array:
    batch, length, groups, channels = arrays["x"].shape
    slices, state = cdiv(length, slice_len), arrays["A"].shape

    def summarise(count: int) -> Arrays:
        config = configs.SUMMARY.config(backend, arrays["x"].shape, state[-1])
        inputs = {name: arrays.get(name) for name in ("x", "dt", "A", "B", "dt_bias", "marks")}
        if reverse:
            inputs |= {"x": arrays["d_y"], "B": arrays["C"], "z": arrays.get("z")}
        return launch(
            configs.SUMMARY,
            backend,
            dataclasses.replace(config, slice_len=slice_len),
            (batch, count, groups, cdiv(channels, config.block_d)),
            inputs,
            dict.fromkeys(["sums", "slice_decays"], float32(batch, count, *state)),
            softplus=options.dt_softplus,
            reverse=reverse,
        )

    shape = (batch, slices, *state)
    return entering_states(backend, options.time, first, shape, summarise, reverse=reverse)
