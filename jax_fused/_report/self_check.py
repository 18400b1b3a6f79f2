"""Runs a case and its gradients, and compares them with plain JAX in float64."""

import logging
import logging.handlers
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._report.cases import LIMITS, Case
from jax_fused._runtime.settings import override_settings


def run(case: Case, device: jax.Device) -> dict[str, Any]:
    limit, error, fault = LIMITS[case.dtype], None, None
    try:
        errors = _errors(case, device)
    except Exception as failure:
        fault = f"{type(failure).__name__}: {failure}"
    else:
        if wrong := [f"{name} by {x:.2g}" for name, x in errors.items() if not x <= limit]:
            fault = f"the limit of the relative error is {limit:g}, but off are {', '.join(wrong)}."
        error = max(errors.values()) if all(map(math.isfinite, errors.values())) else None
    described = ("op", "variant", "dtype", "implementation", "kernels")
    return {
        **{name: getattr(case, name) for name in described},
        **{"device": str(device), "error": error, "limit": limit, "fault": fault},
    }


def _errors(case: Case, device: jax.Device) -> dict[str, float]:
    log, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("jax_fused")
    logger.setLevel(logging.DEBUG)
    logger.propagate, logger.handlers = False, [log]
    try:
        with override_settings(poison_outputs=True):
            actual = _with_gradients(case, case.implementation, case.arrays, device)
    finally:
        launched = [record.kernel for record in log.buffer if hasattr(record, "kernel")]
        case.kernels = list(dict.fromkeys(case.kernels + launched))
    with jax.enable_x64():
        wide = {name: x.astype(np.float64) for name, x in case.arrays.items()}
        exact = _with_gradients(case, "xla", wide, jax.local_devices(backend="cpu")[0])
    return {
        name: float(np.linalg.norm(actual[name].astype(np.float64) - x) / np.linalg.norm(x))
        for name, x in exact.items()
    }


def _with_gradients(
    case: Case, implementation: str, arrays: dict[str, np.ndarray], device: jax.Device
) -> dict[str, np.ndarray]:
    def both(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        outputs, pull_back = jax.vjp(
            lambda x: jax.tree.leaves(case.function(**x, implementation=implementation)), arrays
        )
        normal, dtype = np.random.default_rng(1).standard_normal, jnp.dtype(case.dtype)
        (gradients,) = pull_back([normal(x.shape).astype(dtype).astype(x.dtype) for x in outputs])
        named = dict(zip(("the output", "the state"), outputs, strict=False))
        return named | {f"the gradient of {name}": x for name, x in gradients.items()}

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(both)(jax.device_put(arrays, device)))
