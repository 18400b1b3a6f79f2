"""The static options of a matmul op, which the reference and every kernel read."""

import dataclasses
from typing import Literal

import jax

from jax_fused._op.dispatch import Request

Activation = Literal["gelu", "relu", "silu"]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float  # With dropout, it includes the division by the share that is kept.
    precision: jax.lax.Precision
    transposed: bool = False  # w, a and b are stored as [N, K], [r, K] and [N, r].
    activation: Activation | None = None
    dropout_rate: float = 0.0
    four_bit: str | None = None  # The format of a packed w.
    rounds_products: bool = False  # XLA rounds each one to x's dtype, and so writes half the bytes.

    def typical(self) -> "Options":
        """With a scale under which the update weighs about as much as the base."""
        return dataclasses.replace(self, scale=4.0)


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is static in one call of a public function."""

    name: str
    options: Options
    request: Request
    has_int8_activations: bool
