"""Times compiled programs side by side."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

ROUNDS = 15
CALLS_PER_ROUND = 10
_ALL_COPIES = 2**29  # Bytes: many times the L2 cache.
_MOST_COPIES = 64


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
    calls = {name: _Rotating(x, copies) for name, x in programs.items()}  # type: ignore[abstract]
    if (profiler := nvidia_profiler()) is None:
        return median_milliseconds(calls, rounds)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name] += profiler.measure(call, iterations=3)()[1]
    return {name: statistics.median(times) for name, times in samples.items()}


def nvidia_profiler() -> Any:
    if "NVIDIA" not in jax.devices()[0].device_kind:
        return None
    from jax.experimental.mosaic.gpu.profiler import Cupti

    return Cupti(finalize=False)
