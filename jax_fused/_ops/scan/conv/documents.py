"""The convolution with a state for each document: one call, with each piece as a sequence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op.gather import rows_or_zeros
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.slots import Documents, weights_of

_PIECE = 16


def convolving_in_pool(convolve: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def run(*static: Any, **arrays: jax.Array) -> Arrays:
        pool = arrays["initial_state"]
        size = max(_PIECE, pool.shape[1])
        documents = Documents.of(arrays, size)
        inputs = documents.cut(arrays)
        before = jnp.roll(inputs["x"][:, size - pool.shape[1] :], 1, 0)
        stored = rows_or_zeros(pool, documents.piece_slots())
        first = jnp.where((documents.pieces.offset == 0)[:, None, None], stored, before)
        found = convolve(*static, **weights_of(arrays), **inputs, initial_state=first)
        return documents.results(arrays, found["y"], found["final_state"])

    return run
