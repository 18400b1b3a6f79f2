"""Each op's definition, written apart from the package. They compute in their inputs' dtype."""

import jax
import jax.numpy as jnp
import numpy as np


def visible(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    query_offset=0,
):
    """Which keys each query sees, for scores of `shape` = [B, N, T, S]."""

    def per_sequence(x):
        return jnp.reshape(jnp.asarray(x), (-1, 1, 1, 1))

    t, s = jnp.arange(shape[2])[:, None], jnp.arange(shape[3])
    behind = t + per_sequence(query_offset) - s
    sees = jnp.full(shape, True if mask is None else mask)
    if is_causal:
        sees &= behind >= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2).tolist()
        sees &= (behind <= left) & (-behind <= right)
    if query_seq_lengths is not None:
        sees &= t < per_sequence(query_seq_lengths)
    if key_value_seq_lengths is not None:
        sees &= s < per_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        own, other = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        sees &= (own[:, None, :, None] == other[:, None, None]) & (other[:, None, None] >= 0)
    return sees


def attention(
    query,
    key,
    value,
    bias=None,
    *,
    scale=None,
    logits_soft_cap=None,
    sinks=None,
    alibi_slopes=None,
    dropout_factors=None,
    return_residual=False,
    deterministic_backward=False,
    **sight,
):
    """`dropout_factors` [B, N, T, S] multiply the weights. `sight` is for `visible`."""
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    wide = jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=wide)
    logits *= query.shape[-1] ** -0.5 if scale is None else scale
    if bias is not None:
        logits += bias
    if alibi_slopes is not None:
        offset = jnp.reshape(jnp.asarray(sight.get("query_offset", 0)), (-1, 1, 1, 1))
        behind = jnp.arange(query.shape[1])[:, None] + offset - jnp.arange(key.shape[1])
        logits -= alibi_slopes[:, None, None].astype(wide) * jnp.abs(behind)
    if logits_soft_cap is not None:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    logits = jnp.where(visible(logits.shape, **sight), logits, -jnp.inf)
    if sinks is not None:
        extra = jnp.broadcast_to(sinks[:, None, None].astype(wide), (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, extra], -1)
    is_empty = jnp.isneginf(logits).all(-1, keepdims=True)
    logits = jnp.where(is_empty, 0, logits)
    weights = jnp.where(is_empty, 0, jax.nn.softmax(logits))[..., : key.shape[1]]
    if dropout_factors is not None:
        weights *= dropout_factors
    out = jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)
    residual = jnp.where(is_empty[..., 0], -jnp.inf, jax.nn.logsumexp(logits, -1)).mT
    return (out, residual) if return_residual else out


def lora(x, w, a, b, *, scale=1.0, bias=None):
    y = x @ w + (scale * (x @ a.astype(x.dtype))).astype(x.dtype) @ b.astype(x.dtype)
    return y if bias is None else (y + bias).astype(x.dtype)


def scan(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    z=None,
    *,
    dt_bias=None,
    dt_softplus=False,
    initial_state=None,
    return_final_state=False,
):
    wide = jnp.promote_types(x.dtype, jnp.float32)
    batch, _, channels = x.shape
    u, step = x.astype(wide), dt.astype(wide) + (0 if dt_bias is None else dt_bias)
    step = jnp.logaddexp(step, 0) if dt_softplus else step

    def per_channel(array):
        array = array.astype(wide) if array.ndim == 4 else array.astype(wide)[:, :, None]
        return jnp.repeat(array, channels // array.shape[2], axis=2)

    decay = jnp.exp(step[..., None] * A)
    drive = (step * u)[..., None] * per_channel(B)
    first = jnp.zeros((batch, *A.shape), wide) if initial_state is None else initial_state
    last, states = jax.lax.scan(
        lambda state, now: (now[0] * state + now[1],) * 2,
        first.astype(wide),
        (decay.swapaxes(0, 1), drive.swapaxes(0, 1)),
    )
    y = (states.swapaxes(0, 1) * per_channel(C)).sum(-1) + (0 if D is None else D * u)
    if z is not None:
        y *= z.astype(wide) * jax.nn.sigmoid(z.astype(wide))
    return (y.astype(x.dtype), last) if return_final_state else y.astype(x.dtype)
