"""What a benchmark needs to know of an op at one shape."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shape: str
    make_inputs: Callable[[], Arrays]
    reference: Callable[..., jax.Array]  # It gets float32 inputs.
    ours: Callable[..., jax.Array]
    peer_name: str
    peer: Callable[..., jax.Array]
    trained: tuple[str, ...]  # Inputs that get a gradient. If empty, only forward is timed.
    # Other ways to run it, by name: in each pass, and with a backward pass only.
    variants: dict[str, Callable] = dataclasses.field(default_factory=dict)
    training_variants: dict[str, Callable] = dataclasses.field(default_factory=dict)


def normal(seed: int, *shape: int, scale: float = 1.0, dtype: str = "bfloat16") -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * scale).astype(dtype)


def in_float16(case: Case) -> Case:
    def make_inputs() -> Arrays:
        arrays = case.make_inputs()
        return {k: x.astype("float16") if x.dtype == "bfloat16" else x for k, x in arrays.items()}

    return dataclasses.replace(case, name=f"{case.name} in float16", make_inputs=make_inputs)


def packed_ids(length: int) -> np.ndarray:
    """[1, length]: documents of 100 to 2000 tokens."""
    sizes = np.random.default_rng(0).integers(100, 2001, length // 100 + 1)
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[None, :length]
