"""Runs a case and its gradients, and compares them with plain JAX in float64."""

import logging
import logging.handlers
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._report.cases import LIMITS, Case
from jax_fused._runtime.settings import override_settings

Results = dict[str, np.ndarray]


def run(case: Case, device: jax.Device, exact: Callable[[], Results]) -> dict[str, Any]:
    limit, error, fault = LIMITS[case.dtype], None, None
    try:
        errors = _errors(_results(case, device), exact())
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


def exact_results(case: Case) -> Results:
    with jax.enable_x64():
        wide = {name: x.astype(np.float64) for name, x in case.arrays.items()}
        on_host = jax.device_put(wide, jax.local_devices(backend="cpu")[0])
        return jax.device_get(_with_gradients(case, "xla")(on_host))


def traced(case: Case, arrays: dict[str, Any]) -> Any:
    settings = override_settings(poison_outputs=True, checks_first_use=False)  # This is stricter.
    with settings, jax.default_matmul_precision("highest"):
        return _with_gradients(case, case.implementation).trace(arrays)


def _results(case: Case, device: jax.Device) -> Results:
    log, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("jax_fused")
    logger.setLevel(logging.DEBUG)
    logger.propagate, logger.handlers = False, [log]
    try:
        arrays = jax.device_put(case.arrays, device)
        return jax.device_get(traced(case, arrays).lower().compile()(arrays))
    finally:
        launched = [record.kernel for record in log.buffer if hasattr(record, "kernel")]
        case.kernels = list(dict.fromkeys(case.kernels + launched))


def _errors(actual: Results, exact: Results) -> dict[str, float]:
    return {
        name: float(np.linalg.norm(actual[name].astype(np.float64) - x) / np.linalg.norm(x))
        for name, x in exact.items()
    }


def _with_gradients(case: Case, implementation: str) -> Any:
    def both(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        outputs, pull_back = jax.vjp(
            lambda x: jax.tree.leaves(case.function(**x, implementation=implementation)), arrays
        )
        normal, dtype = np.random.default_rng(1).standard_normal, jnp.dtype(case.dtype)
        (gradients,) = pull_back([normal(x.shape).astype(dtype).astype(x.dtype) for x in outputs])
        named = dict(zip(("the output", "the state"), outputs, strict=False))
        if case.has_inference_kernels:
            named["inference's output"] = case.function(**arrays, implementation=implementation)
        return named | {f"the gradient of {name}": x for name, x in gradients.items()}

    return jax.jit(both)
