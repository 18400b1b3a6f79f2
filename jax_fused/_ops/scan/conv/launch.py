"""Plans and launches the convolution's kernels for one shard. op.py has the shapes."""

import dataclasses
import functools
from collections.abc import Collection

import jax

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import marks_of
from jax_fused._ops.scan.conv import neighbours
from jax_fused._ops.scan.conv.halo import halo
from jax_fused._ops.scan.conv.options import Options
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.scan.conv.kernels"
_OPTIONAL = dict.fromkeys(["bias", "initial_state"])
_WARPS = 4
_SPAN = 128  # Steps for one backward program, which writes a part of the weights' gradients.
_MAPPED_AT_ONCE = 4096
_SUMMED_AT_ONCE = 512  # Each entry keeps a sum for each row of the weight.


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
    x, width, marks = arrays["x"], len(arrays["weight"]), marks_of(segment_ids, options.time)
    (batch, length, channels), tiles = x.shape, _tiles(x, _MAPPED_AT_ONCE)
    state = jax.ShapeDtypeStruct((batch, width - 1, channels), x.dtype)
    first = halo(options.time, marks, width, x, arrays.get("initial_state"))
    results = launch(
        f"{_KERNELS}.forward:causal_conv1d_forward",
        backend,
        grid=(batch, cdiv(length, tiles.steps), cdiv(channels, tiles.channels)),
        inputs={
            **_OPTIONAL,
            **arrays,
            "initial_state": first,
            "earlier": None if marks is None else neighbours.earlier(marks, width),
        },
        outputs={"y": like(x), "final_state": state if "final_state" in wanted else None},
        constants={"has_silu": options.has_silu, "tiles": tiles},
        warps=_WARPS,
    )
    return {name: x if name == "y" else options.time.only_on(-1, x) for name, x in results.items()}


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    segment_ids: jax.Array | None = None,
    **arrays: jax.Array,
) -> Arrays:
    time, marks = options.time, marks_of(segment_ids, options.time)
    if time.count == 1:
        return _gradients(backend, options, marks, arrays)
    from_inputs = functools.partial(halo, time, marks, len(arrays["weight"]))
    first, pull_back = jax.vjp(from_inputs, arrays["x"], arrays.get("initial_state"))
    assert first is not None
    arrays["initial_state"] = first
    if "d_final_state" in arrays:
        arrays["d_final_state"] = time.only_on(-1, arrays["d_final_state"])
    gradients = _gradients(backend, options, marks, arrays)
    d_x, d_initial_state = pull_back(gradients["d_initial_state"])
    return gradients | {"d_x": gradients["d_x"] + d_x, "d_initial_state": d_initial_state}


def _gradients(
    backend: Backend, options: Options, marks: jax.Array | None, arrays: Arrays
) -> Arrays:
    x, width = arrays["x"], len(arrays["weight"])
    (batch, length, channels), tiles = x.shape, _tiles(x, _SUMMED_AT_ONCE)
    d_final_state, spans = arrays.pop("d_final_state", None), cdiv(length, _SPAN)
    # Programs write their parts of a sum side by side. Atomics would vary the bits between runs.
    parts = {
        f"d_{name}": float32(batch * spans, *arrays[name].shape) if name in arrays else None
        for name in ("weight", "bias")
    }
    results = launch(
        f"{_KERNELS}.backward_weights:causal_conv1d_backward_weights",
        backend,
        grid=(batch, spans, cdiv(channels, tiles.channels)),
        inputs={
            **_OPTIONAL,
            **arrays,
            "earlier": None if marks is None else neighbours.earlier(marks, width),
        },
        outputs={"d_linear": like(x) if options.has_silu else None, **parts},
        constants={"span_steps": _SPAN, "tiles": tiles},
        warps=_WARPS,
    )
    slots, tiles = length + (width - 1) * ("initial_state" in arrays), _tiles(x, _MAPPED_AT_ONCE)
    return {name: results[name].sum(0) for name in parts if name in results} | launch(
        f"{_KERNELS}.backward_inputs:causal_conv1d_backward_inputs",
        backend,
        grid=(batch, cdiv(slots, tiles.steps), cdiv(channels, tiles.channels)),
        inputs={
            "weight": arrays["weight"],
            "later": None if marks is None else neighbours.later(marks, width),
            "d_linear": results.get("d_linear", arrays["d_y"]),
            "d_final_state": d_final_state,
        },
        outputs={"d_x": like(x), "d_initial_state": like(arrays.get("initial_state"))},
        constants={"tiles": tiles},
        warps=_WARPS,
    )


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
        only_kept=["new_state"],
    )
