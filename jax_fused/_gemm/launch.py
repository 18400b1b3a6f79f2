"""Plans and launches the GEMM for one shard. rule.py has the shapes."""

import dataclasses
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor, run_time
from jax_fused._gemm import choice, configs, reference
from jax_fused._gemm.epilogues import BiasActivation, Epilogue
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import (
    Problem,
    Size,
    base_inputs,
    for_rows,
    problem_for,
    size_of,
    with_rows,
)
from jax_fused._gemm.rule import EPILOGUE, NOISE
from jax_fused._gemm.widening import with_wide_base
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import TMA_MULTIPLE

Projection = Callable[[Options, Arrays], jax.Array]  # Computes `hidden`.


def matmul(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    arrays: Arrays,
    project: Projection = reference.project,
) -> Arrays:
    """What `reference.forward` computes, by `gemm` unless the default leaves it to XLA."""
    arrays = with_readable_base(backend, options, arrays)
    if not choice.runs_matmul(backend, options, arrays):
        return reference.forward(dataclasses.replace(options, rounds_products=True), **arrays)
    leading, arrays = arrays["x"].shape[:-1], with_rows(backend, arrays)
    epilogue = BiasActivation(activation=options.activation)
    epilogue_args = {name: arrays[name] for name in EPILOGUE if name in arrays}
    results = gemm(backend, options, wanted, arrays, epilogue, epilogue_args, project)
    return {name: x.reshape(*leading, x.shape[1]) for name, x in results.items()}


def with_readable_base(backend: Backend, options: Options, arrays: Arrays) -> Arrays:
    """Only the split-K kernel reads a block-scaled w. For any other, it is written out."""
    size = size_of(options, arrays)
    if size.group_size:
        is_few = configs.SPLIT_K.supports(backend, size) and size.rank <= choice.FEW_ROWS_RANK
        widens = not (is_few and configs.reads_words(options, size, arrays))
    else:
        widens = choice.widens_base(backend, size, arrays)
    return with_wide_base(backend, options, arrays) if widens else arrays


def gemm(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    arrays: Arrays,
    epilogue: Epilogue,
    epilogue_args: Arrays,
    project: Projection = reference.project,
) -> Arrays:
    """`y = epilogue(x @ w + hidden @ b)` for a matrix x, and `hidden` and `total` if `wanted`.

    `project` is called where no GEMM kernel computes `hidden` itself.
    """
    arrays = with_readable_base(backend, options, arrays)
    size = size_of(options, arrays)
    if configs.SPLIT_K.supports(backend, size):
        return _split_k(backend, options, wanted, arrays, epilogue, epilogue_args)
    on_sm90 = configs.SM90.supports(backend, arrays["w"])
    results = {}
    if size.rank and not (on_sm90 and _sm90_projects(backend, options, size)):
        results["hidden"] = project(options, arrays)
    inputs = epilogue_args | _update_inputs(options, arrays | results)
    y = jax.ShapeDtypeStruct((size.rows, size.outputs), arrays["x"].dtype)
    outputs = {"y": y, "total": y if "total" in wanted else None}
    run = _sm90 if on_sm90 else _portable
    return results | run(backend, options, arrays, inputs, outputs, epilogue)


def added_to(backend: Backend, options: Options, arrays: Arrays, addend: jax.Array) -> jax.Array:
    """`addend + x @ w`, on Hopper. The addend is read while the tensor cores work."""
    outputs = {"y": like(addend)}
    return _sm90(backend, options, arrays, {"addend": addend}, outputs, BiasActivation())["y"]


def _sm90_projects(backend: Backend, options: Options, size: Size) -> bool:
    return not options.dropout_rate and configs.SM90.config(backend, size).projector_ctas > 0


def _update_inputs(options: Options, arrays: Arrays) -> Arrays:
    """Only a backward pass masks the update itself."""
    inputs = _among(arrays, *NOISE) if options.transposed else {}
    if "b" in arrays:
        inputs["b"] = pad_rank(arrays["b"].astype(arrays["x"].dtype), int(options.transposed))
    if "hidden" in arrays:
        inputs["hidden"] = pad_rank(arrays["hidden"], 1)
    return inputs


def _among(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def pad_rank(array: jax.Array, axis: int) -> jax.Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % TMA_MULTIPLE)
    return jnp.pad(array, padding)


def for_tiles(problem: Problem, size: Size, config: configs.GemmConfig) -> Problem:
    height = cdiv(size.rows, config.block_m) % config.group_m or config.group_m
    return dataclasses.replace(problem, last_group=Divisor.at_run_time(height))


def _portable(
    backend: Backend,
    options: Options,
    arrays: Arrays,
    inputs: dict,
    outputs: dict,
    epilogue: Epilogue,
) -> Arrays:
    size, kernel = size_of(options, arrays), configs.PORTABLE
    config = kernel.config(backend, size, "scales" in arrays or "token_noise" in inputs)
    problem = problem_for(backend, options, arrays["x"].dtype, arrays)
    problem = for_tiles(problem, size, config)
    grid, inputs = (config.tile_count(size),), base_inputs(arrays) | inputs
    return launch(
        kernel, backend, config, grid, inputs, outputs, epilogue=epilogue, problem=problem
    )


def _sm90(
    backend: Backend,
    options: Options,
    arrays: Arrays,
    inputs: dict,
    outputs: dict,
    epilogue: Epilogue,
) -> Arrays:
    size, dtype = size_of(options, arrays), arrays["x"].dtype
    config, inputs = configs.SM90.config(backend, size), _among(arrays, "x", "w") | inputs
    projects = bool(size.rank) and "hidden" not in inputs
    projectors, flags = config.projector_ctas * projects, 0
    if projects:
        inputs["a"] = pad_rank(arrays["a"].astype(dtype), 0 if options.transposed else 1)
        rank = cdiv(size.rank, TMA_MULTIPLE) * TMA_MULTIPLE
        outputs["hidden"] = jax.ShapeDtypeStruct((size.rows, rank), dtype)
        flags = cdiv(size.rows, config.block_m) + 1 + projectors
    elif 0 < size.rank <= config.block_k and not options.dropout_rate:
        inputs["a"] = inputs["w"]  # It is never read, but other row counts share the binary.
    if "a" in inputs:
        outputs["ready"] = jax.ShapeDtypeStruct((flags,), jnp.int32)
        projectors = run_time(projectors)
    config = dataclasses.replace(config, projector_ctas=projectors)
    problem = dataclasses.replace(problem_for(backend, options, dtype), adds="addend" in inputs)
    results = launch(
        configs.SM90,
        backend,
        config,
        (config.tile_count(size) + config.projector_ctas,),
        inputs,
        outputs,
        epilogue=dataclasses.replace(epilogue, approximate=True),
        problem=for_tiles(problem, size, config),
    )
    results.pop("ready", None)
    if projects:
        results["hidden"] = results["hidden"][:, : size.rank]
    return results


def _split_k(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    arrays: Arrays,
    epilogue: Epilogue,
    epilogue_args: Arrays,
) -> Arrays:
    x, size, options = arrays["x"], size_of(options, arrays), for_rows(options, arrays["x"])
    problem = problem_for(backend, options, x.dtype, arrays)
    constants: dict = {"epilogue": epilogue, "problem": problem}
    shared, noise = _among(arrays, "b") | epilogue_args, _among(arrays, *NOISE)

    config = configs.SPLIT_K.config(backend, size, options)
    splits, is_int8 = cdiv(size.inputs, config.k_per_split), "x_int8" in arrays
    column_tiles = cdiv(size.outputs, config.block_n) + cdiv(size.rank, config.block_r)
    grid: tuple[int, ...] = (splits, column_tiles, cdiv(size.rows, config.block_m))
    inputs: dict = base_inputs(arrays) | {"unrounded": x if is_int8 else None} | _among(arrays, "a")
    inputs |= shared | ({} if options.transposed else noise)
    acc_dtype = jnp.int32 if is_int8 else jnp.float32
    outputs = {
        "base_parts": jax.ShapeDtypeStruct((size.rows, splits, size.outputs), acc_dtype),
        "hidden_parts": float32(size.rows, splits, size.rank) if size.rank else None,
    }
    parts = launch(configs.SPLIT_K, backend, config, grid, inputs, outputs, **constants)

    reduce = configs.REDUCE.config(backend, size)
    grid = (cdiv(size.outputs, reduce.block_n), cdiv(size.rows, reduce.block_m))
    inputs = {**_among(arrays, "scales", "token_scales"), **parts, **shared}
    inputs |= noise if options.transposed else {}
    widths = {"y": size.outputs, "hidden": size.rank, "total": size.outputs}
    outputs = {
        name: jax.ShapeDtypeStruct((size.rows, width), x.dtype)
        for name, width in widths.items()
        if name in wanted
    }
    return launch(configs.REDUCE, backend, reduce, grid, inputs, outputs, **constants)
