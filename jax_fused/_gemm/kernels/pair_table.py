"""Decodes 4-bit codes through a table in shared memory, on NVIDIA's GPUs. nibbles.py has the terms.

As in FLUTE (Guo et al., 2024), an entry holds the values of two codes, which is one register of an
mma's operand. Each lane has its own copy, in its own bank, so no lookup conflicts with another.
That takes half the instructions of a lookup in registers.

The table is the config's `own_shared_bytes`, at the end of the CTA's shared memory:
[second code, first code, lane].
"""

from typing import Any

import triton
import triton.language as tl

from jax_fused._device.compat import Record
from jax_fused._gemm.formats import PAIR_TABLE_BYTES
from jax_fused._gemm.kernels.nibbles import block, by_assembly, dtype_name, table_bits

_FIRST_STRIDE, _SECOND_STRIDE = 32 * 4, 16 * 32 * 4
_FIND_TABLE = (
    ".reg .b32 table, size; mov.u32 table, global_smem; mov.u32 size, %dynamic_smem_size; "
    f"add.u32 table, table, size; sub.u32 table, table, {PAIR_TABLE_BYTES};"
)


@triton.constexpr_function
def _filling_assembly(w_format: str, dtype: Any) -> str:
    """Each of 128 threads takes one first code and four lanes."""
    entries = table_bits(w_format, dtype_name(dtype)).tolist()
    lines = [
        f".reg .b32 thread, code, first, pair, at; .reg .pred is_own; {_FIND_TABLE}",
        "mov.u32 thread, %tid.x; mad.lo.u32 at, thread, 16, table;",
        "shr.u32 code, thread, 3; mov.b32 first, 0;",
    ]
    for code, entry in enumerate(entries):
        lines.append(f"setp.eq.u32 is_own, code, {code}; selp.b32 first, {entry}, first, is_own;")
    lines.append("setp.lt.u32 is_own, thread, 128;")
    for code, entry in enumerate(entries):
        lines += [
            f"or.b32 pair, first, {entry << 16};",
            f"@is_own st.shared.v4.b32 [at + {code * _SECOND_STRIDE}], {{pair, pair, pair, pair}};",
        ]
    return block([*lines, "bar.sync 0; mov.u32 $0, 0;"])


@triton.constexpr_function
def _reading_assembly() -> str:
    """One `dp2a` takes two codes from their bytes to their entry's address.

    The table's address is no operand, or Triton would send each plane through shared memory.
    """
    lines = [
        f".reg .b32 bytes, codes, at; {_FIND_TABLE}",
        "mov.u32 at, %laneid; mad.lo.u32 table, at, 4, table; prmt.b32 bytes, $4, 0, 0x3120;",
    ]
    for plane in range(4):
        shift, half = 4 * (plane % 2), ("lo", "hi")[plane // 2]
        strides = (_SECOND_STRIDE << 16 | _FIRST_STRIDE) >> shift
        lines += [
            f"and.b32 codes, bytes, {0x0F0F0F0F << shift};",
            f"dp2a.{half}.u32.u32 at, {strides}, codes, table; ld.shared.b32 ${plane}, [at];",
        ]
    return block(lines)


@triton.jit
def fill(dtype: tl.constexpr, problem: Record, config: Record) -> None:
    """Call it before any word is loaded, so that no lookup can move ahead of it."""
    tl.static_assert(config.num_warps >= 4)
    assembly: tl.constexpr = _filling_assembly(problem.w_format, dtype)
    tl.inline_asm_elementwise(assembly, "=r", [], tl.int32, False, 1)


@triton.jit
def planes(words: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    return by_assembly(_reading_assembly(), words, dtype)
