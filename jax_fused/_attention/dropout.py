"""Which weights dropout keeps: a function of the key and of a weight's place, stored nowhere.

Threefry gives each query and each key of each head a random word. A weight's bits are a hash of its
two words. So any pass, tile or shard finds the same bits from arrays that are linear in length.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding


def noise(
    key: jax.Array, shapes: Sequence[tuple[int, ...]], sharding: NamedSharding | None
) -> list[jax.Array]:
    # Threefry whatever the key's kind, since the bits of others depend on the sharding.
    key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    pairs = zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    return [jax.random.bits(k, shape, jnp.uint32, out_sharding=sharding) for k, shape in pairs]


def threshold(rate: float) -> int:
    """A weight is kept if its `random_bits` are at least this."""
    return min(round(rate * 2**31), 2**31 - 1)


def random_bits(query_word: "Any", key_word: "Any") -> Any:
    """31 bits. Triton compiles this too. The multipliers are those of Chris Wellons's lowbias32."""
    bits = (query_word ^ key_word) * 0x7FEB352D
    bits ^= bits >> 15
    bits *= 0x7B935975  # Minus 0x846CA68B, which JAX would not take for an int32.
    return bits >> 1
