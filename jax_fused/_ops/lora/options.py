"""The static options of an adapted matmul, which the reference and every kernel read."""

import dataclasses
from typing import Literal

import jax

Activation = Literal["gelu", "relu", "silu"]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float  # With dropout, it includes the division by the share that is kept.
    precision: jax.lax.Precision
    transposed: bool = False  # w, a and b are stored as [N, K], [r, K] and [N, r].
    activation: Activation | None = None
    dropout_rate: float = 0.0
    rounds_products: bool = False  # XLA rounds each one to x's dtype, and so writes half the bytes.
