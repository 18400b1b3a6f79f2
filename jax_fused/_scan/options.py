"""The static options of the scan, which the reference and every kernel read."""

import dataclasses

# The forward pass saves the state before each chunk of this many steps. It fixes the shape of a
# result, so it cannot depend on the target.
CHUNK = 16


@dataclasses.dataclass(frozen=True)
class Options:
    dt_softplus: bool
