"""Loads the native handler, registers it with XLA, and asks it about devices."""

import ctypes
import functools
import pathlib
import threading
from typing import Any, NamedTuple

import jax

from jax_fused import _runtime
from jax_fused._runtime.plan import CALL_TARGET
from jax_fused._runtime.releases import Release, dotted
from jax_fused._runtime.targets import PLATFORMS, KernelsUnavailableError, Target, local_gpus

_LIBRARY_NAME = "libjax_fused_ffi.so"
_REINSTALL = (
    "Install jax_fused again with a C++17 compiler on the PATH, using pip's --no-cache-dir and "
    "its default build isolation."
)
_OLDEST_TOOLCHAIN = {"cuda": 12, "rocm": 5}  # That any supported Triton builds with.
_registration_lock = threading.RLock()


class FfiVersions(NamedTuple):
    built: Release
    runtime: Release


class Verdict(ctypes.Structure):
    """What the handler finds on a device. ffi/inquiry.cc fills it in."""

    _fields_ = (
        ("driver_major", ctypes.c_uint32),
        ("driver_minor", ctypes.c_uint32),
        ("shared_memory", ctypes.c_uint32),
        ("sms", ctypes.c_uint32),
        ("refusal", ctypes.c_char * 512),
    )


def register() -> None:
    """Prepares this process to call an exported program. Imports no Triton.

    It starts JAX's backends, so call `jax.distributed.initialize` first. Calling it again, or on a
    host with no GPU, does nothing. Raises RuntimeError if this host's GPUs cannot run kernels.
    """
    for platform in PLATFORMS:
        register_platform(platform)


def register_platform(platform: str) -> None:
    if local_gpus(platform):
        stages = {stage: f"jax_fused_{platform}_{stage}" for stage in ("initialize", "execute")}
        register_target(CALL_TARGET, platform, **stages)


@functools.cache
def register_target(name: str, platform: str, **symbols: str) -> None:
    """Registers the library's function for each stage of a call, or raises and harms nothing."""
    with _registration_lock:
        built, runtime = ffi_versions(platform)
        sides = (
            f"our handler was built for version {dotted(built)} of XLA's FFI, and JAX "
            f"{jax.__version__} has {dotted(runtime)} on {platform}"
        )
        if built > runtime:
            raise KernelsUnavailableError(f"{sides}. {_REINSTALL}")
        try:
            _register(name, platform, symbols)
        except jax.errors.JaxRuntimeError as error:
            fix = "Upgrade jax_fused, or use an earlier JAX."
            raise KernelsUnavailableError(f"{sides}. XLA refused it ({error}). {fix}") from error


@functools.cache
def ffi_versions(platform: str) -> FfiVersions:
    """Each platform's plugin has an XLA of its own."""
    numbers = (ctypes.c_int * 4)()
    refusal: Any = "it never called the handler"
    with _registration_lock:
        try:
            _register("jax_fused_probe", platform, {"execute": "jax_fused_probe"})
        except jax.errors.JaxRuntimeError as error:  # It may have shown its version first.
            refusal = error
        library().jax_fused_ffi_versions(numbers)
    if numbers[2] < 0:
        raise KernelsUnavailableError(
            f"JAX's {platform} backend takes no FFI handlers ({refusal}). "
            "Install the GPU plugin that matches this JAX."
        )
    return FfiVersions((numbers[0], numbers[1]), (numbers[2], numbers[3]))


def _register(name: str, platform: str, symbols: dict[str, str]) -> None:
    # The backend must be up first: XLA queues an earlier registration, and a refusal then breaks
    # its start-up instead of raising here.
    jax.devices(platform)
    stages = {stage: jax.ffi.pycapsule(getattr(library(), x)) for stage, x in symbols.items()}
    registry = platform if platform == "cpu" else platform.upper()
    jax.ffi.register_ffi_target(name, stages, platform=registry)


@functools.cache
def examine(ordinal: int, target: Target) -> Verdict:
    """Applies the handler's own rules to the least that any kernel for `target` needs."""
    verdict = Verdict()
    stamp = (target.platform.encode(), target.architecture.encode())
    toolchain = _OLDEST_TOOLCHAIN[target.platform]
    library().jax_fused_examine(ordinal, *stamp, toolchain, target.warp_size, ctypes.byref(verdict))
    return verdict


@functools.cache
def library() -> ctypes.CDLL:
    # An editable install keeps built files in a second folder of the same package.
    paths = (pathlib.Path(folder, _LIBRARY_NAME) for folder in _runtime.__path__)
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise KernelsUnavailableError(f"the native library was not built. {_REINSTALL}")
    try:
        loaded = ctypes.CDLL(str(path))
        loaded.jax_fused_examine.restype = None  # An editable install may hold an older build.
    except (OSError, AttributeError) as error:
        raise KernelsUnavailableError(f"cannot load {path} ({error}). {_REINSTALL}") from error
    return loaded
