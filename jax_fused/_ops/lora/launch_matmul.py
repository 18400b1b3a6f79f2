"""Launches the matmul for many rows, on a matrix x. It returns y, and what else it wrote."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import Box, cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora import tiles as tables
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Size, base_inputs, problem_for, size_of
from jax_fused._ops.lora.rule import EPILOGUE, NOISE
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import TMA_MULTIPLE


def _fits_hopper(backend: Backend, arrays: Arrays) -> bool:
    return backend.fits_hopper(arrays["w"].dtype, *arrays["w"].shape)


def can_project(backend: Backend, options: Options, arrays: Arrays) -> bool:
    """Whether `multiply` should compute `hidden` too. Otherwise it must be among the arrays."""
    if options.dropout_rate or not _fits_hopper(backend, arrays):
        return False
    return tables.hopper_tiles(size_of(options, arrays)).projectors > 0


def multiply(backend: Backend, options: Options, arrays: Arrays, saves_total: bool) -> Arrays:
    size, dtype = size_of(options, arrays), arrays["x"].dtype
    inputs = {name: arrays.get(name) for name in ("x", "w", "hidden", "b", *EPILOGUE)}
    inputs |= {name: arrays.get(name) if options.transposed else None for name in NOISE}
    if "b" in arrays:
        inputs["b"] = _pad_rank(arrays["b"].astype(dtype), 1 if options.transposed else 0)
    if "hidden" in arrays:
        inputs["hidden"] = _pad_rank(arrays["hidden"], 1)
    if "hidden" in arrays or not size.rank:
        options = dataclasses.replace(options, scale=1.0)  # Other scales can share the binary.
    y = jax.ShapeDtypeStruct((size.rows, size.outputs), dtype)
    outputs = {"y": y, "total": y if saves_total else None}
    if _fits_hopper(backend, arrays):
        return _on_hopper(backend, options, arrays, size, inputs, outputs)
    is_crowded = "scales" in arrays or inputs["token_noise"] is not None
    tiles = tables.portable_tiles(backend.target, dtype, is_crowded)
    return launch(
        "jax_fused._ops.lora.kernels.matmul:lora_matmul",
        backend,
        grid=(tiles.count(size),),
        inputs=inputs | base_inputs(arrays),
        outputs=outputs,
        constants={"problem": problem_for(backend, options, dtype), "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )


def _on_hopper(
    backend: Backend, options: Options, arrays: Arrays, size: Size, inputs: dict, outputs: dict
) -> Arrays:
    dtype, tiles = arrays["x"].dtype, tables.hopper_tiles(size)
    if size.rank and "hidden" not in arrays:
        del inputs["hidden"]
        inputs["a"] = _pad_rank(arrays["a"].astype(dtype), 0 if options.transposed else 1)
        rank = cdiv(size.rank, TMA_MULTIPLE) * TMA_MULTIPLE
        outputs["hidden"] = jax.ShapeDtypeStruct((size.rows, rank), dtype)
        outputs["ready"] = jax.ShapeDtypeStruct((cdiv(size.rows, tiles.rows) + 1,), jnp.int32)
    else:
        inputs["a"], outputs["ready"] = None, None
        tiles = dataclasses.replace(tiles, projectors=0)
    problem = dataclasses.replace(problem_for(backend, options, dtype), has_rough_tanh=True)
    results = launch(
        "jax_fused._ops.lora.kernels.hopper_matmul:lora_matmul_hopper",
        backend,
        grid=(tiles.count(size) + tiles.projectors,),
        inputs=inputs,
        outputs=outputs,
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        boxes=_boxes(tiles, options.transposed),
        persistent=True,
        zeroed=["ready"],
    )
    if results.pop("ready", None) is not None:
        results["hidden"] = results["hidden"][:, : size.rank]
    return results


def _pad_rank(array: jax.Array, axis: int) -> jax.Array:
    padding = [(0, 0), (0, 0)]
    padding[axis] = (0, -array.shape[axis] % TMA_MULTIPLE)
    return jnp.pad(array, padding)


def _boxes(tiles: tables.Tiles, transposed: bool) -> dict[str, Box]:
    left, square = Box(tiles.rows, tiles.depth), Box(tiles.depth, tiles.depth)
    right = Box(tiles.columns, tiles.depth) if transposed else Box(tiles.depth, tiles.columns)
    y = Box(tiles.rows, tiles.columns // tiles.output_parts)
    return {"x": left, "hidden": left, "w": right, "a": square, "b": right, "y": y, "total": y}
