"""The order in which the sm90 kernels take their work."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def head_and_rank(
    grid: gl.constexpr, work: gl.tensor, heads: gl.constexpr, run: gl.constexpr
) -> gl.tuple:
    """Batch, head and the rank of a block, 0 for the slowest. `grid` is sections, heads, blocks.

    Each head of a section does a `run` of blocks before the next head does. Blocks that start
    together share their reads in L2. The quickest come last, so that all SMs end together.
    """
    section_heads: gl.constexpr = grid.shape[1]
    blocks: gl.constexpr = grid.shape[2]
    whole: gl.constexpr = blocks // run * run
    zero = work >> 31
    work = work.to(gl.uint32)  # Signed division takes more instructions.
    section, work = (
        work // (section_heads * blocks) % grid.shape[0],
        work % (section_heads * blocks),
    )
    member, rank = work // run % section_heads, work // (run * section_heads) * run + work % run
    if whole < blocks:
        rest = work - section_heads * whole
        member = gl.where(rank < whole, member, rest // (blocks - whole))
        rank = gl.where(rank < whole, rank, whole + rest % (blocks - whole))
    head = section * section_heads + member
    if grid.shape[0] * section_heads * blocks == 1:
        # Gluon 3.6 crashes on a load in a branch that constants let it prove dead.
        head, rank = zero, zero
    return (head // heads).to(gl.int32), (head % heads).to(gl.int32), rank.to(gl.int32)
