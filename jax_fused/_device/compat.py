"""What device code needs that is private to Triton, or differs between its releases."""

import types
from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# 3.9 renamed these, and the old names raise there.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gl._core.builtin
def tma_add(descriptor: Any, at: Any, tile: Any, _semantic: Any = None) -> None:
    """Gluon 3.6 has the instruction, but no function for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    kind = gl._core.ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, at, tile.handle)


@gl._core.builtin
def reinterpret(tile: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(tile, "reinterpret", None) or tile._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


def shared_with_jax(function: Any) -> Any:
    """Compiles a function that JAX runs too. Here its `jnp` is `triton.language`."""
    scope = {"__name__": function.__module__, "jnp": tl}
    return triton.jit(types.FunctionType(function.__code__, scope))
