"""Decodes 4-bit codes in registers.

A word is an int16 with the codes of four neighbouring columns. Plane j is the tile of every word's
j-th code. Each plane is elementwise in the words, so no entry has to leave its thread. On NVIDIA's
GPUs, one register holds two words, and each result is two 16-bit numbers as an mma takes them.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jax_fused._device.compat import Record
from jax_fused._gemm.formats import FOUR_BIT, INT4_MIDDLE

_INT4_UNIT = tl.constexpr(2.0**-9)  # The most that one factor makes of float16's subnormals.
_MIDDLES = tl.constexpr(int(np.uint16(0x1111 * INT4_MIDDLE).view(np.int16)))


@triton.constexpr_function
def block(lines: list[str]) -> str:
    return "{ " + " ".join(lines) + " }"


@triton.constexpr_function
def table_bits(w_format: str, dtype: str) -> Any:
    table: Any = FOUR_BIT[w_format].table
    return np.float32(table).astype(jnp.dtype(dtype)).view(np.uint16)


@triton.constexpr_function
def _lookup_assembly(w_format: str, dtype: str, half: int) -> str:
    """For one 16-bit `half` of each entry of the table.

    `prmt` picks four of eight bytes, each by a nibble. So low bytes and high bytes are looked up
    apart, in both halves of the table, and a code's top bit then picks between those.
    """
    entries = table_bits(w_format, dtype)
    low_and_high = entries.reshape(16, -1)[:, half].copy().view(np.uint8).reshape(16, 2).T
    lines = [
        ".reg .b32 codes, within, which, first, second, bytes<2>;",
        "prmt.b32 codes, $4, 0, 0x3120; and.b32 within, codes, 0x77777777;",
        "shr.u32 which, codes, 1; lop3.b32 which, which, 0x44444444, 0x32103210, 0xEA;",
    ]
    for plane in (0, 2):
        for i, table in enumerate(low_and_high.copy().view(np.uint32)):
            lines += [
                f"prmt.b32 first, {table[0]}, {table[1]}, within;",
                f"prmt.b32 second, {table[2]}, {table[3]}, within;",
                f"prmt.b32 bytes{i}, first, second, which;",
            ]
        lines += [
            f"prmt.b32 ${plane}, bytes0, bytes1, 0x6240;",
            f"prmt.b32 ${plane + 1}, bytes0, bytes1, 0x7351;",
            "shr.u32 within, within, 16; shr.u32 which, which, 16;",
        ]
    return block(lines)


@triton.constexpr_function
def _int4_assembly(is_bfloat16: bool) -> str:
    """A float whose upper byte is 0 is a multiple of the smallest subnormal, by its lower byte.

    So one mask makes a float of a code. The results are `_INT4_UNIT` times `code - zero`.
    """
    kind, dtype = ("bf16x2", jnp.bfloat16) if is_bfloat16 else ("f16x2", jnp.float16)
    smallest = 2.0 ** (-133 if is_bfloat16 else -24)
    lines = [".reg .b32 code, zero, factor, minus, nothing; mov.b32 nothing, 0x80008000;"]
    for plane in range(4):
        shift = 4 * (plane % 2)
        factor = _INT4_UNIT.value / smallest / 2**shift
        twice = int(np.float32(factor).astype(dtype).view(np.uint16)) * 0x10001
        for name, source in (("code", 4), ("zero", 5)):
            lines += [
                f"shr.u32 {name}, ${source}, {8 * (plane // 2)};",
                f"and.b32 {name}, {name}, {0x000F000F << shift};",
            ]
        lines += [
            f"mov.b32 factor, {twice}; mov.b32 minus, {twice | 0x80008000};",
            f"fma.rn.{kind} zero, zero, minus, nothing;",
            f"fma.rn.{kind} ${plane}, code, factor, zero;",
        ]
    return block(lines)


@triton.constexpr_function
def unit(w_format: str, has_ptx: bool) -> float:
    """Planes of 16 bits are so many times their values."""
    return _INT4_UNIT.value if w_format == "int4" and has_ptx else 1.0


@triton.constexpr_function
def _four(dtype: Any) -> list:
    return [dtype] * 4


@triton.constexpr_function
def dtype_name(dtype: Any) -> str:
    return "bfloat16" if dtype == tl.bfloat16 else "float16"


@triton.constexpr_function
def _entry(w_format: str, code: int) -> float:
    return FOUR_BIT[w_format].table[code]


@triton.jit
def by_assembly(assembly: tl.constexpr, words: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    return tl.inline_asm_elementwise(assembly, "=r,=r,=r,=r,r", [words], _four(dtype), True, 2)


@triton.jit
def _selected(
    codes: tl.tensor, w_format: tl.constexpr, first: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """The entries among `count` of the table, by one bit of the code at a time."""
    if count == 1:
        return tl.full(codes.shape, _entry(w_format, first), tl.float32)
    else:
        low = _selected(codes, w_format, first, count // 2)
        high = _selected(codes, w_format, first + count // 2, count // 2)
        return tl.where(codes & (count // 2) != 0, high, low)


@triton.jit
def _plain_planes(words: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, problem: Record) -> Any:
    found: tl.tuple = ()
    for plane in tl.static_range(4):
        codes = words >> 4 * plane & 15
        if problem.w_format == "int4":
            values = (codes - (zeros >> 4 * plane & 15)).to(tl.float32)
        else:
            values = _selected(codes, problem.w_format, 0, 16)
        found = found + (values.to(dtype),)
    return found


@triton.jit
def _in_16_bits(words: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, problem: Record) -> Any:
    if problem.w_format == "int4":
        assembly: tl.constexpr = _int4_assembly(dtype == tl.bfloat16)
        operands = [words, zeros]
        return tl.inline_asm_elementwise(
            assembly, "=r,=r,=r,=r,r,r", operands, _four(dtype), True, 2
        )
    else:
        return by_assembly(_lookup_assembly(problem.w_format, dtype_name(dtype), 0), words, dtype)


@triton.jit
def planes(words: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, problem: Record) -> tl.tuple:
    """Four tiles of `dtype`, before any scale. `zeros` are words that broadcast, or None."""
    if zeros is None:
        zeros = tl.full(words.shape, _MIDDLES, tl.int16)
    if not problem.has_ptx:
        return _plain_planes(words, zeros, dtype, problem)
    elif dtype != tl.float32:
        return _in_16_bits(words, zeros, dtype, problem)
    elif problem.w_format == "int4" or problem.w_format == "mxfp4":  # bfloat16 holds them exactly.
        exact = _in_16_bits(words, zeros, tl.bfloat16, problem)
        factor: tl.constexpr = 1 / unit(problem.w_format, problem.has_ptx)
        return [plane.to(dtype) * factor for plane in exact]
    else:
        low = by_assembly(_lookup_assembly(problem.w_format, "float32", 0), words, tl.uint16)
        high = by_assembly(_lookup_assembly(problem.w_format, "float32", 1), words, tl.uint16)
        found: tl.tuple = ()
        for plane in tl.static_range(4):
            bits = high[plane].to(tl.uint32) << 16 | low[plane].to(tl.uint32)
            found = found + (bits.to(tl.float32, bitcast=True),)
        return found
