"""The error of attention's gradients in bfloat16, where keys have a mean of 10 and values of 5."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.suite import Row, Suite, each, table

HEADER = """\
| Mask | Tokens | Head size | dq: ours | `jax.nn` | cuDNN | dk: ours | `jax.nn` | cuDNN |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""
_SIZES = {"causal": [(512, 64), (16384, 128)], "full": [(512, 64), (8192, 64), (24576, 128)]}


def _exact(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> jax.Array:
    """`jax.nn` would take the softmax in float32."""
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores, where=jnp.tri(len(query[0]), dtype=bool) | (not is_causal))
    return jnp.einsum("bnts,bsnh->btnh", weights, value)


def measure(mask: str, length: int, head_size: int) -> Row:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [(normal((1, length, 2, head_size)) + x).astype(jnp.bfloat16) for x in (0, 10, 5, 0)]

    def gradients(attend: Callable, *arrays: Any) -> list[np.ndarray]:
        attend = functools.partial(attend, is_causal=mask == "causal")
        pulled_back = jax.jit(lambda *x: jax.vjp(attend, *x[:3])[1](x[3]))(*arrays)
        return [np.asarray(x, np.float64) for x in pulled_back[:2]]

    with jax.enable_x64():
        exact = gradients(_exact, *(x.astype(np.float64) for x in arrays))
    peer = "cudnn" if jax.default_backend() == "gpu" else "xla"
    ways: dict[str, Callable] = {
        "ours": jax_fused.dot_product_attention,
        "jax.nn": jax.nn.dot_product_attention,
        "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation=peer),
    }
    found = {name: gradients(attend, *arrays) for name, attend in ways.items()}
    errors = {
        name: {k: np.linalg.norm(x[i] - right) / np.linalg.norm(right) for k, x in found.items()}
        for i, (name, right) in enumerate(zip(["dq", "dk"], exact, strict=True))
    }
    return {"mask": mask, "tokens": length, "head_size": head_size, **errors}


def cells(row: Row) -> list[Any]:
    errors = (f"{x:.1%}" for name in ("dq", "dk") for x in row[name].values())
    return [row["mask"], row["tokens"], row["head_size"], *errors]


def _jobs(small: bool) -> dict[str, tuple]:
    sizes = {mask: [(64, 16)] for mask in _SIZES} if small else _SIZES
    return {f"{mask}, {x[0]} tokens": (mask, *x) for mask in sizes for x in sizes[mask]}


SUITE = Suite("accuracy", _jobs, each(lambda job: [measure(*job)]), table(HEADER, cells))
