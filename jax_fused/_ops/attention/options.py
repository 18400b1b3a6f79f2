"""The static options of attention, which the reference and every kernel read."""

import dataclasses
from collections.abc import Collection

import jax

from jax_fused._op.time_shards import WHOLE, TimeShards
from jax_fused._ops.attention.mods.mod import Mod


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float  # Above 0.
    precision: jax.lax.Precision
    # Query t sees keys t + lowest to t + highest. None if unbounded, or given as an operand.
    lowest: int | None = None
    highest: int | None = None
    query_offset: int = 0  # Added to the operand of that name. Only the mods read either.
    soft_cap: float | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    dropout_rate: float = 0.0
    broadcasts_dropout: bool = False
    returns_residual: bool = False
    deterministic_backward: bool = False
    time: TimeShards = WHOLE
    is_balanced: bool = False
    is_ragged: bool = False  # The queries of all sequences lie back to back.
    value_size: int | None = None  # In MLA, the values are so many of the keys' first features.
    row_keys: int | None = None  # In a block of the ring, the most keys that a whole row may see.

    @property
    def parts(self) -> int:
        """The stretches of time that one shard holds."""
        return 2 if self.is_balanced else 1

    def typical(self) -> "Options":
        """With run-time numbers under which every key counts, and both edges of a band show."""
        lowest, highest = self.lowest and -100, self.highest and 50
        rate = self.dropout_rate and 0.1
        return dataclasses.replace(
            self, scale=0.125, lowest=lowest, highest=highest, query_offset=0, dropout_rate=rate
        )

    @property
    def mod_indices(self) -> frozenset[str]:
        """Those that either mod uses."""
        return frozenset().union(*(mod.indices for mod in (self.score_mod, self.mask_mod) if mod))

    def is_biased(self, arrays: Collection[str]) -> bool:
        """Whether anything changes the scores after their scale and cap."""
        return "bias" in arrays or self.score_mod is not None

    def unit(self, arrays: Collection[str]) -> float:
        """A logit is this times a score. A last factor waits until the maximum is subtracted."""
        return 1.0 if self.is_biased(arrays) else self.soft_cap or self.scale
