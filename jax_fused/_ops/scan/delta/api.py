"""`gated_delta_rule` and `gated_delta_step`: check their arguments, and call their ops."""

from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation, Request, make_request
from jax_fused._op.explicit import time_shards
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import AxisName
from jax_fused._ops.scan.common import arguments
from jax_fused._ops.scan.delta import op
from jax_fused._ops.scan.delta.options import Options

_MAX_HEAD_SIZE = 256


class _Keywords(arguments.SequenceKeywords, total=False):
    scale: ArrayLike | None
    normalize_qk: bool
    precision: Any


@overload
def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    return_final_state: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    normalize_qk: bool = False,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    return_final_state: bool = False,
    precision: Any = None,
    sequence_axis: AxisName | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The recurrence of Gated DeltaNet and of KDA. For each head, whose state is a matrix [k, v]:

        state = exp(g[t]) * state
        state = state + outer(key[t], beta[t] * (value[t] - key[t] @ state))
        y[t] = scale * query[t] @ state

    b is the batch, t time, h the key heads, hv the value heads, and k and v their sizes. Each input
    may have any float dtype. Chunks of time are matrix products, whose operands kernels round to
    bfloat16 if `value` has that dtype. The sums and the carried state are float32. The batch, time
    and the heads may be sharded.

    Args:
      query, key: [b, t, h, k]. Kernels take k up to 256.
      value: [b, t, hv, v]. Value head i reads key head `i // (hv // h)`. Kernels take v up to 256.
      g: the log of the decay, which should be at most 0 and has no lower bound. It is [b, t, hv],
        or for KDA [b, t, hv, k], where each row of the state has its own.
      beta: [b, t, hv]. The state stays bounded while `beta * |key|^2` is within 0 and 2.
      scale: None is `k ** -0.5`.
      normalize_qk: first divide each query and key by `sqrt(sum(x^2) + 1e-6)`.
      initial_state: [b, hv, k, v], or None for zeros.
      segment_ids: integers [b, t], as for `selective_scan`.
      state_indices: int [documents], as for `selective_scan`.
      return_final_state: also return the state after the last step.
      precision: of the products, if `value` is float32. None follows
        `jax.default_matmul_precision`.
      sequence_axis: inside `shard_map`, the axis or axes that split time.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      y [b, t, hv, v], in `value`'s dtype. With `return_final_state`, also the float32 state
      [b, hv, k, v].
    """
    arrays = arguments.checked(
        {"query": query, "key": key, "value": value, "g": g, "beta": beta},
        {"initial_state": initial_state},
        segment_ids,
        state_indices,
    )
    arguments.check_delta(arrays, has_time=True)
    return_final_state = checks.flag("return_final_state", return_final_state)
    static_scale, traced_scale = _scales(scale, arrays)
    options = Options(
        static_scale,
        checks.flag("normalize_qk", normalize_qk),
        checks.dot_precision(precision, arrays["value"].dtype),
        time_shards(arrays["value"], 1, sequence_axis),
    )
    arguments.check_documents(arrays, return_final_state, options.time)
    y, state = op.scan(options, _request(op.SCAN, implementation, arrays), arrays, traced_scale)
    return (y, state) if return_final_state else y


def gated_delta_step(
    state: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    normalize_qk: bool = False,
    state_indices: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `gated_delta_rule`, whose arguments these are, without their time axis.

    All arithmetic is float32. A donated float32 state is updated in place. The batch and the heads
    may be sharded. The derivative is plain JAX.

    Args:
      state: [b, hv, k, v], as a scan or the last step returned it.
      query, key: [b, h, k].
      value: [b, hv, v].
      g: [b, hv] or [b, hv, k].
      beta: [b, hv].
      state_indices: int [b], as for `selective_scan_step`.

    Returns:
      y [b, hv, v], in `value`'s dtype, and the new float32 state.
    """
    arrays = arguments.checked(
        {"state": state, "query": query, "key": key, "value": value, "g": g, "beta": beta},
        {},
        state_indices=state_indices,
    )
    arguments.check_delta(arrays, has_time=False)
    static_scale, traced_scale = _scales(scale, arrays)
    options = Options(static_scale, checks.flag("normalize_qk", normalize_qk))
    return op.step(options, _request(op.STEP, implementation, arrays), arrays, traced_scale)


def _scales(scale: Any, arrays: Arrays) -> tuple[float, jax.Array | None]:
    """The op's own, and what a traced scale leaves for its output."""
    size = arrays["key"].shape[-1]
    usual = 1.0 if jax.export.is_symbolic_dim(size) else max(size, 1) ** -0.5
    if scale is None and jax.export.is_symbolic_dim(size):
        scale = jnp.asarray(size) ** -0.5
    given = usual if scale is None else checks.scalar("scale", scale)
    return (given, None) if isinstance(given, float) else (usual, given.astype(float) / usual)


def _request(name: str, implementation: Implementation | None, arrays: Arrays) -> Request:
    limit = arguments.dtype_limit(arrays)
    for operand in ("key", "value"):
        if checks.exceeds(size := arrays[operand].shape[-1], _MAX_HEAD_SIZE):
            limit = f"{operand} has head size {size}, but kernels take up to {_MAX_HEAD_SIZE}"
    return make_request(name, implementation, limit)
