"""Finds a `ptxas` that is sound for a target, and whose cubins a driver will load.

A CUDA 12 driver refuses those of CUDA 13.
"""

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

from jax_fused._runtime.releases import Release, dotted, major_minor, triton_folder
from jax_fused._runtime.targets import KernelsUnavailableError, Target

_OLDEST = (12, 8)  # The oldest that Triton ships.
_OLDEST_FOR = {
    "sm_90": (12, 9),  # 12.8 may build a matrix descriptor from a register that it never set.
    # The first releases that know these.
    "sm_103": (12, 9),
    "sm_110": (13, 0),
    "sm_121": (12, 9),
}
_OLDEST_DRIVER = 12


class Assembler(NamedTuple):
    path: str
    release: Release


def choose(own: Assembler, target: Target) -> Assembler:
    """Triton's `own` choice, unless it is too old for the target or too new for its driver.

    For another host the oldest driver is assumed. Only Triton's wheel is searched then, so that
    every host exports the same bytes.
    """
    if _fits(own, target):
        return own
    if target.cuda_driver is not None:
        return for_driver(target)
    sound = [x for x in _assemblers(_in_triton()) if x.release >= _oldest_for(target)]
    return require_sound(min(sound, key=lambda x: x.release, default=own), target)


@functools.cache
def for_driver(target: Target) -> Assembler:
    everywhere = _assemblers(itertools.chain(_in_triton(), _elsewhere()))
    if found := next((x for x in everywhere if _fits(x, target)), None):
        return found
    raise KernelsUnavailableError(
        f"this driver is for CUDA {target.cuda_driver}, but no ptxas from "
        f"{dotted(_oldest_for(target))} to {target.cuda_driver}.x was found. Update the driver, or "
        f"run: pip install --upgrade nvidia-cuda-nvcc{'-cu12' * (target.cuda_driver == 12)}"
    )


def require_sound(assembler: Assembler, target: Target) -> Assembler:
    if assembler.release < _oldest_for(target):
        raise KernelsUnavailableError(
            f"{assembler.path} is ptxas {dotted(assembler.release)}, but right code for "
            f"{target.architecture} needs {dotted(_oldest_for(target))} or later. Name a later one "
            "in TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH, or unset those."
        )
    return assembler


def with_negations_kept(ptx: str) -> str:
    """Before 13.4, `ptxas` may drop the minus of `max(max(-a, b), c)`, as in `max(abs(a), c)`.

    A permutation that moves nothing prevents that, and is then dropped itself.
    """
    pairs = re.findall(r"\b(?:min|max)\.s32\s+%r\d+, (\S+), (\S+);", ptx)
    compared = set(itertools.chain.from_iterable(pairs))

    def kept(negation: re.Match) -> str:
        permutation = f" prmt.b32 {negation[1]}, {negation[1]}, 0, 0x3210;"
        return negation[0] + permutation * (negation[1] in compared)

    return re.sub(r"\bneg\.s32\s+(%r\d+), %r\d+;", kept, ptx)


def _oldest_for(target: Target) -> Release:
    return _OLDEST_FOR.get(target.architecture, _OLDEST)


def _fits(assembler: Assembler, target: Target) -> bool:
    is_loadable = assembler.release[0] <= (target.cuda_driver or _OLDEST_DRIVER)
    return is_loadable and assembler.release >= _oldest_for(target)


def _assemblers(paths: Iterator[pathlib.Path]) -> Iterator[Assembler]:
    for path in map(str, paths):
        if (release := _release_of(path)) is not None:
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
