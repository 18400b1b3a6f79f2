"""When the saved output is too coarse for delta, and how a pass over the scores corrects it.

Whatever a row's d_logits add up to, beyond what they should, is the error of its delta.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import reference, visibility
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call

# An evenly weighted row's dq shrinks as the root of its keys, and the error of delta does not.
_MOST_KEYS = {"bfloat16": 2**17, "float16": 2**15, "float32": 2**14}
_MOST_KEYS_IN_A_RING = _MOST_KEYS | {"bfloat16": 2**20}


def low_dtype(options: Options, dtype: Any, all_keys: int) -> Any:
    """Of `out_low`. The roundings of a ring's blocks average out, which float32 keeps."""
    if options.time.count == 1 or dtype != "bfloat16":
        return dtype
    is_long = visibility.most_seen(options, all_keys) > _MOST_KEYS["bfloat16"]
    return jnp.dtype("float32") if is_long else dtype


def is_measured(call: Call, wanted: Collection[str]) -> bool:
    """Full float32 has no low bits to save. A mod may magnify the error, as ALiBi does."""
    if not wanted:
        return False
    in_shard, dtype = min(call.row_keys, visibility.key_count(call.arrays)), call.dtype.name
    is_long = in_shard > _MOST_KEYS[dtype] or call.row_keys > _MOST_KEYS_IN_A_RING[dtype]
    return is_long or call.is_full_float32 or "d_score_floats" in wanted


def may_underflow(arrays: Arrays, of_rows: Collection[str]) -> bool:
    """A heavy sink takes the output below float16's range, and the rows' gradients scale delta."""
    return bool(of_rows) and "sinks" in arrays and arrays["query"].dtype == "float16"


def corrected(
    unit: float, arrays: Arrays, found_sums: jax.Array, positions: jax.Array | None = None
) -> Arrays:
    """Moves `d_log_sum_exp`, which is a term of every kernel's delta."""
    _, right_sums = reference.d_logit_sums(unit, arrays, positions)
    return arrays | {"d_log_sum_exp": arrays.get("d_log_sum_exp", 0) - (found_sums - right_sums)}


def as_multiplied(call: Call, arrays: Arrays) -> Arrays:
    """The products round d_out to TF32, and delta must be of the same numbers.

    As in the kernels, ties go away from 0, and nothing rounds to infinity.
    """
    if not call.uses_tf32:
        return arrays
    d_out = arrays["d_out"]
    bits = jax.lax.bitcast_convert_type(d_out, jnp.int32)
    rounded = jax.lax.bitcast_convert_type((bits + 0x1000) & ~0x1FFF, jnp.float32)
    is_finite = jnp.isfinite(d_out) & jnp.isfinite(rounded)
    return arrays | {"d_out": jnp.where(is_finite, rounded, d_out)}
