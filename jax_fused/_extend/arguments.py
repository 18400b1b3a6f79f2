"""Decides what each value is to a kernel: a pointer, a scalar of some type, or a constant."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_fused._extend.buffers import Slot
from jax_fused._extend.call import Argument, Constant, Pointer, Scalar, map_leaves
from jax_fused._kernel.arguments import TRITON_TYPES

_DTYPES = {triton_type: np.dtype(name) for name, triton_type in TRITON_TYPES.items()}


def as_argument(parameter: Any, argument: Any, pointer: Callable[[Slot], Pointer]) -> Argument:
    """Integers are specialised as in Triton: 1 is a constant, and multiples of 16 are promised."""
    if parameter.is_constexpr:
        return Constant(argument)

    def converted(value: Any) -> Argument:
        if isinstance(value, Slot):
            return pointer(value)
        if not isinstance(value, int | float | np.generic):
            return Constant(_checked_constant(parameter.name, value))
        annotated = _DTYPES.get(parameter.annotation_type)
        dtype, specialises = annotated or _dtype_of(value), not parameter.do_not_specialize
        if dtype.kind in "iu" and not (float(value).is_integer() and _holds(dtype, value)):
            raise ValueError(f"{parameter.name}={value!r} does not fit in {dtype}.")
        if specialises and dtype.kind in "iu" and value == 1 and annotated is None:
            return Constant(1)
        return Scalar.of(value, dtype, specialises and not parameter.do_not_specialize_on_alignment)

    return map_leaves(converted, argument)


def _checked_constant(name: str, value: Any) -> Any:
    if "TensorDescriptor" in type(value).__name__:
        raise NotImplementedError(
            f"{name} is a host TensorDescriptor, which is not supported. Pass the array, and call "
            "make_tensor_descriptor in the kernel."
        )
    if not isinstance(value, str | None) and not type(value).__module__.startswith("triton."):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an array, a number or a tuple.")
    return value


def _dtype_of(value: Any) -> np.dtype:
    if isinstance(value, float):  # As in jax-triton, float64 is for what float32 cannot hold.
        limits = np.finfo(np.float32)
        is_wide = (
            math.isfinite(value)
            and value
            and not float(limits.tiny) <= abs(value) <= float(limits.max)
        )
        return np.dtype(np.float64 if is_wide else np.float32)
    if isinstance(value, np.generic | bool):
        return np.dtype(type(value))
    return np.dtype(next((x for x in (np.int32, np.int64) if _holds(x, value)), np.uint64))


def _holds(dtype: Any, value: Any) -> bool:
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
