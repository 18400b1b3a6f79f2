"""The inverse of a unit upper triangular matrix of 64 rows, in one warpgroup.

Each warp inverts its own diagonal block of 16 by doubling, as ../portable/inverse.py does. The
inverse X of I + U then follows by substitution, 16 columns J at a time:

    X[:J, J] = -(X[:J, :J] @ U[:J, J]) @ X[J, J]

Each product takes both operands as two bfloat16 terms.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.compat import reinterpret
from jax_fused._device.numerics import halves
from jax_fused._device.sm90.wgmma import accumulator_layout
from jax_fused._ops.scan.common.kernels.sm90 import (
    LAYOUT,
    TILE,
    fence_and_sync,
    indices,
    mma_of_terms,
    opaque,
    relative_indices,
    split,
    split_operand,
    store_terms,
    wait_for_mma,
)
from jax_fused._ops.scan.delta.kernels.formulas import is_across, within_reach

_BLOCK = gl.constexpr(16)
_NARROW = gl.constexpr(accumulator_layout(4, 16))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(32, 16))


@gluon.constexpr_function
def _block_product_assembly() -> str:
    """$0 to $7 get a thread's entries. Four terms follow, in four registers each."""

    def mma(half: int, left: int, right: int, is_first: bool) -> str:
        acc = ", ".join(f"${4 * half + i}" for i in range(4))
        a = ", ".join(f"${8 + 4 * left + i}" for i in range(4))
        b = ", ".join(f"b{4 * right + 2 * half + i}" for i in range(2))
        c = ", ".join(["0f00000000"] * 4) if is_first else acc
        instruction = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        return f"{instruction} {{{acc}}}, {{{a}}}, {{{b}}}, {{{c}}};"

    moves = (f"movmatrix.sync.aligned.m8n8.trans.b16 b{i}, ${16 + i};" for i in range(8))
    terms = (0, 0), (1, 0), (0, 1)
    products = (mma(half, *x, x == (0, 0)) for x in terms for half in range(2))
    return f"{{ .reg .b32 b<8>; {' '.join(moves)} {' '.join(products)} }}"


@gluon.constexpr_function
def _block_product_constraints() -> str:
    return ",".join(["=&f"] * 8 + ["r"] * 16)


@gluon.jit
def _block_product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Of each warp's own blocks. Gluon would take the right operand through shared memory."""
    terms = split(a) + split(b)
    assembly: gl.constexpr = _block_product_assembly()
    return gl.inline_asm_elementwise(
        assembly, _block_product_constraints(), terms, gl.float32, False, 8
    )


@gluon.jit
def _column_blocks(x: gl.tensor) -> gl.tuple:
    left, right = halves(x)
    quarters = halves(left) + halves(right)
    blocks: gl.tuple = ()
    for n in gl.static_range(4):
        blocks = blocks + (gl.convert_layout(quarters[n], _NARROW, assert_trivial=True),)
    return blocks


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute((0, 2, 1)).reshape([TILE, 2 * left.shape[1]])


@gluon.jit
def _diagonal_inverses(blocks: gl.tuple, reach: gl.tensor) -> gl.tensor:
    """One above another."""
    j, column = indices(_BLOCK)
    j += opaque(0)
    own, row = blocks[0], j & (_BLOCK - 1)
    for n in gl.static_range(1, 4):
        own = gl.where(j - row == n * _BLOCK, blocks[n], own)
    solved = gl.where(row == column, 1.0, gl.where(is_across(row, column, 1), -own, 0.0))
    for level in range(1, 4):  # Unrolled, the fused kernel would outgrow the instruction cache.
        right = _block_product(gl.where(is_across(row, column, 1 << level), own, 0.0), solved)
        corner = _block_product(solved, within_reach(right, row, column, reach))
        solved -= within_reach(corner, row, column, reach)
    return solved


@gluon.jit
def _block(terms: gl.tuple, term: gl.constexpr, n: gl.constexpr, shape: gl.constexpr) -> Any:
    count: gl.constexpr = TILE * TILE // (shape * _BLOCK)
    return reinterpret(terms[term], gl.bfloat16, [count, shape, _BLOCK], _SHARED).index(n)


@gluon.jit
def _square(terms: gl.tuple, row: gl.constexpr, column: gl.constexpr) -> gl.tuple:
    return _block(terms, 0, 4 * column + row, _BLOCK), _block(terms, 1, 4 * column + row, _BLOCK)


@gluon.jit
def inverse(upper: gl.tensor, reach: gl.tensor, scratch: gl.tuple) -> gl.tensor:
    """Of the identity plus `upper`. `scratch` is two tiles. It fences shared memory."""
    j, column = relative_indices(_BLOCK)
    own = indices(_BLOCK)[0] // _BLOCK
    if reach is not None:
        reach = gl.convert_layout(reach, _NARROW, assert_trivial=True)
    blocks = _column_blocks(upper)
    for n in gl.static_range(1, 4):
        store_terms(-blocks[n], _block(scratch, 0, n, TILE), _block(scratch, 1, n, TILE))
    diagonal = _diagonal_inverses(blocks, reach)
    # U's first block of columns is never read, so these take its place.
    store_terms(diagonal, _block(scratch, 0, 0, TILE), _block(scratch, 1, 0, TILE))
    fence_and_sync()

    solved: gl.tuple = (gl.where(own == 0, diagonal, 0.0),)
    operands: gl.tuple = ()
    for n in gl.static_range(1, 4):
        i = n * _BLOCK + column
        operands = operands + split_operand(solved[n - 1], _BLOCK)
        acc = mma_of_terms(operands[:2], _square(scratch, 0, n))
        for m in gl.static_range(1, n):
            acc = mma_of_terms(operands[2 * m : 2 * m + 2], _square(scratch, m, n), acc)
        left = split_operand(within_reach(wait_for_mma(acc, operands), j, i, reach), _BLOCK)
        above = wait_for_mma(mma_of_terms(left, _square(scratch, n, 0)), left)
        solved = solved + (gl.where(own == n, diagonal, within_reach(above, j, i, reach)),)
    whole = _side_by_side(_side_by_side(solved[0], solved[1]), _side_by_side(solved[2], solved[3]))
    return gl.convert_layout(whole, LAYOUT, assert_trivial=True)
