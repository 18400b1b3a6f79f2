"""Plans and launches one step for one shard. op.py has the shapes."""

from collections.abc import Collection

import jax

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.slots import live_slots
from jax_fused._ops.scan.delta import configs
from jax_fused._ops.scan.delta.options import Options
from jax_fused._runtime.settings import Backend


def step(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    state_indices: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    state, value = arrays["state"], arrays["value"]
    inputs = arrays | {"state": jax.lax.collapse(state, 1, 3)}  # As the caller has it.
    inputs["g"] = arrays["g"].reshape(*arrays["beta"].shape, -1)
    if state_indices is not None:
        inputs["slots"] = live_slots(state_indices, state)
    config = configs.STEP.config(backend, *state.shape[3:])
    results = launch(
        configs.STEP if state_indices is None else configs.POOLED_STEP,
        backend,
        config,
        (*value.shape[:3], cdiv(value.shape[3], config.block_v)),
        inputs,
        {"y": like(value), "new_state": like(inputs["state"])},
        seen_as={"state": state.shape, "new_state": state.shape},
        scale=run_time(options.scale),
        normalize=options.normalize_qk,
    )
    return results | {"new_state": results["new_state"].reshape(state.shape)}
