"""The public matmuls with adapters.

K inputs, N outputs, r rank. `w` is [K, N]: the transpose of PyTorch's.
"""

import jax
from jax.typing import ArrayLike

from jax_fused._gemm import arguments
from jax_fused._gemm.formats import shape_of
from jax_fused._gemm.options import Activation
from jax_fused._gemm.quantized import QuantizedWeight
from jax_fused._op import dropout
from jax_fused._op.dispatch import Implementation
from jax_fused._op.dtypes import wide_dtype
from jax_fused._ops.lora import kinds, op
from jax_fused._ops.lora.arguments import check_whole_columns, kronecker_pair, low_rank_pair
from jax_fused._ops.lora.norm import column_norms


def lora_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    a: ArrayLike | None,
    b: ArrayLike | None,
    *,
    scale: float | jax.Array = 1.0,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    int8_activations: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`activation(x @ w + scale * (dropout(x) @ a) @ b + bias)`, as one matmul.

    The products take operands in x's dtype, to which a, b and `scale * (x @ a)` are rounded. They
    and the bias are summed in float32, though where the default chooses XLA on a GPU, each product
    is first rounded to x's dtype. The update is never merged into w. Each gradient has its input's
    dtype, and one that is not asked for is not computed.

    The leading dimensions, K and N may be sharded. Weights that are sharded in any other way, as
    in FSDP, are gathered.

    Args:
      x: [..., K].
      w: [K, N], in x's dtype, or a frozen `QuantizedWeight`.
      a: [K, r], in any float dtype, such as float32 for bfloat16 activations.
      b: [r, N], likewise. For a layer without an adapter, a and b are None.
      scale: `alpha / r` in PEFT's terms. A traced scale is multiplied into a.
      bias: [N], in any float dtype.
      activation: "gelu", "relu" or "silu". GELU is the tanh form, as `jax.nn.gelu` is by default.
      dropout_rate: the share of the adapter's inputs that become 0. The rest are divided by
        `1 - rate`. The base sees all of x.
      dropout_key: picks those inputs, alike in every implementation and under any sharding.
      int8_activations: for an int8 w, rounds each token to int8 too. The adapter sees x as it is.
        It is for inference: x has no gradient.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      [..., N], in x's dtype.
    """
    arrays = arguments.matmul(x, w, bias)
    rate = dropout.checked_rate(dropout_rate, dropout_key)
    if a is not None or b is not None:
        arrays |= low_rank_pair(arrays, a=a, b=b)
    elif rate:
        raise ValueError(f"dropout_rate={dropout_rate!r} needs an adapter, but a and b are None.")
    call, arrays = arguments.call(
        "fused_lora_matmul",
        arrays,
        "a",
        w=w,
        scale=scale,
        precision=precision,
        implementation=implementation,
        int8_activations=int8_activations,
        activation=arguments.activation(activation),
        dropout_rate=rate,
    )
    return op.matmul(call, arrays, dropout_key)


def dora_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    a: ArrayLike,
    b: ArrayLike,
    magnitude: ArrayLike,
    *,
    scale: float | jax.Array = 1.0,
    bias: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    int8_activations: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`magnitude / norm * (x @ w + scale * (x @ a) @ b) + bias`.

    As in PEFT, the norm of each column of `w + scale * a @ b` is a constant to the gradient, and
    has no epsilon. All else is as in `lora_matmul`.

    Args:
      magnitude: [N], in any float dtype. `dora_norm` gives the one that changes nothing.
      norm: [N], from `dora_norm`, for weights that no longer change. If None, it is computed.
        Inside a `shard_map` that splits K it must be given, since it is a sum over all of K.
    """
    arrays = arguments.matmul(x, w, bias)
    arrays |= low_rank_pair(arrays, a=a, b=b)
    arrays["magnitude"] = arguments.shaped("magnitude", magnitude, "[N]", shape_of(arrays)[1])
    if norm is not None:
        arrays["norm"] = arguments.shaped("norm", norm, "[N]", shape_of(arrays)[1])
    else:
        check_whole_columns(arrays)
    call, arrays = arguments.call(
        "fused_dora_matmul",
        arrays,
        "a",
        w=w,
        scale=scale,
        precision=precision,
        implementation=implementation,
        int8_activations=int8_activations,
    )
    return kinds.dora(call, arrays)


def dora_norm(
    w: ArrayLike | QuantizedWeight, a: ArrayLike, b: ArrayLike, *, scale: float | jax.Array = 1.0
) -> jax.Array:
    """The norm of each column of `w + scale * a @ b`, from the factors: a @ b is never formed.

    It is plain JAX in full float32, and has no gradient. The arguments are `dora_matmul`'s.

    Returns:
      [N], in float32.
    """
    arrays = arguments.weight("w", w, None, K=None, N=None)
    arrays |= low_rank_pair(arrays, a=a, b=b)
    call, arrays = arguments.call(
        "fused_dora_matmul",
        arrays,
        "a",
        w=w,
        scale=scale,
        precision="highest",
        implementation="xla",
        int8_activations=False,
    )
    return column_norms(call, arrays, wide_dtype(*(x.dtype for x in arrays.values())))


def loha_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    a1: ArrayLike,
    b1: ArrayLike,
    a2: ArrayLike,
    b2: ArrayLike,
    *,
    scale: float | jax.Array = 1.0,
    bias: ArrayLike | None = None,
    int8_activations: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ (w + scale * (a1 @ b1) * (a2 @ b2)) + bias`, with the update never merged into w.

    It runs as a LoRA of rank `r1 * r2`. Where that is too large, XLA forms the update, or takes a
    few tokens through the factors. All else is as in `lora_matmul`.

    Args:
      a1, b1: [K, r1] and [r1, N], in any float dtype.
      a2, b2: [K, r2] and [r2, N], likewise.
    """
    arrays = arguments.matmul(x, w, bias)
    arrays |= low_rank_pair(arrays, a1=a1, b1=b1)
    arrays |= low_rank_pair(arrays, a2=a2, b2=b2)
    call, arrays = arguments.call(
        "fused_loha_matmul",
        arrays,
        "a1",
        w=w,
        scale=scale,
        precision=precision,
        implementation=implementation,
        int8_activations=int8_activations,
    )
    return kinds.loha(call, arrays)


def lokr_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    w1: ArrayLike,
    w2: ArrayLike,
    *,
    scale: float | jax.Array = 1.0,
    bias: ArrayLike | None = None,
    int8_activations: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ (w + scale * kron(w1, w2)) + bias`, with the update never merged into w.

    The update is two small XLA products in x's dtype. All else is as in `lora_matmul`.

    Args:
      w1, w2: [K1, N1] and [K2, N2], with K = K1 * K2 and N = N1 * N2, in any float dtype.
    """
    arrays = arguments.matmul(x, w, bias)
    arrays |= kronecker_pair(arrays, w1, w2)
    call, arrays = arguments.call(
        "fused_lokr_matmul",
        arrays,
        "w1",
        w=w,
        scale=scale,
        precision=precision,
        implementation=implementation,
        int8_activations=int8_activations,
    )
    return kinds.lokr(call, arrays)
