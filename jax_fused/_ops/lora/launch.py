"""Plans the adapters' launches for one shard. rule.py has the shapes."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora import choice, reference
from jax_fused._ops.lora import tiles as tables
from jax_fused._ops.lora.launch_few_rows import multiply_few
from jax_fused._ops.lora.launch_matmul import can_project, multiply
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import for_rows, problem_for, size_of, with_rows
from jax_fused._ops.lora.quantized import QuantizedWeight
from jax_fused._ops.lora.rule import BASE, EPILOGUE, NOISE
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if "y" not in wanted:  # The epilogue waits for a sum across shards.
        plain = {name: x for name, x in arrays.items() if name not in EPILOGUE}
        options, wanted = dataclasses.replace(options, activation=None), {"y", *wanted} - {"total"}
        results = forward(backend, options, wanted, **plain)
        return results | {"total": results["y"]}
    size = size_of(options, arrays)
    if not choice.runs_matmul(backend, size, "x_int8" in arrays):
        return reference.forward(dataclasses.replace(options, rounds_products=True), **arrays)
    leading, arrays = arrays["x"].shape[:-1], with_rows(arrays)
    if tables.has_few_rows(size):
        results = multiply_few(backend, options, wanted, arrays, size)
    else:
        if choice.widens_base(backend, arrays):
            arrays = _with_wide_base(arrays)
        if size.rank and not can_project(backend, options, arrays):
            arrays["hidden"] = _project(backend, options, arrays)
        results = {name: x for name, x in arrays.items() if name == "hidden"}
        results |= multiply(backend, options, arrays, saves_total="total" in wanted)
    return {name: x.reshape(*leading, x.shape[1]) for name, x in results.items()}


def _with_wide_base(arrays: Arrays) -> Arrays:
    # Tied to x, or XLA would write out every layer's base at once, and keep it for both passes.
    x, base = jax.lax.optimization_barrier((arrays["x"], [arrays.get(name) for name in BASE]))
    others = {name: array for name, array in arrays.items() if name not in BASE}
    return others | {"x": x, "w": QuantizedWeight(*base).dequantize(x.dtype)}


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    matmul = functools.partial(forward, backend, wanted=["y", *["hidden"] * ("a" in arrays)])
    return reference.transposing(matmul, options, **arrays)


def dropped_gradient(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    arrays, options = with_rows(arrays), dataclasses.replace(options, scale=1.0, transposed=True)
    options = for_rows(options, arrays["x"])
    return {"d_a": _dropped(backend, options, arrays, arrays["d_projection"], jnp.float32)}


def _project(backend: Backend, options: Options, arrays: Arrays) -> jax.Array:
    if options.dropout_rate and not options.transposed:
        dtype = arrays["x"].dtype
        return _dropped(backend, options, arrays, arrays["a"].astype(dtype), dtype)
    return reference.project(options, arrays)


def _dropped(
    backend: Backend, options: Options, arrays: Arrays, thin: jax.Array, dtype: Any
) -> jax.Array:
    x, (length, rank) = arrays["x"], thin.shape
    rows = x.shape[1 if options.transposed else 0]
    tiles = tables.dropped_tiles(backend.target, x.dtype, rows, length, rank)
    shape = (cdiv(length, tiles.span), rows, rank)
    parts = launch(
        "jax_fused._ops.lora.kernels.dropped:lora_matmul_dropped",
        backend,
        grid=(shape[0], cdiv(rows, tiles.rows), cdiv(rank, tiles.columns)),
        inputs={"x": x, "thin": thin} | {name: arrays[name] for name in NOISE},
        outputs={"parts": jax.ShapeDtypeStruct(shape, dtype if shape[0] == 1 else jnp.float32)},
        constants={"problem": problem_for(backend, options, x.dtype), "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )["parts"]
    return parts.sum(0).astype(dtype)
