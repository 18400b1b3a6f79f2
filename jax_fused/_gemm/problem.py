"""What the GEMM's launches share: the constants that kernels read, and the base's arrays."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor, run_time
from jax_fused._gemm.formats import DENSE, FOUR_BIT, as_stored, format_of, is_block_scaled, shape_of
from jax_fused._gemm.options import Options
from jax_fused._gemm.rule import BASE
from jax_fused._op import checks, dropout
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend

EXACT_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Problem:
    transposed: bool
    tf32: bool
    scale: float  # For the kernels that multiply by a.
    w_format: str
    dropout_threshold: int  # A constant, or Triton sends masked tiles through shared memory.
    has_fp8: bool
    has_ptx: bool
    is_block_scaled: bool
    last_group: Divisor | None = None  # For `scheduler.tile_origin`: its tiles of rows.
    transposes_x: bool = False  # The sum runs over its rows, as for a weight's gradient.
    adds: bool = False  # To what y holds.


@dataclasses.dataclass(frozen=True)
class Size:
    """Of one shard's product as the kernels see it: a backward pass swaps inputs and outputs."""

    rows: int
    inputs: int
    outputs: int
    rank: int  # 0 without an adapter.
    x_bytes: int  # Of one entry.
    w_bytes: int  # Of one entry, or of two in 4 bits.
    group_size: int = 0  # Of a block-scaled w.
    w_format: str = DENSE.name

    @property
    def is_packed(self) -> bool:
        return self.w_format in FOUR_BIT


def with_rows(backend: Backend, arrays: Arrays) -> Arrays:
    """The leading dimensions, which every operand but a weight has, become one."""
    leading = arrays["x"].shape[:-1]
    return arrays | {
        name: x.reshape(math.prod(leading), *x.shape[len(leading) :])
        for name, x in arrays.items()
        if name not in backend.weights
    }


def size_of(options: Options, arrays: Arrays) -> Size:
    x, w, axis = arrays["x"], arrays["w"], -2 if options.transposed else -1
    rank = arrays["a"].shape[axis] if "a" in arrays else 0
    sizes = math.prod(x.shape[:-1]), x.shape[-1], shape_of(arrays)[axis], rank
    return Size(
        *sizes,
        x.dtype.itemsize,
        w.dtype.itemsize,
        size_of_group(arrays),
        format_of(w, options.four_bit).name,
    )


def size_of_group(base: Arrays) -> int:
    """0 unless it is block-scaled. With a `group_index`, each input is on its own."""
    if not is_block_scaled(base):
        return 0
    return 1 if "group_index" in base else base["w"].shape[-2] // base["scales"].shape[-2]


def for_rows(options: Options, x: jax.Array) -> Options:
    """XLA does not round a single row's float32 to TF32, and a few rows gain nothing by it."""
    is_few = checks.exceeds(EXACT_ROWS + 1, math.prod(x.shape[:-1]))
    if is_few and x.dtype == jnp.float32:
        return dataclasses.replace(options, precision=jax.lax.Precision.HIGHEST)
    return options


def problem_for(
    backend: Backend, options: Options, dtype: Any, base: Arrays | None = None
) -> Problem:
    return Problem(
        transposed=options.transposed,
        tf32=backend.uses_tf32(dtype, options.precision),
        scale=run_time(options.scale),
        w_format=(format_of(base["w"], options.four_bit) if base else DENSE).name,
        dropout_threshold=int(dropout.threshold(options.dropout_rate)),
        has_fp8=backend.target.has_fp8,
        has_ptx=backend.target.platform == "cuda" and not backend.interpreted,
        is_block_scaled=is_block_scaled(base or {}),
    )


def base_inputs(arrays: Arrays) -> dict[str, jax.Array | None]:
    """The fields of the portable kernels' `Product`."""
    inputs: dict = {name: arrays[name] for name in ("x", *BASE, "token_scales") if name in arrays}
    if "x_int8" in arrays:  # It holds the input scales already.
        inputs |= {"x": arrays["x_int8"], "input_scales": None}
    return inputs | {"w": as_stored(arrays["w"])}
