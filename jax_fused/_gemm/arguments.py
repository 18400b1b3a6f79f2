"""Checks the arguments that every matmul op takes, and brings them into the op's form."""

from typing import Any, get_args

import jax
import numpy as np

from jax_fused._gemm.formats import EIGHT_BIT, is_block_scaled, shape_of
from jax_fused._gemm.options import Activation, Call, Options
from jax_fused._gemm.quantized import QuantizedWeight, parts_of
from jax_fused._gemm.rule import MAX_LEADING_DIMENSIONS
from jax_fused._op import checks
from jax_fused._op.dispatch import make_request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays

_MOST_INT8_INPUTS = 2**17  # Their products fit an int32 sum.


def weight(name: str, w: Any, x: jax.Array | None, /, **sizes: int | None) -> Arrays:
    """`sizes` has its dimensions by name: any that stack it, then the inputs and the outputs.

    Unless it is quantised, it must have the dtype of any x.
    """
    legend = f"[{', '.join(sizes)}]"
    if isinstance(w, QuantizedWeight):
        arrays = parts_of(name, w)
        checks.check_shape(name, w, legend, *sizes.values())
        return arrays
    if getattr(w, "dtype", None) in [*EIGHT_BIT, "uint8"]:
        raise ValueError(f"{name} has dtype {w.dtype}. Pass it as QuantizedWeight({name}, scales).")
    w = shaped(name, w, legend, *sizes.values())
    if x is not None:
        checks.check_same_dtype(name, w, "x", x)
    return {"w": w}


def four_bit(w: Any) -> str | None:
    return w.format if isinstance(w, QuantizedWeight) else None


def tokens(x: Any) -> jax.Array:
    x = checks.float_array("x", x)
    if not 1 <= x.ndim <= MAX_LEADING_DIMENSIONS + 1:
        raise ValueError(
            f"x has shape {x.shape}. It must be [..., K], with at most {MAX_LEADING_DIMENSIONS} "
            "leading dimensions."
        )
    return x


def matmul(x: Any, w: Any, bias: Any) -> Arrays:
    x = tokens(x)
    arrays = {"x": x, **weight("w", w, x, K=x.shape[-1], N=None)}
    if bias is not None:
        arrays["bias"] = shaped("bias", bias, "[N]", shape_of(arrays)[1])
    return arrays


def shaped(name: str, value: Any, legend: str, *sizes: int | None) -> jax.Array:
    array = checks.float_array(name, value)
    checks.check_shape(name, array, legend, *sizes)
    return array


def activation(value: Any) -> Activation | None:
    if value not in (None, *get_args(Activation)):
        raise ValueError(f'activation={value!r} is not known. Use None, "gelu", "relu" or "silu".')
    return value


def call(
    name: str,
    arrays: Arrays,
    scaled: str,
    *,
    w: Any,
    scale: Any,
    precision: Any,
    implementation: Any,
    int8_activations: Any,
    activation: Activation | None = None,
    dropout_rate: float = 0.0,
) -> tuple[Call, Arrays]:
    """A traced scale is multiplied into the arrays that `scaled` names, with spaces between."""
    scale = checks.scalar("scale", scale)
    if not isinstance(scale, float):
        for own in arrays.keys() & scaled.split():
            wide = wide_dtype(arrays[own].dtype)
            arrays = arrays | {own: arrays[own].astype(wide) * scale.astype(wide)}
        scale = 1.0
    if checks.flag("int8_activations", int8_activations):
        _check_int8(arrays)
    dtype = arrays["x"].dtype if "x" in arrays else np.dtype("float32")
    options = Options(
        scale / (1 - dropout_rate),
        checks.dot_precision(precision, dtype),
        activation=activation,
        dropout_rate=dropout_rate,
        four_bit=four_bit(w),
    )
    floats = {name: x for name, x in arrays.items() if x.itemsize > 1 and x.dtype != "int32"}
    request = make_request(name, implementation, checks.dtype_limit(floats))
    return Call(name, options, request, bool(int8_activations)), arrays


def _check_int8(base: Arrays) -> None:
    if is_block_scaled(base):
        raise ValueError("int8_activations=True needs an int8 w without groups. See quantize.")
    if (w := base["w"]).dtype != "int8":
        raise ValueError(f"int8_activations=True needs an int8 w, not {w.dtype}. See quantize.")
    if checks.exceeds(w.shape[0], _MOST_INT8_INPUTS):
        raise ValueError(
            f"int8_activations=True allows {_MOST_INT8_INPUTS} inputs, but w has {w.shape[0]}."
        )
