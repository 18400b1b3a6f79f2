"""`dot_product_attention`."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
from jax.typing import ArrayLike

from jax_fused._op import checks, dropout
from jax_fused._op.dispatch import Implementation
from jax_fused._op.time_shards import AxisName
from jax_fused._ops.attention import arguments
from jax_fused._ops.attention.op import attention
from jax_fused._ops.attention.options import Options

Integers = ArrayLike | Sequence[int]
Window = int | jax.Array | tuple[int | jax.Array, int | jax.Array]
ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]


class _Keywords(TypedDict, total=False):
    scale: float | jax.Array | None
    is_causal: bool
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    local_window_size: Window | None
    implementation: Implementation | None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    query_offset: Integers | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    dropout_rate: float
    dropout_key: jax.Array | None
    precision: jax.lax.Precision | str | None
    deterministic_backward: bool
    sequence_axis: AxisName | None
    balanced_order: bool
    broadcast_dropout: bool


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    return_residual: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    local_window_size: Window | None = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: Integers | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.Precision | str | None = None,
    deterministic_backward: bool = False,
    sequence_axis: AxisName | None = None,
    balanced_order: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`softmax(scale * query @ key.T + bias) @ value`, as in `jax.nn.dot_product_attention`.

    B is the batch, T and S the query and key lengths, N and K the query and key heads, and H and V
    the head sizes. Scores are scaled, then capped, then biased, then given to `score_mod`, then
    masked. Scores, softmax and sums are float32. B, time and the heads may be sharded.

    Query t stands at position p = t + query_offset among the keys. With T = 3 and S = 6:

        is_causal       and query_offset=3    and local_window_size=1
        1 . . . . .     1 1 1 1 . .           . . 1 1 . .
        1 1 . . . .     1 1 1 1 1 .           . . . 1 1 .
        1 1 1 . . .     1 1 1 1 1 1           . . . . 1 1

    Padding, which lies past a length or has a negative id, may hold anything, even NaN.

    Args:
      query: [B, T, N, H] or [T, N, H]. Kernels take H and V up to 512.
      key: [B, S, K, H] or [S, K, H], in query's dtype. Query head n reads head `n // (N // K)`.
      value: [B, S, K, V] or [S, K, V], in query's dtype.
      bias: broadcasts to [B, N, T, S]. It is read as given, and its gradient has its shape.
      mask: bool, and broadcasts like bias. False hides a key.
      scale: `1 / sqrt(H)` if None. A traced scale is multiplied into the query, in its dtype.
      is_causal: a query sees keys 0 to p, whatever the lengths.
      query_seq_lengths: int [B]. Queries from there on see no key.
      key_value_seq_lengths: int [B]. Keys from there on are hidden.
      local_window_size: (left, right), or one int. A query sees keys p - left to p + right.
      implementation: None for the platform's default, "triton", "xla" or "interpret".
      return_residual: also return the log of each row's softmax denominator.
      segment_ids: int [B, T], or a pair of [B, T] and [B, S]. A query sees the keys that have its
        id. A negative id is padding, which sees nothing.
      query_offset: an int, or int [] or [B]. None is 0.
      logits_soft_cap: a scaled product x becomes `cap * tanh(x / cap)`, before any bias.
      sinks: [N]. One more logit in each row, which has no value and is neither scaled nor capped.
      alibi_slopes: [N]. Adds `-slope * |p - s|` to the bias of key s.
      score_mod: `(score, b, n, p, s)` to a new score, in plain `jax.numpy` on scalars. It may index
        arrays that it closes over, and the float ones get gradients.
      mask_mod: `(b, n, p, s)` to a bool, likewise. False hides a key, and whole blocks are skipped.
      dropout_rate: the share of weights that become 0. The rest are divided by `1 - rate`.
      dropout_key: picks those weights, alike in every implementation and under any sharding.
      broadcast_dropout: drops the same weights in every sequence and head, as Flax does by default.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      deterministic_backward: gives query's gradient the same bits on every run, at some cost in
        speed on Hopper. All other results always have.
      sequence_axis: inside `shard_map`, the axis or axes that split T and S. Positions and lengths
        then count in the whole sequence, and a bias or mask has the keys of all shards.
      balanced_order: says that sharded time is in the order that `to_balanced_order` gives, in
        every array. The results are too.

    Returns:
      The output [B, T, N, V], in query's dtype. With `return_residual`, also the float32
      log-sum-exp [B, T, N], which is differentiable. Both lack B if query does. A row that sees no
      key gives 0, and a log-sum-exp of -inf, or of its sink.
    """
    arrays = checks.float_arrays({"query": query, "key": key, "value": value}, {})
    is_batched = arrays["query"].ndim == 4
    arrays = arguments.heads(**arrays)
    limit = arguments.size_limit(arrays) or checks.dtype_limit(arrays)
    time = arguments.time_shards(arrays, sequence_axis, balanced_order)
    batch = arrays["query"].shape[0]
    queries, keys = (time.whole_length(arrays[name].shape[1]) for name in ("query", "key"))
    arrays["query"], scale = arguments.positive_scale(arrays["query"], scale)
    if bias is not None:
        arrays["bias"] = arguments.bias(bias, arrays, keys)
    if mask is not None:
        arrays["mask"] = arguments.mask(mask, arrays, keys)
    if query_seq_lengths is not None:
        arrays["query_lengths"] = arguments.lengths(
            "query_seq_lengths", query_seq_lengths, batch, queries
        )
    if key_value_seq_lengths is not None:
        arrays["key_lengths"] = arguments.lengths(
            "key_value_seq_lengths", key_value_seq_lengths, batch, keys
        )
    if segment_ids is not None:
        arrays |= arguments.segment_ids(segment_ids, arrays)
    if sinks is not None:
        arrays["sinks"] = arguments.per_head("sinks", sinks, arrays)
    mods, captured = arguments.mods(arrays, alibi_slopes, score_mod, mask_mod)
    static, traced = arguments.positions(
        is_causal, local_window_size, query_offset, arrays, keys, mods
    )
    options = Options(
        scale,
        checks.dot_precision(precision, arrays["query"].dtype),
        soft_cap=checks.soft_cap(logits_soft_cap),
        dropout_rate=dropout.checked_rate(dropout_rate, dropout_key),
        broadcasts_dropout=checks.flag("broadcast_dropout", broadcast_dropout),
        returns_residual=checks.flag("return_residual", return_residual),
        deterministic_backward=checks.flag("deterministic_backward", deterministic_backward),
        time=time,
        is_balanced=bool(balanced_order) and time.count > 1,
        **mods,
        **static,
    )
    request = arguments.request(
        "fused_attention", implementation, limit or arguments.mod_limit(mods)
    )
    out, residual = attention(options, request, arrays | captured | traced, dropout_key)
    if not is_batched:
        out, residual = jax.tree.map(lambda x: x[0], (out, residual))
    return (out, residual) if return_residual else out
