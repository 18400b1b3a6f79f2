"""The formats in which a GEMM's w may be stored. kernels/formats.py decodes each."""

import dataclasses
import math

import jax


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    name: str  # Kernels branch on this, and never on the dtype of w.
    largest: float = math.inf  # The largest value that it holds, before any scale.
    storage: str | None = None  # The dtype that kernels get the bits in, if it is not w's own.

    def as_stored(self, w: jax.Array) -> jax.Array:
        return w if self.storage is None else jax.lax.bitcast_convert_type(w, self.storage)


DENSE = WeightFormat("dense")
INT8 = WeightFormat("int8", 127.0)
FP8 = WeightFormat("fp8_e4m3", 448.0, "uint8")  # Triton refuses fp8 where the GPU lacks it.

QUANTIZED = {"int8": INT8, "float8_e4m3fn": FP8}  # By the dtype of `QuantizedWeight.values`.


def format_of(w: jax.Array) -> WeightFormat:
    return QUANTIZED.get(w.dtype.name, DENSE)
