"""Base weights in 8 bits, and the rounding of weights and activations to them."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._gemm.formats import QUANTIZED
from jax_fused._op import checks
from jax_fused._op.dtypes import wide_dtype

_SMALLEST_SHARE = 1e-4  # Of the largest channel. It keeps a dead one from getting a scale of 0.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """A frozen `w` that stands for `input_scales[:, None] * values * scales`.

    It is a pytree. `quantize` makes one, or you can fill one from a checkpoint. Leading dimensions
    stack layers, for `jax.lax.scan` or `jax.vmap` to take apart.

    Attributes:
      values: [..., K, N], int8 or float8_e4m3fn.
      scales: [..., N], in any float dtype.
      input_scales: [..., K] or None. They undo SmoothQuant's scaling of the weights.
    """

    values: jax.Array
    scales: jax.Array
    input_scales: jax.Array | None = None

    def dequantize(self, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
        """The [..., K, N] matrix that it stands for."""
        wide = wide_dtype(dtype)
        w = jnp.asarray(self.values, wide) * self.scales.astype(wide)[..., None, :]
        if self.input_scales is not None:
            w *= self.input_scales.astype(wide)[..., None]
        return w.astype(dtype)


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jax_fused.QuantizedWeight",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def quantize(
    w: jax.typing.ArrayLike,
    *,
    dtype: jax.typing.DTypeLike = "int8",
    activation_max: jax.typing.ArrayLike | None = None,
    smoothing: float | None = None,
) -> QuantizedWeight:
    """Rounds `w` to 8 bits, with one float32 scale for each output.

    With `activation_max`, it first applies SmoothQuant (Xiao et al., 2023): row k of w grows, and
    input k shrinks, by `activation_max[k] ** smoothing / max(abs(w[k])) ** (1 - smoothing)`.

    Args:
      w: [..., K, N]. Each matrix is quantised alone.
      dtype: "int8" or "float8_e4m3fn".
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
    return _quantized(w, activation_max, _checked_dtype(dtype), strength)


def _checked_dtype(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in QUANTIZED:
        raise ValueError(f'dtype={dtype!r} is not supported. Use "int8" or "float8_e4m3fn".')
    return name


def _checked_statistics(activation_max: Any, w: jax.Array) -> jax.Array:
    array = checks.float_array("activation_max", activation_max)
    checks.check_shape("activation_max", array, "[..., K]", *w.shape[:-1])
    is_known = not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    if is_known and not (np.isfinite(values := np.asarray(array)) & (values >= 0)).all():
        raise ValueError("activation_max must be finite and at least 0. Use abs(x).max(0).")
    return array


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantized(
    w: jax.Array, activation_max: jax.Array | None, dtype: str, smoothing: float
) -> QuantizedWeight:
    w, input_scales = w.astype(jnp.float32), None
    if activation_max is not None:
        of_inputs, of_weights = _log_range(activation_max), _log_range(abs(w).max(-1))
        growth = smoothing * of_inputs - (1 - smoothing) * of_weights
        # A typical input keeps its size, so float16 holds w under either set of scales alone.
        input_scales = jnp.exp(growth.mean(-1, keepdims=True) - growth)
        w /= input_scales[..., None]
    return QuantizedWeight(*_rounded(w, dtype, axis=-2), input_scales)


def _log_range(largest: jax.Array) -> jax.Array:
    largest = largest.astype(jnp.float32)
    floor = _SMALLEST_SHARE * largest.max(-1, keepdims=True)
    return jnp.log(largest + jnp.where(floor == 0, 1, floor))


def _rounded(array: jax.Array, dtype: str, axis: int) -> tuple[jax.Array, jax.Array]:
    """Values, and a scale for each line along `axis`. NaN and infinity live on in the scale."""
    limit = QUANTIZED[dtype].largest
    scales = abs(array).max(axis, initial=0) / limit
    values = jnp.clip(
        array / jnp.expand_dims(jnp.where(scales == 0, 1, scales), axis), -limit, limit
    )
    return (jnp.round(values) if dtype == "int8" else values).astype(dtype), scales


@jax.custom_jvp
def rounded_activations(
    x: jax.Array, input_scales: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`x * input_scales` as int8, and a scale for each token."""
    x = x.astype(jnp.float32)
    if input_scales is not None:
        x *= jax.lax.expand_dims(input_scales.astype(jnp.float32), range(x.ndim - 1))
    return _rounded(x, "int8", axis=-1)


@rounded_activations.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("int8_activations=True is for inference: x has no gradient under it.")
