"""Finds the binary of a specialization, and imports Triton only if it has to be compiled."""

import contextvars
import functools
from collections.abc import Callable

from jax_fused._kernel.specialization import Specialization
from jax_fused._runtime import cache, sources
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.targets import Target

# Called when the cache lacks a binary, so that others may be compiled meanwhile.
on_miss: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar(
    "on_miss", default=lambda: None
)


def key_of(specialization: Specialization, target: Target) -> str | None:
    """None for a kernel outside this package, whose edits would go unseen."""
    functions = (specialization.kernel, *specialization.device_functions)
    digests = [sources.function_digest(function) for function in functions]
    # The number of SMs and the card's name reach a binary only through its config.
    toolchain = (target.architecture, target.cuda_driver)
    return repr((digests, specialization, toolchain)) if all(digests) else None


def read_or_compile(specialization: Specialization, target: Target) -> Binary:
    def compile_now() -> bytes:
        on_miss.get()()
        return _compiled(specialization, target)

    key = key_of(specialization, target)
    return Binary.from_bytes(cache.read_or_make(key, compile_now) if key else compile_now())


def compile_unless_taken(specialization: Specialization, target: Target) -> None:
    if key := key_of(specialization, target):
        cache.make_unless_taken(key, functools.partial(_compiled, specialization, target))


def _compiled(specialization: Specialization, target: Target) -> bytes:
    from jax_fused._kernel.compiler import compile_specialization

    return compile_specialization(specialization, target).to_bytes()
