"""What device code needs that is private to Triton, or differs between its releases."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from jax_fused._device.scalars import Fields, Symbol

# 3.9 renamed these, and the old names raise there.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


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


class Record(tl.core.base_value):
    """A dataclass inside a kernel. Its run-time fields are scalars, and the others constexprs."""

    __triton_builtin__ = True  # So that a kernel may name it.

    def __init__(self, fields: Fields, scalars: Mapping[Symbol, tl.tensor]) -> None:
        self.type, self._scalars = _RecordType(fields), scalars

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (items := dict(self.type.fields.items)):
            raise AttributeError(name)
        return self._bound(items[name])

    def _bound(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tl.tuple([self._bound(item) for item in value])
        if isinstance(value, Fields):
            return Record(value, self._scalars)
        return self._scalars[value] if isinstance(value, Symbol) else tl.constexpr(value)

    def _flatten_ir(self, handles: list) -> None:
        handles += [self._scalars[symbol].handle for symbol in self.type.fields.symbols]

    def _set_name(self, builder: Any, name: str) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _RecordType(tl.core.base_type):
    fields: Fields

    def mangle(self) -> str:
        return _digest(repr(self.fields))

    def _flatten_ir_types(self, builder: Any, out: list) -> None:
        out += [tl.str_to_ty(x.type, None).to_ir(builder) for x in self.fields.symbols]

    def _unflatten_ir(self, handles: list, cursor: int) -> tuple[Record, int]:
        places = enumerate(self.fields.symbols, cursor)
        scalars = {x: tl.tensor(handles[i], tl.str_to_ty(x.type, None)) for i, x in places}
        return Record(self.fields, scalars), cursor + len(scalars)


@functools.cache
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@tl.core.builtin
def bind(fields: tl.constexpr, *scalars: tl.tensor, _semantic: Any = None) -> Record:
    """With one scalar for each of the fields' symbols."""
    return Record(fields.value, dict(zip(fields.value.symbols, scalars, strict=True)))
