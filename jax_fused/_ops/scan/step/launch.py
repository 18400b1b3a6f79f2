"""Plans and launches one step for one shard. op.py has the shapes."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._kernel.launch import launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.options import Options
from jax_fused._runtime.settings import Backend

_STATE_PER_PROGRAM = 1024
_STATE_PER_THREAD = 32

# The axes to add, so that both scans have heads, rows within a head, and n. Mamba has one head.
_SELECTIVE_AXES: dict[str, Any] = {
    "state": 2,
    "x": 2,
    "dt": 2,
    "z": 2,
    "A": 1,
    "D": 1,
    "dt_bias": 1,
}
_SSD_AXES: dict[str, Any] = {"dt": 3, "A": (2, 3), "dt_bias": 2}


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int
    state: int


def _tiles(rows: int, state_size: int) -> Tiles:
    state = padded_tile(state_size)
    return Tiles(min(padded_tile(rows), _STATE_PER_PROGRAM // state), state)


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    is_ssd = arrays["x"].ndim > arrays["dt"].ndim
    axes = _SSD_AXES if is_ssd else _SELECTIVE_AXES
    inputs = {name: jnp.expand_dims(x, axes.get(name, ())) for name, x in arrays.items()}
    *leading, rows, state_size = seen = inputs["state"].shape
    inputs["state"] = jax.lax.collapse(arrays["state"], 1, 3)  # As the caller has it.
    tiles = _tiles(rows, state_size)
    lowest, highest = options.dt_limit or (None, None)
    results = launch(
        "jax_fused._ops.scan.step.kernels.forward:scan_step",
        backend,
        grid=(*leading, cdiv(rows, tiles.rows)),
        inputs={**dict.fromkeys(["D", "z", "dt_bias"]), **inputs},
        outputs={"y": like(inputs["x"]), "new_state": like(inputs["state"])},
        constants={
            "softplus": options.dt_softplus,
            "lowest": lowest,
            "highest": highest,
            "tiles": tiles,
        },
        warps=cdiv(tiles.rows * tiles.state, _STATE_PER_THREAD * backend.target.warp_size),
        in_place={"new_state": "state"},
        only_kept=["new_state"],
        seen_as={"state": seen, "new_state": seen},
    )
    return {
        "y": results["y"].reshape(arrays["x"].shape),
        "new_state": results["new_state"].reshape(arrays["state"].shape),
    }
