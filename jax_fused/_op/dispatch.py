"""Decides whether a kernel or plain JAX runs. A kernel that was asked for runs or raises."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax

from jax_fused._runtime import cache
from jax_fused._runtime.interpreter import register_interpreter
from jax_fused._runtime.launchers import gpu_backend
from jax_fused._runtime.releases import require_triton, warn_once
from jax_fused._runtime.settings import Backend, Settings, current_settings
from jax_fused._runtime.targets import PLATFORMS, TARGETS, KernelsUnavailableError

Implementation = Literal["triton", "xla", "interpret"]

_logger = logging.getLogger("jax_fused")
# The interpreter runs sm_80's portable tiles, and splits work as for a Hopper GPU.
_INTERPRETED_TARGET = dataclasses.replace(
    TARGETS["sm_80"], sms=TARGETS["sm_90"].sms, device_kind="interpreter"
)


@dataclasses.dataclass(frozen=True)
class Request:
    """The caller's wishes. They are kept, since a backward pass may be traced much later."""

    implementation: Implementation | None
    settings: Settings


def make_request(name: str, implementation: Implementation | None, limit: str | None) -> Request:
    """`limit` says which stated limit of the kernels this call is past, if any."""
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation={implementation!r} is not known. "
            'Use None, "triton", "xla" or "interpret".'
        )
    if limit and implementation in ("triton", "interpret"):
        raise ValueError(f'{limit}. Use implementation=None or "xla", not {implementation!r}.')
    if limit or implementation == "xla":
        log_choice(name, "xla", limit or "asked for")
        implementation = "xla"
    return Request(implementation, current_settings())


def choose(
    name: str, request: Request, platform: str | None, types: Mapping[str, Any]
) -> Backend | None:
    """What runs the op on the platform being lowered for. None stands for plain JAX."""
    if any(array_type.size == 0 for array_type in types.values()):
        log_choice(name, "xla", "an empty array needs no launch")
        return None
    if request.implementation is None and platform not in PLATFORMS:
        log_choice(name, "xla", "not lowering for a GPU")
        return None
    try:
        backend = backend_for(request, platform)
    except KernelsUnavailableError as error:
        if request.implementation or request.settings.launcher:
            advice = " implementation=None runs plain XLA." * (platform not in PLATFORMS)
            reason = f"{name} cannot run its kernel: {error}{advice}"
            raise KernelsUnavailableError(reason) from error
        warn_once(f"jax_fused runs plain XLA, which is slower: {error}")
        log_choice(name, "xla", str(error))
        return None
    for operand, array_type in types.items():
        if any(map(jax.export.is_symbolic_dim, array_type.shape)):
            raise ValueError(
                f"{name}: {operand} has the symbolic shape {array_type.shape}, but launches are "
                'planned for fixed shapes. Export each shape, or use implementation="xla".'
            )
    if backend.interpreted:
        log_choice(name, "interpret", "asked for")
    else:
        log_choice(name, "triton", f"compiled for {backend.target.architecture}")
    return dataclasses.replace(backend, may_use_xla=request.implementation is None)


def backend_for(request: Request, platform: str | None) -> Backend:
    settings = request.settings
    if request.implementation == "interpret":
        require_triton(load=True)
        is_native = platform == "cpu" and register_interpreter()
        return Backend(_INTERPRETED_TARGET, settings, "interpreter" if is_native else "callback")
    if platform is None or platform not in PLATFORMS:
        raise KernelsUnavailableError(
            f"it is lowered for {platform or 'another platform'}, not for a GPU. Install a GPU "
            'extra such as jax_fused[cuda13], or use implementation="interpret".'
        )
    require_triton(load=not cache.is_warm())
    target = settings.target or current_settings().target
    if target and target.platform != platform:
        raise ValueError(
            f"compile_for({target.architecture!r}) names a {target.platform} GPU, but the program "
            f"is lowered for {platform}. Pass lowering_platforms=({target.platform!r},)."
        )
    return gpu_backend(settings, platform, target)


def log_choice(name: str, implementation: str, reason: str) -> None:
    _logger.debug("%s: %s (%s)", name, implementation, reason)
