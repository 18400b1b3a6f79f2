"""Zeroes rows of tiles in shared memory, which TMA cannot mask."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _masked_bits(x: gl.tensor, bits: gl.tensor) -> gl.tensor:
    """A selection would take each pair of entries apart."""
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [x, bits], x.dtype, True, 2)


@gluon.jit
def keep_rows(tiles: gl.tuple, start: gl.constexpr, is_kept: gl.tensor) -> None:
    """From the row `start` on. `is_kept` has a slice of `ROW_LAYOUT`, or of one like it."""
    kept_bits = -is_kept.to(gl.int16)[:, None]
    layout: gl.constexpr = is_kept.type.layout.parent
    for i in gl.static_range(len(tiles)):
        part = tiles[i].slice(start, is_kept.shape[0], 0)
        part.store(_masked_bits(part.load(layout), kept_bits))
