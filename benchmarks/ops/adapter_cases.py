"""Each kind of adapter, and the ways to write it in plain JAX. None merges the update into w."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.case import Arrays, Case, normal
from jax_fused.peft._kronecker import first_size


def _lora(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return x @ w + (x @ a) @ b


def _joined_lora(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.hstack([x, x @ a]) @ jnp.vstack([w, b])


def _int8_lora(x: jax.Array, w: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    return (x @ w.values.astype(x.dtype)) * w.scales.astype(x.dtype) + (x @ a) @ b


def _formed_norm(w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.linalg.norm((w + a @ b).astype(jnp.float32), axis=0)


def _factored_norm(w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    of_update = b * (2 * (a.T @ w) + (a.T @ a) @ b)
    return jnp.sqrt(jnp.square(w.astype(jnp.float32)).sum(0) + of_update.sum(0, jnp.float32))


def _dora(norm: Callable, x: jax.Array, magnitude: jax.Array, **weights: jax.Array) -> jax.Array:
    gain = magnitude / jax.lax.stop_gradient(norm(**weights))
    return (gain * _lora(x, **weights)).astype(x.dtype)


def _formed_loha(x: Any, w: Any, a1: Any, b1: Any, a2: Any, b2: Any) -> jax.Array:
    return x @ w + x @ ((a1 @ b1) * (a2 @ b2))


def _paired_loha(x: Any, w: Any, a1: Any, b1: Any, a2: Any, b2: Any) -> jax.Array:
    a, b = a1[:, :, None] * a2[:, None], b1[:, None] * b2
    return _lora(x, w, a.reshape(len(a), -1), b.reshape(-1, w.shape[1]))


def _formed_lokr(x: jax.Array, w: jax.Array, w1: jax.Array, w2: jax.Array) -> jax.Array:
    return x @ w + x @ jnp.kron(w1.astype(jnp.float32), w2).astype(x.dtype)


def _factored_lokr(x: jax.Array, w: jax.Array, w1: jax.Array, w2: jax.Array) -> jax.Array:
    wide = x.dtype if jax.default_backend() == "gpu" else jnp.float32  # A CPU may sum in 16 bits.
    update = jnp.einsum("mij,io,jp->mop", x.reshape(len(x), len(w1), -1).astype(wide), w1, w2)
    return x @ w + update.reshape(len(x), -1).astype(x.dtype)


def _matrix(seed: int, inputs: int, outputs: int) -> jax.Array:
    return normal(seed, inputs, outputs, scale=inputs**-0.5)


def _pair(inputs: int, outputs: int, rank: int) -> Arrays:
    return {"a": _matrix(2, inputs, rank), "b": _matrix(3, rank, outputs)}


def _pair_and_magnitude(inputs: int, outputs: int, rank: int) -> Arrays:
    return _pair(inputs, outputs, rank) | {"magnitude": normal(4, outputs)}


def _two_pairs(inputs: int, outputs: int, rank: int) -> Arrays:
    first = {f"{name}1": x for name, x in _pair(inputs, outputs, rank).items()}
    return first | {"a2": normal(4, inputs, rank), "b2": _matrix(5, rank, outputs)}


def _kronecker_factors(inputs: int, outputs: int, rank: int) -> Arrays:
    """Split as PEFT does by default. The rank plays no part."""
    first = [first_size(size, -1) for size in (inputs, outputs)]
    return {"w1": _matrix(2, *first), "w2": _matrix(3, inputs // first[0], outputs // first[1])}


@dataclasses.dataclass(frozen=True)
class Kind:
    ours: Callable
    plain: dict[str, Callable]  # In float32, the first is the reference.
    adapter: Callable[[int, int, int], Arrays] = _pair
    base: Callable = lambda w: w


_GELU = functools.partial(jax_fused.lora_matmul, activation="gelu")
_DROPOUT = functools.partial(
    jax_fused.lora_matmul, dropout_rate=0.1, dropout_key=np.zeros(2, np.uint32)
)
KINDS = {
    "LoRA": Kind(jax_fused.lora_matmul, {"separate": _lora, "joined": _joined_lora}),
    "LoRA with GELU": Kind(_GELU, {"separate": lambda **x: jax.nn.gelu(_lora(**x))}),
    # Only our own plain path draws the same mask.
    "LoRA with dropout": Kind(
        _DROPOUT, {"ours": functools.partial(_DROPOUT, implementation="xla")}
    ),
    "LoRA on int8": Kind(jax_fused.lora_matmul, {"separate": _int8_lora}, base=jax_fused.quantize),
    "DoRA": Kind(
        jax_fused.dora_matmul,
        {
            "formed": functools.partial(_dora, _formed_norm),
            "factored": functools.partial(_dora, _factored_norm),
        },
        _pair_and_magnitude,
    ),
    "LoHa": Kind(
        jax_fused.loha_matmul, {"formed": _formed_loha, "paired": _paired_loha}, _two_pairs
    ),
    "LoKr": Kind(
        jax_fused.lokr_matmul,
        {"formed": _formed_lokr, "factored": _factored_lokr},
        _kronecker_factors,
    ),
}


def _layer(kind: Kind, rows: int, inputs: int, outputs: int, rank: int) -> Arrays:
    base = {"x": normal(0, rows, inputs), "w": kind.base(_matrix(1, inputs, outputs))}
    return base | kind.adapter(inputs, outputs, rank)


def adapter_case(name: str, rows: int, inputs: int, outputs: int, rank: int) -> Case:
    kind = KINDS[name]
    first = next(iter(kind.plain.values()))
    return Case(
        name=f"{name}, rank {rank}",
        shape=f"M {rows}, K {inputs}, N {outputs}",
        make_inputs=functools.partial(_layer, kind, rows, inputs, outputs, rank),
        reference=first,
        ours=kind.ours,
        peer_name="XLA",
        peer=first,
        trained=("x", *jax.eval_shape(lambda: kind.adapter(inputs, outputs, rank))),
        variants=kind.plain,
    )
