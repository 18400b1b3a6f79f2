"""The formats in which a GEMM's w may be stored. kernels/formats.py and nibbles.py decode them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    name: str  # Kernels branch on this, and never on the dtype of w.
    largest: float = math.inf  # The largest value that it holds, before any scale.
    table: tuple[float, ...] = ()  # Of 4 bits: what each code stands for.
    group_size: int | None = None  # Of 4 bits: the usual one.


def _with_signs(*magnitudes: float) -> tuple[float, ...]:
    return (*magnitudes, *(-x for x in magnitudes))


# Quantiles of the normal distribution, in float32 (Dettmers et al., 2023, appendix E).
_NORMAL_FLOAT = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = _with_signs(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BITSANDBYTES_FP4 = _with_signs(*(x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)))

DENSE = WeightFormat("dense")
INT8 = WeightFormat("int8", 127.0)
FP8 = WeightFormat("fp8_e4m3", 448.0)
INT4 = WeightFormat("int4", 15.0, table=tuple(map(float, range(16))), group_size=128)
NF4 = WeightFormat("nf4", 1.0, table=_NORMAL_FLOAT, group_size=64)
FP4 = WeightFormat("fp4", 1.0, table=_BITSANDBYTES_FP4, group_size=64)
MXFP4 = WeightFormat("mxfp4", 6.0, table=_E2M1, group_size=32)
INT4_MIDDLE = 8  # The zero point where none is given.
PAIR_TABLE_BYTES = 256 * 32 * 4  # kernels/pair_table.py has the layout.

EIGHT_BIT = {"int8": INT8, "float8_e4m3fn": FP8}  # By the dtype of `QuantizedWeight.values`.
FOUR_BIT = {x.name: x for x in (NF4, INT4, MXFP4, FP4)}  # By `QuantizedWeight.format`.


def is_packed(w: Any) -> bool:
    return w.dtype == "uint8"


def format_of(w: jax.Array, four_bit: str | None) -> WeightFormat:
    return FOUR_BIT[str(four_bit)] if is_packed(w) else EIGHT_BIT.get(w.dtype.name, DENSE)


def as_stored(w: jax.Array) -> jax.Array:
    """For a kernel. Triton refuses fp8 where the GPU lacks it."""
    return jax.lax.bitcast_convert_type(w, "uint8") if w.dtype == "float8_e4m3fn" else w


def is_block_scaled(base: Mapping[str, Any]) -> bool:
    """Whether it has a scale for each group of inputs, and not only for each output."""
    return "scales" in base and base["scales"].ndim == base["w"].ndim


def shape_of(base: Mapping[str, Any]) -> tuple[int, ...]:
    """Of the matrices that it stands for."""
    return (*base["w"].shape[:-1], base.get("scales", base["w"]).shape[-1])
