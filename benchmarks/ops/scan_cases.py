"""The scans, their convolution and their steps, beside plain XLA."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.case import Arrays, Case, normal


def _scan_from(state: jax.Array | None, **arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, dt, A, B, C, D, z, dt_bias = (
        arrays[name].astype(jnp.float32) for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")
    )
    step = jax.nn.softplus(dt + dt_bias)
    decays, states = jax.lax.associative_scan(
        lambda early, late: (early[0] * late[0], early[1] * late[0] + late[1]),
        (jnp.exp(step[..., None] * A), (step * x)[..., None] * B[:, :, None]),
        axis=1,
    )
    if state is not None:
        states += decays * state[:, None]
    y = ((states * C[:, :, None]).sum(-1) + D * x) * jax.nn.silu(z)
    return states[:, -1], y.astype(arrays["x"].dtype)


def associative_scan(**arrays: jax.Array) -> jax.Array:
    return _scan_from(None, **arrays)[1]


def chunked_scan(chunk: int, **arrays: jax.Array) -> jax.Array:
    """A loop over associative scans, each of which the backward pass recomputes."""
    x, timed = arrays["x"], {name: a for name, a in arrays.items() if a.ndim == 3}
    chunks = {k: a.reshape(len(a), -1, chunk, a.shape[2]).swapaxes(0, 1) for k, a in timed.items()}
    advance = jax.checkpoint(lambda state, own: _scan_from(state, **arrays | own))
    _, y = jax.lax.scan(advance, jnp.zeros((len(x), *arrays["A"].shape)), chunks)
    return y.swapaxes(0, 1).reshape(x.shape)


def scan_case(name: str, batch: int, length: int, channels: int, state: int = 16) -> Case:
    return Case(
        name=f"scan, {name}",
        shape=f"b {batch}, t {length}, d {channels}, n {state}",
        make_inputs=lambda: {
            "x": normal(0, batch, length, channels),
            "dt": normal(1, batch, length, channels),
            "A": -jnp.exp(normal(2, channels, state, dtype="float32")),
            "B": normal(3, batch, length, state),
            "C": normal(4, batch, length, state),
            "D": normal(5, channels, dtype="float32"),
            "z": normal(6, batch, length, channels),
            "dt_bias": normal(7, channels, dtype="float32") - 3,
        },
        reference=associative_scan,
        ours=functools.partial(jax_fused.selective_scan, dt_softplus=True),
        peer_name="XLA associative scan",
        peer=associative_scan,
        trained=("x", "dt", "A", "B", "C", "D", "z", "dt_bias"),
    )


def _chunked_ssd(chunk: int = 64, **arrays: jax.Array) -> jax.Array:
    """All chunks as one batch of products in x's dtype, and a loop over their states."""
    x, A, D = arrays["x"], arrays["A"], arrays["D"]
    step = jax.nn.softplus(arrays["dt"].astype(jnp.float32) + arrays["dt_bias"])
    step, u, B, C = (
        a.reshape(len(x), -1, chunk, *a.shape[2:]) for a in (step, x, arrays["B"], arrays["C"])
    )

    def product(spec: str, *operands: jax.Array) -> jax.Array:
        rounded = (a.astype(x.dtype) for a in operands)
        return jnp.einsum(spec, *rounded, preferred_element_type=jnp.float32)

    logs = (step * A).cumsum(2)
    between = logs.mT[..., None] - logs.mT[..., None, :]
    between = jnp.exp(jnp.where(np.tri(chunk, dtype=bool), between, -jnp.inf))
    weights = product("bcin,bcjn->bcij", C, B)[:, :, None] * between * step.mT[..., None, :]
    shares = jnp.exp(logs[:, :, -1:] - logs) * step
    added = product("bcjhp,bcjn->cbhpn", shares[..., None] * u, B)
    _, states = jax.lax.scan(
        lambda state, now: (now[0][..., None, None] * state + now[1], state),
        jnp.zeros_like(added[0]),
        (jnp.exp(logs[:, :, -1]).swapaxes(0, 1), added),
    )
    y = product("bchij,bcjhp->bcihp", weights, u)
    y += jnp.exp(logs)[..., None] * product("bcin,cbhpn->bcihp", C, states)
    return (y.reshape(x.shape) + D[:, None] * x).astype(x.dtype)


def ssd_case(batch: int, length: int, heads: int, head_size: int, state: int) -> Case:
    """Without z, since a Mamba-2 block gates in its norm."""
    per_head = scan_case("Mamba-2", batch, length, heads, state)

    def make_inputs() -> Arrays:
        arrays = {name: x for name, x in per_head.make_inputs().items() if name != "z"}
        return arrays | {"x": normal(0, batch, length, heads, head_size), "A": arrays["A"][:, 0]}

    return dataclasses.replace(
        per_head,
        shape=f"b {batch}, t {length}, h {heads}, p {head_size}, n {state}",
        make_inputs=make_inputs,
        reference=_chunked_ssd,
        ours=functools.partial(jax_fused.ssd_scan, dt_softplus=True),
        peer_name="XLA in chunks",
        peer=_chunked_ssd,
        trained=tuple(name for name in per_head.trained if name != "z"),
    )


def shifted_sums(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0), (len(weight) - 1, 0), (0, 0)]).astype(jnp.float32)
    total = sum(padded[:, i : i + x.shape[1]] * row for i, row in enumerate(weight))
    return jax.nn.silu(total + bias).astype(x.dtype)


def convolution_case(batch: int, length: int, channels: int) -> Case:
    return Case(
        name="scan's convolution",
        shape=f"b {batch}, t {length}, d {channels}, width 4",
        make_inputs=lambda: {
            "x": normal(0, batch, length, channels),
            "weight": normal(1, 4, channels),
            "bias": normal(2, channels),
        },
        reference=shifted_sums,
        ours=functools.partial(jax_fused.causal_conv1d, activation="silu"),
        peer_name="XLA",
        peer=shifted_sums,
        trained=("x", "weight", "bias"),
    )


def step_case(
    step: Callable, of: Case, state_shape: tuple[int, ...], state_dtype: str, **options: Any
) -> Case:
    def make_inputs() -> Arrays:
        arrays = {name: x[:, 0] if x.ndim > 2 else x for name, x in of.make_inputs().items()}
        return arrays | {"state": normal(8, *state_shape, dtype=state_dtype)}

    ours = functools.partial(step, **options)
    plain = functools.partial(ours, implementation="xla")
    return Case(step.__name__, of.shape, make_inputs, plain, ours, "XLA", plain, trained=())


def steps(small: bool) -> Iterator[Case]:
    batch, heads = (2, 1) if small else (256, 64)
    channels = 64 * heads
    case, state = scan_case("", batch, 1, channels), (batch, channels, 16)
    yield step_case(jax_fused.selective_scan_step, case, state, "float32", dt_softplus=True)
    case, state = ssd_case(batch, 1, heads, 64, 128), (batch, heads, 64, 128)
    yield step_case(jax_fused.ssd_step, case, state, "float32", dt_softplus=True)
    case, state = convolution_case(batch, 1, channels), (batch, 3, channels)
    yield step_case(jax_fused.causal_conv1d_step, case, state, "bfloat16", activation="silu")


def scans(longer: int = 1) -> Iterator[Case]:
    yield scan_case("wide", 8, 2048 * longer, 4096)
    yield scan_case("long", 1, 16384 * longer, 2048)


def small_scans(longer: int = 1) -> Iterator[Case]:
    yield scan_case("wide", 1, 8 * longer, 16)
