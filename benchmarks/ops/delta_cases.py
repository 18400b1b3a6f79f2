"""The gated delta rule and KDA, and Mamba-2, beside JLA where that is installed."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from harness.case import Arrays, Case, normal
from ops.scan_cases import ssd_case, step_case


def _jla(module: str, name: str) -> Callable | None:
    """jax-linear-attention runs only on Hopper, and under one release of JAX."""
    if importlib.util.find_spec("jla") is None or jax.default_backend() != "gpu":
        return None
    return getattr(importlib.import_module(f"jla.ops.mosaic_gpu.{module}"), name)


def delta_case(
    name: str, batch: int, length: int, heads: int, size: int, key_heads: int | None = None
) -> Case:
    """With `key_heads`, it also normalises its queries and keys, as Qwen3.5 does."""
    by_channel, normalizes = name == "KDA", key_heads is not None

    def unit(seed: int) -> jax.Array:
        x = normal(seed, batch, length, key_heads or heads, size, dtype="float32")
        return (x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(jnp.bfloat16)

    @jax.jit
    def make_inputs() -> Arrays:
        gate = normal(3, batch, length, heads, *[size] * by_channel, dtype="float32")
        return {
            "value": normal(0, batch, length, heads, size),
            "query": unit(1),
            "key": unit(2),
            "g": jax.nn.log_sigmoid(gate) / 16,
            "beta": jax.nn.sigmoid(normal(4, batch, length, heads)),
        }

    theirs = _jla(*["kda" if by_channel else "gated_delta_rule"] * 2)

    def jla(query: Any, key: Any, value: Any, g: Any, beta: Any) -> jax.Array:
        return theirs(query, key, value, g, beta, use_qk_l2norm=normalizes)[0]

    ours = functools.partial(jax_fused.gated_delta_rule, normalize_qk=normalizes)
    plain = functools.partial(ours, implementation="xla")
    shape = f"b {batch}, t {length}, heads {heads}/{key_heads or heads} x {size}"
    trained, variants = ("query", "key", "value", "g", "beta"), {"JLA": jla} if theirs else {}
    return Case(name, shape, make_inputs, plain, ours, "XLA", plain, trained, variants)


def _mamba2(*sizes: int) -> Case:
    """JLA has no dt and no D. It gets neither, and so computes less."""
    case, theirs = ssd_case(*sizes), _jla("scalar_gate", "simple_gla")

    def jla(x: Any, dt: Any, B: Any, C: Any, **_: Any) -> jax.Array:
        return theirs(C[:, :, None], B[:, :, None], x, -jnp.abs(dt) / 16, scale=1.0)[0]

    variants = {"JLA, without dt and D": jla} if theirs else {}
    return dataclasses.replace(case, name="Mamba-2", variants=variants)


def scans(longer: int = 1) -> Iterator[Case]:
    yield delta_case("gated delta", 4, 4096 * longer, 32, 128)
    if longer == 1:
        yield delta_case("gated delta, long", 1, 32768, 32, 128)
        yield delta_case("Qwen3.5", 4, 4096, 32, 128, key_heads=16)
    yield delta_case("KDA", 4, 4096 * longer, 32, 128)
    yield _mamba2(4, 4096 * longer, 64, 64, 128)


def small_scans(longer: int = 1) -> Iterator[Case]:
    yield delta_case("KDA", 1, 8 * longer, 1, 8)


def steps(small: bool) -> Iterator[Case]:
    batch, heads, size = (2, 2, 8) if small else (256, 32, 128)
    case, state = delta_case("", batch, 1, heads, size, heads // 2), (batch, heads, size, size)
    yield step_case(jax_fused.gated_delta_step, case, state, "float32", normalize_qk=True)
