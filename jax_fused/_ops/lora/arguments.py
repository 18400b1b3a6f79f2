"""Checks the arguments that every kind of adapter takes, and brings them into the op's form."""

from typing import Any, get_args

import jax
import numpy as np

from jax_fused._op import checks
from jax_fused._op.dispatch import make_request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora.op import Call
from jax_fused._ops.lora.options import Activation, Options
from jax_fused._ops.lora.quantized import LARGEST_VALUE, QuantizedWeight
from jax_fused._ops.lora.rule import MAX_LEADING_DIMENSIONS

_MOST_INT8_INPUTS = 2**17  # Their products fit an int32 sum.


def base(w: Any, inputs: int | None = None) -> Arrays:
    if not isinstance(w, QuantizedWeight):
        if getattr(w, "dtype", None) in list(LARGEST_VALUE):
            raise ValueError(f"w has dtype {w.dtype}. Pass it as QuantizedWeight(w, scales).")
        array = checks.float_array("w", w)
        checks.check_shape("w", array, "[K, N]", inputs, None)
        return {"w": array}
    if not isinstance(w.values, jax.Array | np.ndarray) or w.values.dtype.name not in LARGEST_VALUE:
        found = getattr(w.values, "dtype", type(w.values).__name__)
        raise ValueError(f"w.values is {found}. It must be an array of int8 or float8_e4m3fn.")
    values = checks.array("w.values", w.values)
    checks.check_shape("w.values", values, "[K, N]", inputs, None)
    arrays = {"w": values, "scales": vector("w.scales", w.scales, "[N]", values.shape[1])}
    if w.input_scales is not None:
        arrays["input_scales"] = vector("w.input_scales", w.input_scales, "[K]", values.shape[0])
    return arrays


def matmul(x: Any, w: Any, bias: Any) -> Arrays:
    x = checks.float_array("x", x)
    if not 1 <= x.ndim <= MAX_LEADING_DIMENSIONS + 1:
        raise ValueError(
            f"x has shape {x.shape}. It must be [..., K], with at most {MAX_LEADING_DIMENSIONS} "
            "leading dimensions."
        )
    arrays = {"x": x, **base(w, x.shape[-1])}
    if "scales" not in arrays:
        checks.check_same_dtype("w", arrays["w"], "x", x)
    if bias is not None:
        arrays["bias"] = vector("bias", bias, "[N]", arrays["w"].shape[1])
    return arrays


def vector(name: str, value: Any, legend: str, size: int) -> jax.Array:
    array = checks.float_array(name, value)
    checks.check_shape(name, array, legend, size)
    return array


def low_rank_pair(w: jax.Array, **pair: Any) -> Arrays:
    arrays = checks.float_arrays(pair, {})
    (a_name, a), (b_name, b) = arrays.items()
    checks.check_shape(a_name, a, "[K, r]", w.shape[0], None)
    checks.check_shape(b_name, b, "[r, N]", a.shape[1], w.shape[1])
    return arrays


def kronecker_pair(w: jax.Array, w1: Any, w2: Any) -> Arrays:
    arrays = checks.float_arrays({"w1": w1, "w2": w2}, {})
    for name, array in arrays.items():
        checks.check_shape(name, array, "[inputs, outputs]", None, None)
    first, second = (array.shape for array in arrays.values())
    if (shape := (first[0] * second[0], first[1] * second[1])) != w.shape:
        raise ValueError(
            f"w1 {first} and w2 {second} have a Kronecker product of shape {shape}. It must be "
            f"[K, N] = {list(w.shape)}."
        )
    return arrays


def check_whole_columns(arrays: Arrays) -> None:
    """A `shard_map` that splits K makes w and a vary, but not b.

    It cannot sum the norm instead: weights that were gathered have the same types.
    """
    w, a, b = (jax.typeof(arrays[name]).manual_axis_type.varying for name in ("w", "a", "b"))
    if axes := tuple(sorted((w & a) - b)):
        raise ValueError(
            f"w and a vary over the mesh axes {axes} and b does not, so each shard may hold a part "
            "of K, but DoRA's norm is over all of it. Pass "
            f"norm=jnp.sqrt(jax.lax.psum(dora_norm(w, a, b, scale=scale) ** 2, {axes})), or "
            "norm=dora_norm(w, a, b, scale=scale) if each shard has all of K."
        )


def activation(value: Any) -> Activation | None:
    if value not in (None, *get_args(Activation)):
        raise ValueError(f'activation={value!r} is not known. Use None, "gelu", "relu" or "silu".')
    return value


def call(
    name: str,
    arrays: Arrays,
    scaled: str,
    *,
    scale: Any,
    precision: Any,
    implementation: Any,
    int8_activations: Any,
    activation: Activation | None = None,
    dropout_rate: float = 0.0,
) -> tuple[Call, Arrays]:
    """A traced scale is multiplied into the array called `scaled`."""
    scale = checks.scalar("scale", scale)
    if not isinstance(scale, float):
        if scaled in arrays:
            wide = wide_dtype(arrays[scaled].dtype)
            arrays = arrays | {scaled: arrays[scaled].astype(wide) * scale.astype(wide)}
        scale = 1.0
    if checks.flag("int8_activations", int8_activations):
        _check_int8(arrays["w"])
    dtype = arrays["x"].dtype if "x" in arrays else np.dtype("float32")
    options = Options(
        scale / (1 - dropout_rate),
        checks.dot_precision(precision, dtype),
        activation=activation,
        dropout_rate=dropout_rate,
    )
    floats = {name: x for name, x in arrays.items() if x.dtype.name not in LARGEST_VALUE}
    request = make_request(name, implementation, checks.dtype_limit(floats))
    return Call(name, options, request, bool(int8_activations)), arrays


def _check_int8(w: jax.Array) -> None:
    if w.dtype != "int8":
        raise ValueError(f"int8_activations=True needs an int8 w, not {w.dtype}. See quantize.")
    if checks.exceeds(w.shape[0], _MOST_INT8_INPUTS):
        raise ValueError(
            f"int8_activations=True allows {_MOST_INT8_INPUTS} inputs, but w has {w.shape[0]}."
        )
