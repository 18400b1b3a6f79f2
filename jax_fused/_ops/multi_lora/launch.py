"""Plans one shard's launches for a LoRA per token. op.py has the shapes.

For many tokens the base is an ordinary matmul, and kernels/route.py says how the update finds each
adapter's tokens.
"""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora import choice
from jax_fused._ops.lora import launch as single
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Problem, Size, for_rows, problem_for, size_of, with_rows
from jax_fused._ops.lora.reference import transposing
from jax_fused._ops.lora.rule import BASE
from jax_fused._ops.lora.tiles import has_few_rows
from jax_fused._ops.multi_lora import reference
from jax_fused._ops.multi_lora import tiles as tables
from jax_fused._ops.multi_lora.launch_few_tokens import multiply_few
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.multi_lora.kernels"
_REGISTERS = 168  # To save some, the assembler would make one load wait for another.
# Each weight's gradient is a product of a wide array and a thin one, and is this way round or not.
_PRODUCTS = {"a": ("x", "d_projection", True), "b": ("d_total", "hidden", False)}


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    leading, arrays = arrays["x"].shape[:-1], with_rows(arrays)
    size = size_of(options, arrays)
    is_few = has_few_rows(size) and choice.runs_matmul(backend, size, has_int8_x=False)
    results = (multiply_few if is_few else _multiply_many)(backend, options, wanted, arrays, size)
    return {name: x.reshape(*leading, x.shape[1]) for name, x in results.items()}


def _multiply_many(
    backend: Backend, options: Options, wanted: Collection[str], arrays: Arrays, size: Size
) -> Arrays:
    # The base goes first, which leaves x in L2 and hides the last layer's writes.
    x, base = jax.lax.optimization_barrier((arrays["x"], _base(backend, options, arrays, size)))
    problem = _problem(backend, options, arrays)
    slots, route = _route(backend, arrays)
    parts = _shrink(backend, problem, size, route, arrays | slots | {"x": x})
    tiles = tables.expand_tiles(size, route)
    inputs = {name: (arrays | slots).get(name) for name in ("tokens", "adapters", "b", "bias")}
    return launch(
        f"{_KERNELS}.update:multi_lora_expand",
        backend,
        grid=(route.slots, cdiv(size.outputs, tiles.columns)),
        inputs=inputs | parts | {"base": base, "adapter_scales": arrays.get("adapter_scales")},
        outputs={
            "y": like(base),
            "hidden": float32(size.rows, size.rank) if "hidden" in wanted else None,
        },
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        registers=_REGISTERS,
        in_place={"y": "base"},
    )


def _base(backend: Backend, options: Options, arrays: Arrays, size: Size) -> jax.Array:
    if choice.wins_bare_matmul(backend, size, arrays["w"]):
        backend = dataclasses.replace(backend, may_use_xla=False)
    of_base = {name: arrays[name] for name in ("x", *BASE) if name in arrays}
    return single.forward(backend, dataclasses.replace(options, scale=1.0), ["y"], **of_base)["y"]


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    matmul = functools.partial(forward, backend, wanted=["y", "hidden"])
    return transposing(matmul, options, **arrays)


def adapter_gradients(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    arrays = with_rows(arrays)
    slots, _ = _route(backend, arrays)
    adapters, _, rank = arrays["a"].shape
    tiles = tables.gradient_tiles(backend.target, adapters, rank, arrays["x"].dtype.itemsize)
    shared = {name: (arrays | slots).get(name) for name in ("tokens", "extents", "adapter_scales")}

    def gradient(name: str) -> jax.Array:
        wide, thin, transposed = _PRODUCTS[name]
        problem = _problem(backend, dataclasses.replace(options, transposed=transposed), arrays)
        return launch(
            f"{_KERNELS}.gradient:multi_lora_gradient",
            backend,
            grid=(adapters, cdiv(arrays[wide].shape[1], tiles.columns), cdiv(rank, tiles.rows)),
            inputs=shared | {"wide": arrays[wide], "thin": arrays[thin]},
            outputs={"sums": like(arrays[name])},
            constants={"problem": problem, "tiles": tiles},
            warps=tiles.warps,
            stages=tiles.stages,
        )["sums"]

    of_weights = {f"d_{name}": gradient(name) for name in _PRODUCTS if f"d_{name}" in wanted}
    return of_weights | reference.scale_gradient(arrays)


def _problem(backend: Backend, options: Options, arrays: Arrays) -> Problem:
    return problem_for(backend, for_rows(options, arrays["x"]), arrays["x"].dtype)


def _route(backend: Backend, arrays: Arrays) -> tuple[Arrays, tables.RouteTiles]:
    ids, groups = arrays["adapter_ids"], len(arrays["a"]) + 1
    tiles = tables.route_tiles(len(ids), len(arrays["a"]))
    shapes = {
        "tokens": (tiles.slots * tiles.rows,),
        "adapters": (tiles.slots,),
        "extents": (groups, 2),
    }
    slots = launch(
        f"{_KERNELS}.route:multi_lora_route",
        backend,
        grid=(groups,),
        inputs={"adapter_ids": ids},
        outputs={name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()},
        constants={"tiles": tiles},
        warps=tiles.warps,
        registers=_REGISTERS,
    )
    return slots, tiles


def _shrink(
    backend: Backend, problem: Problem, size: Size, route: tables.RouteTiles, arrays: Arrays
) -> Arrays:
    tiles = tables.shrink_tiles(backend.target, size, route)
    spans = cdiv(size.inputs, tiles.span)
    return launch(
        f"{_KERNELS}.update:multi_lora_shrink",
        backend,
        grid=(route.slots, spans, cdiv(size.rank, tiles.rank)),
        inputs={name: arrays[name] for name in ("tokens", "adapters", "x", "a")},
        outputs={"parts": float32(spans, route.slots * route.rows, size.rank)},
        constants={"problem": dataclasses.replace(problem, scale=1.0), "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
        registers=_REGISTERS,
    )
