"""`linear_cross_entropy`. K inputs, a vocabulary of V, rank r."""

import dataclasses
import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._gemm import arguments
from jax_fused._gemm.formats import shape_of
from jax_fused._gemm.options import Call
from jax_fused._gemm.quantized import QuantizedWeight
from jax_fused._op import checks, explicit
from jax_fused._op.dispatch import Implementation
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays, Names
from jax_fused._ops.cross_entropy import op
from jax_fused._ops.cross_entropy.options import LossOptions

Reduction = Literal["none", "sum", "mean"]


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    labels: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    scale: float | jax.Array = 1.0,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    transposed: bool = False,
    reduction: Reduction = "none",
    vocabulary_axis: str | tuple[str, ...] | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`-log softmax(logits)[label]`, for `logits = x @ w + scale * (x @ a) @ b + bias`.

    It is exact, and holds only one chunk of tokens' logits at a time. Those are summed in float32,
    from operands in x's dtype. Their gradient is rounded to x's dtype.

    The leading dimensions and V may be sharded. Weights that are sharded along K, or over the
    tokens' mesh axes as in FSDP, are gathered.

    Args:
      x: [..., K].
      w: [K, V], in x's dtype, or a frozen `QuantizedWeight`.
      labels: [...] integers. A negative one is ignored: whatever its token holds, it has a loss of
        0 and no gradient. One of V or more makes its loss NaN, and every gradient that it reaches.
      a: [K, r], in any float dtype, or None for no adapter.
      b: [r, V], likewise.
      scale: of the adapter.
      bias: [V], in any float dtype. -inf rules a word out, unless the logits are capped.
      weights: [...], a factor for each token's loss.
      logits_soft_cap: c, for `c * tanh(logits / c)`, as in Gemma.
      transposed: w is [V, K], as a tied embedding is. a and b stay as they are.
      reduction: "none", "sum", or "mean". The mean divides by the count of the tokens that are not
        ignored, or by the sum of their `weights`. Where that is 0, it divides by 1.
      vocabulary_axis: inside a `shard_map` that splits V, its mesh axis or axes. The labels are
        those of the whole vocabulary.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      [...] for "none", and otherwise a scalar. It is float32.
    """
    if reduction not in get_args(Reduction):
        raise ValueError(f'reduction={reduction!r} is not known. Use "none", "sum" or "mean".')
    transposed = checks.flag("transposed", transposed)
    arrays = _layer(arguments.tokens(x), w, a, b, bias, transposed)
    tokens, words = arrays["x"].shape[:-1], shape_of(arrays)[not transposed]
    labels = checks.indices("labels", labels)
    checks.check_shape("labels", labels, "x's leading dimensions", *tokens)
    if weights is not None:
        weights = checks.real_array("weights", weights)
        checks.check_shape("weights", weights, "x's leading dimensions", *tokens)
    call, arrays = arguments.call(
        "fused_linear_cross_entropy",
        arrays,
        "a",
        w=w,
        scale=scale,
        precision=precision,
        implementation=implementation,
        int8_activations=False,
    )
    if vocabulary_axis is None:
        _check_whole_vocabulary(arrays["w"], labels)
    axes = explicit.manual_axes(
        "vocabulary_axis", vocabulary_axis, arrays["w"], int(not transposed)
    )
    options = LossOptions(
        **vars(dataclasses.replace(call.options, transposed=transposed)),
        vocabulary=words * math.prod(map(jax.lax.axis_size, axes)),
        soft_cap=checks.soft_cap(logits_soft_cap),
        axes=axes,
    )
    call = dataclasses.replace(call, options=options)
    return _loss(call, reduction, arrays, labels, weights)


def _layer(x: jax.Array, w: Any, a: Any, b: Any, bias: Any, transposed: bool) -> Arrays:
    inputs = x.shape[-1]
    sizes = {"V": None, "K": inputs} if transposed else {"K": inputs, "V": None}
    arrays = {"x": x} | arguments.weight("w", w, x, **sizes)
    if (words := shape_of(arrays)[not transposed]) == 0:
        raise ValueError(f"w has shape {shape_of(arrays)}. Its vocabulary must not be empty.")
    if a is not None or b is not None:
        arrays["a"] = arguments.shaped("a", a, "[K, r]", inputs, None)
        arrays["b"] = arguments.shaped("b", b, "[r, V]", arrays["a"].shape[1], words)
    if bias is not None:
        arrays["bias"] = arguments.shaped("bias", bias, "[V]", words)
    return arrays


def _check_whole_vocabulary(w: jax.Array, labels: jax.Array) -> None:
    of_w, of_labels = (jax.typeof(x).manual_axis_type.varying for x in (w, labels))
    if axes := tuple(sorted(of_w - of_labels)):
        raise ValueError(
            f"w varies over the mesh axes {axes} and labels does not, so each shard may hold a "
            f"part of the vocabulary. Pass vocabulary_axis={axes}, or () if each has all of w."
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss(
    call: Call, reduction: Reduction, arrays: Arrays, labels: jax.Array, weights: jax.Array | None
) -> jax.Array:
    if labels.ndim == 0:  # vmap needs a row dimension to merge into.
        x, labels, weights = jax.tree.map(lambda x: x[None], (arrays["x"], labels, weights))
        return _loss(call, reduction, arrays | {"x": x}, labels, weights).reshape(())
    options: Any = call.options
    wide, vocabulary = wide_dtype(arrays["x"].dtype), jnp.asarray(options.vocabulary, jnp.int32)
    is_counted = labels >= 0
    counts = jnp.where(is_counted, 1 if weights is None else weights, 0).astype(wide)
    factors = counts * jnp.where(labels < vocabulary, 1, jnp.nan).astype(wide)
    arrays = arrays | {"labels": labels.clip(-1, vocabulary)}
    if reduction == "none":
        losses = _whole(op.loss(call, arrays), options.axes)
        return jnp.where(is_counted, losses * factors, 0)
    total = _whole(op.loss(call, arrays | {"factors": factors}), options.axes)
    count = counts.sum() if reduction == "mean" else 1
    return total / jnp.where(count == 0, 1, count).astype(wide)


def _whole(part: jax.Array, axes: Names) -> jax.Array:
    return jax.lax.psum(part, axes) if axes else part
