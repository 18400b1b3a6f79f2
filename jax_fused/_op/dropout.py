"""What dropout keeps of a matrix: a function of the key and of an entry's place, stored nowhere.

Threefry gives each row and each column a random word. An entry's bits are a hash of its two words.
So any pass, tile or shard finds the same bits from arrays that are linear in length.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_fused._op import checks


def checked_rate(value: Any, key: Any) -> float:
    if not 0 <= (rate := checks.static_scalar("dropout_rate", value)) < 1:
        raise ValueError(f"dropout_rate={value!r} must be at least 0 and below 1.")
    if rate and key is None:
        raise ValueError(f"dropout_rate={value!r} needs a dropout_key, such as jax.random.key(0).")
    if key is not None:
        is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        is_raw = getattr(key, "dtype", None) == np.uint32 and key.ndim == 1
        if not (is_raw or (is_typed and key.ndim == 0)):
            raise ValueError(f"dropout_key={key!r} must be one key, such as jax.random.key(0).")
    return rate


def noise(
    key: jax.Array,
    shapes: Sequence[tuple[int, ...]],
    shardings: Sequence[NamedSharding | None],
) -> list[jax.Array]:
    # Threefry whatever the key's kind, since the bits of others depend on the sharding.
    key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    each = zip(jax.random.split(key, len(shapes)), shapes, shardings, strict=True)
    return [jax.random.bits(k, shape, jnp.uint32, out_sharding=to) for k, shape, to in each]


def threshold(rate: float) -> np.uint32:
    """An entry is kept if its `random_bits` are at least this."""
    return np.uint32(2 * min(round(rate * 2**31), 2**31 - 1))


def random_bits(row_word: "Any", column_word: "Any") -> Any:
    """Triton compiles this too. The multipliers are those of Chris Wellons's lowbias32."""
    bits = (row_word ^ column_word) * 0x7FEB352D
    bits ^= bits >> 15
    return bits * 0x7B935975  # Minus 0x846CA68B, which JAX would not take for an int32.
