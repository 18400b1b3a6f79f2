"""Argument checks that every op needs. Each error names the argument, its value and the fix."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SMALLEST_SCALE = 1e-30  # Safely above 0 in float32.
_KERNEL_DTYPES = ("bfloat16", "float16", "float32")
_ALGORITHMS = {
    "BF16_BF16_F32": jax.lax.Precision.DEFAULT,
    "TF32_TF32_F32": jax.lax.Precision.HIGH,
    "F32_F32_F32": jax.lax.Precision.HIGHEST,
}


def float_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise ValueError(f"{name} is {type(value).__name__}. Pass a JAX or NumPy array.")
    array = jnp.asarray(value)
    if array.dtype.name not in (*_KERNEL_DTYPES, "float64"):
        raise ValueError(
            f"{name} has dtype {array.dtype}. Cast it to bfloat16, float16 or float32."
        )
    return array


def float_arrays(required: Mapping[str, Any], optional: Mapping[str, Any]) -> dict[str, jax.Array]:
    given = {**required, **{name: value for name, value in optional.items() if value is not None}}
    return {name: float_array(name, value) for name, value in given.items()}


def array(name: str, value: Any) -> jax.Array:
    """Also takes numbers, and lists of them."""
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None


def real_array(name: str, value: Any) -> jax.Array:
    if jnp.iscomplexobj(result := array(name, value)):
        raise ValueError(f"{name} has dtype {result.dtype}. It must be real.")
    return result


def integer_array(name: str, value: Any) -> jax.Array:
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise ValueError(f"{name} has dtype {result.dtype}. It must hold integers.")
    on_host = (x for x in jax.tree.leaves(value) if isinstance(x, np.ndarray | np.generic))
    if any((x != x.astype(result.dtype)).any() for x in on_host):  # JAX would wrap them round.
        raise ValueError(f"{name} holds values that do not fit in {result.dtype}.")
    return result


def clipped(array: jax.Array, low: int, high: Any) -> jax.Array:
    """As int32. A wider or unsigned value is clipped first, so that it cannot wrap."""
    if not np.can_cast(array.dtype, np.int32):
        array = jnp.clip(array, max(low, jnp.iinfo(array.dtype).min), 2**31 - 1)
    return jnp.clip(array.astype(jnp.int32), low, high)


def indices(name: str, value: Any) -> jax.Array:
    """As int32, where any that is out of range stays so. Int32 itself costs no work."""
    array = integer_array(name, value)
    return array if array.dtype == jnp.int32 else clipped(array, -1, 2**31 - 1)


def check_shape(name: str, array: Any, legend: str, *expected: int | None) -> None:
    """`legend` names the dimensions, as in "[K, N]". None stands for any size."""
    if len(array.shape) != len(expected) or any(
        size is not None and size != actual
        for size, actual in zip(expected, array.shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in expected)
        raise ValueError(f"{name} has shape {array.shape}. It must be {legend} = [{sizes}].")


def check_same_dtype(name: str, array: jax.Array, other_name: str, other: jax.Array) -> None:
    if array.dtype != other.dtype:
        raise ValueError(
            f"{name} has dtype {array.dtype}, but {other_name} has {other.dtype}. "
            "Cast them to one dtype."
        )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name}={value!r} must be True or False. Under jit, make it static.")
    return bool(value)


def scalar(name: str, value: Any) -> float | jax.Array:
    """A Python float where the value is known while tracing, and otherwise the traced scalar."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array and value.shape == () and not jnp.iscomplexobj(value):
        if isinstance(value, jax.core.Tracer):
            return jnp.asarray(value)
        value = float(value)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name}={value!r} must be one finite real number.")
    return float(value)


def static_scalar(name: str, value: Any) -> float:
    if not isinstance(number := scalar(name, value), float):
        raise ValueError(f"{name} is traced. Under jit, make it static.")
    return number


def soft_cap(value: Any) -> float | None:
    if value is None:
        return None
    if (cap := static_scalar("logits_soft_cap", value)) < SMALLEST_SCALE:
        raise ValueError(f"logits_soft_cap={value!r} must be above 0. None turns it off.")
    return cap


def exceeds(size: Any, limit: Any) -> bool:
    """False if either is symbolic: a kernel refuses such sizes when it is lowered."""
    return not any(map(jax.export.is_symbolic_dim, (size, limit))) and size > limit


def dtype_limit(arrays: Mapping[str, jax.Array]) -> str | None:
    for name, array in arrays.items():
        if array.dtype.name not in _KERNEL_DTYPES:
            return f"{name} has dtype {array.dtype}, but kernels take {', '.join(_KERNEL_DTYPES)}"
    return None


def dot_precision(precision: Any, dtype: Any) -> jax.lax.Precision:
    """Resolves the argument, or else `jax.default_matmul_precision`. Only float32 has a choice."""
    name = "precision"
    if precision is None and dtype == jnp.float32:
        name, precision = "jax_default_matmul_precision", jax.default_matmul_precision.value
    try:
        resolved = _ALGORITHMS.get(getattr(precision, "name", precision))
        resolved = resolved or jax.lax.Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            f'{name}={precision!r} is not supported. Use "default", "high" or "highest".'
        ) from None
    return resolved if dtype == jnp.float32 else jax.lax.Precision.DEFAULT
