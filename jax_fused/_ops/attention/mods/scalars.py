"""Rewrites a program so that every value is a scalar, and every array is read entry by entry.

An array becomes a function from an index to that entry. So `table[h][q]` reads one number, and no
row is ever made. An index is a Python int or a traced int32, and is always in range.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._ops.attention.mods import jaxprs
from jax_fused._ops.attention.mods.jaxprs import Program, UnsupportedError
from jax_fused._ops.attention.mods.source import ELEMENTWISE

Index = Sequence[Any]
Entries = Callable[[Index], Any]

_MOST_TERMS = 64  # A reduction is unrolled.
_REDUCTIONS: dict[str, Callable] = {
    "reduce_sum": jax.lax.add,
    "reduce_prod": jax.lax.mul,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
}


def evaluate(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Each argument is a scalar or `Entries`. The results are scalars."""
    return [_entries(x)(()) for x in jaxprs.evaluate(program, arguments, _apply)]


def raveled(index: Index, shape: Sequence[int]) -> Any:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _entries(value: Any) -> Entries:
    if callable(value):
        return value
    if np.ndim(value):
        raise UnsupportedError("an array as a literal")
    return lambda _: value


def _apply(eqn: Any, *operands: Any) -> Sequence[Any]:
    name = eqn.primitive.name
    if jaxprs.is_identity(eqn):
        return operands
    if inner := jaxprs.callee(eqn):
        return jaxprs.evaluate(inner, operands, _apply)
    if name not in _RULES:
        raise UnsupportedError(f"the primitive {name}")
    rule, arrays = _RULES[name], list(map(_entries, operands))
    results = [functools.partial(rule, eqn, arrays, nth) for nth in range(len(eqn.outvars))]
    pairs = zip(results, eqn.outvars, strict=True)
    return [_remembered(entries) if x.aval.shape else entries(()) for entries, x in pairs]


def _remembered(entries: Entries) -> Entries:
    known: dict[tuple, tuple] = {}

    def entry(index: Index) -> Any:
        key = tuple(at if isinstance(at, int) else (id(at),) for at in index)
        if key not in known:
            known[key] = entries(index), index  # Holding the index keeps its ids its own.
        return known[key][0]

    return entry


def _shape(eqn: Any, operand: int = 0) -> tuple[int, ...]:
    return eqn.invars[operand].aval.shape


def _broadcast(index: Index, shape: Sequence[int]) -> Index:
    return [0 if size == 1 else at for at, size in zip(index, shape, strict=False)]


def _with(index: Index, axis: int, at: Any) -> Index:
    return [*index[:axis], at, *index[axis + 1 :]]


def _clamped(start: Any, last: int) -> Any:
    if isinstance(start, int | np.ndarray) or last == 0:
        return last and int(np.clip(start, 0, last))
    start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
    return jnp.clip(start, 0, last).astype(jnp.int32)


def _elementwise(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    if eqn.primitive.name == "bitcast_convert_type" and _shape(eqn) != eqn.outvars[0].aval.shape:
        raise UnsupportedError("a bitcast to another width")
    operands = (x(_broadcast(index, _shape(eqn, i))) for i, x in enumerate(arrays))
    return jaxprs.bind_unsharded(eqn, *operands)[0]


def _reduce(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    shape, axes, kept = _shape(eqn), eqn.params["axes"], iter(index)
    if not 0 < (terms := math.prod(shape[axis] for axis in axes)) <= _MOST_TERMS:
        raise UnsupportedError(f"{eqn.primitive.name} over {terms} terms, past {_MOST_TERMS}")
    choices = (range(size) if axis in axes else [next(kept)] for axis, size in enumerate(shape))
    entries = map(arrays[0], itertools.product(*choices))
    return functools.reduce(_REDUCTIONS[eqn.primitive.name], entries)


def _broadcast_in_dim(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    own = [index[axis] for axis in eqn.params["broadcast_dimensions"]]
    return arrays[0](_broadcast(own, _shape(eqn)))


def _reshape(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    before, after = _shape(eqn), eqn.outvars[0].aval.shape
    if eqn.params.get("dimensions") and eqn.primitive.name == "reshape":
        raise UnsupportedError("a reshape that also transposes")
    if [size for size in before if size != 1] == [size for size in after if size != 1]:
        kept = (at for at, size in zip(index, after, strict=True) if size != 1)
        return arrays[0]([0 if size == 1 else next(kept) for size in before])
    flat = raveled(index, after)
    return arrays[0]([flat // math.prod(before[i + 1 :]) % size for i, size in enumerate(before)])


def _transpose(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    return arrays[0]([index[axis] for axis in np.argsort(eqn.params["permutation"])])


def _slice(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(index)
    return arrays[0]([a + at * b for a, at, b in zip(starts, index, strides, strict=True)])


def _dynamic_slice(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    axes = zip(arrays[1:], _shape(eqn), eqn.params["slice_sizes"], index, strict=True)
    return arrays[0]([_clamped(start(()), size - own) + at for start, size, own, at in axes])


def _gather(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    numbers, shape, mode = eqn.params["dimension_numbers"], _shape(eqn), eqn.params["mode"].name
    if mode == "ONE_HOT":
        raise UnsupportedError("a gather in the mode one_hot")
    batch = [at for axis, at in enumerate(index) if axis not in numbers.offset_dims]
    offsets = (index[axis] for axis in numbers.offset_dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    own = [0 if axis in dropped else next(offsets) for axis in range(len(shape))]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, source in paired:
        own[axis] = batch[source]
    is_inside: Any = True
    for nth, axis in enumerate(numbers.start_index_map):
        start = arrays[1]([*batch, nth])
        clamped = _clamped(start, shape[axis] - eqn.params["slice_sizes"][axis])
        own[axis], is_inside = own[axis] + clamped, is_inside & (clamped == start)
    entry = arrays[0](own)
    if mode != "FILL_OR_DROP":
        return entry
    return jnp.where(is_inside, entry, np.asarray(eqn.params["fill_value"], entry.dtype))


def _one_of(at: Any, starts: Sequence[int], parts: Sequence[Callable[[], Any]]) -> Any:
    """The last part that starts at or before `at`."""
    if isinstance(at, int):
        return parts[bisect.bisect(starts, at) - 1]()
    entry = parts[0]()
    for start, part in zip(starts[1:], parts[1:], strict=True):
        entry = jnp.where(at >= start, part(), entry)
    return entry


def _concatenate(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    axis = eqn.params["dimension"]
    starts = [0, *itertools.accumulate(x.aval.shape[axis] for x in eqn.invars)]

    def part(nth: int) -> Any:
        at = _clamped(index[axis] - starts[nth], _shape(eqn, nth)[axis] - 1)
        return arrays[nth](_with(index, axis, at))

    parts = [functools.partial(part, nth) for nth in range(len(arrays))]
    return _one_of(index[axis], starts[:-1], parts)


def _pad(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    own, is_inside = [], 0 not in _shape(eqn)
    for at, size, (before, _, gap) in zip(
        index, _shape(eqn), eqn.params["padding_config"], strict=True
    ):
        own.append(_clamped((at - before) // (gap + 1), max(size - 1, 0)))
        is_inside &= own[-1] * (gap + 1) == at - before
    return (
        arrays[1](()) if is_inside is False else jnp.where(is_inside, arrays[0](own), arrays[1](()))
    )


def _stack(eqn: Any, arrays: list[Entries], _: int, index: Index) -> Any:
    axis = eqn.params["axis"]
    parts = [functools.partial(x, [*index[:axis], *index[axis + 1 :]]) for x in arrays]
    return _one_of(index[axis], range(len(arrays)), parts)


def _unstack(eqn: Any, arrays: list[Entries], nth: int, index: Index) -> Any:
    axis = eqn.params["axis"]
    return arrays[0]([*index[:axis], nth, *index[axis:]])


def _split(eqn: Any, arrays: list[Entries], nth: int, index: Index) -> Any:
    axis, start = eqn.params["axis"], int(sum(eqn.params["sizes"][:nth]))
    return arrays[0](_with(index, axis, start + index[axis]))


# (equation, its operands, which of its results, an index in that) -> the entry there
_RULES: dict[str, Callable[[Any, list[Entries], int, Index], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
