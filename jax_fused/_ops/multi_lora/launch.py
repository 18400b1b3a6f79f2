"""Plans one shard's launches for a LoRA per token. op.py has the shapes."""

import dataclasses
import functools
from collections.abc import Collection

import jax

from jax_fused._gemm import choice
from jax_fused._gemm.launch import added_to, matmul, with_readable_base
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import Size, base_inputs, for_rows, problem_for, size_of, with_rows
from jax_fused._gemm.reference import transposing
from jax_fused._gemm.routing import route
from jax_fused._gemm.rule import BASE
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.multi_lora import configs, reference
from jax_fused._runtime.settings import Backend

# Each weight's gradient is a product of a wide array and a thin one, and may be its transpose.
_PRODUCTS = {"a": ("x", "d_projection", True), "b": ("d_total", "hidden", False)}
_OF_UPDATE = ("b", "adapter_scales", "bias")


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    leading, arrays = arrays["x"].shape[:-1], with_rows(backend, arrays)
    arrays = with_readable_base(backend, options, arrays)
    size = size_of(options, arrays)
    outputs = {
        "y": jax.ShapeDtypeStruct((size.rows, size.outputs), arrays["x"].dtype),
        "hidden": float32(size.rows, size.rank) if "hidden" in wanted else None,
    }
    is_few = configs.SPLIT_K.supports(backend, size)
    is_few = is_few and choice.runs_matmul(backend, options, arrays)
    results = (_few_tokens if is_few else _many_tokens)(backend, options, arrays, size, outputs)
    return {name: x.reshape(*leading, x.shape[1]) for name, x in results.items()}


def _few_tokens(
    backend: Backend, options: Options, arrays: Arrays, size: Size, outputs: dict
) -> Arrays:
    options = for_rows(options, arrays["x"])
    problem = problem_for(backend, options, arrays["x"].dtype, arrays)
    config = configs.SPLIT_K.config(backend, size, options)
    splits = cdiv(size.inputs, config.k_per_split)
    parts = launch(
        configs.SPLIT_K,
        backend,
        config,
        (config.tile_count(size) + size.rows * cdiv(size.rank, config.block_r), splits),
        base_inputs(arrays) | {name: arrays[name] for name in ("adapter_ids", "a")},
        {
            "base_parts": float32(size.rows, splits, size.outputs),
            "hidden_parts": float32(size.rows, splits, size.rank),
        },
        row_tiles=cdiv(size.rows, config.block_m),
        problem=problem,
    )
    reduce = configs.REDUCE.config(backend, size)
    grid = (cdiv(size.outputs, reduce.block_n), size.rows)
    inputs = {name: arrays.get(name) for name in ("scales", "adapter_ids", *_OF_UPDATE)} | parts
    return launch(configs.REDUCE, backend, reduce, grid, inputs, outputs, problem=problem)


def _many_tokens(
    backend: Backend, options: Options, arrays: Arrays, size: Size, outputs: dict
) -> Arrays:
    """The base is an ordinary matmul, and the update runs on tokens that are sorted by adapter."""
    x, base, of_base = arrays["x"], None, {k: arrays[k] for k in ("x", *BASE) if k in arrays}
    if not (adds_base := choice.adds_to_update(backend, size, arrays["w"])):
        # The base goes first, which leaves x in L2 and hides the last layer's writes.
        x, base = jax.lax.optimization_barrier((x, matmul(backend, options, ["y"], of_base)["y"]))
    problem = problem_for(backend, for_rows(options, x), x.dtype)
    routed = route(backend, arrays["adapter_ids"], len(arrays["a"]))
    del routed["extents"]
    slots, rows = len(routed["slot_groups"]), len(routed["tokens"])

    shrink = configs.SHRINK.config(backend, size, slots, rows // slots)
    splits = cdiv(size.inputs, shrink.k_per_split)
    parts = launch(
        configs.SHRINK,
        backend,
        shrink,
        (slots, splits, cdiv(size.rank, shrink.block_r)),
        routed | {"x": x, "a": arrays["a"]},
        {"parts": float32(slots, splits, rows // slots, size.rank)},
        problem=problem,
    )
    expand = configs.EXPAND.config(backend, size, rows // slots)
    grid = (slots, cdiv(size.outputs, expand.block_n))
    inputs = routed | parts | {"base": base} | {name: arrays.get(name) for name in _OF_UPDATE}
    results = launch(configs.EXPAND, backend, expand, grid, inputs, outputs, problem=problem)
    return results | ({"y": added_to(backend, options, of_base, results["y"])} if adds_base else {})


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    run = functools.partial(forward, backend, wanted=["y", "hidden"])
    return transposing(run, options, **arrays)


def adapter_gradients(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    arrays, kernel = with_rows(backend, arrays), configs.GRADIENT
    x, (adapters, _, rank) = arrays["x"], arrays["a"].shape
    arrays |= route(backend, arrays["adapter_ids"], adapters)
    config = kernel.config(backend, adapters, rank, x.dtype.itemsize)
    shared = {name: arrays.get(name) for name in ("tokens", "extents", "adapter_scales")}

    def gradient(name: str) -> jax.Array:
        wide, thin, transposed = _PRODUCTS[name]
        own = for_rows(dataclasses.replace(options, transposed=transposed), x)
        grid = (adapters, cdiv(arrays[wide].shape[1], config.block_n), cdiv(rank, config.block_m))
        inputs = shared | {"wide": arrays[wide], "thin": arrays[thin]}
        outputs, problem = {"d_weight": like(arrays[name])}, problem_for(backend, own, x.dtype)
        return launch(kernel, backend, config, grid, inputs, outputs, problem=problem)["d_weight"]

    of_weights = {f"d_{name}": gradient(name) for name in _PRODUCTS if f"d_{name}" in wanted}
    return of_weights | reference.scale_gradient(arrays)
