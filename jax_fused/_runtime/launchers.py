"""Chooses the target and the launcher for a GPU lowering, or says why there is none."""

import contextlib
import dataclasses
import functools
import importlib
import os

from jax_fused._runtime import assemblers, handler, releases
from jax_fused._runtime.settings import Backend, Settings
from jax_fused._runtime.targets import KernelsUnavailableError, Target, local_gpus, local_target


def gpu_backend(settings: Settings, platform: str, named: Target | None) -> Backend:
    """`named` is the target of `compile_for`. Only a launcher that was not asked for gives way."""
    target = named or local_target(platform)
    if settings.launcher == "jax-triton":
        return _jax_triton_backend(target, settings)
    if named:
        with contextlib.suppress(KernelsUnavailableError):  # It may be meant for another host.
            handler.register_platform(platform)
        return Backend(named, settings)
    try:
        return Backend(require_native(target), settings)
    except KernelsUnavailableError as refusal:
        if settings.launcher == "native":
            raise
        try:
            backend = _jax_triton_backend(target, settings)
        except KernelsUnavailableError as error:
            raise KernelsUnavailableError(f"{refusal} Nor can jax-triton serve: {error}") from None
        releases.warn_once(f"jax_fused launches through jax-triton, which is slower: {refusal}")
        return backend


def _jax_triton_backend(target: Target, settings: Settings) -> Backend:
    require_jax_triton(target)
    if settings.checks_bounds:  # jax-triton would print every stage of a debug build.
        raise ValueError("check_bounds needs the native launcher, but jax-triton is in use.")
    return Backend(target, settings, "jax-triton")


def require_native(target: Target) -> Target:
    """Registers the handler, and returns the local target with its driver's release."""
    handler.register_platform(target.platform)
    for device in local_gpus(target.platform):
        verdict = handler.examine(device.local_hardware_id, target)
        if verdict.refusal:
            reason = verdict.refusal.decode(errors="replace")
            raise KernelsUnavailableError(f"the handler would refuse a kernel: {reason}")
    if target.platform != "cuda":
        return target
    target = dataclasses.replace(target, cuda_driver=verdict.driver_major)
    assemblers.for_driver(target)
    return target


def require_jax_triton(target: Target) -> None:
    # It compiles for device 0, and jaxlib then launches waves of 64 threads.
    if target.platform == "rocm" and (
        target.warp_size != 64 or target.architecture != local_target("rocm").architecture
    ):
        raise KernelsUnavailableError(
            f"jax-triton cannot launch on {target.architecture}: of AMD's GPUs it serves only a "
            "local one with waves of 64 threads. Use the native launcher."
        )
    releases.require_jax_triton(target.platform)
    _import_jax_triton()


@functools.cache
def _import_jax_triton() -> None:
    cache = os.environ.get("TRITON_CACHE_DIR")
    try:
        module = importlib.import_module("jax_triton").triton_lib
    except ImportError as error:
        raise KernelsUnavailableError(f"jax-triton cannot be imported ({error}).") from error
    finally:  # Importing it clears this variable, which would move the user's cache.
        os.environ.pop("TRITON_CACHE_DIR", None)
        os.environ.update({} if cache is None else {"TRITON_CACHE_DIR": cache})
    if not hasattr(module.triton_kernel_call_lib, "TritonKernel"):
        raise KernelsUnavailableError(
            "jax-triton needs JAX's GPU plugin. Install a GPU extra such as jax_fused[cuda13]."
        )
