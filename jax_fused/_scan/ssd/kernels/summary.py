"""What each span does to the state that enters it, or with `reverse` to the state's gradient."""

import triton
import triton.language as tl

from jax_fused._scan.kernels.spans import bounds
from jax_fused._scan.kernels.tokens import load_marks, load_real
from jax_fused._scan.ssd.kernels.chunk import decays_to_ends, load_steps, write
from jax_fused._triton.addressing import coordinates, load, store
from jax_fused._triton.arguments import View


@triton.jit
def ssd_scan_summary(
    grid: tl.constexpr,
    signal: View,
    decays: View,
    writer: View,
    marks: View,
    sums: View,
    span_decays: View,
    span_chunks: tl.constexpr,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`signal` and `writer` are x and B, or the ungated output's gradient and C."""
    batch, index, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = bounds(index + (1 if reverse else 0), span_chunks, decays.layout.shape[3])
    column = block * tiles.columns + tl.arange(0, tiles.columns)
    n = tl.arange(0, tiles.state)[None, :]
    total = tl.zeros([tiles.columns, tiles.state], tl.float32)
    kept = tl.full([], 1.0, tl.float32)

    for done in range(end - first):
        chunk = end - 1 - done if reverse else first + done
        time = (chunk * tiles.chunk + tl.arange(0, tiles.chunk))[:, None]
        by_column = (batch, time, group, head, column[None, :])
        at, mark = (batch, group, head, chunk), load_marks(marks, batch, time)
        drive = load_real(signal, by_column, mark)
        since_start, until_end, across = decays_to_ends(decays, at)
        shares = since_start if reverse else until_end * load_steps(decays, at)
        total = write(total, load(writer, (batch, time, group, n)), drive, across, shares, tf32)
        kept *= across

    store(sums, (batch, index, group, head, column[:, None], n), total)
    store(span_decays, (batch, index, group, head), kept, when=block == 0)
