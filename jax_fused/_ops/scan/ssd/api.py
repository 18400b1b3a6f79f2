"""`ssd_scan`: checks its arguments and brings them into the op's form."""

from typing import Any, Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._op.explicit import time_shards
from jax_fused._op.time_shards import AxisName
from jax_fused._ops.scan.common import arguments
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.ssd.op import scan


class _Keywords(arguments.ScanKeywords, total=False):
    dt_limit: tuple[float, float] | None
    precision: Any


@overload
def ssd_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = ...,
    z: ArrayLike | None = ...,
    *,
    return_final_state: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def ssd_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = ...,
    z: ArrayLike | None = ...,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def ssd_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    return_final_state: bool = False,
    precision: Any = None,
    sequence_axis: AxisName | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Mamba-2's recurrence. For each head, whose state is a matrix [p, n]:

        step[t] = clip(softplus(dt[t] + dt_bias), *dt_limit)
        state[t] = exp(step[t] * A) * state[t - 1] + step[t] * outer(x[t], B[t])
        y[t] = (state[t] @ C[t] + D * x[t]) * silu(z[t])

    b is the batch, t time, h the heads, p their size and n the state size. Each input may have any
    float dtype. Chunks of time are matrix products, whose operands kernels round to x's dtype. The
    sums and the carried state are float32. The batch, time and the heads may be sharded.

    Args:
      x: [b, t, h, p].
      dt: [b, t, h]. The resulting step should be at least 0.
      A: [h], usually `-exp(A_log)`. It should be at most 0.
      B: [b, t, n], or [b, t, groups, n], where head i reads group `i // (h // groups)`. Kernels
        take n up to 256.
      C: like B.
      D: [h] or [h, p], or None for no skip connection.
      z: [b, t, h, p], or None for no gate.
      dt_bias: [h], or None.
      dt_softplus: whether to apply softplus to the step.
      dt_limit: the lowest and the highest step, either of which may be infinite. None for no limit.
      initial_state: [b, h, p, n], or None for zeros.
      segment_ids: integers [b, t], as for `selective_scan`.
      state_indices: int [documents]. `initial_state` is then a pool with any number of slots, and b
        is 1. The tokens with the id i go on from slot `state_indices[i]`, which gets their last
        state. The final state is the pool, updated in place if it was donated.
      return_final_state: also return the state after the last step.
      precision: of the products, if x is float32. None follows `jax.default_matmul_precision`.
      sequence_axis: inside `shard_map`, the axis or axes that split time.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      y [b, t, h, p], in x's dtype. With `return_final_state`, also the float32 state [b, h, p, n].
    """
    arrays = arguments.checked(
        {"x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias, "initial_state": initial_state},
        segment_ids,
        state_indices,
    )
    arguments.check_ssd(arrays, has_time=True)
    return_final_state = checks.flag("return_final_state", return_final_state)
    options = Options(
        checks.flag("dt_softplus", dt_softplus),
        arguments.dt_limit(dt_limit),
        checks.dot_precision(precision, arrays["x"].dtype),
        time_shards(arrays["x"], 1, sequence_axis),
    )
    arguments.check_documents(arrays, return_final_state, options.time)
    request = arguments.scan_request("fused_ssd_scan", implementation, arrays)
    y, final_state = scan(options, request, arrays)
    return (y, final_state) if return_final_state else y
