"""One random call, and the choices that every op's generator makes."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass
class Case:
    public: Callable
    oracle: Callable  # It takes the same arguments, but for `own_options` and `oracle_arrays`.
    dtype: np.dtype
    arrays: dict = dataclasses.field(default_factory=dict)  # Floats, which may get gradients.
    constants: dict = dataclasses.field(default_factory=dict)  # Traced, but without gradients.
    options: dict = dataclasses.field(default_factory=dict)
    own_options: dict = dataclasses.field(default_factory=dict)
    oracle_arrays: dict = dataclasses.field(default_factory=dict)
    # Masks by the name of an array, or of an output's cotangent. They broadcast from the right.
    padding: dict = dataclasses.field(default_factory=dict)  # It may hold NaN.
    unweighted: dict = dataclasses.field(default_factory=dict)  # Cotangents that must be 0.
    document: dict = dataclasses.field(default_factory=dict)  # One, which may hold huge values.
    unrepeatable: tuple = ()  # Gradients whose last bits may vary.
    # Results that may also be off by as much as it changes them to round the inputs once more.
    ill_conditioned: Callable = lambda name: False
    # For a gradient that is exactly 0: how much larger than usual the terms are that cancel in it.
    cancels: float = 1
    floors: dict = dataclasses.field(default_factory=dict)  # Errors that results may have besides.
    configs: Callable = contextlib.nullcontext  # Gives it the kernels of a larger problem.
    may_stack: bool = True
    infers: bool = False  # It takes no gradients, for the sake of kernels that only inference runs.

    def mark(self, masks, where, *names):
        """`where` has the leading axes of each named array."""
        for name in (name for name in names if name in self.arrays):
            masks[name] = where.reshape(where.shape + (1,) * (self.arrays[name].ndim - where.ndim))


class Draw:
    quantized_share = 0.45

    def __init__(self, seed, index, is_small):
        """`is_small` keeps to sizes that the interpreter can run."""
        self.generator, self.is_small = np.random.default_rng([seed, index]), is_small
        self.dtype = jnp.dtype(self.pick(*["bfloat16"] * 6, "float16", "float16", "float32"))

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def by_size(self, small, large):
        return self.pick(*small if self.is_small else large)

    def chance(self, probability):
        return self.generator.random() < probability

    def integer(self, lowest, highest):
        return int(self.generator.integers(lowest, highest + 1))

    def size(self, highest, lowest=1):
        """Often at a tile's edge, or one off."""
        if highest < 32 or self.chance(0.5):
            return self.integer(lowest, max(lowest, highest))
        tile = self.pick(*(x for x in (16, 32, 64, 128, 192, 256) if x <= highest))
        size = tile * self.integer(1, highest // tile) + self.pick(-1, 0, 0, 1)
        return min(max(size, lowest), highest)

    def normal(self, shape, scale=1.0, mean=0.0, dtype=None):
        values = self.generator.standard_normal(shape, np.float32) * scale + mean
        return np.asarray(values).astype(dtype or self.dtype)

    def smallness(self):
        """A factor that may take float16 to the bottom of its range."""
        return self.pick(1, 1, 1e-3, 1e-5) if self.dtype == "float16" else 1

    def weight_dtype(self):
        return self.pick(self.dtype, np.dtype("float32"))

    def precision(self, case):
        if self.dtype == "float32":
            case.own_options["precision"] = self.pick("highest", "highest", "default")

    def segment_ids(self, batch, length):
        kind = self.pick("runs", "runs", "runs", "returning", "scattered", "one")
        if kind == "scattered":
            return self.generator.integers(-1, 3, (batch, length), np.int32)
        rows = []
        for _ in range(batch):
            cuts = np.sort(self.generator.integers(0, length + 1, self.pick(1, 2, 5, 12)))
            cuts, count = cuts // 64 * 64 if self.chance(0.3) else cuts, len(cuts) + 1
            ids = self.generator.permutation(count) * self.pick(1, (2**31 - 1) // count)
            ids = {"runs": ids, "returning": ids % 3, "one": 0 * ids}[kind]
            ids = np.where(self.generator.random(count) < 0.25, self.pick(-1, -7, -(2**31)), ids)
            rows.append(ids[np.searchsorted(cuts, np.arange(length), side="right")])
        return np.int32(rows)

    def one_document(self, ids):
        """The id of one token in each row, as a column."""
        return ids[:, self.integer(0, ids.shape[1] - 1), None]
