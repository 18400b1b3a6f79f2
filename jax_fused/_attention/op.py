"""Attention as an op: its rule, and its forward and backward definitions.

Factors: b batch, t queries, s keys, k key heads, g query heads of one key head, h head size.

The backward pass gets each row's largest unscaled score and the log2 of its sum of weights. One
log-sum-exp would lose the second where scores are large.
"""

import functools
from typing import Any

import jax

from jax_fused._attention import launch, reference
from jax_fused._attention.options import Options
from jax_fused._op.derivative import by_op
from jax_fused._op.dispatch import Request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.groups import merge_groups, repeat_groups, shardable_groups, split_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Operand, Result, Rule

_BACKWARD = Definition("fused_attention_backward", reference.backward, launch.backward)
_FORWARD = Definition("fused_attention", reference.forward, launch.forward, by_op(_BACKWARD))

_QUERIES, _KEYS, _ROWS = "btkgh", "bskh", "bkgt"


def _rule(dtype: Any) -> Rule:
    operands = (Operand("query", _QUERIES), Operand("key", _KEYS), Operand("value", _KEYS))
    wide = wide_dtype(dtype)
    results = (
        Result("out", _QUERIES, dtype, is_saved=True),
        Result("log_sum_exp", _ROWS, wide),
        Result("row_max", _ROWS, wide, is_saved=True, is_output=False),
        Result("log2_sum", _ROWS, wide, is_saved=True, is_output=False),
    )
    return Rule(operands, results, split="bkg")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attention(
    options: Options,
    request: Request,
    return_residual: bool,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> tuple[jax.Array, Any]:
    """Returns the output [B, T, N, H], and the log-sum-exp [B, T, N] or None."""
    groups = shardable_groups(key.shape[2], query, axis=2)
    arrays = {
        "query": split_groups(query, 2, groups),
        "key": repeat_groups("key", key, query, 2, groups),
        "value": repeat_groups("value", value, query, 2, groups),
    }
    results = Op(_FORWARD, _rule(query.dtype), options, request)(arrays)
    out = merge_groups(results["out"], 2)
    return out, merge_groups(results["log_sum_exp"], 1).mT if return_residual else None
