"""The convolution and its step in plain JAX. op.py has the shapes."""

import jax
import jax.numpy as jnp

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import marks_of, without_padding
from jax_fused._ops.scan.conv import neighbours
from jax_fused._ops.scan.conv.halo import halo
from jax_fused._ops.scan.conv.options import Options


def forward(
    options: Options,
    *,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    initial_state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> Arrays:
    width, length, marks = len(weight), x.shape[1], marks_of(segment_ids, options.time)
    wide = wide_dtype(x.dtype, weight.dtype)
    initial_state = halo(options.time, marks, width, x, initial_state)
    if initial_state is None:
        initial_state = jnp.zeros_like(x, shape=(x.shape[0], width - 1, x.shape[2]))
    by_slot = jnp.pad(jnp.concatenate([initial_state, x], 1), [(0, 0), (1, 0), (0, 0)]).astype(wide)
    if marks is None:
        window = [jax.lax.dynamic_slice_in_dim(by_slot, 1 + k, length, 1) for k in range(width)]
        final_state = jax.lax.dynamic_slice_in_dim(by_slot, 1 + length, width - 1, 1)
    else:
        slots = neighbours.earlier(marks, width)[:, ::-1, :, None]
        window = [neighbours.at_slots(by_slot, slots[:, k, width:-1]) for k in range(width)]
        final_state = neighbours.at_slots(by_slot, slots[:, :-1, -1])
    y = jnp.zeros((), wide) if bias is None else bias.astype(wide)
    for row, inputs in zip(weight.astype(wide), window, strict=True):
        y += row * inputs
    y = without_padding(jax.nn.silu(y) if options.has_silu else y, marks)
    final_state = options.time.only_on(-1, final_state)
    return {"y": y.astype(x.dtype), "final_state": final_state.astype(x.dtype)}


def step(options: Options, *, state: jax.Array, x: jax.Array, **weights: jax.Array) -> Arrays:
    results = forward(options, x=x[:, None], initial_state=state, **weights)
    return {"y": results["y"][:, 0], "new_state": results["final_state"]}
