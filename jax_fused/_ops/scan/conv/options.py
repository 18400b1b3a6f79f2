"""The static options of the convolution, which the reference and every kernel read."""

import dataclasses

from jax_fused._op.time_shards import WHOLE, TimeShards

MAX_WIDTH = 8  # The backward kernel holds twice as many tiles of x.


@dataclasses.dataclass(frozen=True)
class Options:
    has_silu: bool
    time: TimeShards = WHOLE
