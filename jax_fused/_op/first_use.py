"""On a target that no test has run on, checks binaries against the reference before they run."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel import binaries
from jax_fused._kernel.specialization import Specialization
from jax_fused._op.compare import differs
from jax_fused._op.dispatch import log_choice
from jax_fused._op.example import Example
from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays
from jax_fused._runtime import cache, handler, sources
from jax_fused._runtime.releases import warn_once
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import KernelsUnavailableError, local_gpus
from jax_fused._runtime.threads import outside_any_trace

# A wrong binary is off by far more. A right one must never be taken for it.
_LIMIT, _BFLOAT16_LIMIT = 0.02, 0.05
_DRAWS = 3  # Together, since a small gradient may cancel in one.
_ZERO = 1e-5  # Such as dq where a query sees one key. Its error is held against the operands' size.
_PASSED = "passed"
# XLA's own tuning is slow, and may wait for other processes.
_UNTUNED = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_shard_autotuning": False,
}

_verdicts: dict[str, str] = {}  # The disk has them too, unless it cannot be written.


def may_run(op: Op, backend: Backend, arrays: Arrays) -> bool:
    """If not, it warns, or raises where a kernel was asked for."""
    example = Example.of(op, arrays)
    if not (wanted := example.binaries(backend)):
        return True
    key = _key(backend, wanted) + sources.source_digest()  # It covers the reference.
    try:
        if key not in _verdicts:
            stored = cache.read_or_make(key, lambda: _verdict(example, backend, wanted).encode())
            _verdicts[key] = stored.decode()
        verdict = _verdicts[key]
    except jax.errors.JaxRuntimeError as error:  # Such as a full device, which may pass.
        verdict = f"could not be checked ({str(error).strip()[:300]})"
    if verdict == _PASSED:
        return True
    names = ", ".join(sorted({specialization.name for specialization in wanted}))
    fault = f"On this {backend.target.device_kind}, {op.definition.name} ({names}) {verdict}."
    if not backend.may_use_xla:
        raise KernelsUnavailableError(f"{fault} implementation=None runs plain XLA.")
    warn_once(f"{fault} jax_fused runs plain XLA in its place, which is slower.")
    log_choice(op.definition.name, "xla", f"its kernel {verdict}")
    return False


def _key(backend: Backend, wanted: Iterable[Specialization]) -> str:
    target = backend.target
    if backend.interpreted:
        return repr(sorted(binaries.key_of(x, target) or repr(x) for x in wanted))
    images = (binaries.read_or_compile(x, target).image for x in wanted)
    digests = sorted(hashlib.sha256(image).hexdigest() for image in images)
    device = _device(backend)
    found = backend.launcher == "native" and handler.examine(device.local_hardware_id, target)
    driver = found and (found.driver_major, found.driver_minor), device.client.platform_version
    return repr((target.device_kind, driver, backend.launcher, digests))


def _device(backend: Backend) -> jax.Device:
    if backend.launcher == "interpreter":
        return jax.local_devices(backend="cpu")[0]
    return (local_gpus(backend.target.platform) or jax.local_devices())[0]


def _verdict(example: Example, backend: Backend, wanted: frozenset[Specialization]) -> str:
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in example.types.items()}
    example = dataclasses.replace(example, types=types)
    settings = dataclasses.replace(backend.settings, poison_outputs=True)
    backend = dataclasses.replace(backend, settings=settings)
    wrong = outside_any_trace(lambda: _wrong_results(example.smallest(backend, wanted), backend))
    return f"gave other numbers than the reference for {', '.join(wrong)}" if wrong else _PASSED


def _wrong_results(example: Example, backend: Backend) -> list[str]:
    def both(key: jax.Array) -> tuple[Arrays, Arrays]:
        # Or XLA might give the reference unrounded operands.
        operands = jax.lax.optimization_barrier(example.operands(key))
        return example.function(backend)(operands), example.function(None)(operands)

    is_coarse = any(x.dtype == jnp.bfloat16 for x in example.types.values())
    rule, limit = example.op.rule, _BFLOAT16_LIMIT if is_coarse else _LIMIT

    @functools.partial(jax.jit, compiler_options=_UNTUNED)
    def check() -> dict[str, Any]:
        actual, expected = jax.lax.map(both, jax.random.split(jax.random.key(0), _DRAWS))
        compared = (result for result in rule.results if result.is_unique)
        return {
            x.name: jnp.where(
                jnp.abs(expected[x.name]).max() < _ZERO,
                ~(jnp.abs(actual[x.name]).max() < limit),
                differs(x, actual, expected, limit),
            )
            for x in compared
        }

    with jax.default_device(_device(backend)), jax.disable_jit(False):
        return [name for name, is_wrong in check().items() if is_wrong]
