"""Plans and launches the scan kernels for one shard. op.py has the shapes."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._abi.settings import Backend
from jax_fused._op.rule import Arrays
from jax_fused._scan import tiles as tables
from jax_fused._scan.options import CHUNK, Options
from jax_fused._triton.arguments import cdiv
from jax_fused._triton.launch import launch, like


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    batch, length, groups, channels = arrays["x"].shape
    state = arrays["A"].shape
    tiles = tables.forward_tiles(backend.target, arrays["x"].shape, state[-1])
    checkpoints = _float32(batch, cdiv(length, CHUNK), groups, state[-1], channels)
    return launch(
        "jax_fused._scan.kernels.forward:selective_scan_forward",
        backend,
        grid=(batch, groups, cdiv(channels, tiles.channels)),
        inputs={**dict.fromkeys(["D", "z", "dt_bias", "initial_state"]), **arrays},
        outputs={
            "y": like(arrays["x"]),
            "final_state": _float32(batch, *state),
            "checkpoints": checkpoints if "checkpoints" in wanted else None,
        },
        constants={"softplus": options.dt_softplus, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    initial_state: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    del initial_state  # It is the first checkpoint.
    batch, _, groups, channels = arrays["x"].shape
    tiles = tables.backward_tiles(backend.target, arrays["x"].shape, arrays["A"].shape[-1])
    blocks = cdiv(channels, tiles.channels)
    arrays |= {name: arrays[name].mT for name in ("A", "d_final_state")}
    arrays |= {name: jnp.moveaxis(arrays[name], 1, -1) for name in ("B", "C")}
    # Programs write their parts of a sum side by side. Atomics would vary the bits between runs.
    counts = {"A": batch, "D": batch, "dt_bias": batch, "B": blocks, "C": blocks}
    parts = {
        f"d_{name}": _float32(count, *arrays[name].shape) if name in arrays else None
        for name, count in counts.items()
    }
    results = launch(
        "jax_fused._scan.kernels.backward:selective_scan_backward",
        backend,
        grid=(batch, groups, blocks),
        inputs={**dict.fromkeys(["D", "z", "dt_bias"]), **arrays},
        outputs={
            **{f"d_{name}": like(arrays.get(name)) for name in ("x", "dt", "z")},
            "d_initial_state": like(arrays["d_final_state"]),
            **parts,
        },
        constants={"softplus": options.dt_softplus, "tiles": tiles},
        warps=tiles.warps,
    )
    gradients = {name: x.sum(0) if name in parts else x for name, x in results.items()}
    gradients |= {name: gradients[name].mT for name in ("d_A", "d_initial_state")}
    return gradients | {name: jnp.moveaxis(gradients[name], -1, 1) for name in ("d_B", "d_C")}
