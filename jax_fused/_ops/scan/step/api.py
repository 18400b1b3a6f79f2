"""`selective_scan_step` and `ssd_step`: check their arguments and bring them into the op's form."""

import jax
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._ops.scan.common import arguments
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.step.op import step


def selective_scan_step(
    state: ArrayLike,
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
    state_indices: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `selective_scan`, whose arguments these are, without their time axis.

    All arithmetic is float32. A donated float32 state is updated in place. The batch and the
    channels may be sharded. The derivative is plain JAX.

    Args:
      state: [b, d, n], as a scan or the last step returned it.
      x, dt, z: [b, d].
      B, C: [b, n] or [b, groups, n].
      state_indices: int [b]. `state` is then a pool with any number of slots, and row i takes slot
        `state_indices[i]`. A row is idle if there is no such slot, as for -1, or if a later row
        names it too. It gives 0 and writes nothing. The batch may not be sharded.

    Returns:
      y [b, d], in x's dtype, and the new float32 state.
    """
    arrays = arguments.checked(
        {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias},
        state_indices=state_indices,
    )
    arguments.check_selective(arrays, has_time=False)
    options = Options(checks.flag("dt_softplus", dt_softplus))
    name = "fused_selective_scan_step"
    return step(name, options, arguments.scan_request(name, implementation, arrays), arrays)


def ssd_step(
    state: ArrayLike,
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
    state_indices: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `ssd_scan`, whose arguments these are, without their time axis.

    All arithmetic is float32. A donated float32 state is updated in place. The batch and the heads
    may be sharded. The derivative is plain JAX.

    Args:
      state: [b, h, p, n], as a scan or the last step returned it.
      x, z: [b, h, p].
      dt: [b, h].
      B, C: [b, n] or [b, groups, n].
      state_indices: int [b]. `state` is then a pool with any number of slots, and row i takes slot
        `state_indices[i]`. A row is idle if there is no such slot, as for -1, or if a later row
        names it too. It gives 0 and writes nothing. The batch may not be sharded.

    Returns:
      y [b, h, p], in x's dtype, and the new float32 state.
    """
    arrays = arguments.checked(
        {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias},
        state_indices=state_indices,
    )
    arguments.check_ssd(arrays, has_time=False)
    options = Options(checks.flag("dt_softplus", dt_softplus), arguments.dt_limit(dt_limit))
    name = "fused_ssd_step"
    return step(name, options, arguments.scan_request(name, implementation, arrays), arrays)
