"""Compiles kernels in other processes, ahead of the one that needs them.

Triton's options and its interpreter are global to a process, so threads would not do. Workers only
fill the kernel cache. If one fails, the caller compiles that kernel itself and sees the error.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable

from jax_fused._kernel import binaries
from jax_fused._kernel.arguments import KernelCall
from jax_fused._kernel.specialization import specialize
from jax_fused._runtime import cache
from jax_fused._runtime.settings import whole_number
from jax_fused._runtime.targets import Target

_MOST = 8  # Each imports JAX and Triton.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
COUNT = whole_number("JAX_FUSED_COMPILE_WORKERS", min(_CORES - 1, _MOST))

_running: list[subprocess.Popen] = []


def compile_ahead(calls: Iterable[KernelCall], target: Target) -> None:
    """Returns at once. The caller is about to compile one of the missing binaries itself."""
    keys = {x: binaries.key_of(x, target) for x in (specialize(call)[0] for call in calls)}
    missing = [x for x, key in keys.items() if key and cache.lacks(key)]
    _running[:] = [worker for worker in _running if worker.poll() is None]
    count = min(COUNT - len(_running), len(missing) - 1)
    path = os.pathsep.join(map(str, sys.path))
    environment = os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    for _ in range(count):
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as orders:
            pickle.dump((missing, target), orders)
            orders.seek(0)
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import work; work()"],
                stdin=orders,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
            _running.append(worker)


def work() -> None:
    """Every worker gets the whole list, and skips what another process has or is at."""
    missing, target = pickle.load(sys.stdin.buffer)
    for specialization in missing:
        with contextlib.suppress(Exception):
            binaries.compile_unless_taken(specialization, target)


@atexit.register
def _stop() -> None:
    for worker in _running:
        worker.kill()
        worker.wait()
