"""`selective_scan`: checks its arguments and brings them into the op's form."""

from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._op.explicit import time_shards
from jax_fused._op.time_shards import AxisName
from jax_fused._ops.scan.common import arguments
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.selective.op import scan


@overload
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = ...,
    z: ArrayLike | None = ...,
    *,
    return_final_state: Literal[False] = ...,
    **keywords: Unpack[arguments.ScanKeywords],
) -> jax.Array: ...
@overload
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = ...,
    z: ArrayLike | None = ...,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[arguments.ScanKeywords],
) -> tuple[jax.Array, jax.Array]: ...
def selective_scan(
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
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    return_final_state: bool = False,
    sequence_axis: AxisName | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Mamba's recurrence, with time before channels. For each channel:

        step[t] = softplus(dt[t] + dt_bias)
        state[t] = exp(step[t] * A) * state[t - 1] + step[t] * x[t] * B[t]
        y[t] = (C[t] . state[t] + D * x[t]) * silu(z[t])

    b is the batch, t time, d the channels and n the state size. Each input may have any float
    dtype; all arithmetic is float32. The batch, time and the channels may be sharded.

    Args:
      x: [b, t, d].
      dt: [b, t, d]. The resulting step should be at least 0.
      A: [d, n], usually `-exp(A_log)`. It should be at most 0. Kernels take n up to 256.
      B: [b, t, n], or [b, t, groups, n], where channel c reads group `c // (d // groups)`.
      C: like B.
      D: [d], or None for no skip connection.
      z: [b, t, d], or None for no gate.
      dt_bias: [d], or None.
      dt_softplus: whether to apply softplus to the step.
      initial_state: [b, d, n], or None for zeros.
      segment_ids: integers [b, t], for packed documents. The state restarts from 0 where the id
        changes. A negative id is padding: it outputs 0, and the scan skips it.
      state_indices: int [documents]. `initial_state` is then a pool with any number of slots, and b
        is 1. The tokens with the id i go on from slot `state_indices[i]`, which gets their last
        state. The final state is the pool, updated in place if it was donated.
      return_final_state: also return the state after the last step.
      sequence_axis: inside `shard_map`, the axis or axes that split time.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      y [b, t, d], in x's dtype. With `return_final_state`, also the float32 state [b, d, n].
    """
    arrays = arguments.checked(
        {"x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias, "initial_state": initial_state},
        segment_ids,
        state_indices,
    )
    arguments.check_selective(arrays, has_time=True)
    return_final_state = checks.flag("return_final_state", return_final_state)
    time = time_shards(arrays["x"], 1, sequence_axis)
    options = Options(checks.flag("dt_softplus", dt_softplus), time=time)
    arguments.check_documents(arrays, return_final_state, options.time)
    request = arguments.scan_request("fused_selective_scan", implementation, arrays)
    y, final_state = scan(options, request, arrays)
    return (y, final_state) if return_final_state else y
