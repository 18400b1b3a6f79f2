"""Attention over pages, in terms of the dense op. rule.py has the shapes.

Inference reads pages where they lie. The XLA path and training gather each sequence's pages first,
and cut a ragged batch into pieces of one length, each of which is a sequence to the dense op.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import log_choice
from jax_fused._op.gather import is_index, rows_or_zeros
from jax_fused._op.ragged import Pieces, ends_of
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import launch_backward, launch_forward, reference, visibility
from jax_fused._ops.attention.arguments import warn_of_scores
from jax_fused._ops.attention.configs import MAX_HEAD_SIZE
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.rule import SAVED, axis_of
from jax_fused._runtime.settings import Backend

POOLS = {"key_pages": "key", "value_pages": "value"}  # With the dense op's name for each.
_SCALES = ("key_scale", "value_scale")
_FOLLOWING_QUERIES = ("lowest", "highest", "query_offset")


def reference_forward(options: Options, **arrays: jax.Array) -> Arrays:
    return _as_dense(reference.forward, options, arrays)


reference_backward = pulling_back(reference_forward, *SAVED)


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if "row_max" not in wanted:
        renamed = {POOLS.get(name, name): x for name, x in arrays.items()}
        return launch_forward.forward(backend, options, wanted, **renamed)
    if not _trains_by_kernels(backend, arrays):
        return reference_forward(options, **arrays)
    # What it saves must be of the very keys that the backward pass gets.
    dense = functools.partial(launch_forward.forward, backend, wanted=wanted)
    return _as_dense(dense, options, arrays)


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if not _trains_by_kernels(backend, arrays):
        return reference_backward(options, **arrays)
    of_cache = {f"d_{name}" for name in (*POOLS, *_SCALES)}
    dense_wanted = [name for name in wanted if name not in of_cache]
    dense_wanted += ["d_key", "d_value"] * (not of_cache.isdisjoint(wanted))
    dense = functools.partial(launch_backward.backward, backend, wanted=dense_wanted)
    gradients = _as_dense(dense, options, arrays)
    if "d_key" not in dense_wanted:
        return gradients
    table = _in_pieces(arrays)[1]["page_table"] if options.is_ragged else arrays["page_table"]
    gathered = {x: rows_or_zeros(arrays[x], table) for x in POOLS if x in arrays}
    wide = {
        name: x.astype(jnp.float32)
        for name, x in (arrays | gathered).items()
        if f"d_{name}" in of_cache
    }
    pull_back = jax.vjp(functools.partial(_widened, options, arrays["query"].dtype), wide)[1]
    (own,) = pull_back({name: gradients[f"d_{name}"] for name in POOLS.values()})
    own |= {name: _summed_by_page(own[name], table, arrays[name]) for name in gathered}
    return gradients | {f"d_{name}": x for name, x in own.items()}


def _trains_by_kernels(backend: Backend, arrays: Arrays) -> bool:
    if (size := arrays["query"].shape[-1]) <= MAX_HEAD_SIZE:
        return True
    limit = f"query has head size {size}, but kernels give gradients up to {MAX_HEAD_SIZE}"
    if not backend.may_use_xla:
        raise ValueError(f'{limit}. Use implementation=None or "xla".')
    warn_of_scores(limit)
    log_choice("fused_paged_attention", "xla", limit)
    return False


def _as_dense(dense: Callable[..., Arrays], options: Options, arrays: Arrays) -> Arrays:
    """Runs a pass of the dense op."""
    plain = dataclasses.replace(options, is_ragged=False, value_size=None)
    if not options.is_ragged:
        return dense(plain, **_gathered(options, arrays))
    tokens, (pieces, arrays) = arrays["query"].shape[1], _in_pieces(arrays)
    results = dense(plain, **_gathered(options, arrays))

    def joined(x: jax.Array, axis: int) -> jax.Array:
        return jnp.moveaxis(pieces.joined(jnp.moveaxis(x, axis, 1), tokens)[None], 1, axis)

    return {k: joined(x, axis) if (axis := axis_of(k, "t")) else x for k, x in results.items()}


def _in_pieces(arrays: Arrays) -> tuple[Pieces, Arrays]:
    """Twice as many pieces as sequences: that bounds both the padding and the keys' copies."""
    tokens, batch = arrays["query"].shape[1], arrays["page_table"].shape[0]
    ends = jnp.append(ends_of(arrays["query_lengths"], tokens), jnp.asarray(tokens, jnp.int32))
    pieces = Pieces.of(ends, tokens, jax.core.max_dim(cdiv(tokens, jax.core.max_dim(batch, 1)), 1))

    def own(name: str, x: jax.Array) -> jax.Array:
        if axis := axis_of(name, "t"):
            return jnp.moveaxis(pieces.cut(jnp.moveaxis(x, axis, 1)[0]), 1, axis)
        if name == "query_lengths":
            return jnp.where(pieces.owner < batch, (pieces.rows >= 0).sum(1, dtype=jnp.int32), 0)
        if axis_of(name, "b") is None:
            return x
        return rows_or_zeros(x, pieces.owner) + (pieces.offset if name in _FOLLOWING_QUERIES else 0)

    return pieces, {name: own(name, x) for name, x in arrays.items()}


def _gathered(options: Options, arrays: Arrays) -> Arrays:
    """The dense op's arrays. A page that does not exist is zeros, behind a mask."""
    table, keys = arrays["page_table"], arrays["key_pages"]
    dense = {k: x for k, x in arrays.items() if k not in ("page_table", *POOLS, *_SCALES)}
    cache = {name: rows_or_zeros(arrays[name], table) for name in POOLS if name in arrays}
    cache |= {name: arrays[name] for name in _SCALES if name in arrays}
    dense |= _widened(options, arrays["query"].dtype, cache)
    exists = jnp.repeat(is_index(table, keys), keys.shape[1], axis=1)
    dense["mask"] = exists[:, None, None, None]
    if visibility.is_decoding(dense):  # The dense op then zeroes them itself.
        return dense
    return visibility.zeroed_where_unseen(options, dense)


def _widened(options: Options, dtype: jax.typing.DTypeLike, cache: Arrays) -> Arrays:
    """The keys and values, from each sequence's pages and their scales."""

    def widened(pool: str, name: str) -> jax.Array:
        tokens = jax.lax.collapse(cache[pool], 1, 3)
        if (scale := cache.get(f"{name}_scale")) is None:
            return tokens.astype(dtype)
        tokens = tokens.astype(scale.dtype)
        # An unused slot may hold NaN, which would reach the scale's gradient.
        scaled = jnp.where(jnp.isnan(tokens), 0, tokens) * scale[None, None, :, :1]
        return jnp.where(jnp.isnan(tokens), tokens, scaled).astype(dtype)

    found = {name: widened(pool, name) for pool, name in POOLS.items() if pool in cache}
    return found if "value" in found else found | {"value": found["key"][..., : options.value_size]}


def _summed_by_page(gradient: jax.Array, table: jax.Array, pool: jax.Array) -> jax.Array:
    """Sequences may share a page. Unlike a scatter on a GPU, this adds in a fixed order."""
    ids, order = jax.lax.sort_key_val(table.ravel(), jnp.arange(table.size, dtype=jnp.int32))
    parts = gradient.reshape(table.size, *pool.shape[1:])[order]

    def add_within_page(earlier: tuple, later: tuple) -> tuple:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    _, sums = jax.lax.associative_scan(add_within_page, (ids[:, None, None, None], parts))
    is_last = jnp.append(ids[1:] != ids[:-1], True)
    at = jnp.zeros_like(pool).at[jnp.where(is_last, ids, -1)]
    return at.set(sums.astype(pool.dtype), mode="drop", wrap_negative_indices=False)
