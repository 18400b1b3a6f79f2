"""A base weight in 4 or 8 bits, and the matrix that it stands for."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._gemm.formats import (
    EIGHT_BIT,
    FOUR_BIT,
    INT4,
    INT4_MIDDLE,
    MXFP4,
    is_block_scaled,
    is_packed,
    shape_of,
)
from jax_fused._gemm.rule import BASE
from jax_fused._op import checks
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.rule import Arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """A frozen `w[k, n] = input_scales[k] * (values[k, n] - zeros[g, n]) * scales[g, n]`.

    g is the group of input k: one of G equal runs of the K inputs, unless `group_index` says which.

    It is a pytree. `quantize` and `checkpoints.load` make one, or you can fill one yourself.
    Leading dimensions stack layers or experts, for `jax.lax.scan` or `jax.vmap` to take apart.

    Attributes:
      values: [..., K, N], int8 or float8_e4m3fn. In 4 bits, uint8 [..., K, ceil(N / 2)], with the
        code of an even column in the low half of each byte.
      scales: [..., G, N] in any float dtype, or for 8 bits also [..., N]. For "mxfp4" they may be
        uint8, where e stands for `2 ** (e - 127)`.
      input_scales: [..., K] or None. They undo SmoothQuant's scaling of the weights.
      zeros: for integers, G rows like those of `values`. None is 8 for "int4", and 0 for int8.
      group_index: [..., K] int32 or None: GPTQ's `g_idx`. One outside `[0, G)` makes its row NaN.
      format: what 4-bit codes stand for: "nf4", "int4", "mxfp4", or bitsandbytes' "fp4". It is
        static, and None for 8 bits.
    """

    values: jax.Array
    scales: jax.Array
    input_scales: jax.Array | None = None
    zeros: jax.Array | None = None
    group_index: jax.Array | None = None
    format: str | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., K, N]."""
        return shape_of({"w": self.values, "scales": self.scales})

    def dequantize(self, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
        """The [..., K, N] matrix that it stands for."""
        return dequantize(self, dtype)

    def take_columns(self, columns: jax.typing.ArrayLike) -> "QuantizedWeight":
        """`w[..., columns]`, with the same codes. `columns` is a vector of known integers."""
        parts, index, outputs = parts_of("w", self), np.asarray(columns), self.shape[-1]
        if index.ndim != 1 or index.dtype.kind not in "iu" or (index // outputs).any():
            raise ValueError(f"columns must be a vector of integers in [0, {outputs}).")
        taken = {
            field: packed(_unpacked(x)[..., index]) if self.format else x[..., index]
            for field, x in {"values": parts["w"], "zeros": parts.get("zeros")}.items()
            if x is not None
        }
        return dataclasses.replace(self, scales=parts["scales"][..., index], **taken)  # type: ignore[arg-type]


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jax_fused.QuantizedWeight",
    serialize_auxdata=lambda static: (static[0] or "").encode(),
    deserialize_auxdata=lambda name: (name.decode() or None,),
    # A stored program may have only the first three fields.
    from_children=lambda static, children: QuantizedWeight(*children, format=static[0]),  # type: ignore[misc]
)


def dequantize(w: QuantizedWeight, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """The [..., K, N] matrix that `w` stands for, computed in float32 and rounded to `dtype`."""
    if not isinstance(w, QuantizedWeight):
        raise ValueError(f"w is {type(w).__name__}. Pass a QuantizedWeight.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype={dtype!r} must be a float dtype.")
    return _dequantized(parts_of("w", w), w.format, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _dequantized(base: Arrays, four_bit: str | None, dtype: Any) -> jax.Array:
    function = functools.partial(widened, four_bit=four_bit, dtype=dtype)
    if sharding := sharding_like(base["w"], axis_names(jax.typeof(base["w"]))):
        axes = sharding.mesh.explicit_axes
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding)(base)
    return function(base)


def widened(base: Mapping[str, jax.Array], four_bit: str | None, dtype: Any) -> jax.Array:
    """In plain JAX, from the arrays that `BASE` names."""
    wide, (*_, inputs, outputs) = wide_dtype(dtype), shape_of(base)

    def decoded(stored: jax.Array) -> jax.Array:
        if not is_packed(stored):
            return stored.astype(wide)
        codes = jax.lax.slice_in_dim(_unpacked(stored), 0, outputs, axis=-1)
        if four_bit == INT4.name:
            return codes.astype(wide)
        return jnp.float32(FOUR_BIT[str(four_bit)].table).astype(wide)[codes]

    def for_each_input(of_groups: jax.Array) -> jax.Array:
        if "group_index" not in base:
            return jnp.repeat(of_groups, inputs // of_groups.shape[-2], -2)
        index = base["group_index"][..., None]
        return jnp.take_along_axis(of_groups, index, -2, "fill", wrap_negative_indices=False)

    w, scales = decoded(base["w"]), _as_floats(base["scales"]).astype(wide)
    if "zeros" in base:
        w -= for_each_input(decoded(base["zeros"]))
    elif four_bit == INT4.name:
        w -= INT4_MIDDLE
    w *= for_each_input(scales) if is_block_scaled(base) else scales[..., None, :]
    if "input_scales" in base:
        w *= base["input_scales"].astype(wide)[..., None]
    return w.astype(dtype)


def packed(codes: jax.Array) -> jax.Array:
    codes = codes.astype(jnp.uint8)
    if codes.shape[-1] % 2:
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = codes.reshape(*codes.shape[:-1], -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def _unpacked(stored: jax.Array) -> jax.Array:
    return jax.lax.collapse(jnp.stack([stored & 15, stored >> 4], -1), stored.ndim - 1)


def _as_floats(scales: jax.Array) -> jax.Array:
    """E8M0's 255 stands for NaN. Its 0 is subnormal, and becomes 0."""
    if scales.dtype != jnp.uint8:
        return scales
    powers = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(scales == 255, jnp.nan, powers)


def parts_of(name: str, w: QuantizedWeight) -> Arrays:
    """Its arrays by the names in `BASE`, once they are seen to fit each other."""
    values = _checked_values(name, w)
    (*stack, inputs, width), scales = values.shape, w.scales
    if w.format == MXFP4.name and getattr(scales, "dtype", None) == jnp.uint8:
        scales = jnp.asarray(scales)
    else:
        scales = checks.float_array(f"{name}.scales", scales)
    is_grouped = w.format or scales.ndim == values.ndim or w.zeros is not None
    groups = [None] * bool(is_grouped or w.group_index is not None)
    is_odd = w.format and scales.shape[-1:] == (2 * width - 1,)
    outputs = (2 * width - bool(is_odd)) if w.format else width
    legend = "[..., G, N]" if groups else "[..., N]"
    checks.check_shape(f"{name}.scales", scales, legend, *stack, *groups, outputs)
    parts = {"w": values, "scales": scales}

    if w.input_scales is not None:
        parts["input_scales"] = checks.float_array(f"{name}.input_scales", w.input_scales)
    if w.group_index is not None:
        parts["group_index"] = checks.indices(f"{name}.group_index", w.group_index)
    for own in parts.keys() & {"input_scales", "group_index"}:
        checks.check_shape(f"{name}.{own}", parts[own], "[..., K]", *stack, inputs)
    if groups:
        count = scales.shape[-2]
        if count == 0 or (w.group_index is None and inputs % count != 0):
            raise ValueError(f"{name}.scales has {count} groups, which must divide K = {inputs}.")
    if w.zeros is not None:
        if w.format != INT4.name and values.dtype != jnp.int8:
            raise ValueError(f'{name}.zeros is only for "int4" and int8 values.')
        parts["zeros"] = checks.array(f"{name}.zeros", w.zeros)
        checks.check_same_dtype(f"{name}.zeros", parts["zeros"], f"{name}.values", values)
        legend = "[..., G, ceil(N / 2)]" if w.format else legend
        checks.check_shape(f"{name}.zeros", parts["zeros"], legend, *scales.shape[:-1], width)
    return {own: parts[own] for own in BASE if own in parts}


def _checked_values(name: str, w: QuantizedWeight) -> jax.Array:
    if w.format not in (None, *FOUR_BIT):
        raise ValueError(f"{name}.format={w.format!r} is not known. Use one of {list(FOUR_BIT)}.")
    dtypes = ["uint8"] if w.format else list(EIGHT_BIT)
    if not isinstance(w.values, jax.Array | np.ndarray) or w.values.dtype.name not in dtypes:
        found = getattr(w.values, "dtype", type(w.values).__name__)
        raise ValueError(
            f"{name}.values is {found}. With format={w.format!r}, it must be an array of "
            f"{' or '.join(dtypes)}."
        )
    if w.values.ndim < 2:
        raise ValueError(f"{name}.values has shape {w.values.shape}. It must be [..., K, N].")
    return jnp.asarray(w.values)
