"""Turns exponents into running sums, from which kernels take the decay between any two steps.

One float32 sum would lose small steps after a large one. So an exponent is split into a coarse
part and a fine one. The sums of each are exact, so no difference depends on an earlier document.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.reference import with_length
from jax_fused._runtime.settings import Backend

RESTART = -1e4  # An exponent whose decay is exactly 0. `jax.debug_infs` would stop at -inf.


@dataclasses.dataclass(frozen=True)
class SumsConfig(Config):
    chunk: int
    block_h: int


SUMS = Kernel(
    "jax_fused._ops.scan.common.kernels.running_sums:scan_running_sums",
    lambda _, chunk, heads: SumsConfig(chunk, min(next_power_of_2(heads), 16)),
    axes={"bt": "step exponent marks", "b.c": "decays", "bc": "boundaries", "**": "grid"},
)


def between_steps(exponent: jax.Array) -> jax.Array:
    """For a reference: from a chunk's [steps, ...] to the decay [i, j, ...] from step j to i."""
    i, j = np.indices((len(exponent), len(exponent), *[1] * (exponent.ndim - 1)))[:2]
    # A sum for each j: differences of one running sum would lose small steps after a large one.
    return jnp.where(i >= j, jnp.exp(jnp.where(i > j, exponent[:, None], 0).cumsum(0)), 0)


def by_chunk(array: jax.Array, chunk: int) -> jax.Array:
    """From [b, t, g, e] to [b, g, e, chunks, chunk], with zeros past the end."""
    chunks = cdiv(array.shape[1], chunk)
    array = with_length(jnp.moveaxis(array, 1, -1), chunks * chunk, -1)
    return array.reshape(*array.shape[:-1], chunks, chunk)


def by_step(array: jax.Array, length: int) -> jax.Array:
    """Undoes `by_chunk`."""
    return jnp.moveaxis(with_length(jax.lax.collapse(array, 3), length, -1), -1, 1)


def running_sums(
    backend: Backend,
    step: jax.Array,
    exponent: jax.Array | None,
    marks: jax.Array | None,
    chunk: int,
) -> Arrays:
    """From [b, t, g, e] to `decays` [b, g, e, chunks, 4, chunk]. An exponent of None is zeros.

    The four fields are the step, the two sums, and the decay from the step to the chunk's end. With
    `marks`, nothing decays at padding and nothing is left at a restart. It then also returns
    `boundaries` [b, 1, 1, chunks, 4, chunk], whose fields kernels/running_sums.py has.
    """
    batch, length, groups, members = step.shape
    chunks, heads = cdiv(length, chunk), groups * members
    config, fields = SUMS.config(backend, chunk, heads), (chunks, 4, chunk)
    inputs = {"step": step, "exponent": exponent}
    outputs = {
        "decays": float32(batch, groups, members, *fields),
        "boundaries": None if marks is None else float32(batch, 1, 1, *fields),
    }
    seen_as: dict[str, tuple] = dict.fromkeys(inputs, (batch, length, heads))
    seen_as |= {"decays": (batch, heads, *fields), "boundaries": (batch, *fields)}
    grid = (batch, chunks, cdiv(heads, config.block_h))
    return launch(SUMS, backend, config, grid, inputs | {"marks": marks}, outputs, seen_as)


def step_gradients(decays: jax.Array, parts: Arrays, length: int) -> tuple[jax.Array, ...]:
    """Of the step and its exponent, [b, t, g, e], from parts [count, b, g, e, chunks, chunk].

    An exponent's gradient is the sum over the paths that pass its step.
    """
    d_step, d_exponent, from_start, to_end = (
        parts[name].sum(0) for name in ("d_step", "d_exponent", "from_start", "to_end")
    )
    started = (to_end * decays[..., 0, :]).cumsum(-1)
    d_exponent += jnp.pad(started[..., :-1], [(0, 0)] * 4 + [(1, 0)])
    d_exponent += jax.lax.cumsum(from_start, 4, reverse=True)
    return by_step(d_step + to_end, length), by_step(d_exponent, length)
