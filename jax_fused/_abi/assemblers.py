"""Finds a `ptxas` whose cubins a driver will load. A CUDA 12 driver refuses those of CUDA 13."""

import functools
import itertools
import os
import pathlib
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from jax_fused._abi.releases import Release, dotted, major_minor, triton_folder
from jax_fused._abi.targets import KernelsUnavailableError

_OLDEST = (12, 8)  # The first that knows all our targets, and the oldest that Triton ships.
_OLDEST_DRIVER = 12


class Assembler(NamedTuple):
    path: str
    release: Release


def choose(own: Assembler, driver_major: int | None) -> Assembler:
    """Triton's `own` choice, unless it is too new for the driver.

    With None the driver is another host's, so the oldest is assumed. Only Triton's wheel is
    searched then, so that every host exports the same bytes.
    """
    if own.release[0] <= (driver_major or _OLDEST_DRIVER):
        return own
    if driver_major is None:
        return next(_fitting(_in_triton(), _OLDEST_DRIVER), own)
    return for_driver(driver_major)


@functools.cache
def for_driver(driver_major: int) -> Assembler:
    if found := next(_fitting(itertools.chain(_in_triton(), _elsewhere()), driver_major), None):
        return found
    raise KernelsUnavailableError(
        f"this driver is for CUDA {driver_major}, but no ptxas from {dotted(_OLDEST)} to "
        f"{driver_major}.x was found. Update the driver, or run: pip install nvidia-cuda-nvcc-cu12"
    )


def _fitting(paths: Iterator[pathlib.Path], driver_major: int) -> Iterator[Assembler]:
    for path in map(str, paths):
        release = _release_of(path)
        if release is not None and release >= _OLDEST and release[0] <= driver_major:
            yield Assembler(path, release)


def _in_triton() -> Iterator[pathlib.Path]:
    if folder := triton_folder():
        yield from sorted(folder.glob("backends/nvidia/bin/ptxas*"))


def _elsewhere() -> Iterator[pathlib.Path]:
    for folder in sys.path:  # JAX's CUDA extras install one.
        yield from sorted(pathlib.Path(folder).glob("nvidia/*/bin/ptxas"))
    if home := os.environ.get("CUDA_HOME"):
        yield pathlib.Path(home, "bin", "ptxas")
    if on_path := shutil.which("ptxas"):
        yield pathlib.Path(on_path)


@functools.cache
def _release_of(path: str) -> Release | None:
    try:
        text = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+\.\d+)", text)
    return major_minor(found[1]) if found else None
