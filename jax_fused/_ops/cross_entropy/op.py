"""The loss as an op.

    losses = logsumexp(logits) - logits[label]
    total  = sum(factors * losses)                 in their place, if there are `factors`

Factors: those of _gemm/rule.py, where n is the vocabulary. Of its shards, the one that has a
token's label gives its loss, and the others 0.

The gradient of the logits is known in the forward pass, but for the cotangent. If that is one
number, or scales only rows of dx, the forward pass saves whole gradients, and the backward pass
multiplies them by it. Otherwise the backward pass computes the logits again.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fused._gemm.gradients import refuse_frozen, step
from jax_fused._gemm.options import Call
from jax_fused._gemm.rule import base_operands, leading_factors, weight
from jax_fused._op import explicit
from jax_fused._op.apply import apply, by_op
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule, Span
from jax_fused._ops.cross_entropy import launch, reference
from jax_fused._ops.cross_entropy.options import LossOptions
from jax_fused._ops.cross_entropy.passes import TRAINED

_NAME = "fused_linear_cross_entropy"


def loss(call: Call, arrays: Arrays) -> jax.Array:
    rows, wide = leading_factors(arrays["x"]), wide_dtype(arrays["x"].dtype)
    operands = (
        Operand("x", rows + "k"),
        Operand("labels", rows, span=Span(-0.1, 1, "n")),
        Operand("factors", rows),
        *base_operands(arrays, *("nk" if call.options.transposed else "kn")),
        weight("a", "kr"),
        weight("b", "rn"),
        weight("bias", "n"),
    )
    losses = Result("losses", rows, wide, summed="n")
    results = [losses]
    if "factors" in arrays:
        losses = dataclasses.replace(losses, is_saved=True, is_output=False)
        results = [Result("total", "", wide, summed=rows + "n"), losses]
    rule = Rule(operands, tuple(results), split=rows + "n", exchanged="n")
    options: LossOptions = call.options  # type: ignore[assignment]
    arrays = explicit.aligned(arrays, options.axes)
    return apply(Op(_LOSS, rule, options, call.request), arrays)[results[0].name]


def _saving(op: Op, perturbed: Collection[str], dtypes: dict[str, jnp.dtype]) -> Op:
    # `jax.checkpoint` may have left those of an earlier derivative.
    own = tuple(x for x in op.element_rule.results if not x.name.startswith("saved_"))
    rule = dataclasses.replace(op.element_rule, results=own)
    saved = tuple(name for name in TRAINED if name in perturbed)
    has_one_cotangent = "factors" in dtypes
    # Under a vmap, each element would save a gradient of w.
    if saved != ("x",) and (not has_one_cotangent or (op.vmaps and "w" in saved)):
        saved = ()

    def result(x: Operand) -> Result:
        # float16 may underflow before the cotangent scales it.
        is_narrow = x.name == "x" and dtypes["x"] == jnp.bfloat16
        dtype, summed = (
            dtypes["x"] if is_narrow else wide_dtype(dtypes["x"]),
            rule.partial_gradients(x),
        )
        return Result(f"saved_{x.name}", x.factors, dtype, summed, is_saved=True, is_output=False)

    results = (*rule.results, *(result(x) for x in rule.operands if x.name in saved))
    return dataclasses.replace(
        op,
        element_rule=dataclasses.replace(rule, results=results),
        options=dataclasses.replace(op.options, saved=saved),
    )


def _scaled(options: LossOptions, **arrays: jax.Array) -> Arrays:
    if "d_total" not in arrays:
        return {"d_x": arrays["saved_x"] * arrays["d_losses"][..., None]}
    saved = {name: arrays[f"saved_{name}"] for name in options.saved} | {
        "factors": arrays["losses"]
    }
    return {f"d_{name}": x * arrays["d_total"] for name, x in saved.items()}


def _gradients(op: Op, arrays: Arrays, shardings: dict[str, NamedSharding]) -> Arrays:
    refuse_frozen(arrays, shardings)
    if any(f"d_{name}" in shardings for name in TRAINED if name not in op.options.saved):
        return by_op(_SECOND_PASS)(op, arrays, shardings)
    given = ("d_total", "d_losses", "losses", *(f"saved_{name}" for name in TRAINED))
    wanted = (dataclasses.replace(x, summed="") for x in op.element_rule.results)
    scaling = step(op, Definition.without_kernel(f"{_NAME}_scaling", _scaled), [], given, *wanted)
    request = dataclasses.replace(op.request, implementation="xla")
    gradients = apply(dataclasses.replace(scaling, request=request), arrays)
    return {x.name: gradients[x.name].astype(x.dtype) for x in op.rule.results}


_SECOND_PASS = Definition(f"{_NAME}_backward", reference.backward, launch.backward, in_turn=True)
_LOSS = Definition(
    _NAME, reference.forward, launch.forward, _gradients, saving=_saving, in_turn=True
)
