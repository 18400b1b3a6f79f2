"""Keeps some of a launch's arrays out of XLA's dynamic-slice fusion.

In a `lax.scan`, that lets a call use slices of stacked arrays. In JAX 0.11.2 it has four faults:
- Two results whose first contents are one operand get the same memory.
- A result that is written straight into its stack loses its first contents.
- If such a result has another use, the kernel runs twice.
- An input that is a slice no longer shares its memory with the result that overwrites it.

Barriers prevent all four, at the price of a copy into the stack. Most inputs are read in place.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._runtime.settings import Backend


def steadied(array: jax.Array) -> jax.Array:
    """Has XLA copy an input that may be a window whose alignment changes from step to step.

    The handler would copy it in some steps only, and XLA cannot update a graph to other nodes.
    """
    inner = [size for size in array.shape if size != 1][1:]
    may_shift = math.prod(inner) * array.dtype.itemsize % 16 != 0
    return jax.lax.optimization_barrier(array) if may_shift else array


def kept_in_place(inputs: Sequence[jax.Array], call: KernelCall) -> tuple[jax.Array, ...]:
    """Those that the kernel updates must be the very memory of their results."""
    updated = {x.overwrites for x in call.outputs if x.is_update}
    pairs = zip(call.inputs, inputs, strict=True)
    return tuple(jax.lax.optimization_barrier(x) if own.name in updated else x for own, x in pairs)


def first_contents(
    call: KernelCall, inputs: Sequence[jax.Array], poisons: bool
) -> dict[Buffer, jax.Array]:
    """Of the outputs that have any.

    XLA would make equal ones once, for all launches, and copy them into each. It cannot if they
    wait for an input that is this launch's own.
    """
    awaited = [
        x for own, x in zip(call.inputs, inputs, strict=True) if own.name == call.zeroed_after
    ]

    def filled(buffer: Buffer, value: float) -> jax.Array:
        entry = jnp.asarray(value, buffer.dtype)
        entry = jax.lax.optimization_barrier([entry, *awaited])[0] if awaited else entry
        return jnp.broadcast_to(entry, buffer.array_type.shape)

    values = {buffer: buffer.first_value(poisons) for buffer in call.outputs}
    return {buffer: filled(buffer, x) for buffer, x in values.items() if x is not None}


def apart(contents: Iterable[jax.Array]) -> list[jax.Array]:
    """XLA would merge equal ones."""
    return jax.lax.optimization_barrier(list(contents))


def unstacked(
    results: Sequence[jax.Array], call: KernelCall, backend: Backend, only_kept: Collection[str]
) -> Sequence[jax.Array]:
    """Spares the outputs that are `only_kept`, unless they have first contents."""
    if backend.interpreted:
        return results
    starts_empty = backend.launcher == "native" and not backend.settings.poison_outputs
    spared = {x.name for x in call.results if starts_empty and not x.is_zeroed} & set(only_kept)
    found = {x.name: result for x, result in zip(call.results, results, strict=True)}
    held = jax.lax.optimization_barrier({name: found[name] for name in found.keys() - spared})
    return list((found | held).values())
