"""The order in which the sm90 kernels take their work."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.addressing import divide, is_one
from jax_fused._device.compat import Record


@gluon.jit
def head_and_rank(grid: Record, order: Record, work: gl.tensor) -> gl.tuple:
    """Batch, head and the rank of a block, 0 for the slowest, by a `TileOrder`."""
    section, work = divide(work, order.section_items)
    runs, in_run = divide(work, order.run)
    lap, member = divide(runs, grid.divisors[1])
    rank = lap * order.run.size + in_run
    if order.last_run is not None:
        last_member, in_last = divide(work - grid.shape[1] * order.whole, order.last_run)
        member = gl.where(rank < order.whole, member, last_member)
        rank = gl.where(rank < order.whole, rank, order.whole + in_last)
    if not is_one(grid.elements):
        section = divide(section, grid.divisors[0])[1]
    batch, head = divide(section * grid.shape[1] + member, order.heads)
    return batch, head, rank
