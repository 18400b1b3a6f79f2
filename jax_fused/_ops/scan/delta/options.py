"""The static options of the gated delta rule and its step."""

import dataclasses

import jax

from jax_fused._op.time_shards import WHOLE, TimeShards

NORM_EPSILON = 1e-6  # Under the root, as in fla.


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    normalize_qk: bool
    precision: jax.lax.Precision | None = None  # A step multiplies no matrices.
    time: TimeShards = WHOLE

    def typical(self) -> "Options":
        """For an example, whose results a scale of 0 would hide."""
        return dataclasses.replace(self, scale=1.0)
