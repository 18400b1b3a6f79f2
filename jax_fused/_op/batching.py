"""Runs a function of one vmap element over a leading axis, in one launch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays, Names, Operand, Result, Rule

Function = Callable[[Arrays], Arrays]


def mapped(function: Function, shared: Names) -> Function:
    """A launch inside `function` widens its grid, and gives the shared operands stride 0."""

    def over_axis(arrays: Arrays) -> Arrays:
        axes = {name: None if name in shared else 0 for name in arrays}
        results = jax.vmap(function, in_axes=(axes,))(arrays)
        return {name: x.sum(0) if name in shared else x for name, x in results.items()}

    return over_axis


def in_turn(function: Function, shared: Names) -> Function:
    """One element after another. A shared result is summed as it goes."""

    def over_axis(arrays: Arrays) -> Arrays:
        own = {name: x for name, x in arrays.items() if name not in shared}
        first = {name: jnp.zeros_like(x, shape=x.shape[1:]) for name, x in own.items()}
        types = {k: x for k, x in jax.eval_shape(function, arrays | first).items() if k in shared}

        def step(sums: Arrays, element: Arrays) -> tuple[Arrays, Arrays]:
            results = function(arrays | element)
            return {name: x + results.pop(name) for name, x in sums.items()}, results

        zeros = {name: jnp.zeros_like(x, wide_dtype(x.dtype)) for name, x in types.items()}
        sums, results = jax.lax.scan(step, zeros, own)
        return results | {name: x.astype(types[name].dtype) for name, x in sums.items()}

    return over_axis


def can_fold(rule: Rule, shared: Names) -> bool:
    """Whether the new axis can merge into the leading one, with no copy."""
    lead = next(x.factors[:1] for x in rule.arrays if x.name not in shared)

    def fits(array: Operand | Result) -> bool:
        if array.name not in shared:
            return array.factors.startswith(lead)
        return lead in array.summed if isinstance(array, Result) else lead not in array.factors

    return bool(lead) and lead in rule.split and all(map(fits, rule.arrays))


def folded(function: Function, shared: Names) -> Function:
    """A longer batch fills tiles better than many short ones."""

    def over_merged_axis(arrays: Arrays) -> Arrays:
        own = {name: x for name, x in arrays.items() if name not in shared}
        leading = next(iter(own.values())).shape[:2]
        results = function(arrays | {name: jax.lax.collapse(x, 0, 2) for name, x in own.items()})
        return {
            name: x if name in shared else x.reshape(*leading, *x.shape[1:])
            for name, x in results.items()
        }

    return over_merged_axis
