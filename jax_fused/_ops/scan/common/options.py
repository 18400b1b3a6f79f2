"""The static options of the scans and their steps, which the references and every kernel read."""

import dataclasses

import jax

from jax_fused._op.time_shards import WHOLE, TimeShards


@dataclasses.dataclass(frozen=True)
class Options:
    dt_softplus: bool
    dt_limit: tuple[float, float] | None = None
    precision: jax.lax.Precision | None = None  # Only Mamba-2's scan multiplies matrices.
    time: TimeShards = WHOLE
