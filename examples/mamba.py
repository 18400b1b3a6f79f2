"""Mamba and Mamba-2 blocks, for whole sequences and for one step.

A block takes its parameters, an input [batch, time, width] and a state, which may be None. An input
with no time axis is one step. It returns its output and the new state.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused

Parameters = dict[str, jax.Array]
State = tuple[jax.Array, jax.Array]  # The convolution's and the scan's.

CONVOLUTION_WIDTH = 4
_STEPS = {
    jax_fused.causal_conv1d: jax_fused.causal_conv1d_step,
    jax_fused.selective_scan: jax_fused.selective_scan_step,
    jax_fused.ssd_scan: jax_fused.ssd_step,
}


def mamba(
    p: Parameters,
    inputs: jax.Array,
    state: State | None = None,
    *,
    segment_ids: jax.Array | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, State]:
    run, (window, memory) = _runner(inputs, segment_ids, implementation), state or (None, None)
    x, z = jnp.split(inputs @ p["in"], 2, axis=-1)
    x, window = run(
        jax_fused.causal_conv1d, window, x, p["conv"], p["conv_bias"], activation="silu"
    )
    rank, state_size = len(p["dt"]), p["A_log"].shape[1]
    dt, B, C = jnp.split(x @ p["x"], [rank, rank + state_size], axis=-1)
    arrays = x, dt @ p["dt"], -jnp.exp(p["A_log"]), B, C, p["D"], z
    y, memory = run(
        jax_fused.selective_scan, memory, *arrays, dt_bias=p["dt_bias"], dt_softplus=True
    )
    return y @ p["out"], (window, memory)


def mamba2(
    p: Parameters,
    inputs: jax.Array,
    state: State | None = None,
    *,
    segment_ids: jax.Array | None = None,
    implementation: str | None = None,
    dt_limit: tuple[float, float] | None = None,
) -> tuple[jax.Array, State]:
    """The norm's weight is [groups, channels of a group]."""
    run, (window, memory) = _runner(inputs, segment_ids, implementation), state or (None, None)
    channels, heads, groups = p["norm"].size, len(p["A_log"]), len(p["norm"])

    def split_into(count: int, array: jax.Array) -> jax.Array:
        return array.reshape(*inputs.shape[:-1], count, -1)

    z, x, dt = jnp.split(inputs @ p["in"], [channels, p["in"].shape[1] - heads], axis=-1)
    x, window = run(
        jax_fused.causal_conv1d, window, x, p["conv"], p["conv_bias"], activation="silu"
    )
    B, C = (split_into(groups, half) for half in jnp.split(x[..., channels:], 2, axis=-1))
    arrays = split_into(heads, x[..., :channels]), dt, -jnp.exp(p["A_log"]), B, C, p["D"]
    steps = {"dt_bias": p["dt_bias"], "dt_softplus": True, "dt_limit": dt_limit}
    y, memory = run(jax_fused.ssd_scan, memory, *arrays, split_into(heads, z), **steps)
    y = rms_norm(split_into(groups, y)) * p["norm"]
    return y.reshape(z.shape) @ p["out"], (window, memory)


def rms_norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


def _runner(inputs: jax.Array, segment_ids: Any, implementation: str | None) -> Callable:
    def run(op: Callable, state: jax.Array | None, *arrays: jax.Array, **options: Any) -> tuple:
        options["implementation"] = implementation
        if inputs.ndim == 2:
            return _STEPS[op](state, *arrays, **options)
        options |= {"initial_state": state, "segment_ids": segment_ids}
        return op(*arrays, **options, return_final_state=True)

    return run


def dense(generator: np.random.Generator, inputs: int, outputs: int) -> jax.Array:
    return jnp.asarray(generator.normal(0, inputs**-0.5, (inputs, outputs)), jnp.float32)


def initial_mamba(generator: np.random.Generator, width: int, state_size: int) -> Parameters:
    channels, rank = 2 * width, -(-width // 16)
    return _initial_shared(generator, width, convolved=channels, steps=channels) | {
        "in": dense(generator, width, 2 * channels),
        "x": dense(generator, channels, rank + 2 * state_size),
        "dt": dense(generator, rank, channels),
        "A_log": jnp.tile(jnp.log(jnp.arange(1.0, state_size + 1)), (channels, 1)),
    }


def initial_mamba2(generator: np.random.Generator, width: int, state_size: int) -> Parameters:
    channels, heads = 2 * width, 4
    convolved = channels + 2 * state_size
    return _initial_shared(generator, width, convolved=convolved, steps=heads) | {
        "in": dense(generator, width, channels + convolved + heads),
        "A_log": jnp.log(jnp.arange(1.0, heads + 1)),
        "norm": jnp.ones((1, channels)),
    }


def _initial_shared(
    generator: np.random.Generator, width: int, *, convolved: int, steps: int
) -> Parameters:
    return {
        "conv": dense(generator, CONVOLUTION_WIDTH, convolved),
        "conv_bias": jnp.zeros(convolved),
        "dt_bias": jnp.log(jnp.expm1(jnp.geomspace(1e-3, 1e-1, steps))),  # Undoes softplus.
        "D": jnp.ones(steps),
        "out": dense(generator, 2 * width, width),
    }
