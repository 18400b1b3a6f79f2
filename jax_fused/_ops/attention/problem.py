"""What every attention kernel is given. Kernels see k and g as one axis of heads."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor, run_time
from jax_fused._kernel.arguments import DeviceFunction, cdiv
from jax_fused._op import dropout
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import segments, visibility
from jax_fused._ops.attention.mods.mod import Mod
from jax_fused._ops.attention.mods.source import MOST_ROUGH_GAIN
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.rule import OPERANDS, axis_of
from jax_fused._runtime.settings import Backend

_SLACK = 6  # In exponents. With the 8 that rounding may add, weights still fit in float16.
_FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)
# The tensor cores truncate their sums. Relative to dq, the error that this leaves in delta grows as
# the keys in one sum, times the root of all a row's keys. Up to this product, rounding hides it.
_TRUNCATION_LIMITS = {"bfloat16": 2**18, "float16": 2**16, "float32": 2**15}

_SIDES = ("lowest", "highest")
# What a `mask_mod` may read, and the index that needs it.
MASK_MOD_ARGS = {"batch_index": "batch", "head_index": "head", "query_offset": "query"}
MASK_MOD_ARGS |= {"key_offset": "key", "mask_floats": "", "mask_ints": ""}
_SCORE_ARGS = ("bias", "mask", "query_noise", "key_noise", "score_floats", "score_ints")


@dataclasses.dataclass(frozen=True)
class Exponent:
    """How a score becomes an exponent of 2. kernels/softmax.py explains each number."""

    factor: float
    huge_factor: float  # The next power of two.
    lowest_score: float
    slack: float  # In scores.

    @classmethod
    def of(cls, unit: float, is_biased: bool) -> "Exponent":
        factor = unit * math.log2(math.e)
        huge_factor = 2.0 ** math.ceil(math.log2(factor))
        lowest_score = -_FLOAT32_MAX / (1 if is_biased else max(huge_factor, 1))
        return cls(*map(run_time, (factor, huge_factor, lowest_score, _SLACK / factor)))


@dataclasses.dataclass(frozen=True)
class BandProblem:
    """All that decides which blocks are in the band."""

    rows_are_keys: bool
    band: tuple[int, ...]  # Empty if it is an array.
    has_lowest: bool


@dataclasses.dataclass(frozen=True)
class Problem(BandProblem):
    """A kernel's options and numbers. Its rows are the queries or keys that a program owns."""

    heads: int
    gqa_group: int  # Query heads for each kv head.
    scale: float
    unit: float
    exponent: Exponent
    soft_cap: float | None
    cap_scale: float | None  # The scale over the cap.
    has_rough_tanh: bool
    is_biased: bool
    has_dense_bias: bool
    query_offset: int
    dropout_threshold: int
    dropout_factor: float
    tf32: bool
    has_ptx: bool
    score_mod: DeviceFunction | None
    mask_mod: DeviceFunction | None
    has_partial_blocks: bool  # Even an unused mask costs time.
    has_highest: bool  # Or the columns may end within a block.
    has_padded_rows: bool
    has_padded_columns: bool
    makes_out_low: bool
    promotes: bool

    def of_band(self) -> BandProblem:
        return BandProblem(self.rows_are_keys, self.band, self.has_lowest)


@dataclasses.dataclass(frozen=True)
class TileOrder:
    """For a grid of sections, the heads in a section, and blocks.

    Each head of a section does a `run` of blocks before the next head does. Blocks that start
    together share their reads in L2. The quickest come last, so that all SMs end together.
    """

    heads: Divisor  # In a sequence. Backward, these are GQA splits.
    section_items: Divisor
    run: Divisor
    whole: int = 0  # The blocks in whole runs, if there may be a shorter `last_run`.
    last_run: Divisor | None = None
    split_heads: int = 1  # The query heads in a GQA split.


@dataclasses.dataclass(frozen=True)
class Sm90Problem(Problem):
    order: TileOrder
    promotion_blocks: Divisor | None = None  # Forward only.


@dataclasses.dataclass(frozen=True)
class Call:
    backend: Backend
    options: Options
    arrays: Arrays
    makes_out_low: bool

    @classmethod
    def of(
        cls, backend: Backend, options: Options, arrays: Arrays, makes_out_low: bool = False
    ) -> "Call":
        merged = {
            name: jax.lax.collapse(x, axis - 1, axis + 1)
            for name, x in arrays.items()
            if (name in OPERANDS or name == "d_out") and (axis := axis_of(name, "g"))
        }
        if "query_ids" in arrays:
            ids = segments.as_int32(arrays["query_ids"], arrays["key_ids"])
            merged["query_ids"], merged["key_ids"] = ids
        return cls(backend, options, arrays | merged, makes_out_low)

    @property
    def head_sizes(self) -> tuple[int, int]:
        value_size = self.options.value_size or self.arrays["value"].shape[-1]
        return self.arrays["key"].shape[-1], value_size

    @property
    def batch(self) -> int:
        return len(self.arrays.get("page_table", self.arrays["query"]))

    @property
    def is_fp8(self) -> bool:
        return "key_scale" in self.arrays

    @property
    def dtype(self) -> Any:
        return self.arrays["query"].dtype

    @property
    def unit(self) -> float:
        return self.options.unit(self.arrays)

    @property
    def has_dense_bias(self) -> bool:
        """Whether it differs along both the queries and the keys."""
        return "bias" in self.arrays and 1 not in self.arrays["bias"].shape[2:]

    @property
    def has_masks(self) -> bool:
        return "mask" in self.arrays or self.options.mask_mod is not None

    @property
    def fits_sm90(self) -> bool:
        return self.backend.fits_sm90(self.dtype, *self.head_sizes)

    @property
    def has_score_args(self) -> bool:
        """Whether a tile of scores needs more than the queries and keys."""
        has_mods = bool(self.options.score_mod or self.options.mask_mod)
        return has_mods or any(name in self.arrays for name in (*_SCORE_ARGS, "query_ids"))

    @property
    def _allows_rough_tanh(self) -> bool:
        """Its error, times a small cap, is lost in a 16-bit output but not in the residual."""
        cap, mod = self.options.soft_cap, self.options.score_mod
        is_small = cap * (mod.gain if mod else 1) <= MOST_ROUGH_GAIN if cap else mod is not None
        return is_small and self.fits_sm90 and not self.options.returns_residual

    @property
    def uses_tf32(self) -> bool:
        """XLA does not round the float32 of a single query."""
        is_single = self.arrays["query"].shape[1] == 1
        return not is_single and self.backend.uses_tf32(self.dtype, self.options.precision)

    @property
    def is_full_float32(self) -> bool:
        return self.dtype == "float32" and not self.uses_tf32

    @property
    def row_keys(self) -> int:
        """The most keys that one query may see, in all shards together."""
        keys = visibility.key_count(self.arrays) * self.options.time.count
        return self.options.row_keys or visibility.most_seen(self.options, keys)

    @property
    def promotion_interval(self) -> int | None:
        """After how many keys the values' sum must leave the tensor cores' accumulator, if ever."""
        interval = _TRUNCATION_LIMITS[self.dtype.name] // math.isqrt(max(self.row_keys, 1))
        is_reached = interval < min(self.row_keys, visibility.key_count(self.arrays))
        return interval if self.makes_out_low and is_reached else None

    def mods_read_tiles(self, *of_rows: str) -> bool:
        mods = self.options.score_mod, self.options.mask_mod
        return any(mod.reads_tiles(*of_rows) for mod in mods if mod)

    def bounds(self, side: str) -> bool:
        """Whether the band ends on that side."""
        return side in self.arrays or getattr(self.options, side) is not None

    def arguments(
        self,
        rows: int,
        columns: int | None = None,
        *,
        rows_are_keys: bool = False,
        whole_tiles: bool = False,
    ) -> tuple[dict[str, jax.Array | None], Problem]:
        """The inputs and constants of a kernel whose programs own blocks of `rows`.

        If the columns are a multiple of `columns`, their end needs no mask. With `whole_tiles`, nor
        do rows past the end of the arrays.
        """
        options, arrays = self.options, self.arrays
        band, ids = visibility.band_of(options, arrays), ["query_ids", "key_ids"]
        if rows_are_keys:
            band, ids = band.mirrored(), ids[::-1]
        if whole_tiles and isinstance(band.rows, int):
            band = band._replace(rows=cdiv(band.rows, rows) * rows)
        is_static = band.is_static()
        has_lowest, has_highest = map(self.bounds, _SIDES[:: -1 if rows_are_keys else 1])
        has_highest |= not (is_static and columns and band.columns % columns == 0)
        has_edges = has_lowest or has_highest or self.has_masks
        names = ("query", "key", "value", *_SCORE_ARGS, *MASK_MOD_ARGS)
        inputs = {name: arrays.get(name) for name in names}
        inputs["band"] = None if is_static else _as_array(band, self.batch)
        inputs["row_ids"], inputs["column_ids"] = map(arrays.get, ids)
        if "query_ids" in arrays:
            inputs["doc_ranges"] = segments.document_ranges(arrays[ids[0]], arrays[ids[1]], rows)
        heads, cap, rate = arrays["query"].shape[2], options.soft_cap, options.dropout_rate
        return inputs, Problem(
            heads=heads,
            gqa_group=heads // arrays["key"].shape[2],
            scale=run_time(options.scale),
            unit=run_time(self.unit),
            exponent=Exponent.of(self.unit, options.is_biased(arrays)),
            soft_cap=cap and run_time(cap),
            cap_scale=cap and run_time(options.scale / cap),
            has_rough_tanh=self._allows_rough_tanh,
            is_biased=options.is_biased(arrays),
            has_dense_bias=self.has_dense_bias,
            query_offset=run_time(options.query_offset),
            dropout_threshold=run_time(int(dropout.threshold(rate)), type="u32"),
            dropout_factor=run_time(1 / (1 - rate)) if rate else 1.0,
            tf32=self.uses_tf32,
            has_ptx=self.backend.is_nvidia,
            rows_are_keys=rows_are_keys,
            band=tuple(x and run_time(x) for x in band) if is_static else (),  # 0 saves registers.
            score_mod=device_function(options.score_mod),
            mask_mod=device_function(options.mask_mod),
            has_partial_blocks=has_edges or not whole_tiles or "query_ids" in arrays,
            has_lowest=has_lowest,
            has_highest=has_highest,
            has_padded_rows=visibility.has_padding(arrays, "key" if rows_are_keys else "query"),
            has_padded_columns=visibility.has_padding(arrays, "query" if rows_are_keys else "key"),
            makes_out_low=self.makes_out_low,
            promotes=self.promotion_interval is not None or self.is_full_float32,
        )


def device_function(mod: Mod | None) -> DeviceFunction | None:
    module = "jax_fused._ops.attention.kernels.mod_math"
    return DeviceFunction(f"{module}:{mod.source}") if mod else None


def _as_array(band: visibility.Band, batch: int) -> jax.Array:
    return jnp.stack([jnp.full(batch, bound, jnp.int32) for bound in band], 1)
