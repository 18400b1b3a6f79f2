"""Plans and launches one step for one shard. ../common/operands.py has the shapes."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.operands import SELECTIVE, SSD
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.slots import live_slots
from jax_fused._ops.scan.step.configs import POOLED_STEP, STEP
from jax_fused._runtime.settings import Backend


def _with_heads_and_rows(arrays: Arrays) -> Arrays:
    """Both scans get an axis of heads and one of rows in a head. Mamba has one head."""
    is_ssd = arrays["x"].ndim > arrays["dt"].ndim
    operands = (SSD if is_ssd else SELECTIVE).for_one_step().operands("state")
    factors = {operand.name: operand.factors for operand in operands}

    def expanded(name: str, array: jax.Array) -> jax.Array:
        if "e" not in factors[name] or "p" in factors[name]:
            return array
        axis = factors[name].index("e") + is_ssd
        lacks_n = is_ssd and name == "A"  # A head has one rate.
        return jnp.expand_dims(array, (axis, axis + 1) if lacks_n else axis)

    return {name: expanded(name, x) for name, x in arrays.items()}


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    state_indices: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    inputs = _with_heads_and_rows(arrays)
    _, *by_head, rows, state_size = seen = inputs["state"].shape
    inputs["state"] = jax.lax.collapse(arrays["state"], 1, 3)  # As the caller has it.
    if state_indices is not None:
        inputs["slots"] = live_slots(state_indices, arrays["state"])
    config = STEP.config(backend, rows, state_size)
    lowest, highest = map(run_time, options.dt_limit) if options.dt_limit else (None, None)
    results = launch(
        STEP if state_indices is None else POOLED_STEP,
        backend,
        config,
        (len(arrays["x"]), *by_head, cdiv(rows, config.block_p)),
        inputs,
        {"y": like(inputs["x"]), "new_state": like(inputs["state"])},
        seen_as={"state": seen, "new_state": seen},
        softplus=options.dt_softplus,
        lowest=lowest,
        highest=highest,
    )
    return {
        "y": results["y"].reshape(arrays["x"].shape),
        "new_state": results["new_state"].reshape(arrays["state"].shape),
    }
