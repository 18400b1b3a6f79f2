"""The convolution and its step as ops: their rules and definitions.

Factors: b batch, t time, d channels, w width, k rows of the state, which are one fewer.
"""

import functools
from typing import Any

import jax

from jax_fused._op.apply import apply, by_op, with_plain_gradients
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import DOCUMENT_IDS, Arrays, Operand, Result, Rule
from jax_fused._ops.scan.common import slots
from jax_fused._ops.scan.conv import launch, reference
from jax_fused._ops.scan.conv.documents import convolving_in_pool
from jax_fused._ops.scan.conv.options import Options


def _with_halo(op: Op, types: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    """Every shard starts from a state, which holds the inputs before it."""
    x, rows = types["x"], types["weight"].shape[-2] - 1
    state = jax.ShapeDtypeStruct((x.shape[-3], rows, x.shape[-1]), x.dtype)
    return op.with_operands(_STATE), {"initial_state": state} | types


_BACKWARD = Definition(
    "fused_causal_conv1d_backward",
    pulling_back(reference.forward),
    launch.backward,
    stand_in=_with_halo,
)
_FORWARD = Definition(
    "fused_causal_conv1d", reference.forward, launch.forward, by_op(_BACKWARD), stand_in=_with_halo
)
_IN_POOL = with_plain_gradients(
    _FORWARD.name, convolving_in_pool(reference.forward), convolving_in_pool(launch.forward)
)
_STEP = with_plain_gradients(
    "fused_causal_conv1d_step", slots.stepping_in_pool(reference.step), launch.step
)

_STATE = Operand("initial_state", "bkd")
_OPERANDS = (Operand("x", "btd"), _STATE, Operand("segment_ids", "bt", span=DOCUMENT_IDS))
_WEIGHTS = (Operand("weight", "wd", is_weight=True), Operand("bias", "d", is_weight=True))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def convolve(options: Options, request: Request, keeps_state: bool, arrays: Arrays) -> Arrays:
    """Returns `y`, and `final_state` if it is kept."""
    dtype, rows = arrays["x"].dtype, arrays["weight"].shape[0] - 1
    results = (Result("y", "btd", dtype), Result("final_state", "bkd", dtype, summed="t"))
    sizes, time = (("k", rows),), options.time
    rule = Rule(_OPERANDS + _WEIGHTS, results[: 1 + keeps_state], "bd", sizes, "t", time)
    definition, rule = (
        (_IN_POOL, slots.pooled(rule)) if "state_indices" in arrays else (_FORWARD, rule)
    )
    outputs = apply(Op(definition, rule, options, request), _with_wide_weights(arrays))
    return {name: x if name == "y" else time.summed(x) for name, x in outputs.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(options: Options, request: Request, arrays: Arrays) -> Arrays:
    """Returns `y` and `new_state`."""
    dtype = arrays["x"].dtype
    results = (Result("y", "bd", dtype), Result("new_state", "bkd", dtype))
    rule = Rule((Operand("x", "bd"), Operand("state", "bkd"), *_WEIGHTS), results, "bd")
    rule = slots.pooled(rule) if "state_indices" in arrays else rule
    return apply(Op(_STEP, rule, options, request), arrays)


def _with_wide_weights(arrays: Arrays) -> Arrays:
    """So that their gradients are summed wide, across shards too."""
    wide = wide_dtype(*(array.dtype for array in arrays.values()))
    return arrays | {x.name: arrays[x.name].astype(wide) for x in _WEIGHTS if x.name in arrays}
