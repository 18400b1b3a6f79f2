"""The gated delta rule in plain JAX. op.py has the shapes.

With S the state before a chunk, and Q and K decayed since the chunk's start:

    errors = V - K @ S
    Y      = Q @ S + weights @ errors
    S      = kept * S + writers.T @ errors

An error is written to the state, and later steps of the chunk overwrite some of it. `weights` and
`writers` say what is left of it for each output, and for the chunk's end. They do not depend on S:

    solved  = inverse(I + beta * key_overlaps), with the overlaps of each key with earlier ones
    weights = query_overlaps @ solved * beta
    writers = (solved * beta).T @ (K decayed until the chunk's end)

The usual WY form rounds `solved @ errors` instead, whose rows cancel where keys repeat.

One document's products may overflow. Selections keep that from the others, in both passes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.decays import RESTART, between_steps
from jax_fused._ops.scan.common.documents import RESTARTS, marks_of, replaced, without_padding
from jax_fused._ops.scan.common.reference import decayed, scan_chunks
from jax_fused._ops.scan.delta import transitions
from jax_fused._ops.scan.delta.configs import chunk_size
from jax_fused._ops.scan.delta.options import NORM_EPSILON, Options

# Within a chunk, since `solved` has large entries that cancel.
_exactly = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def inverse_norm(x: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + NORM_EPSILON)


def _head_exponents(g: jax.Array, beta: jax.Array, marks: jax.Array | None) -> jax.Array:
    """The log of the decay that a head's channels share. In KDA, it only ends documents."""
    wide = wide_dtype(g.dtype, beta.dtype)
    shared = without_padding(g, marks) if g.ndim == beta.ndim else jnp.zeros_like(beta)
    return replaced(shared.astype(wide), marks, RESTARTS, RESTART)


def _normalized(options: Options, query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    if options.normalize_qk:
        query, key = query * inverse_norm(query), key * inverse_norm(key)
    return query, key


def step(
    options: Options,
    *,
    state: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    g: jax.Array,
    beta: jax.Array,
) -> Arrays:
    wide = state.dtype
    query, key = _normalized(options, query.astype(wide), key.astype(wide))
    query, key = (x[:, :, None, :, None] for x in (query, key))
    state *= jnp.expand_dims(jnp.exp(g.astype(wide)), range(g.ndim, state.ndim))
    error = value.astype(wide) - (key * state).sum(-2)
    state += key * (beta.astype(wide)[..., None] * error)[..., None, :]
    return {"y": (options.scale * (query * state).sum(-2)).astype(value.dtype), "new_state": state}


def forward(
    options: Options,
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    initial_state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> Arrays:
    dtype, chunk, time = value.dtype, chunk_size(key, value), options.time
    given = query, key, value, g, beta, *([] if initial_state is None else [initial_state])
    marks, wide = marks_of(segment_ids, time), wide_dtype(*(x.dtype for x in given))
    query, key, value, g, beta = (without_padding(x, marks).astype(wide) for x in given[:5])
    query, key = _normalized(options, query, key)
    exponent = jnp.maximum(_head_exponents(g, beta, marks), RESTART)
    by_channel = [jnp.maximum(g, RESTART)] if g.ndim > beta.ndim else []

    def scan(value: jax.Array, state: jax.Array) -> tuple[jax.Array, ...]:
        per_step = [query, key, value, beta, exponent, *by_channel]
        return scan_chunks(functools.partial(_advance, options), per_step, chunk, state)

    zeros = jnp.zeros_like(
        beta, shape=(beta.shape[0], *beta.shape[2:], key.shape[-1], value.shape[-1])
    )
    first = zeros if initial_state is None else initial_state
    if time.count > 1:
        no_values = jnp.zeros_like(value, shape=(*beta.shape, key.shape[-1]))
        summary = scan(jnp.concatenate([value, no_values], -1), transitions.identity(zeros))[1]
        first = transitions.entering_shard(time, first, jnp.exp(exponent.sum(1)) != 0, summary)
    out, last, checkpoints = scan(value, first)
    y, errors = jnp.split(out, 2, -1)
    return {
        "y": without_padding(y, marks).astype(dtype),
        "final_state": time.only_on(-1, last),
        "checkpoints": checkpoints.mT.astype(dtype),
        "errors": errors.astype(dtype),
    }


def _advance(options: Options, state: jax.Array, chunk: tuple) -> tuple[jax.Array, jax.Array]:
    """Returns the state, and y beside the errors. Step i reads what step j wrote."""
    query, key, value, beta, exponent, *by_channel = chunk
    product = functools.partial(jnp.einsum, precision=options.precision)
    between = between_steps(exponent)
    since_start, until_end = jnp.exp(exponent.cumsum(0))[..., None], between[-1][..., None]
    if by_channel:
        (g,) = by_channel
        query, key = query[:, :, :, None], key[:, :, :, None]
        overlaps, from_start = _channel_overlaps(query, key, g), jnp.exp(g.cumsum(0))
        later = jax.lax.cumsum(jnp.concatenate([g[1:], jnp.zeros_like(g[:1])]), reverse=True)
        readers, key = [query * from_start, key * from_start], key * jnp.exp(later)
        kept = since_start[-1] * from_start[-1]
    else:
        overlaps = [_exactly("ibgk,jbgk->ijbg", x, key)[..., None] for x in (query, key)]
        readers = [query[:, :, :, None], key[:, :, :, None]]
        key, kept = readers[1], since_start[-1]

    def joined(pairs: jax.Array) -> jax.Array:
        return jnp.where(between == 0, 0, pairs)

    query_overlaps, key_overlaps = (decayed(x, between) for x in overlaps)
    solved = joined(_inverse(beta[:, None] * key_overlaps, between != 0) * beta)
    weights = joined(_exactly("ilbge,ljbge->ijbge", query_overlaps, solved))
    writers = _exactly("ijbge,ibgek->jbgek", solved, decayed(key, until_end))

    def read(x: jax.Array) -> jax.Array:
        first = jnp.where(since_start == 0, 0, x)
        return decayed(product("ibgek,bgekv->ibgev", first, state), since_start)

    of_queries, of_keys = map(read, readers)
    errors = value - jnp.where(jnp.isfinite(of_keys), of_keys, 0)  # y shows such a state.
    y = options.scale * (of_queries + product("ijbge,jbgev->ibgev", weights, errors))
    last = (jnp.where(until_end == 0, 0, x) for x in (writers, errors))
    state = decayed(state, kept[..., None]) + product("jbgek,jbgev->bgekv", *last)
    return state, jnp.concatenate([y, errors], -1)


def _levels(steps: int) -> np.ndarray:
    """Whether j is in the first half and i in the second of a block of 2, of 4, and so on."""
    i, j = np.indices((steps, steps))
    return np.stack([((i ^ j) >> n == 1) & (i > j) for n in range(steps.bit_length() - 1)])


def _inverse(lower: jax.Array, is_joined: jax.Array) -> jax.Array:
    """Of the identity plus what is below the diagonal. It doubles the blocks that are solved."""

    def double(solved: jax.Array, level: jax.Array) -> tuple[jax.Array, None]:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.where(level & is_joined, _exactly("il...,lj...->ij...", a, b), 0)

        corner = product(solved, product(jnp.where(level & is_joined, lower, 0), solved))
        return jnp.where(is_joined, solved - corner, 0), None

    identity = np.eye(len(lower), dtype=lower.dtype)[..., None, None, None]
    levels = jnp.asarray(_levels(len(lower))[..., None, None, None])
    return jax.lax.scan(double, jnp.zeros_like(lower) + identity, levels)[0]


def _spans(steps: int) -> np.ndarray:
    """For each of `_levels`, whether a step's decay lies between a row and its block's middle."""
    half, row, step = np.ix_(2 ** np.arange(steps.bit_length() - 1), *[np.arange(steps)] * 2)
    middle = row & -half | half
    return (np.minimum(row + 1, middle) <= step) & (step < np.maximum(row + 1, middle))


def _channel_overlaps(query: jax.Array, key: jax.Array, g: jax.Array) -> list[jax.Array]:
    """Of the queries and of the keys with each earlier key, where a channel has its own decay.

    kernels/portable/channel_decays.py has the method.
    """

    def add(overlaps: list, masks: tuple) -> tuple[list, None]:
        level, span = masks
        factors = jnp.exp(_exactly("it,tbgek->ibgek", span.astype(g.dtype), g))
        found = (_exactly("ibgek,jbgek->ijbge", x * factors, key * factors) for x in (query, key))
        is_own = level[..., None, None, None]
        return [jnp.where(is_own, *pair) for pair in zip(found, overlaps, strict=True)], None

    own = [(x * key).sum(-1)[:, None] + jnp.zeros_like(g[..., 0]) for x in (query, key)]
    return jax.lax.scan(add, own, (_levels(len(g)), _spans(len(g))))[0]
