"""Writes a quantised base out in x's dtype, where a GEMM would otherwise decode it many times."""

import math

import jax

from jax_fused._gemm import configs
from jax_fused._gemm.formats import as_stored, is_block_scaled, shape_of
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import problem_for, size_of_group
from jax_fused._gemm.rule import BASE
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend


def with_wide_base(backend: Backend, options: Options, arrays: Arrays, beside: str = "x") -> Arrays:
    """The same arrays, with a plain w in the dtype of the one that it is needed `beside`."""
    base = {name: arrays[name] for name in BASE if name in arrays}
    others = {name: array for name, array in arrays.items() if name not in BASE}
    # Tied to it, or XLA would write out every layer's base at once, and keep it for both passes.
    x, base = jax.lax.optimization_barrier((arrays[beside], base))
    if not is_block_scaled(base):
        base["scales"] = base["scales"][..., None, :]
    *stack, inputs, outputs = shape_of(base)
    count, config = math.prod(stack), configs.DEQUANTIZE.config(backend, size_of_group(base))
    stored = base | {"w": as_stored(base["w"])}
    wide = launch(
        configs.DEQUANTIZE,
        backend,
        config,
        (count, cdiv(inputs, config.block_k), cdiv(outputs, config.block_n)),
        {name: array.reshape(count, *array.shape[len(stack) :]) for name, array in stored.items()},
        {"wide": jax.ShapeDtypeStruct((count, inputs, outputs), x.dtype)},
        problem=problem_for(backend, options, x.dtype, base),
    )["wide"]
    return others | {beside: x, "w": wide.reshape(*stack, inputs, outputs)}
