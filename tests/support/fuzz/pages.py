"""Random calls of paged attention, padded and ragged, and of the appends."""

import functools

import jax.numpy as jnp
import numpy as np

import jax_fused
import oracles
from fuzz.attention import fits, heads_and_sizes, mods, shared_options, skewed
from fuzz.case import Case

_PAGE_SIZES = (1, 3, 7, 8, 16, 16, 16, 16, 32, 48, 64, 64, 256, 1000)
_MLA_SIZES = (*[(576, 512)] * 4, (320, 256), (288, 256), (160, 128), (72, 40), (128, 128))


def paged(draw):
    def counts(batch):
        queries = draw.pick(1, 1, 1, 2, 5, 16, 17, draw.size(draw.by_size((30,), (600,))))
        return (batch, queries), draw.generator.integers(0, queries + 1, batch, np.int32)

    return _case(draw, counts, jax_fused.paged_attention, oracles.paged_attention)


def ragged(draw):
    def counts(batch):
        prefill = draw.by_size((30,), (40, 300, 600))
        own = [draw.pick(0, 1, 1, 1, 1, draw.size(8), draw.size(prefill)) for _ in range(batch)]
        return (max(sum(own) + draw.pick(0, 0, 1, 70, -3), 1),), np.int32(own)

    return _case(draw, counts, jax_fused.ragged_paged_attention, oracles.ragged_paged_attention)


def _case(draw, draw_counts, public, oracle):
    is_mla, is_fp8 = draw.chance(0.25), draw.chance(0.3)
    while True:
        heads, key_heads, *sizes = heads_and_sizes(draw)
        if is_mla:
            key_heads, sizes = draw.pick(1, 1, 1, 2), draw.by_size(((40, 32), (24, 10)), _MLA_SIZES)
            heads = key_heads * draw.by_size((1, 3), (5, 16, 16, 64, 128))
        batch = draw.by_size((1, 3), (1, 2, 3, 8, 17, 40))
        leading, counts = draw_counts(batch)
        page_size = draw.by_size((1, 3, 16), _PAGE_SIZES)
        max_pages = max(draw.size(draw.by_size((70, 600), (300, 2000, 9000))) // page_size, 1)
        capacity, pages = max_pages * page_size, batch * max_pages + draw.integer(0, 3)
        is_small = fits(batch, leading[-1], capacity, heads, max(sizes) // 4)
        if is_small and pages <= 2000 and not (is_fp8 and sizes[0] % 2 + sizes[1] % 2):
            break
    case = Case(public, oracle, draw.dtype, infers=draw.chance(0.7) or sizes[0] > 512)
    shapes = [(pages, page_size, key_heads, size) for size in sizes]
    inputs = skewed(draw, (*leading, heads, sizes[0]), *shapes)
    case.arrays |= dict(
        zip(("query", "key_pages", "value_pages")[: 3 - is_mla], inputs, strict=False)
    )
    if is_mla:
        case.options |= {"value_pages": None, "value_size": sizes[1]}
    shared_options(draw, case, heads, sizes[0], capacity)
    case.options["is_causal"] = draw.chance(0.8)
    table = _table(draw, pages, batch, max_pages)
    lengths = [draw.pick(0, capacity + 2, *(draw.size(capacity) for _ in range(4))) for _ in table]
    if len(leading) == 1:
        case.constants["query_lengths"] = counts
        is_unused = np.arange(leading[0]) >= counts.sum()
        case.mark(case.padding, is_unused, "query")
        case.padding |= {"output 0": case.padding["query"], "output 1": is_unused[:, None]}
    if not is_fp8 and draw.chance(0.4):
        _appending(draw, case, leading, counts)
    elif draw.chance(0.5):
        shared = draw.integer(1, max_pages)
        table[:, :shared] = table[0, :shared]
    mods(draw, case, (batch, heads, capacity + 2, capacity))
    case.constants |= {"page_table": np.int32(table), "lengths": np.int32(lengths)}
    page_of = table.repeat(page_size, 1)
    is_used = (np.arange(capacity) < np.c_[lengths]) & (page_of >= 0) & (page_of < pages)
    is_free = np.ones((pages, page_size), bool)
    is_free[page_of[is_used], np.nonzero(is_used)[1] % page_size] = False
    if is_fp8:
        _quantize(draw, case, is_free)
    case.mark(case.padding, is_free, "key_pages", "value_pages")
    return case


def _table(draw, pages, batch, max_pages):
    table = draw.generator.permutation(pages)[: batch * max_pages].reshape(batch, max_pages)
    if draw.chance(0.3):
        is_missing = draw.generator.random(table.shape) < draw.pick(0.15, 0.01)
        table = np.where(is_missing, draw.pick(-1, pages, 2**31 - 1, -(2**31)), table)
    return table


def _quantize(draw, case, is_free):
    for side in (side for side in ("key", "value") if f"{side}_pages" in case.arrays):
        pool = np.float32(case.arrays.pop(f"{side}_pages"))
        largest = np.abs(pool).max(draw.pick(None, (0, 1, 3))) + np.float32(1e-9)
        scale = np.float32(largest / 448 * draw.generator.uniform(1, 30, largest.shape))
        codes = np.where(is_free[..., None, None], np.nan, pool / np.reshape(scale, (-1, 1)))
        case.constants[f"{side}_pages"] = codes.astype(jnp.float8_e4m3fn)
        case.arrays[f"{side}_scale"] = np.asarray(scale)


def _appending(draw, case, leading, counts):
    case.public = functools.partial(_append_and_attend, case.public)
    case.oracle = functools.partial(_write_and_attend, case.oracle)
    case.public.__name__ = "append_and_attend"
    for side in (side for side in ("key", "value") if f"{side}_pages" in case.arrays):
        case.arrays[f"new_{side}"] = draw.normal(
            (*leading, *case.arrays[f"{side}_pages"].shape[2:])
        )
    case.constants["counts"] = counts


def _append_and_attend(attend, new_key, counts, key_pages, value_pages, new_value=None, **others):
    given = new_key, new_value, key_pages, value_pages, others["page_table"], others["lengths"]
    if new_key.ndim == 3:
        pools = jax_fused.ragged_append_to_pages(*given, counts)
    else:
        pools = jax_fused.append_to_pages(*given, counts=counts)
    return attend(key_pages=pools[0], value_pages=pools[1], **others)


def _write_and_attend(attend, new_key, counts, key_pages, value_pages, new_value=None, **others):
    """Each slot looks up which sequence owns it, and which of its new tokens belongs there."""
    table, lengths = others["page_table"], others["lengths"]
    ends = counts.cumsum() if new_key.ndim == 3 else (1 + jnp.arange(len(table))) * new_key.shape[1]
    owns = table.ravel() == jnp.arange(len(key_pages))[:, None]
    sequence, entry = jnp.divmod(owns.argmax(1, keepdims=True), table.shape[1])
    behind = lengths[sequence] - entry * key_pages.shape[1] - jnp.arange(key_pages.shape[1])
    row, rows = ends[sequence] - behind, np.prod(new_key.shape[:-2])
    is_new = owns.any(1, keepdims=True) & (behind > 0) & (behind <= counts[sequence]) & (row < rows)

    def written(new, pool):
        own = new.reshape(rows, *new.shape[-2:])[row.clip(0, rows - 1)]
        return jnp.where(is_new[..., None, None], own, pool)

    value_pages = None if new_value is None else written(new_value, value_pages)
    return attend(key_pages=written(new_key, key_pages), value_pages=value_pages, **others)
