"""The inverse of a unit upper triangular matrix, on the matrix units.

Two solved blocks on the diagonal make one of twice their size:

    | X  U |^-1    | X^-1  -X^-1 U Y^-1 |
    | 0  Y |     = | 0      Y^-1        |

That is as stable as substitution. A series in powers of U is not: with equal keys its terms pass
1e17, and cancel. Up to 16 rows, each block is a small product of its own. Larger ones lie one above
another, as the right operand of a narrow product.
"""

import triton
import triton.language as tl

from jax_fused._ops.scan.delta.kernels.formulas import is_across, within_reach
from jax_fused._ops.scan.delta.kernels.portable.products import precise_dot

_BLOCK = tl.constexpr(16)


@triton.jit
def _diagonal_blocks(upper: tl.tensor, reach: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Their inverses, one above another."""
    count: tl.constexpr = upper.shape[0] // _BLOCK
    block = tl.arange(0, count)
    is_own = block[:, None, None, None] == block[None, None, :, None]
    own = tl.sum(tl.where(is_own, upper.reshape([count, _BLOCK, count, _BLOCK]), 0.0), 2)
    rows, columns = tl.arange(0, _BLOCK)[None, :, None], tl.arange(0, _BLOCK)[None, None, :]
    if reach is not None:
        reach = reach.reshape([count, _BLOCK, 1])
    solved = tl.where(rows == columns, 1.0, tl.where(is_across(rows, columns, 1), -own, 0.0))
    for level in tl.static_range(1, 4):
        right = precise_dot(tl.where(is_across(rows, columns, 2**level), own, 0.0), solved, dtype)
        corner = precise_dot(solved, within_reach(right, rows, columns, reach), dtype)
        solved -= within_reach(corner, rows, columns, reach)
    return solved.reshape([upper.shape[0], _BLOCK])


@triton.jit
def _doubled(
    solved: tl.tensor, upper: tl.tensor, reach: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    size: tl.constexpr = solved.shape[0]
    half: tl.constexpr = solved.shape[1]
    rows, columns = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    is_first = rows & half == 0
    in_corner = (rows & -half | half) + tl.arange(0, half)[None, :]
    right = precise_dot(tl.where(is_across(rows, columns, half), upper, 0.0), solved, dtype)
    repeated = solved[:, None, :].broadcast_to([size, size // half, half]).reshape([size, size])
    on_diagonal = tl.where(rows ^ columns < half, repeated, 0.0)
    corner = precise_dot(on_diagonal, within_reach(right, rows, in_corner, reach), dtype)
    corner = within_reach(corner, rows, in_corner, reach)
    both = tl.join(tl.where(is_first, solved, 0.0), tl.where(is_first, -corner, solved))
    return both.permute((0, 2, 1)).reshape([size, 2 * half])


@triton.jit
def inverse(upper: tl.tensor, reach: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of the identity plus `upper`, which is 0 on and below its diagonal.

    `reach` is as for `within_reach`.
    """
    solved = _diagonal_blocks(upper, reach, dtype)
    for _ in tl.static_range(upper.shape[0] // (2 * _BLOCK)):  # For up to 64 rows.
        solved = _doubled(solved, upper, reach, dtype)
    return solved
