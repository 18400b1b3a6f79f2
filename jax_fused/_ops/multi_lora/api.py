"""`multi_lora_matmul`. K inputs, N outputs, E adapters of rank r."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fused._gemm import arguments
from jax_fused._gemm.formats import shape_of
from jax_fused._gemm.quantized import QuantizedWeight
from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.multi_lora import op


def multi_lora_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    a: ArrayLike,
    b: ArrayLike,
    adapter_ids: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ w + scale[e] * (x @ a[e]) @ b[e] + bias`, where e is each token's adapter id.

    An id outside `[0, E)` means the base model alone. No adapter's values, even NaN, reach another
    adapter's tokens or gradients. The products take operands in x's dtype and are summed in
    float32. `x @ w` and the rest may each be rounded to x's dtype before they are added.

    The leading dimensions, K and N may be sharded. Weights that are sharded in any other way, as
    along E, are gathered.

    Args:
      x: [..., K].
      w: [K, N], in x's dtype, or a frozen `QuantizedWeight`.
      a: [E, K, r], in any float dtype. Pad an adapter of a lower rank with zeros.
      b: [E, r, N], likewise.
      adapter_ids: integers in any order, with the first dimensions of x. For an x of [B, T, K],
        [B, T] is one for each token and [B] one for each sequence. A dimension of 1 is repeated.
      scale: one number, or [E].
      bias: [N], in any float dtype.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      [..., N], in x's dtype.
    """
    arrays = arguments.matmul(x, w, bias)
    arrays |= _stacked_pair(shape_of(arrays), a, b)
    static_scale, scales = _scales(scale, arrays["a"].shape[0], arrays["x"].dtype)
    call, arrays = arguments.call(
        "fused_multi_lora_matmul",
        arrays | scales,
        "a",
        w=w,
        scale=static_scale,
        precision=precision,
        implementation=implementation,
        int8_activations=False,
    )
    return op.matmul(call, arrays | {"adapter_ids": _ids(adapter_ids, arrays["x"])})


def _stacked_pair(shape: tuple[int, ...], a: Any, b: Any) -> Arrays:
    arrays = checks.float_arrays({"a": a, "b": b}, {})
    checks.check_shape("a", arrays["a"], "[E, K, r]", None, shape[0], None)
    adapters, _, rank = arrays["a"].shape
    checks.check_shape("b", arrays["b"], "[E, r, N]", adapters, rank, shape[1])
    return arrays


def _scales(scale: Any, adapters: int, dtype: Any) -> tuple[float, Arrays]:
    """Multiplying a traced scale into a would read every adapter, used or not."""
    if isinstance(scale, list | tuple) or np.ndim(scale):
        scales = checks.real_array("scale", scale)
        checks.check_shape("scale", scales, "one number, or [E]", adapters)
    elif isinstance(number := checks.scalar("scale", scale), float):
        return number, {}
    else:
        scales = jnp.broadcast_to(number, (adapters,))
    return 1.0, {"adapter_scales": scales.astype(wide_dtype(dtype))}


def _ids(adapter_ids: Any, x: jax.Array) -> jax.Array:
    ids, leading = checks.indices("adapter_ids", adapter_ids), x.shape[:-1]
    sizes = zip(ids.shape, leading, strict=False)
    if ids.ndim > len(leading) or any(given not in (1, size) for given, size in sizes):
        raise ValueError(
            f"adapter_ids has shape {ids.shape}. It must be x's leading dimensions {leading}, or "
            "the first few of them."
        )
    return ids
