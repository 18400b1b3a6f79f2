"""Plans the adapters' launches for one shard. _gemm/rule.py has the shapes."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._gemm import choice
from jax_fused._gemm.formats import is_block_scaled
from jax_fused._gemm.launch import matmul
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import for_rows, problem_for, with_rows
from jax_fused._gemm.reference import project, transposing
from jax_fused._gemm.rule import EPILOGUE, NOISE
from jax_fused._gemm.widening import with_wide_base
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.dispatch import log_choice
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora import configs, reference
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if "y" not in wanted:  # The epilogue waits for a sum across shards.
        plain = {name: x for name, x in arrays.items() if name not in EPILOGUE}
        options, wanted = dataclasses.replace(options, activation=None), {"y", *wanted} - {"total"}
        results = forward(backend, options, wanted, **plain)
        return results | {"total": results["y"]}
    return matmul(backend, options, wanted, arrays, functools.partial(_project, backend))


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    run = functools.partial(forward, backend, wanted=["y", *["hidden"] * ("a" in arrays)])
    return transposing(run, options, **arrays)


def dropped_gradient(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    arrays = with_rows(backend, arrays)
    options = for_rows(dataclasses.replace(options, scale=1.0, transposed=True), arrays["x"])
    return {"d_a": _dropout_matmul(backend, options, arrays, arrays["d_projection"], jnp.float32)}


def _project(backend: Backend, options: Options, arrays: Arrays) -> jax.Array:
    if options.dropout_rate and not options.transposed:
        dtype = arrays["x"].dtype
        return _dropout_matmul(backend, options, arrays, arrays["a"].astype(dtype), dtype)
    return project(options, arrays)


def _dropout_matmul(
    backend: Backend, options: Options, arrays: Arrays, thin: jax.Array, dtype: Any
) -> jax.Array:
    x, (length, rank) = arrays["x"], thin.shape
    kernel = configs.DROPOUT_GRADIENT if options.transposed else configs.DROPOUT_MATMUL
    rows = x.shape[1 if options.transposed else 0]
    config = kernel.config(backend, x.dtype, rows, length, rank)
    splits = cdiv(length, config.k_per_split)
    grid = (splits, cdiv(rows, config.block_m), cdiv(rank, config.block_n))
    inputs = {"x": x, "thin": thin} | {name: arrays[name] for name in NOISE}
    parts = jax.ShapeDtypeStruct((splits, rows, rank), dtype if splits == 1 else jnp.float32)
    problem = problem_for(backend, options, x.dtype)
    results = launch(kernel, backend, config, grid, inputs, {"parts": parts}, problem=problem)
    return results["parts"].sum(0).astype(dtype)


def squared_norms(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if is_block_scaled(arrays):
        arrays = with_wide_base(backend, options, arrays, beside="a")
    if not _runs_norm(backend, arrays):
        return reference.squared_norms(options, **arrays)
    w, config = arrays["w"], configs.NORM.config(backend, arrays["w"])
    grid = (cdiv(w.shape[0], config.k_per_split), cdiv(w.shape[1], config.block_n))
    # The last product is in float32, and needs no more digits than w has.
    precision = jax.lax.Precision.DEFAULT if w.dtype.itemsize == 2 else jax.lax.Precision.HIGHEST
    problem = problem_for(backend, dataclasses.replace(options, precision=precision), "float32")
    outputs = {"parts": float32(grid[0], w.shape[1])}
    results = launch(configs.NORM, backend, config, grid, arrays, outputs, problem=problem)
    return {"squares": results["parts"].sum(0)}


def _runs_norm(backend: Backend, arrays: Arrays) -> bool:
    if not configs.NORM.supports(backend, arrays):
        log_choice("an adapter's norm", "xla", "it has no kernel for an 8-bit base or a large rank")
        return False
    is_fast = backend.fits_sm90(arrays["w"].dtype, arrays["w"].shape[1])
    return choice.runs_despite(backend, "norm", None if is_fast else "its kernel suits only Hopper")
