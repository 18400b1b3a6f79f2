"""Runs each op and its gradients on ragged shapes, and compares them with plain JAX in float64."""

import dataclasses
import functools
import logging
import logging.handlers
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from jax_fused._abi.settings import override_settings

# The relative error, in the L2 norm, that each output and gradient may have.
_LIMITS = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}


@dataclasses.dataclass
class Case:
    op: str
    dtype: str
    implementation: str
    function: Callable
    arrays: dict[str, np.ndarray]
    kernels: list[str] = dataclasses.field(default_factory=list)  # Known once it is lowered.


def cases(implementation: str) -> Iterator[Case]:
    """A GPU gets every dtype and several tiles along each axis. The interpreter is too slow."""
    is_full = implementation == "triton"
    length, width = (200, 136) if is_full else (19, 8)
    generator = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1) -> np.ndarray:
        return generator.standard_normal(shape) * scale

    attention = {"query": normal(2, length, 4, 64), "key": normal(2, length, 2, 64)}
    attention["value"] = normal(2, length, 2, 64)
    lora = {"x": normal(length, width), "w": normal(width, 264, scale=0.1), "bias": normal(264)}
    lora |= {"a": normal(width, 16, scale=0.1), "b": normal(16, 264, scale=0.2)}
    steps = 801 if is_full else length  # Enough for the scans to split time.
    scan = {name: normal(2, steps, width) for name in ("x", "dt", "z")}
    scan |= {"A": -np.exp(normal(width, 16)), "D": normal(width), "dt_bias": normal(width) - 3}
    scan |= {name: normal(2, steps, 16) for name in ("B", "C")}
    ssd = scan | {name: normal(2, steps, 2, width) for name in ("x", "z")}
    ssd |= {"dt": normal(2, steps, 2), "A": -np.exp(normal(2))}
    ssd |= {"D": normal(2), "dt_bias": normal(2) - 3}
    conv = {"x": scan["x"], "weight": normal(4, width), "bias": normal(width)}

    def first_step(arrays: dict[str, np.ndarray], *state: int) -> dict[str, np.ndarray]:
        timeless = {name: x[:, 0] if x.ndim > 2 else x for name, x in arrays.items()}
        return timeless | {"state": normal(2, *state)}

    softplus, silu = {"dt_softplus": True}, {"activation": "silu"}
    ids = np.zeros((2, steps), np.int32)
    ids[1, steps // 2 :], ids[1, -3:] = 1, -1
    packed = {"segment_ids": ids, "return_final_state": True}
    ops: list[tuple[Callable, dict, dict]] = [
        (jax_fused.dot_product_attention, {"is_causal": True}, attention),
        (jax_fused.lora_matmul, {"scale": 0.5}, lora),
        (jax_fused.selective_scan, softplus | packed, scan),
        (jax_fused.ssd_scan, softplus | packed, ssd),
        (jax_fused.causal_conv1d, silu | packed, conv),
        (jax_fused.selective_scan_step, softplus, first_step(scan, width, 16)),
        (jax_fused.ssd_step, softplus, first_step(ssd, 2, width, 16)),
        (jax_fused.causal_conv1d_step, silu, first_step(conv, 3, width)),
    ]
    for dtype in _LIMITS if is_full else ["float32"]:
        for op, options, arrays in ops:
            rounded = {name: x.astype(jnp.dtype(dtype)) for name, x in arrays.items()}
            yield Case(
                op.__name__, dtype, implementation, functools.partial(op, **options), rounded
            )


def run(case: Case, device: jax.Device) -> dict[str, Any]:
    limit, error, fault = _LIMITS[case.dtype], None, None
    try:
        errors = _errors(case, device)
    except Exception as failure:
        fault = f"{type(failure).__name__}: {failure}"
    else:
        if wrong := [f"{name} by {x:.2g}" for name, x in errors.items() if not x <= limit]:
            fault = f"the limit of the relative error is {limit:g}, but off are {', '.join(wrong)}."
        error = max(errors.values()) if all(map(math.isfinite, errors.values())) else None
    return {
        **{name: getattr(case, name) for name in ("op", "dtype", "implementation", "kernels")},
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
