"""DoRA, LoHa and LoKr: the one matmul, and around it a little plain JAX that XLA partitions."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._gemm.choice import FEW_ROWS_RANK
from jax_fused._gemm.einsum import product
from jax_fused._gemm.formats import shape_of
from jax_fused._gemm.options import Call, Options
from jax_fused._gemm.problem import for_rows
from jax_fused._gemm.rule import leading_factors, weight
from jax_fused._op import checks
from jax_fused._op.apply import apply
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._ops.lora.norm import column_norms
from jax_fused._ops.lora.op import matmul

_CHEAP_RANK = 64  # One step of the matmul.
_PAIRING_ROWS, _FORMING_ROWS = 700, 1200  # To make a matrix takes as long as so many rows by it.
_FACTORED_ROWS = 32  # More take longer through the factors than it takes to pair or form them.
_FORMED_ENTRIES, _KRONECKER_ROWS = 3 * 2**19, 8  # LoKr's two thin products cost more launches.
_LOHA_FACTORS = (weight("a1", "kr"), weight("b1", "rn"), weight("a2", "kS"), weight("b2", "Sn"))
_LOKR_FACTORS = (weight("w1", "IJ"), weight("w2", "KL"))


@functools.partial(jax.jit, static_argnums=0)
def dora(call: Call, arrays: Arrays) -> jax.Array:
    dtype = wide_dtype(arrays["x"].dtype)
    norm = arrays["norm"] if "norm" in arrays else column_norms(call, arrays, arrays["x"].dtype)
    return matmul(call, arrays | {"gain": arrays["magnitude"].astype(dtype) / norm.astype(dtype)})


@functools.partial(jax.jit, static_argnums=0)
def loha(call: Call, arrays: Arrays) -> jax.Array:
    """`(a1 @ b1) * (a2 @ b2)` is a LoRA whose a has a column for each pair of a1's and a2's."""
    if add := _without_pairs(arrays):
        return _base_plus(call, add, _LOHA_FACTORS, arrays)
    rule = Rule(_LOHA_FACTORS, (Result("a", "kR", None), Result("b", "Rn", None)), split="kn")
    dtypes = {arrays[name].dtype for name in ("x", "a1", "b1", "a2", "b2")}
    dtype = wide_dtype(*dtypes) if len(dtypes) > 1 else arrays["x"].dtype
    paired = _in_plain_jax(call, functools.partial(_paired_factors, dtype), rule, arrays)
    return matmul(call, arrays | paired)


def _without_pairs(arrays: Arrays) -> Callable[..., Arrays] | None:
    """A faster way to add the update, where the pairs would be many."""
    (inputs, outputs), rows = shape_of(arrays), math.prod(arrays["x"].shape[:-1])
    second_rank = arrays["a2"].shape[1]
    rank = arrays["a1"].shape[1] * second_rank
    has_few_rows = all(checks.exceeds(x + 1, rows) for x in (second_rank // 4, _FACTORED_ROWS))
    if has_few_rows and checks.exceeds(rank, FEW_ROWS_RANK):
        return _add_factored_loha
    paired = rank * (inputs + outputs) * (rows + _PAIRING_ROWS)
    is_costlier = checks.exceeds(paired, inputs * outputs * (rows + _FORMING_ROWS))
    return _add_dense_loha if is_costlier and checks.exceeds(rank, _CHEAP_RANK) else None


def _paired_factors(dtype: jax.typing.DTypeLike, _: Options, **factors: jax.Array) -> Arrays:
    def paired(first: jax.Array, second: jax.Array, axis: int) -> jax.Array:
        # Repeated while they are wide, or their gradients would be summed in 16 bits.
        wide = jnp.expand_dims(first, axis + 1), jnp.expand_dims(second, axis)
        first, second = jnp.broadcast_arrays(*(x.astype(wide_dtype(dtype)) for x in wide))
        return jax.lax.collapse(first.astype(dtype) * second.astype(dtype), axis, axis + 2)

    a1, b1, a2, b2 = (factors[x.name] for x in _LOHA_FACTORS)
    return {"a": paired(a1, a2, 1), "b": paired(b1, b2, 0)}


def _add_factored_loha(
    options: Options, *, base: jax.Array, x: jax.Array, **factors: jax.Array
) -> Arrays:
    """It pairs the tokens with a1's columns, which for few tokens is less."""
    wide = wide_dtype(x.dtype)
    a1, b1, a2, b2 = (factors[operand.name].astype(wide) for operand in _LOHA_FACTORS)
    times = functools.partial(product, options, x.dtype, result=wide)
    hidden = times("...ki,kj->...ij", x.astype(wide)[..., None] * a1, a2) * options.scale
    return {"y": base + (times("...ij,jn->...in", hidden, b2) * b1).sum(-2).astype(x.dtype)}


def _add_dense_loha(
    options: Options, *, base: jax.Array, x: jax.Array, **factors: jax.Array
) -> Arrays:
    a1, b1, a2, b2 = (factors[operand.name] for operand in _LOHA_FACTORS)
    times = functools.partial(product, options, x.dtype, "...k,kn->...n")
    wide = wide_dtype(x.dtype)
    update = times(a1, b1).astype(wide) * times(a2, b2).astype(wide) * options.scale
    return {"y": base + times(x, update)}


@functools.partial(jax.jit, static_argnums=0)
def lokr(call: Call, arrays: Arrays) -> jax.Array:
    rows, entries = math.prod(arrays["x"].shape[:-1]), math.prod(shape_of(arrays))
    is_small = checks.exceeds(_FORMED_ENTRIES, entries) and checks.exceeds(rows, _KRONECKER_ROWS)
    add = _add_dense_kronecker if is_small else _add_kronecker
    return _base_plus(call, add, _LOKR_FACTORS, arrays)


def _add_dense_kronecker(
    options: Options, *, base: jax.Array, x: jax.Array, w1: jax.Array, w2: jax.Array
) -> Arrays:
    wide = wide_dtype(x.dtype)
    update = jnp.kron(w1.astype(wide) * options.scale, w2.astype(wide))
    return {"y": base + product(options, x.dtype, "...k,kn->...n", x, update)}


def _add_kronecker(
    options: Options, *, base: jax.Array, x: jax.Array, w1: jax.Array, w2: jax.Array
) -> Arrays:
    """As a matrix X, each token's inputs become `w1.T @ X @ w2`."""
    (blocks, outer), (block, inner) = w1.shape, w2.shape
    w1 = w1.astype(wide_dtype(x.dtype)) * options.scale
    times = functools.partial(product, options, x.dtype)
    x = x.reshape(*x.shape[:-1], blocks, block)
    w2_first, w1_first = blocks * inner * (block + outer), block * outer * (blocks + inner)
    if checks.exceeds(w2_first, w1_first):  # In multiplications.
        update = times("...oj,jp->...op", times("...ij,io->...oj", x, w1), w2)
    else:
        update = times("...ip,io->...op", times("...ij,jp->...ip", x, w2), w1)
    return {"y": base + update.reshape(base.shape)}


def _base_plus(
    call: Call, add: Callable[..., Arrays], factors: tuple[Operand, ...], arrays: Arrays
) -> jax.Array:
    rows = leading_factors(arrays["x"])
    operands = (Operand("base", rows + "n"), Operand("x", rows + "k"), *factors)
    rule = Rule(operands, (Result("y", rows + "n", None),), split=rows + "kn")
    base = matmul(call, arrays)
    call = dataclasses.replace(call, options=for_rows(call.options, arrays["x"]))
    return _in_plain_jax(call, add, rule, arrays | {"base": base})["y"]


def _in_plain_jax(
    call: Call, function: Callable[..., Arrays], rule: Rule, arrays: Arrays
) -> Arrays:
    """The rule only says how the arrays are sharded. XLA decides what else the passes share."""
    request = dataclasses.replace(call.request, implementation="xla")
    op = Op(Definition.without_kernel(call.name, function), rule, call.options, request)
    return jax.checkpoint(functools.partial(apply, op), prevent_cse=False)(arrays)
