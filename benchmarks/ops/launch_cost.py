"""What one launch costs under each launcher, from a chain of kernels that do almost nothing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl

import jax_fused
from harness.measure import checked_error
from harness.suite import Row, Suite, each, table
from jax_fused._device.addressing import load, store
from jax_fused._device.view import View
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch, like
from jax_fused._runtime.launchers import gpu_backend
from jax_fused._runtime.settings import current_settings
from jax_fused._runtime.targets import PLATFORMS, local_gpus
from jax_fused._tune.timing import median_milliseconds

CHAIN = 200
LAUNCHERS = ("native", "jax-triton")
ROUNDS = 100  # The host's share of the time is noisy.
# XLA's options, and whether the result takes the input's place. A new address makes XLA update the
# graph that it recorded.
MODES = {
    "graph, donated input": ({}, True),
    "graph, new result": ({}, False),
    "no graph": ({"xla_gpu_enable_command_buffer": ""}, False),
}
HEADER = """\
| Kernel | Run as | Native, µs | jax-triton, µs | Ratio |
|---|---|--:|--:|--:|"""


@triton.jit
def add_one(grid: tl.constexpr, x: View, y: View, config: tl.constexpr) -> None:
    at = (tl.arange(0, x.layout.size),)
    store(y, at, load(x, at) + 1)


def _add_one(x: jax.Array) -> jax.Array:
    backend = gpu_backend(current_settings(), next(filter(local_gpus, PLATFORMS)), None)
    kernel = Kernel(f"{__name__}:add_one", lambda _: Config())
    return launch(kernel, backend, kernel.config(backend), (1,), {"x": x}, {"y": like(x)})["y"]


def _attend(implementation: str, fixed: np.ndarray, x: jax.Array) -> jax.Array:
    return jax_fused.dot_product_attention(x, fixed, fixed, implementation=implementation)


def _steps() -> dict[str, tuple[Callable, Callable, np.ndarray]]:
    """One launch, the same in plain JAX, and an input."""
    x, keys = np.random.default_rng(0).standard_normal((2, 1, 16, 1, 32)).astype("float16")
    ours, plain = (functools.partial(_attend, name, keys) for name in ("triton", "xla"))
    return {
        "add one to 128 floats": (_add_one, lambda x: x + 1, np.arange(128, dtype="float32")),
        "attention over 16 tokens": (ours, plain, x),
    }


def _chain(step: Callable, length: int, x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, _: step(x), range(length), x)


def _repeating(chain: Callable, start: np.ndarray, options: dict, donates: bool) -> Callable:
    x = jax.device_put(start)
    compiled = jax.jit(chain, donate_argnums=(0,) * donates).lower(x).compile(options)

    def call() -> jax.Array:
        nonlocal x
        result = compiled(x)
        x = result if donates else x
        return result

    return call


def measure(name: str, length: int) -> Iterator[Row]:
    step, plain, start = _steps()[name]
    expected = _chain(plain, length, jax.device_put(start)).astype("float32")
    for mode, arguments in MODES.items():
        calls = {}
        for launcher in LAUNCHERS:
            with jax_fused.use_launcher(launcher):
                chain = functools.partial(_chain, step, length)
                calls[launcher] = _repeating(chain, start, *arguments)
            checked_error(f"{name}, {launcher}", calls[launcher](), expected)
        times = {k: ms * 1e3 / length for k, ms in median_milliseconds(calls, ROUNDS).items()}
        yield {"kernel": name, "mode": mode, "microseconds": times}


def cells(row: Row) -> list[Any]:
    ours, theirs = map(row["microseconds"].get, LAUNCHERS)
    return [row["kernel"], row["mode"], f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}x"]


def _jobs(small: bool) -> dict[str, tuple[str, int]]:
    has_gpu = jax.default_backend() == "gpu"  # Even a short chain needs one.
    return {x: (x, 3 if small else CHAIN) for x in _steps() if has_gpu or not small}


SUITE = Suite("launch", _jobs, each(lambda job: measure(*job)), table(HEADER, cells))
