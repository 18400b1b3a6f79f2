"""Which keys each query sees, for the XLA path, the kernels' masks and the blocks that they skip.

Causality, windows, offsets and lengths reduce to a band. A query sees a key if the key is in its
band, both are in one document, and `mask` and `mask_mod` keep the pair.

Triton compiles the last two functions too. It evaluates annotations unless they are strings.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._op import checks
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention.options import Options

# So that their sums fit in int32. No query and key are as far apart as the widest window.
MAX_POSITION = 2**28  # For lengths and offsets.
MAX_WINDOW = 2**30
DECODING_QUERIES = 16
CELL = 64  # The side of the squares in which a mask is classified.


class Band(NamedTuple):
    """Row r sees column c if r < rows, c < columns, and lowest <= c - r <= highest.

    Each field is an int, or has one value for each sequence.
    """

    rows: Any
    columns: Any
    lowest: Any
    highest: Any

    def is_static(self) -> bool:
        return all(isinstance(bound, int) for bound in self)

    def mirrored(self) -> "Band":
        """Which rows see each column."""
        return Band(self.columns, self.rows, -self.highest, -self.lowest)


def is_decoding(arrays: Arrays) -> bool:
    """Such a call reads a cache, which may hold anything outside the band, such as NaN."""
    return "page_table" in arrays or not checks.exceeds(arrays["query"].shape[1], DECODING_QUERIES)


def key_count(arrays: Arrays) -> int:
    """How many keys a sequence has room for."""
    pages = arrays["page_table"].shape[1] if "page_table" in arrays else 1
    return pages * arrays["key"].shape[1]


def most_seen(options: Options, keys: int) -> int:
    """How many of these `keys` a static window leaves to one query."""
    if options.lowest is None or options.highest is None:
        return keys
    return min(keys, options.highest - options.lowest + 1)


def band_of(options: Options, arrays: Arrays) -> Band:
    """Rows are queries. A side without a bound gets one that holds for every pair."""
    queries, keys = arrays["query"].shape[1], key_count(arrays)
    return Band(
        arrays.get("query_lengths", queries),
        arrays.get("key_lengths", keys),
        arrays.get("lowest", -queries if options.lowest is None else options.lowest),
        arrays.get("highest", keys if options.highest is None else options.highest),
    )


def has_padding(arrays: Arrays, side: Literal["query", "key"]) -> bool:
    """Whether there may be tokens past a length or with a negative id. They may hold anything."""
    return f"{side}_lengths" in arrays or f"{side}_ids" in arrays


def real_queries(arrays: Arrays, positions: jax.Array) -> jax.Array:
    """bool [b or 1, t]: which of the queries at these `positions` are no padding."""
    is_real = jnp.ones_like(positions, bool)[None]
    if "query_lengths" in arrays:
        is_real &= positions < arrays["query_lengths"][:, None]
    return is_real & (arrays["query_ids"] >= 0) if "query_ids" in arrays else is_real


def zeroed_where_unseen(options: Options, arrays: Arrays) -> Arrays:
    """Zeroes padding and all that is outside the band: a weight of 0 would leave a NaN as it is."""
    band = Band(*(jnp.reshape(bound, (-1, 1)) for bound in band_of(options, arrays)))
    query_at = jnp.arange(arrays["query"].shape[1], dtype=jnp.int32)
    key_at = jnp.arange(key_count(arrays), dtype=jnp.int32)
    start, stop = column_range(band, query_at)
    sees = (jnp.maximum(start, 0) < stop) & real_queries(arrays, query_at)
    start, stop = union_range(band, 0, arrays["query"].shape[1] - 1)
    is_seen = (start <= key_at) & (key_at < stop)
    if "key_ids" in arrays:
        is_seen &= arrays["key_ids"] >= 0
    kept = dict.fromkeys(["key", "value"], is_seen[..., None, None])
    kept |= dict.fromkeys(["query", "out", "d_out"], sees[..., None, None, None])
    return arrays | {x: jnp.where(kept[x], arrays[x], 0) for x in kept if x in arrays}


def column_range(band: "Band", row: "Any") -> Any:
    """The columns that a row sees, as a start and a stop. Both rise with the band's rows."""
    stop = jnp.where(row < band.rows, jnp.minimum(row + band.highest + 1, band.columns), 0)
    return row + band.lowest, stop


def union_range(band: "Band", first: "Any", last: "Any") -> Any:
    """The same for the rows from `first` to `last` together."""
    stop = jnp.minimum(jnp.minimum(last + 1, band.rows) + band.highest, band.columns)
    return first + band.lowest, jnp.where(first < band.rows, stop, 0)
