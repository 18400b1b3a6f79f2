"""Rounds weights to 4 or 8 bits, and activations to int8."""

import functools
import math
import numbers
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._gemm.formats import EIGHT_BIT, FOUR_BIT, INT4, MXFP4, WeightFormat
from jax_fused._gemm.quantized import QuantizedWeight, packed
from jax_fused._op import checks
from jax_fused._op.explicit import axis_names, mesh_of

_SMALLEST_SHARE = 1e-4  # Of the largest channel. It keeps a dead one from getting a scale of 0.
_SMALLEST_GROUP = 16  # Of those chosen by default. Below it, the scales outweigh half the codes.


def quantize(
    w: jax.typing.ArrayLike,
    dtype: jax.typing.DTypeLike = "int8",
    group_size: int | None = None,
    *,
    activation_max: jax.typing.ArrayLike | None = None,
    smoothing: float | None = None,
) -> QuantizedWeight:
    """Rounds each entry of `w` to the nearest code of 4 or 8 bits, with a scale for each group.

    Scales are float32, and map a group's largest size onto the format's. "int4" maps its range,
    with a zero point. "mxfp4" takes the OCP standard's power of two, and so may clip the largest.

    With `activation_max`, it first applies SmoothQuant (Xiao et al., 2023): row k of w grows, and
    input k shrinks, by `activation_max[k] ** smoothing / max(abs(w[k])) ** (1 - smoothing)`.

    Args:
      w: [..., K, N]. Each matrix is quantised alone.
      dtype: "int8", "float8_e4m3fn", "nf4", "int4", "mxfp4", or bitsandbytes' "fp4".
      group_size: the inputs that share a scale. It must divide K. None is all K for 8 bits. For 4
        bits it is 64, or 128 for "int4" and 32 for "mxfp4", halved until it divides K, down to 16.
      activation_max: [..., K], the largest absolute value of each input on typical data.
      smoothing: from 0 to 1, and 0.5 if None. More moves more of the inputs' range into w.
    """
    w = checks.float_array("w", w)
    if w.ndim < 2 or 0 in w.shape[-2:]:
        raise ValueError(f"w has shape {w.shape}. It must be [..., K, N], with K and N above 0.")
    if activation_max is not None:
        activation_max = _checked_statistics(activation_max, w)
    elif smoothing is not None:
        raise ValueError(f"smoothing={smoothing!r} needs activation_max.")
    strength = 0.5 if smoothing is None else checks.static_scalar("smoothing", smoothing)
    if not 0 <= strength <= 1:
        raise ValueError(f"smoothing={smoothing!r} must be from 0 to 1.")
    name = _checked_dtype(dtype)
    return _quantized(w, activation_max, name, _checked_group_size(group_size, name, w), strength)


def _checked_dtype(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in (known := [*EIGHT_BIT, *FOUR_BIT]):
        raise ValueError(f"dtype={dtype!r} is not supported. Use one of {known}.")
    return name


def _checked_group_size(given: Any, dtype: str, w: jax.Array) -> int | None:
    inputs, size = w.shape[-2], given
    if size is None and dtype in FOUR_BIT:
        size = max(math.gcd(FOUR_BIT[dtype].group_size or 0, inputs), _SMALLEST_GROUP)
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
        raise ValueError(f"group_size={given!r} must be an integer above 0.")
    own = jax.typeof(w)
    shards = math.prod(mesh_of({"w": own}).shape[x] for x in axis_names(own)[-2])
    if inputs % (int(size) * shards):
        of = f"each of the {shards} shards of " * (shards > 1)
        raise ValueError(
            f"Groups of {size} do not divide {of}K = {inputs}. Pass a group_size that does."
        )
    return int(size)


def _checked_statistics(activation_max: Any, w: jax.Array) -> jax.Array:
    array = checks.float_array("activation_max", activation_max)
    checks.check_shape("activation_max", array, "[..., K]", *w.shape[:-1])
    is_known = not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    if is_known and not (np.isfinite(values := np.asarray(array)) & (values >= 0)).all():
        raise ValueError("activation_max must be finite and at least 0. Use abs(x).max(0).")
    return array


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _quantized(
    w: jax.Array,
    activation_max: jax.Array | None,
    dtype: str,
    group_size: int | None,
    smoothing: float,
) -> QuantizedWeight:
    w, input_scales = w.astype(jnp.float32), None
    if activation_max is not None:
        of_inputs, of_weights = _log_range(activation_max), _log_range(abs(w).max(-1))
        growth = smoothing * of_inputs - (1 - smoothing) * of_weights
        # A typical input keeps its size, so float16 holds w under either set of scales alone.
        input_scales = jnp.exp(growth.mean(-1, keepdims=True) - growth)
        w /= input_scales[..., None]
    if group_size is None:
        return QuantizedWeight(*_in_8_bits(w, dtype, axis=-2), input_scales)
    groups = w.reshape(*w.shape[:-2], -1, group_size, w.shape[-1])
    if dtype in EIGHT_BIT:
        values, scales = _in_8_bits(groups, dtype, axis=-2)
        return QuantizedWeight(values.reshape(w.shape), scales, input_scales)
    if dtype == INT4.name:
        codes, scales, zeros = _with_zero_points(groups)
    else:
        (codes, scales), zeros = _by_table(groups, FOUR_BIT[dtype]), None
    values, zeros = jax.tree.map(packed, (codes.reshape(w.shape), zeros))
    return QuantizedWeight(values, scales, input_scales, zeros, format=dtype)


def _log_range(largest: jax.Array) -> jax.Array:
    largest = largest.astype(jnp.float32)
    floor = _SMALLEST_SHARE * largest.max(-1, keepdims=True)
    return jnp.log(largest + jnp.where(floor == 0, 1, floor))


def _divided(array: jax.Array, scales: jax.Array, axis: int = -2) -> jax.Array:
    return array / jnp.expand_dims(jnp.where(scales == 0, 1, scales), axis)


def _in_8_bits(array: jax.Array, dtype: str, axis: int) -> tuple[jax.Array, jax.Array]:
    """Values, and a scale for each line along `axis`. NaN and infinity live on in the scale."""
    limit = EIGHT_BIT[dtype].largest
    scales = abs(array).max(axis, initial=0) / limit
    values = jnp.clip(_divided(array, scales, axis), -limit, limit)
    return (jnp.round(values) if dtype == "int8" else values).astype(dtype), scales


def _with_zero_points(groups: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The range includes 0, so that the zero point is a code."""
    low, high = groups.min(-2, initial=0, keepdims=True), groups.max(-2, initial=0)
    scales = high / INT4.largest - low[..., 0, :] / INT4.largest
    zeros = jnp.round(_divided(-low, scales))
    codes = jnp.clip(jnp.round(_divided(groups, scales)) + zeros, 0, INT4.largest)
    return codes, scales, zeros[..., 0, :]


def _by_table(groups: jax.Array, stored: WeightFormat) -> tuple[jax.Array, jax.Array]:
    largest = abs(groups).max(-2)
    scales = factors = largest / stored.largest
    if stored is MXFP4:  # The largest entry gets the exponent of the largest code, which is 2.
        exponents = (jax.lax.bitcast_convert_type(largest, jnp.int32) >> 23).clip(3) - 2
        factors = jax.lax.bitcast_convert_type(exponents << 23, jnp.float32)
        scales = jnp.where(jnp.isfinite(largest), exponents, 255).astype(jnp.uint8)
    scaled = _divided(groups, factors)
    (lowest, *levels), (code, *codes) = np.unique(np.array(stored.table, "f"), return_index=True)
    nearest = jnp.full_like(scaled, code, jnp.uint8)
    for below, level, code in zip([lowest, *levels], levels, codes, strict=False):
        middle, takes_ties = (below + level) / 2, stored is MXFP4 and code % 2 == 0
        nearest = jnp.where(scaled >= middle if takes_ties else scaled > middle, int(code), nearest)
    return nearest, scales


@jax.custom_jvp
def rounded_activations(
    x: jax.Array, input_scales: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`x * input_scales` as int8, and a scale for each token."""
    x = x.astype(jnp.float32)
    if input_scales is not None:
        x *= jax.lax.expand_dims(input_scales.astype(jnp.float32), range(x.ndim - 1))
    return _in_8_bits(x, "int8", axis=-1)


@rounded_activations.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("int8_activations=True is for inference: x has no gradient under it.")
