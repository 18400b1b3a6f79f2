"""Checks compiled functions against a reference, and times them side by side."""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

MAX_RELATIVE_ERROR = 0.01  # In the L2 norm. Rounding to bfloat16 alone gives about 0.002.
ROUNDS = 15
CALLS_PER_ROUND = 10
_ALL_COPIES = 2**29  # Bytes: many times the L2 cache.
_MOST_COPIES = 64


@jax.jit
def _relative_errors(actual: Any, expected: Any) -> list[jax.Array]:
    def error(a: jax.Array, e: jax.Array) -> jax.Array:
        return jnp.linalg.norm((a - e).ravel()) / jnp.linalg.norm(e.ravel())

    return jax.tree.leaves(jax.tree.map(error, actual, expected))


def checked_error(name: str, actual: Any, expected: Any) -> float:
    """The worst relative error among the arrays. Raises if it is too large, or NaN."""
    errors = [float(error) for error in _relative_errors(actual, expected)]
    if not all(error <= MAX_RELATIVE_ERROR for error in errors):
        raise RuntimeError(f"{name} is wrong: its relative errors are {errors}.")
    return max(errors)


def median_milliseconds(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = ROUNDS,
    calls_per_round: int = CALLS_PER_ROUND,
) -> dict[str, float]:
    """Contenders take turns, so that all meet the same clocks and temperature."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            jax.block_until_ready(call())
            start = time.perf_counter()
            for _ in range(calls_per_round):
                result = call()
            jax.block_until_ready(result)
            samples[name].append((time.perf_counter() - start) / calls_per_round * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


class _Rotating(jax.stages.Wrapped):
    """Gives each call the next copy of the inputs. Its base class keeps Cupti from jitting it."""

    def __init__(self, program: Callable, copies: Iterator[tuple]) -> None:
        self.program, self.copies = program, copies

    def __call__(self) -> Any:
        return self.program(*next(self.copies))


def device_milliseconds(
    programs: Mapping[str, Callable], inputs: tuple, rounds: int
) -> dict[str, float]:
    """For calls too short for the host's clock: the sum of their kernels, on inputs outside L2.

    That takes NVIDIA's profiler. Elsewhere it is the host's time after all.
    """
    count = min(_ALL_COPIES // sum(x.nbytes for x in jax.tree.leaves(inputs)), _MOST_COPIES)
    copies = itertools.cycle(
        [inputs, *(jax.device_put(inputs, may_alias=False) for _ in range(count))]
    )
    calls = {name: _Rotating(program, copies) for name, program in programs.items()}
    if (profiler := _profiler()) is None:
        return median_milliseconds(calls, rounds)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name] += profiler.measure(call, iterations=3)()[1]
    return {name: statistics.median(times) for name, times in samples.items()}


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
    if profiler := _profiler():
        for name, milliseconds in profiler.measure(compiled, aggregate=False)(*inputs)[1]:
            totals[name] += milliseconds
    return dict(totals.most_common())


def _profiler() -> Any:
    if "NVIDIA" not in jax.devices()[0].device_kind:
        return None
    from jax.experimental.mosaic.gpu.profiler import Cupti

    return Cupti(finalize=False)


def bytes_on_a_device(compiled: Any) -> int:
    """XLA's own account of the arguments, the results and the scratch."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
