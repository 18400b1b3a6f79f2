"""Ring attention (Liu et al., 2023): passes K and V round the shards, past every query.

A shard is one part of the sequence, or two in the balanced (zigzag) order. rule.py has the shapes.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import WHOLE
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.rule import axis_of


class Block(NamedTuple):
    """One part of the queries and one of the keys, as a call of attention on one shard."""

    options: Options
    arrays: Arrays
    first_column: jax.Array  # Of its keys in a bias or mask, which has those of all shards.


# (block, the sums of its queries, the sums of its keys) -> both, with the block added
Visit = Callable[[Block, Any, Any], tuple[Any, Any]]


def _travels(name: str) -> bool:
    """What has the keys' time and not the queries' goes round the ring."""
    return axis_of(name, "t") is None and axis_of(name, "s") is not None


def _time_axis(name: str) -> int | None:
    return axis_of(name, "s" if _travels(name) else "t")


def parts(options: Options, arrays: Arrays) -> tuple[list[Arrays], list[Arrays]]:
    """The parts of the arrays that stay, and of those that travel."""
    count = options.parts

    def split(name: str, array: jax.Array) -> Any:
        axis = _time_axis(name)
        if axis is None or array.shape[axis] == 1:
            return [array] * count
        return jnp.split(array, count, axis)

    pieces = {name: split(name, x) for name, x in arrays.items() if name != "sinks"}
    staying = [{k: x[i] for k, x in pieces.items() if not _travels(k)} for i in range(count)]
    travelling = [{k: x[i] for k, x in pieces.items() if _travels(k)} for i in range(count)]
    return staying, travelling


def joined(name: str, pieces: list[jax.Array], whole: jax.Array) -> jax.Array:
    """The gradient of `whole`, from those of its `parts`."""
    if pieces[0].shape == whole.shape:
        return sum(pieces[1:], pieces[0])
    return jnp.concatenate(pieces, cast(int, _time_axis(name)))


def circulate(
    options: Options, arrays: Arrays, visit: Visit, query_sums: list, key_sums: list
) -> tuple[list, list]:
    """Visits each block in which a query may see a key. Each sum is a pytree of zeros for a part.

    The sums of the keys travel with them, and come home at the end. No transfer waits for the
    visits of its own hop, so the two can overlap.
    """
    time, (staying, travelling) = options.time, parts(options, arrays)
    hops = _hops(options, arrays)

    @jax.checkpoint
    def meet(hop: Any, visitors: list[Arrays], own: list, behind: list) -> tuple[list, list]:
        own, gained, source = list(own), list(key_sums), (time.index - hop) % time.count
        for i, j in itertools.product(range(len(staying)), repeat=2):
            block = _block(options, staying[i] | visitors[j], i, source, j)
            own[i], gained[j] = _visited_unless_hidden(visit, block, own[i], gained[j])
        return own, jax.tree.map(jnp.add, time.rotated(behind, 1), gained)

    def step(carried: tuple, hop: jax.Array) -> tuple[tuple, None]:
        return (time.rotated(carried[0], 1), *meet(hop, *carried)), None

    carried = time.rotated(travelling, hops[0]), query_sums, key_sums
    if len(hops) > 1:
        carried, _ = jax.lax.scan(step, carried, jnp.array(hops[:-1], jnp.int32))
    query_sums, away = meet(hops[-1], *carried)
    return query_sums, time.rotated(away, -hops[-1])


def query_positions(options: Options, arrays: Arrays) -> jax.Array:
    """Of this shard's queries, in the whole sequence."""
    size = arrays["query"].shape[1] // options.parts
    starts = (_start(options, options.time.index, part, size) for part in range(options.parts))
    return jnp.concatenate([start + jnp.arange(size, dtype=jnp.int32) for start in starts])


def _start(options: Options, shard: Any, part: int, size: int) -> Any:
    """The position of a part's first token in the sequence."""
    return size * (2 * options.time.count - 1 - shard if part else shard)


def _hops(options: Options, arrays: Arrays) -> range:
    """How far keys travel. A static window needs only an arc of the ring."""
    count = options.time.count
    queries, keys = (arrays[name].shape[1] // options.parts for name in ("query", "key"))
    lowest = -np.inf if options.lowest is None else options.lowest
    highest = np.inf if options.highest is None else options.highest
    shard, source = np.indices((count, count))
    is_met = np.zeros((count, count), bool)
    for i, j in itertools.product(range(options.parts), repeat=2):
        ahead = _start(options, source, j, keys) - _start(options, shard, i, queries)
        is_met |= (ahead + keys > lowest) & (ahead - queries < highest)
    needed = np.unique((shard - source)[is_met] % count).tolist() or [0]
    arcs = (range(hop, hop + max((x - hop) % count for x in needed) + 1) for hop in needed)
    return min(arcs, key=len)


def _block(options: Options, arrays: Arrays, part: int, source: Any, key_part: int) -> Block:
    """Counts each position from the block's own first query and key."""
    (batch, queries), keys = arrays["query"].shape[:2], arrays["key"].shape[1]
    first_query = _start(options, options.time.index, part, queries)
    first_key = _start(options, source, key_part, keys)
    own = dict(arrays)
    for name in ("lowest", "highest"):
        if (value := arrays.get(name, getattr(options, name))) is not None:
            own[name] = jnp.full(batch, value + first_query - first_key, jnp.int32)
    offset = arrays.get("query_offset", options.query_offset)
    firsts = {"query_offset": offset + first_query, "key_offset": first_key}
    own |= {name: jnp.full(batch, firsts[name], jnp.int32) for name in block_offsets(options)}
    for name, first, size in (("query", first_query, queries), ("key", first_key, keys)):
        if f"{name}_lengths" in arrays:
            own[f"{name}_lengths"] = jnp.clip(arrays[f"{name}_lengths"] - first, 0, size)
    first_column = (source * options.parts + key_part) * keys
    for name in ("bias", "mask"):
        if name in arrays and arrays[name].shape[-1] > 1:
            own[name] = jax.lax.dynamic_slice_in_dim(arrays[name], first_column, keys, -1)
    return Block(block_options(options, keys), own, first_column)


def block_offsets(options: Options) -> list[str]:
    """The operands that tell the mods where a block lies."""
    return [f"{side}_offset" for side in ("query", "key") if side in options.mod_indices]


def block_options(options: Options, keys: int) -> Options:
    """For a block of so many keys, whose band is in its arrays."""
    unsplit: dict[str, Any] = {"time": WHOLE, "is_balanced": False, "lowest": None, "highest": None}
    unsplit["row_keys"] = visibility.most_seen(options, keys * options.parts * options.time.count)
    return dataclasses.replace(options, query_offset=0, **unsplit)


def _visited_unless_hidden(visit: Visit, block: Block, *sums: Any) -> tuple[Any, Any]:
    arrays = block.arrays
    band = visibility.band_of(block.options, arrays)
    start, stop = visibility.union_range(band, 0, arrays["query"].shape[1] - 1)
    may_see = jnp.maximum(start, 0) < stop
    if "query_ids" in arrays:
        own, other = arrays["query_ids"], arrays["key_ids"]
        may_see &= jnp.maximum(_lowest_real(own), _lowest_real(other)) <= jnp.minimum(
            own.max(1), other.max(1)
        )
    return jax.lax.cond(may_see.any(), lambda: visit(block, *sums), lambda: sums)


def _lowest_real(ids: jax.Array) -> jax.Array:
    return ids.min(1, where=ids >= 0, initial=np.array(jnp.iinfo(ids.dtype).max, ids.dtype))
