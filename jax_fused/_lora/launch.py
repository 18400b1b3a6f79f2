"""Plans and launches the LoRA kernels for one shard. op.py has the shapes."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._abi.settings import Backend
from jax_fused._abi.targets import TMA_MULTIPLE
from jax_fused._lora import reference
from jax_fused._lora import tiles as tables
from jax_fused._lora.options import Options
from jax_fused._op.rule import Arrays
from jax_fused._triton.arguments import Box, cdiv
from jax_fused._triton.launch import launch


@dataclasses.dataclass(frozen=True)
class Problem:
    """The constants that both LoRA kernels read."""

    transposed: bool
    tf32: bool


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    x: jax.Array,
    w: jax.Array,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
) -> Arrays:
    *leading, depth = x.shape
    rows, columns = math.prod(leading), w.shape[0 if options.transposed else 1]
    rank_axis = 1 if options.transposed else 0
    rank = b.shape[rank_axis]
    x = x.reshape(rows, depth)
    hidden = reference.project(options, x, a)
    inputs = {
        "x": x,
        "w": w,
        "hidden": _pad_rank(hidden, 1),
        "b": _pad_rank(b.astype(x.dtype), rank_axis),
        "bias": bias,
    }
    if is_hopper := backend.fits_hopper(w.dtype, *w.shape):
        kernel, tiles = "hopper_matmul:lora_matmul_hopper", tables.hopper_tiles(rows, columns)
    else:
        kernel, tiles = "matmul:lora_matmul", tables.portable_tiles(backend.target, x.dtype)
    problem = Problem(options.transposed, backend.uses_tf32(x.dtype, options.precision))
    y = launch(
        f"jax_fused._lora.kernels.{kernel}",
        backend,
        grid=(cdiv(rows, tiles.rows) * cdiv(columns, tiles.columns),),
        inputs=inputs,
        outputs={"y": jax.ShapeDtypeStruct((rows, columns), x.dtype)},
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
        boxes=_boxes(tiles, options.transposed) if is_hopper else None,
        persistent=is_hopper,
    )["y"]
    return {"y": y.reshape(*leading, columns), "hidden": hidden.reshape(*leading, rank)}


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    return reference.transposing(
        functools.partial(forward, backend, wanted=wanted), options, **arrays
    )


def _pad_rank(array: jax.Array, axis: int) -> jax.Array:
    padding = [(0, 0), (0, 0)]
    padding[axis] = (0, -array.shape[axis] % TMA_MULTIPLE)
    return jnp.pad(array, padding)


def _boxes(tiles: tables.Tiles, transposed: bool) -> dict[str, Box]:
    left = Box(tiles.rows, tiles.depth)
    right = Box(tiles.columns, tiles.depth) if transposed else Box(tiles.depth, tiles.columns)
    y = Box(tiles.rows, tiles.columns // tiles.output_parts)
    return {"x": left, "hidden": left, "w": right, "b": right, "y": y}
