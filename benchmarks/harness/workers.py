"""Processes that compile kernels for this host's GPU side by side, without opening it."""

import concurrent.futures
import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from unittest import mock

from jax_fused._runtime.targets import PLATFORMS, local_gpus, local_target


def local_architecture() -> str | None:
    platform = next(filter(local_gpus, PLATFORMS), None)
    return platform and local_target(platform).architecture


@contextlib.contextmanager
def processes() -> Iterator[concurrent.futures.Executor]:
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, JAX_PLATFORMS="cpu", JAX_FUSED_COMPILE_WORKERS="0"),
        concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool,
    ):
        yield pool
