"""Each op's definition, written apart from the package. They compute in their inputs' dtype."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np


def _at_each_score(function, shape, query_offset, *scores):
    """A mod's values, for `shape` = [B, N, T, S]."""
    batch, head, query, key = jnp.indices(shape, "int32", sparse=True)
    query += jnp.reshape(jnp.asarray(query_offset, "int32"), (-1, 1, 1, 1))
    return jnp.vectorize(function)(*scores, batch, head, query, key)


def visible(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    query_offset=0,
    mask_mod=None,
):
    """Which keys each query sees, for scores of `shape` = [B, N, T, S]."""

    def per_sequence(x):
        return jnp.reshape(jnp.asarray(x), (-1, 1, 1, 1))

    t, s = jnp.arange(shape[2])[:, None], jnp.arange(shape[3])
    behind = t + per_sequence(query_offset) - s
    sees = jnp.full(shape, True if mask is None else mask)
    if mask_mod is not None:
        sees &= _at_each_score(mask_mod, shape, query_offset)
    if is_causal:
        sees &= behind >= 0
    if local_window_size is not None:
        left, right = jnp.broadcast_to(jnp.asarray(local_window_size), 2)
        sees &= (behind <= left) & (-behind <= right)
    if query_seq_lengths is not None:
        sees &= t < per_sequence(query_seq_lengths)
    if key_value_seq_lengths is not None:
        sees &= s < per_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        own, other = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        sees &= (own[:, None, :, None] == other[:, None, None]) & (other[:, None, None] >= 0)
    return sees


def padded_queries(shape, query_seq_lengths=None, segment_ids=None, **_):
    """Of `shape` = [B, T]."""
    is_padding = jnp.zeros(shape, bool)
    if query_seq_lengths is not None:
        is_padding |= jnp.arange(shape[1]) >= jnp.asarray(query_seq_lengths)[:, None]
    if segment_ids is not None:
        is_padding |= (segment_ids[0] if isinstance(segment_ids, tuple) else segment_ids) < 0
    return is_padding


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
    score_mod=None,
    dropout_factors=None,
    return_residual=False,
    deterministic_backward=False,
    **masking,
):
    """`dropout_factors` [B, N, T, S] multiply the weights. `masking` is for `visible`."""
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    wide = jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=wide)
    logits *= query.shape[-1] ** -0.5 if scale is None else scale
    if logits_soft_cap is not None:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    if bias is not None:
        logits += bias
    if alibi_slopes is not None:
        offset = jnp.reshape(jnp.asarray(masking.get("query_offset", 0)), (-1, 1, 1, 1))
        behind = jnp.arange(query.shape[1])[:, None] + offset - jnp.arange(key.shape[1])
        logits -= alibi_slopes[:, None, None].astype(wide) * jnp.abs(behind)
    if score_mod is not None:
        offset = masking.get("query_offset", 0)
        logits = _at_each_score(score_mod, logits.shape, offset, logits).astype(wide)
    logits = jnp.where(visible(logits.shape, **masking), logits, -jnp.inf)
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
    is_padding = padded_queries(query.shape[:2], **masking)[..., None]
    residual = jnp.where(is_padding, jax.lax.stop_gradient(residual), residual)
    return (out, residual) if return_residual else out


def paged_attention(
    query,
    key_pages,
    value_pages,
    page_table,
    lengths,
    *,
    is_causal=True,
    key_scale=None,
    value_scale=None,
    value_size=None,
    query_offset=None,
    **options,
):
    """It picks pages with a product, so all of them must be finite, unless they are fp8."""
    table, lengths = jnp.asarray(page_table), jnp.asarray(lengths)
    picks = table[..., None] == jnp.arange(key_pages.shape[0])

    def gathered(pool, scale):
        if pool.dtype.itemsize == 1:
            pool = jnp.nan_to_num(pool.astype("float32"))
        if scale is not None:
            pool = pool * jnp.reshape(jnp.asarray(scale), (1, 1, -1, 1))
        picked = jnp.tensordot(picks.astype(pool.dtype), pool, 1, precision="highest")
        return jax.lax.collapse(picked, 1, 3).astype(query.dtype)

    key = gathered(key_pages, key_scale)
    return attention(
        query,
        key,
        key[..., :value_size] if value_pages is None else gathered(value_pages, value_scale),
        mask=picks.any(-1).repeat(key_pages.shape[1], 1)[:, None, None],
        key_value_seq_lengths=lengths,
        query_offset=lengths - query.shape[1] if query_offset is None else query_offset,
        is_causal=is_causal,
        **options,
    )


def ragged_paged_attention(
    query, key_pages, value_pages, page_table, lengths, query_lengths, **options
):
    """Every sequence attends from all the rows, and then each row picks its own sequence."""
    lengths, ends = jnp.asarray(lengths), jnp.cumsum(jnp.asarray(query_lengths))
    rows = jnp.arange(query.shape[0])
    is_own = (rows >= (ends - jnp.asarray(query_lengths))[:, None]) & (rows < ends[:, None])
    everywhere = jnp.where(is_own[..., None, None], query[None], 0)
    where = {"page_table": page_table, "lengths": lengths, "query_offset": lengths - ends}
    found = paged_attention(everywhere, key_pages, value_pages, **where, **options)

    def picked(x, unused):
        own = jnp.expand_dims(is_own, range(2, x.ndim))
        return jnp.where(own.any(0), jnp.where(own, x, 0).sum(0), unused).astype(x.dtype)

    if not options.get("return_residual"):
        return picked(found, 0)
    sinks = jax.lax.stop_gradient(options.get("sinks", -jnp.inf))
    return picked(found[0], 0), picked(found[1], sinks)


ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: jnp.where(y > 0, y, 0),
    "silu": lambda y: y * jax.lax.logistic(y),
    "gelu": lambda y: y / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))),
}


def _biased(y, bias):
    """On a GPU, XLA can fold a bias into a product wrongly."""
    return y if bias is None else (jax.lax.optimization_barrier(y) + bias).astype(y.dtype)


def _unfolded(constant):
    """XLA would take a minute to fold a large one."""
    return jax.lax.optimization_barrier(constant) if jnp.ndim(constant) else constant


def lora(x, w, a, b, *, scale=1.0, bias=None, activation=None, dropout_factors=1):
    y = x @ w
    if a is not None:
        hidden = (x * _unfolded(dropout_factors)).astype(x.dtype) @ a.astype(x.dtype)
        y += (scale * hidden).astype(x.dtype) @ b.astype(x.dtype)
    return ACTIVATIONS[activation](_biased(y, bias))


def multi_lora(x, w, a, b, adapter_ids, *, scale=1.0, bias=None):
    """Every token goes through every adapter, and all but its own are multiplied by 0."""
    ids = jnp.asarray(adapter_ids)
    ids = ids.reshape(*ids.shape, *[1] * (x.ndim - ids.ndim))
    (adapters, inputs, rank), outputs = a.shape, b.shape[2]
    factors = jnp.repeat(jnp.where(ids == jnp.arange(adapters), jnp.asarray(scale), 0), rank, -1)
    a, b = (
        jnp.moveaxis(a, 0, 1).reshape(inputs, adapters * rank),
        b.reshape(adapters * rank, outputs),
    )
    return lora(x, w, a, b, scale=factors, bias=bias)


def dora(x, w, a, b, magnitude, *, scale=1.0, bias=None):
    merged = w.astype(jnp.promote_types(x.dtype, "float32")) + scale * (a @ b)
    norm = jax.lax.stop_gradient(jnp.linalg.norm(merged, axis=0))
    return _biased((magnitude / norm * lora(x, w, a, b, scale=scale)).astype(x.dtype), bias)


def loha(x, w, a1, b1, a2, b2, *, scale=1.0, bias=None):
    return _biased(x @ w + x @ (scale * (a1 @ b1) * (a2 @ b2)).astype(x.dtype), bias)


def lokr(x, w, w1, w2, *, scale=1.0, bias=None):
    return _biased(x @ w + x @ (scale * jnp.kron(w1, w2)).astype(x.dtype), bias)


def cross_entropy(
    x,
    w,
    labels,
    a=None,
    b=None,
    *,
    scale=1.0,
    bias=None,
    weights=None,
    logits_soft_cap=None,
    transposed=False,
    reduction="none",
):
    wide = jnp.promote_types(x.dtype, "float32")
    logits = lora(x, w.T if transposed else w, a, b, scale=scale).astype(wide)
    logits = _biased(logits, bias)
    if logits_soft_cap:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    labels = jnp.asarray(labels)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels.clip(0)[..., None], -1)[..., 0]
    counts = (labels >= 0) * (1 if weights is None else weights.astype(wide))
    losses = jnp.where(labels >= 0, -picked * counts, 0)
    if reduction == "none":
        return losses
    count = counts.sum() if reduction == "mean" else 1
    return losses.sum() / jnp.where(count == 0, 1, count)


def _normal_float():
    """QLoRA's recipe: quantiles, 8 above zero and 7 below, scaled to [-1, 1]."""
    quantile = np.vectorize(statistics.NormalDist().inv_cdf)
    above, below = (quantile(np.linspace(0.9677083, 0.5, n + 1)[:-1]) for n in (8, 7))
    return np.r_[-below, 0, above[::-1]] / above[0]


_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
CODES = {
    "int4": np.arange(16),
    "nf4": _normal_float(),
    "mxfp4": np.arange(16, dtype="uint8").view(jnp.float4_e2m1fn).astype(float),
    "fp4": np.r_[_FP4, -_FP4],
}


def dequantized(w, dtype):
    """From anything with the fields of a `QuantizedWeight`."""
    wide, inputs, outputs = jnp.promote_types(dtype, "float32"), w.values.shape[-2], w.shape[-1]

    def numbers(stored):
        if w.format is None:
            return _unfolded(stored).astype(wide)
        columns = np.arange(outputs, dtype="int32")
        stored = _unfolded(stored).astype("int32")[..., columns // 2]
        codes = stored >> np.broadcast_to(columns % 2 * 4, stored.shape) & 15
        return jnp.asarray(CODES[w.format], wide)[codes]

    def by_input(rows):
        if w.group_index is None:
            return rows[..., np.arange(inputs) * rows.shape[-2] // inputs, :]
        return jnp.take_along_axis(rows, jnp.asarray(w.group_index)[..., None], -2)

    scales = jnp.asarray(w.scales).astype(wide)
    if w.scales.dtype == np.uint8:
        scales = jnp.ldexp(jnp.ones_like(scales), scales.astype("int32") - 127)
    scales = by_input(scales if scales.ndim == w.values.ndim else scales[..., None, :])
    zeros = 8 * (w.format == "int4") if w.zeros is None else by_input(numbers(w.zeros))
    rows = 1 if w.input_scales is None else w.input_scales.astype(wide)[..., None]
    return (rows * (numbers(w.values) - zeros) * scales).astype(dtype)


def dequantizing(matmul):
    """It takes a `QuantizedWeight` for any argument."""

    def function(x, *weights, **others):
        def plain(w):
            return dequantized(w, x.dtype) if hasattr(w, "input_scales") else w

        named = {name: plain(value) for name, value in others.items()}
        return matmul(x, *map(plain, weights), **named) if weights else matmul(x=x, **named)

    return function


def _per_row(ids, batch, length):
    return (jnp.zeros((batch, length), int) if ids is None else jnp.asarray(ids)).T


def _through_documents(advance, state, per_step, segment_ids):
    """Applies (state, *inputs) -> (state, y) token by token, and remembers the current document."""

    def where(condition, a, b):
        return jnp.where(condition.reshape(-1, *[1] * (b.ndim - 1)), a, b)

    def token(carry, now):
        (state, document), (ids, *inputs) = carry, now
        is_padding, is_new = ids < 0, (ids != document) & (document >= 0)
        after, y = advance(where(is_new, 0, state), *inputs)
        carry = where(is_padding, state, after), where(is_padding, document, ids)
        return carry, where(is_padding, 0, y)

    ids = _per_row(segment_ids, *per_step[0].shape[:2])
    first = state, jnp.full(len(state), -1, ids.dtype)
    (state, _), y = jax.lax.scan(token, first, (ids, *(x.swapaxes(0, 1) for x in per_step)))
    return y.swapaxes(0, 1), state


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
    dt_limit=None,
    initial_state=None,
    segment_ids=None,
    return_final_state=False,
):
    wide = jnp.promote_types(x.dtype, jnp.float32)
    batch, _, channels = x.shape
    step = dt.astype(wide) + (0 if dt_bias is None else dt_bias)
    step = jnp.logaddexp(step, 0) if dt_softplus else step
    step = jnp.clip(step, *dt_limit) if dt_limit else step

    def per_channel(array):
        array = array.astype(wide) if array.ndim == 4 else array.astype(wide)[:, :, None]
        return jnp.repeat(array, channels // array.shape[2], axis=2)

    def advance(state, u, step, B, C):
        state = jnp.exp(step[..., None] * A) * state + (step * u)[..., None] * B
        return state, (state * C).sum(-1) + (0 if D is None else D * u)

    first = jnp.zeros((batch, *A.shape), wide) if initial_state is None else initial_state
    per_step = x.astype(wide), step, per_channel(B), per_channel(C)
    y, last = _through_documents(advance, first.astype(wide), per_step, segment_ids)
    if z is not None:
        y *= z.astype(wide) * jax.nn.sigmoid(z.astype(wide))
    return (y.astype(x.dtype), last) if return_final_state else y.astype(x.dtype)


def ssd(x, dt, A, B, C, D=None, z=None, *, dt_bias=None, initial_state=None, **options):
    """Mamba-2 is Mamba in which the channels of a head share their step and their rate."""
    (batch, length, heads, size), n = x.shape, B.shape[-1]
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def spread(array):
        return None if array is None else jnp.repeat(array.astype(wide), size, -1)

    def flat(array, *shape):
        return None if array is None else array.reshape(*shape)

    out = scan(
        flat(x, batch, length, heads * size),
        spread(dt),
        jnp.tile(spread(A)[:, None], n),
        B,
        C,
        spread(D) if D is None or D.ndim == 1 else D.ravel(),
        flat(z, batch, length, heads * size),
        dt_bias=spread(dt_bias),
        initial_state=flat(initial_state, batch, heads * size, n),
        **options,
    )
    if isinstance(out, tuple):
        return out[0].reshape(x.shape), out[1].reshape(batch, heads, size, n)
    return out.reshape(x.shape)


def delta(
    query,
    key,
    value,
    g,
    beta,
    *,
    scale=None,
    normalize_qk=False,
    initial_state=None,
    segment_ids=None,
    return_final_state=False,
):
    wide = jnp.promote_types(value.dtype, jnp.float32)
    (batch, _, heads, width), size = value.shape, key.shape[-1]

    def per_head(x):
        x = jnp.repeat(x.astype(wide), heads // x.shape[2], 2)
        return x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if normalize_qk else x

    def advance(state, q, k, v, g, beta):
        state = jnp.exp(g if g.ndim == 3 else g[..., None])[..., None] * state
        error = v - (k[..., None] * state).sum(2)
        state = state + k[..., None] * (beta[..., None] * error)[:, :, None]
        return state, (q[..., None] * state).sum(2)

    first = jnp.zeros((batch, heads, size, width)) if initial_state is None else initial_state
    per_step = per_head(query), per_head(key), *(x.astype(wide) for x in (value, g, beta))
    y, last = _through_documents(advance, first.astype(wide), per_step, segment_ids)
    y = (y * jnp.asarray(max(size, 1) ** -0.5 if scale is None else scale, wide)).astype(
        value.dtype
    )
    return (y, last) if return_final_state else y


def conv(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    initial_state=None,
    segment_ids=None,
    return_final_state=False,
):
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def advance(state, now):
        window = jnp.concatenate([state, now[:, None]], 1)
        y = (window * weight.astype(wide)).sum(1) + (0 if bias is None else bias)
        return window[:, 1:], y * jax.nn.sigmoid(y) if activation else y

    if initial_state is None:
        initial_state = jnp.zeros((len(x), len(weight) - 1, x.shape[2]))
    results = _through_documents(advance, initial_state.astype(wide), [x.astype(wide)], segment_ids)
    y, last = (result.astype(x.dtype) for result in results)
    return (y, last) if return_final_state else y


PER_STEP = ("x", "dt", "z", "B", "C", "query", "key", "value", "g", "beta")


def one_step_of(oracle):
    def step(state, **arguments):
        arguments |= {name: x[:, None] for name, x in arguments.items() if name in PER_STEP}
        y, state = oracle(**arguments, initial_state=state, return_final_state=True)
        return y[:, 0], state

    return step


def _in_pool(run, pool, state_indices, has_tokens):
    """`run(i, is_live, state)` gives the i-th row's or document's results. Returns each output."""
    indices, pool, outputs = jnp.asarray(state_indices), jnp.asarray(pool), []
    for i in range(len(indices)):
        is_named_again = ((indices == indices[i]) & has_tokens)[i + 1 :].any()
        is_own = (jnp.arange(len(pool)) == indices[i]) & has_tokens[i] & ~is_named_again
        is_own = jnp.expand_dims(is_own, range(1, pool.ndim))
        y, state = run(i, is_own.any(), jnp.where(is_own, pool, 0).sum(0, keepdims=True))
        pool = jnp.where(is_own, state.astype(pool.dtype), pool)
        outputs.append(y)
    return outputs, pool


def steps_in_pool(oracle):
    def step(state, state_indices, **arguments):
        def run(i, is_live, own):
            row = {k: x[i : i + 1, None] for k, x in arguments.items() if k in PER_STEP}
            given = {"initial_state": own, "segment_ids": jnp.where(is_live, 0, -1).reshape(1, 1)}
            return oracle(**arguments | row | given, return_final_state=True)

        outputs, pool = _in_pool(run, state, state_indices, jnp.ones(len(state_indices), bool))
        return jnp.concatenate(outputs)[:, 0], pool

    return step


def documents_in_pool(oracle):
    """Each document goes through the whole row, with all the others as padding."""

    def scan(initial_state, segment_ids, state_indices, **arguments):
        def run(i, is_live, own):
            ids = jnp.where(is_live & (segment_ids == i), 0, -1)
            return oracle(**arguments, initial_state=own, segment_ids=ids)

        has_tokens = (segment_ids == jnp.arange(len(state_indices))[:, None]).any(1)
        outputs, pool = _in_pool(run, initial_state, state_indices, has_tokens)
        return sum(outputs[1:], outputs[0]), pool

    scan.__name__ = oracle.__name__
    return scan


def toy_matmul(x, w, bias=0):
    return jnp.square(x) @ w + bias


def toy_cumsum(x, rate, first):
    y = first[:, None] + jnp.cumsum(2 * x.sum(-1), 1) * rate
    return y, y[:, -1]


def _of_one_expert(x, e, w, a, b, bias, scale):
    """Rounded once, since gpt-oss's activation has a gradient that jumps."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    y = x.astype(wide) @ w[e].astype(wide)
    if a is not None:
        hidden = (scale * (x.astype(wide) @ a[e].astype(x.dtype).astype(wide))).astype(x.dtype)
        y += hidden.astype(wide) @ b[e].astype(x.dtype).astype(wide)
    return _biased(y, None if bias is None else bias[e]).astype(x.dtype)


def _summed_over_experts(count, of_expert, zeros):
    """Every row meets every expert."""
    add = jax.checkpoint(lambda total, e: (total + of_expert(e).astype(total.dtype), None))
    return jax.lax.scan(add, zeros, jnp.arange(count))[0] if count else zeros


def grouped(x, w, group_sizes, a=None, b=None, *, scale=1.0, bias=None):
    sizes = jnp.clip(jnp.asarray(group_sizes), 0, x.shape[0])
    group = (jnp.arange(x.shape[0])[:, None] >= jnp.cumsum(sizes)).sum(1, keepdims=True)
    weights = [None if own is None else jnp.asarray(own) for own in (w, a, b, bias)]

    def of_group(e):
        return jnp.where(
            group == e, _of_one_expert(jnp.where(group == e, x, 0), e, *weights, scale), 0
        )

    zeros = jnp.zeros_like(x, shape=(x.shape[0], w.shape[2]))
    return _summed_over_experts(w.shape[0], of_group, zeros)


def moe(
    x,
    expert_ids,
    expert_weights,
    gate_up,
    down,
    *,
    activation="silu",
    gate_up_adapter=(None, None),
    down_adapter=(None, None),
    scale=1.0,
    gate_up_bias=None,
    down_bias=None,
):
    first, second = jax.tree.map(
        jnp.asarray, [(gate_up, *gate_up_adapter, gate_up_bias), (down, *down_adapter, down_bias)]
    )
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def of_expert(e):
        is_chosen = (expert_ids == e).any(-1, keepdims=True)
        gate, up = jnp.split(_of_one_expert(jnp.where(is_chosen, x, 0), e, *first, scale), 2, -1)
        if activation == "gpt_oss":
            gate = jnp.where(gate <= 7, gate, 7)
            up = jnp.where(up <= 7, jnp.where(up >= -7, up, -7), 7)
            hidden = (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)
        else:
            hidden = getattr(jax.nn, activation)(gate) * up
        weight = jnp.where(expert_ids == e, expert_weights.astype(wide), 0).sum(-1, keepdims=True)
        return jnp.where(is_chosen, weight * _of_one_expert(hidden, e, *second, scale), 0)

    zeros = jnp.zeros_like(x, wide)
    return _summed_over_experts(down.shape[0], of_expert, zeros).astype(x.dtype)
