"""Plans and launches the convolution's kernels for one shard. op.py has the shapes."""

import dataclasses
from collections.abc import Collection

import jax

from jax_fused._abi.settings import Backend
from jax_fused._op.rule import Arrays
from jax_fused._scan.conv import neighbours
from jax_fused._scan.conv.options import Options
from jax_fused._scan.documents import marks_of
from jax_fused._triton.arguments import cdiv, padded_tile
from jax_fused._triton.launch import float32, launch, like

_KERNELS = "jax_fused._scan.conv.kernels"
_OPTIONAL = dict.fromkeys(["bias", "initial_state"])
_WARPS = 4
_SPAN = 128  # Steps for one backward program, which writes a part of the weights' gradients.


@dataclasses.dataclass(frozen=True)
class Tiles:
    steps: int
    channels: int


def _tiles(x: jax.Array, entries: int) -> Tiles:
    channels = min(padded_tile(x.shape[2]), 256)
    return Tiles(min(entries // channels, padded_tile(x.shape[1]), _SPAN), channels)


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    segment_ids: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    x, width, marks = arrays["x"], len(arrays["weight"]), marks_of(segment_ids)
    (batch, length, channels), tiles = x.shape, _tiles(x, 4096)
    state = jax.ShapeDtypeStruct((batch, width - 1, channels), x.dtype)
    return launch(
        f"{_KERNELS}.forward:causal_conv1d_forward",
        backend,
        grid=(batch, cdiv(length, tiles.steps), cdiv(channels, tiles.channels)),
        inputs={
            **_OPTIONAL,
            **arrays,
            "earlier": None if marks is None else neighbours.earlier(marks, width),
        },
        outputs={"y": like(x), "final_state": state if "final_state" in wanted else None},
        constants={"has_silu": options.has_silu, "tiles": tiles},
        warps=_WARPS,
    )


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    segment_ids: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    x, width, marks = arrays["x"], len(arrays["weight"]), marks_of(segment_ids)
    (batch, length, channels), tiles = x.shape, _tiles(x, 1024)
    spans = cdiv(length + (width - 1) * ("initial_state" in arrays), _SPAN)
    # Programs write their parts of a sum side by side. Atomics would vary the bits between runs.
    parts = {
        f"d_{name}": float32(batch * spans, *arrays[name].shape) if name in arrays else None
        for name in ("weight", "bias")
    }
    results = launch(
        f"{_KERNELS}.backward:causal_conv1d_backward",
        backend,
        grid=(batch, spans, cdiv(channels, tiles.channels)),
        inputs={
            **_OPTIONAL,
            "d_final_state": None,
            **arrays,
            "earlier": None if marks is None else neighbours.earlier(marks, width),
            "later": None if marks is None else neighbours.later(marks, width),
        },
        outputs={"d_x": like(x), "d_initial_state": like(arrays.get("initial_state")), **parts},
        constants={"has_silu": options.has_silu, "span_steps": _SPAN, "tiles": tiles},
        warps=_WARPS,
    )
    return {name: x.sum(0) if name in parts else x for name, x in results.items()}


def step(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    batch, channels = arrays["x"].shape
    tile = min(padded_tile(channels), 1024)
    return launch(
        f"{_KERNELS}.step:causal_conv1d_step",
        backend,
        grid=(batch, cdiv(channels, tile)),
        inputs={"bias": None, **arrays},
        outputs={"y": like(arrays["x"]), "new_state": like(arrays["state"])},
        constants={"has_silu": options.has_silu, "tile": tile},
        warps=_WARPS,
        in_place={"new_state": "state"},
    )
