"""Traces a user's function into a `Mod`, and packs the arrays that it closes over.

Those become two operands of the op, one of floats and one of integers, so new values compile
nothing. The function becomes a program of scalars, which reads them with `read_p`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jax_fused._op import explicit
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention.mods import jaxprs, scalars, source
from jax_fused._ops.attention.mods.jaxprs import Program, UnsupportedError

INDICES = ("batch", "head", "query", "key")
_MOST_ENTRIES = 2**30

read_p = Primitive("fused_read")  # The entry of a packed `array` at an index. It is never lowered.
read_p.def_abstract_eval(lambda index, *, array, dtype: index.update(dtype=dtype, weak_type=False))


class Slot(NamedTuple):
    """Where a captured array lies."""

    array: str  # "floats" or "ints"
    start: int
    type: jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Mod:
    """Two are equal if their sources are, so an edited function never meets an old binary.

    Attributes:
      source: the Triton function. Where there is a `limit`, an object that equals no other.
      program: from the score, if it is a `score_mod`, and the `INDICES`. A `score_mod` gives the
        new score and its derivative, and then for each float that it reads, the index and the
        derivative. With a `limit` it is the user's program, which first takes the `slots`' arrays.
      indices: those that it uses.
      limit: why kernels cannot run it.
    """

    source: Any
    program: Program = dataclasses.field(compare=False, repr=False)
    slots: tuple[Slot, ...] = dataclasses.field(compare=False, repr=False)
    indices: frozenset[str] = dataclasses.field(compare=False, repr=False)
    limit: str | None = None

    @property
    def gain(self) -> float:
        """A bound on how much a `score_mod` magnifies an error in its score."""
        return source.error_gains(self.program)[self.program.invars[0]]

    def reads_tiles(self, *of_rows: str) -> bool:
        """Whether it reads at an index that varies both with the key and with one `of_rows`."""
        reached: list[set[str]] = []

        def joined(eqn: Any, *operands: Any) -> list[set[str]]:
            own = set().union(*(x for x in operands if isinstance(x, set)))
            reached.extend([own] if eqn.primitive is read_p else [])
            return [own]

        arguments = [set(INDICES), *({name} for name in INDICES)]  # The score varies with all.
        jaxprs.evaluate(self.program, arguments[-len(self.program.invars) :], joined)
        return any("key" in x and not x.isdisjoint(of_rows) for x in reached)


def traced(kind: str, function: Callable, score_dtype: Any = None) -> tuple[Mod, Arrays]:
    """`kind` is "score" or "mask". Also returns the operands, such as `score_floats`."""
    parameters = ("score",) * (kind == "score") + INDICES
    types = [jax.ShapeDtypeStruct((), score_dtype if x == "score" else "int32") for x in parameters]
    with jax.disable_jit():  # It inlines all calls, and unrolls loops.
        closed = jax.make_jaxpr(functools.partial(_checked, kind, function))(*types)
        program, captured = jaxprs.hoisted(closed)
    slots, packed = _packed(f"{kind}_mod", captured)
    try:
        with jax.disable_jit():
            of_scalars = _of_scalars(kind, program, captured, slots, packed, types)
        text: Any = source.triton_source(f"{kind}_mod", parameters, of_scalars)
        program, limit = of_scalars, None
    except UnsupportedError as error:
        text, limit = object(), f"{kind}_mod uses {error}, which kernels do not support"
    used = jaxprs.used(program)
    indices = (name for name, x in zip(INDICES, program.invars[-4:], strict=True) if x in used)
    packed = jax.lax.stop_gradient(packed) if kind == "mask" else packed
    operands = {f"{kind}_{name}": array for name, array in packed.items()}
    return Mod(text, program, slots, frozenset(indices), limit), operands


def _checked(kind: str, function: Callable, *arguments: jax.Array) -> jax.Array:
    result = function(*arguments)
    is_array = isinstance(result, jax.Array | np.ndarray | np.generic | int | float)
    kinds = "bool" if kind == "mask" else ("integral", "real floating")
    if not is_array or np.shape(result) or not jnp.isdtype(jnp.result_type(result), kinds):
        found = f"{jnp.result_type(result)}{list(np.shape(result))}" if is_array else repr(result)
        wanted = "one bool, True where the query sees the key" if kind == "mask" else "one score"
        raise ValueError(f"{kind}_mod returned {found}. It must return {wanted}.")
    return jnp.asarray(result, bool if kind == "mask" else arguments[0].dtype)


def _packed(name: str, captured: Sequence[Any]) -> tuple[tuple[Slot, ...], Arrays]:
    slots, parts = [], {"floats": list[jax.Array](), "ints": list[jax.Array]()}
    for array in map(jnp.asarray, captured):
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        if not (is_float or jnp.isdtype(array.dtype, ("bool", "integral"))):
            raise TypeError(f"{name} closes over an array of {array.dtype}. It must be real.")
        own = "floats" if is_float else "ints"
        start = sum(x.size for x in parts[own])
        slots.append(Slot(own, start, jax.ShapeDtypeStruct(array.shape, array.dtype)))
        parts[own].append(gathered(array).ravel())

    def joined(kind: str, arrays: list[jax.Array]) -> jax.Array:
        dtype = f"{kind[:-1]}{max(32, *(8 * x.dtype.itemsize for x in arrays))}"
        return jnp.concatenate([x.astype(dtype) for x in arrays])

    return tuple(slots), {kind: joined(kind, x) for kind, x in parts.items() if x}


def gathered(array: jax.Array) -> jax.Array:
    """Any shard may read any entry."""
    sharding = explicit.sharding_like(array, ())
    return array if sharding is None else jax.reshard(array, sharding)


def _of_scalars(
    kind: str,
    program: Program,
    captured: Sequence[Any],
    slots: Sequence[Slot],
    packed: Arrays,
    types: Sequence[Any],
) -> Program:
    if any(jax.export.is_symbolic_dim(x.size) or x.size > _MOST_ENTRIES for x in packed.values()):
        raise UnsupportedError(f"arrays of a symbolic size, or of over {_MOST_ENTRIES} entries")

    def read(array: str, index: jax.Array) -> jax.Array:
        return read_p.bind(index, array=array, dtype=packed[array].dtype)

    def plain(*arguments: jax.Array) -> list[Any]:
        return scalars.evaluate(program, [*_entries(slots, read), *arguments])

    found = jax.make_jaxpr(plain)(*types)  # It names a primitive before its derivative may fail.
    if kind == "score":
        linear = _with_tangent(program, captured, slots, types)
        found = jax.make_jaxpr(functools.partial(_with_slopes, linear, slots, read))(*types)
    return jaxprs.live(found)


def _entries(slots: Sequence[Slot], read: Callable) -> list[scalars.Entries]:
    def entry(slot: Slot, index: scalars.Index) -> jax.Array:
        at = jnp.asarray(slot.start + scalars.raveled(index, slot.type.shape), jnp.int32)
        return read(slot.array, at).astype(slot.type.dtype)

    return [functools.partial(entry, slot) for slot in slots]


def _with_tangent(
    program: Program, captured: Sequence[Any], slots: Sequence[Slot], types: Sequence[Any]
) -> Program:
    """It takes the tangents of the captured floats and of the score, and then as `program` does.

    It is traced on the caller's own arrays, since custom rules for derivatives expect their types.
    """
    moving = [i for i, slot in enumerate(slots) if slot.array == "floats"] + [len(slots)]

    def both(tangents: list[jax.Array], arguments: list[jax.Array]) -> tuple:
        def of_floats(*floats: jax.Array) -> jax.Array:
            given = dict(enumerate(arguments)) | dict(zip(moving, floats, strict=True))
            return jaxprs.evaluate(program, list(given.values()), jaxprs.bind)[0]

        return jax.jvp(of_floats, [arguments[i] for i in moving], tangents)

    arguments = [*captured, *types]
    closed = jax.make_jaxpr(both)([arguments[i] for i in moving], arguments)
    if closed.consts:
        raise UnsupportedError("a rule for a derivative that closes over an array")
    return jaxprs.live(closed)


def _with_slopes(
    linear: Program, slots: Sequence[Slot], read: Callable, score: jax.Array, *indices: jax.Array
) -> list[jax.Array]:
    """The tangent is linear in each tangent that it reads, so its gradient has the derivatives."""
    floats = [slot for slot in slots if slot.array == "floats"]

    def tangent(d_score: Any, d_entries: Callable[[int], Any]) -> tuple[Any, tuple]:
        places: list[jax.Array] = []

        def read_tangent(_: str, index: jax.Array) -> jax.Array:
            places.append(index)
            return d_entries(len(places) - 1)

        tangents = [*_entries(floats, read_tangent), d_score]
        new, d_new = scalars.evaluate(linear, [*tangents, *_entries(slots, read), score, *indices])
        return d_new, (new, places)

    zero = jnp.zeros_like(score)
    count = len(tangent(zero, lambda _: zero)[1][1])
    gradient = jax.grad(lambda x: tangent(x[0], x[1:].__getitem__), has_aux=True)
    (d_score, *d_entries), (new, places) = gradient([zero] * (1 + count))
    return [new, d_score, *(x for pair in zip(places, d_entries, strict=True) for x in pair)]
