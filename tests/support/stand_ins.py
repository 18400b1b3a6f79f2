"""Builds native/, and runs the installed handler between stand-ins for XLA and a GPU's driver."""

import atexit
import collections
import dataclasses
import functools
import json
import os
import pathlib
import shutil
import subprocess
import tempfile

import jax

from jax_fused._runtime import handler
from jax_fused._runtime.releases import triton_folder

NATIVE = pathlib.Path(__file__).parent / "native"
FFI = NATIVE.parents[2] / "ffi"
INVALID_ARGUMENT, FAILED_PRECONDITION, INTERNAL = 3, 9, 13

Error = collections.namedtuple("Error", ["code", "message"])
Launch = collections.namedtuple("Launch", ["device", "kernel", "grid", "block", "shared", "bytes"])
Call = collections.namedtuple("Call", ["plan", "image", "buffers", "device"], defaults=[0])


def compile_cxx(*arguments):
    """The vendors' headers are the real ones, from Triton's wheel."""
    backends = triton_folder() / "backends"
    folders = [backends / "nvidia/include", backends / "amd/include", jax.ffi.include_dir()]
    flags = ["-std=c++17", "-pthread", "-D__HIP_PLATFORM_AMD__", *(f"-isystem{x}" for x in folders)]
    return subprocess.run(["c++", *flags, *arguments], capture_output=True, text=True)


@functools.cache
def built(name, *arguments):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    done = compile_cxx(f"-I{FFI}", *arguments, "-o", f"{folder}/{name}")
    assert done.returncode == 0, done.stderr
    return f"{folder}/{name}"


@dataclasses.dataclass(frozen=True)
class Host:
    """Device i has 10 + i SMs."""

    platform: str
    soname: str
    architectures: tuple
    version: int
    warp_size: int
    shared_bytes: int = 200_000
    failing: str = ""  # A function of the driver, whose first call fails.
    captures: int = 0  # If not 0, streams capture, and graphs are destroyed after so many launches.

    @property
    def driver(self):
        source = NATIVE / {"cuda": "cuda_stand_in.cc", "rocm": "hip_stand_in.cc"}[self.platform]
        return built(self.soname, source, "-shared", "-fPIC", f"-Wl,-soname,{self.soname}")

    def variables(self, **others):
        settings = dataclasses.asdict(self) | others
        return {
            f"STAND_IN_{name.upper()}": " ".join(map(str, x)) if type(x) is tuple else str(x)
            for name, x in settings.items()
        }

    def run(self, *calls, parameter_bytes=(), threads=1):
        """Returns what the driver and XLA saw, in order, as (kind, fields)."""
        lines = [
            f"{x.device} x{x.plan.hex()} x{x.image.hex()} {' '.join(map(str, x.buffers))}\n"
            for x in calls
        ]
        xla = built("xla", NATIVE / "xla_stand_in.cc", "-ldl")
        image_bytes = max(len(call.image) for call in calls)
        variables = self.variables(parameter_bytes=tuple(parameter_bytes), image_bytes=image_bytes)
        output = subprocess.check_output(
            [xla, handler.library()._name, self.driver, self.platform, str(threads)],
            input="".join(lines),
            env=os.environ | variables,
            text=True,
        )
        return Record(_parsed(*json.loads(line)) for line in output.splitlines())


class Record(list):
    @property
    def kinds(self):
        return [kind for kind, _ in self]

    def of(self, kind):
        return [fields for found, fields in self if found == kind]


def _parsed(kind, *fields):
    if kind == "error":
        return kind, Error(fields[0], bytes.fromhex(fields[1]).decode())
    if kind == "load":
        return kind, (fields[0], bytes.fromhex(fields[1]))
    if kind == "launch":
        return kind, Launch(*fields[:-1], list(map(bytes.fromhex, fields[-1])))
    return kind, fields


CUDA = Host("cuda", "libcuda.so.1", ("sm_90",) * 3, 12040, 32)
ROCM = Host("rocm", "libamdhip64.so.7", ("gfx942:sramecc+:xnack-",) * 3, 70_100_000, 64)
