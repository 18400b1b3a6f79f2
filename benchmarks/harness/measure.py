"""Checks compiled functions against a reference, and measures their kernels and memory."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._tune.timing import device_milliseconds, nvidia_profiler

MAX_RELATIVE_ERROR = 0.01  # In the L2 norm. Rounding to bfloat16 alone gives about 0.002.


@jax.jit
def _relative_errors(actual: Any, expected: Any) -> list[jax.Array]:
    def error(a: jax.Array, e: jax.Array) -> jax.Array:
        return jnp.linalg.norm((a - e).ravel()) / jnp.linalg.norm(e.ravel())

    return jax.tree.leaves(jax.tree.map(error, actual, expected))


def checked_error(
    name: str, actual: Any, expected: Any, limit: float = MAX_RELATIVE_ERROR
) -> float:
    """The worst relative error among the arrays. Raises if it is too large, or NaN."""
    errors = [float(error) for error in _relative_errors(actual, expected)]
    if not all(error <= limit for error in errors):
        raise RuntimeError(f"{name} is wrong: its relative errors are {errors}.")
    return max(errors)


@functools.cache
def copy_bytes_per_microsecond() -> float:
    """Read plus written. It is float32, since XLA moves a 16-bit array a fifth more slowly."""
    size = 2**28 if jax.default_backend() == "gpu" else 2**16
    x = jax.random.normal(jax.random.key(0), size)
    ms = device_milliseconds({"copy": jax.jit(jnp.negative)}, (x,), rounds=3)["copy"]
    return 2 * x.nbytes / (1e3 * ms)


def kernel_milliseconds(compiled: Any, inputs: tuple) -> dict[str, float]:
    """One call's time in each kernel, the longest first. Empty without NVIDIA's profiler."""
    totals: collections.Counter = collections.Counter()
    if profiler := nvidia_profiler():
        for name, milliseconds in profiler.measure(compiled, aggregate=False)(*inputs)[1]:
            totals[name] += milliseconds
    return dict(totals.most_common())


def bytes_on_a_device(compiled: Any) -> int:
    """XLA's own account of the arguments, the results and the scratch."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
