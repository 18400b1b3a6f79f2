"""The scan as an op: its rule, and its forward and backward definitions.

Factors: b batch, t time, g groups, e channels of one group, n state size, c chunks of time.
"""

import functools

import jax

from jax_fused._op.derivative import by_op
from jax_fused._op.dispatch import Request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.groups import merge_groups, repeat_groups, shardable_groups, split_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._scan import launch, reference
from jax_fused._scan.options import CHUNK, Options
from jax_fused._triton.arguments import cdiv

_BACKWARD = Definition("fused_selective_scan_backward", reference.backward, launch.backward)
_FORWARD = Definition("fused_selective_scan", reference.forward, launch.forward, by_op(_BACKWARD))

_STEPS, _STATE = "btge", "bgen"
_INPUTS = (
    Operand("x", _STEPS),
    Operand("dt", _STEPS),
    Operand("z", _STEPS),
    Operand("B", "btgn"),
    Operand("C", "btgn"),
    Operand("initial_state", _STATE),
    Operand("A", "gen", is_weight=True),
    Operand("D", "ge", is_weight=True),
    Operand("dt_bias", "ge", is_weight=True),
)


def _rule(x: jax.Array, wide: jax.typing.DTypeLike) -> Rule:
    results = (
        Result("y", _STEPS, x.dtype),
        Result("final_state", _STATE, wide),
        Result("checkpoints", "bcgne", wide, is_saved=True, is_output=False),
    )
    return Rule(_INPUTS, results, split="bge", result_sizes=(("c", cdiv(x.shape[1], CHUNK)),))


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, d] and the final state [b, d, n]."""
    arrays = _grouped(arrays)
    results = Op(_FORWARD, _rule(arrays["x"], arrays["A"].dtype), options, request)(arrays)
    return merge_groups(results["y"], 2), merge_groups(results["final_state"], 1)


def _grouped(arrays: Arrays) -> Arrays:
    """Splits channels into groups, and widens the small operands so that gradients sum wide."""
    wide = wide_dtype(*(array.dtype for array in arrays.values()))
    given_groups = arrays["B"].shape[2] if arrays["B"].ndim == 4 else 1
    groups = shardable_groups(given_groups, arrays["x"], axis=2)

    def prepare(operand: Operand) -> jax.Array:
        array = arrays[operand.name]
        if operand.factors != _STEPS:
            array = array.astype(wide)
        if "e" in operand.factors:
            axis = operand.factors.index("g")
            return split_groups(array, axis, groups, is_weight=operand.is_weight)
        array = array if array.ndim == 4 else array[:, :, None]
        return repeat_groups(operand.name, array, arrays["x"], 2, groups)

    return {operand.name: prepare(operand) for operand in _INPUTS if operand.name in arrays}
