"""The static options of the loss."""

import dataclasses

from jax_fused._gemm.options import Options
from jax_fused._op.rule import Names


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """Here `transposed` is of w alone."""

    vocabulary: int  # Of all shards together.
    soft_cap: float | None
    axes: Names = ()  # The mesh axes that split the vocabulary.
    saved: Names = ()  # The operands whose gradients the forward pass makes.

    @property
    def of_adapter(self) -> Options:
        return Options(self.scale, self.precision)
