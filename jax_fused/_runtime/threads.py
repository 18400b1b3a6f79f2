"""Runs JAX code from inside a lowering."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

import jax

Result = TypeVar("Result")


def outside_any_trace(function: Callable[[], Result]) -> Result:
    """JAX keeps its traces, meshes and contexts for each thread, so a new thread has none."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(jax.enable_x64(jax.enable_x64.value)(function)).result()
