"""Compiles side by side: XLA's programs in threads, and our kernels in processes."""

import concurrent.futures
import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from unittest import mock

from jax_fused._runtime.targets import PLATFORMS, local_gpus, local_target


def in_threads(function: Callable, *arguments: Iterable, most: int | None = None) -> list:
    with concurrent.futures.ThreadPoolExecutor(most) as threads:
        return list(threads.map(function, *arguments))


def local_architecture() -> str | None:
    platform = next(filter(local_gpus, PLATFORMS), None)
    return platform and local_target(platform).architecture


@contextlib.contextmanager
def processes() -> Iterator[concurrent.futures.Executor]:
    """They do not open the GPU."""
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, JAX_PLATFORMS="cpu", JAX_FUSED_COMPILE_WORKERS="0"),
        concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool,
    ):
        yield pool
