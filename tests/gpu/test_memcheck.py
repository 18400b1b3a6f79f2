"""compute-sanitizer finds no stray access in any kernel, and the cases leave none out."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from declared import declared_kernels
from programs import SUPPORT, lowered_for
from ragged_launches import FAMILIES, call_family


@pytest.mark.gpu
@pytest.mark.longest
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cases_give_finite_results(family):
    """This also compiles their kernels beside other tests. The sanitizer's runs take turns."""
    results = []
    call_family(family, lambda run, arrays: results.append(jax.jit(run)(arrays)))
    assert {bool(np.isfinite(x).all()) for x in jax.tree.leaves(results)} == {True}


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("kernels", "errors"), [("stray", 1), *((x, 0) for x in FAMILIES)])
def test_memcheck_finds_only_the_planted_overrun(kernels, errors, tmp_path):
    options = [
        "--tool=memcheck",
        "--padding=4096",
        "--report-api-errors=no",  # XLA probes the driver with calls that it expects to fail.
        "--destroy-on-device-error=kernel",
        "--show-backtrace=no",
        "--target-processes=application-only",  # Its children only compile.
    ]
    command = [sys.executable, SUPPORT / "ragged_launches.py", kernels]
    # An overrun goes unseen under XLA's default, "platform" and "address" allocators.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    with (log := tmp_path / "log").open("w") as file:
        sanitizer = subprocess.Popen(
            ["compute-sanitizer", *options, *command],
            env=environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        code = sanitizer.wait(timeout=600)
    finally:  # If the sanitizer crashes, its program hangs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(sanitizer.pid, signal.SIGKILL)
    output = log.read_text()
    assert code == 0, output
    assert f"ERROR SUMMARY: {errors} error" in output, output
    assert output.count("at write_past_the_end+") == errors, output


def test_the_cases_launch_every_kernel(calls_lowered):
    for family in FAMILIES:
        call_family(family, functools.partial(lowered_for, "sm_90"))
    assert {call.name for call in calls_lowered} == {kernel.name for kernel in declared_kernels()}
    buffers = {x.name for call in calls_lowered for x in call.buffers}
    assert buffers >= {"counter", "sorted_blocks", "promoted"}
