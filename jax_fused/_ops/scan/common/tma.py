"""How TMA sees the arrays of the scans' Hopper kernels. It takes four axes beside a vmap's."""

import math
from collections.abc import Mapping
from typing import Any

from jax_fused._kernel.arguments import Box
from jax_fused._kernel.kernel import Config, Kernel

TILE = 64  # The steps of a chunk, and the rows of a warpgroup's product.
FIELDS = Box(1, 4 * TILE)  # A chunk's four numbers for each step, in one row.


def by_step(names: str, columns: int) -> dict[str, Box]:
    """For arrays [b, t, ..., size], which become [b, t, heads, size]."""
    return dict.fromkeys(names.split(), Box(TILE, columns, row_axis=1))


def stacked(names: str, box: Box) -> dict[str, Box]:
    """For other arrays, which become [b, matrices, rows, columns]."""
    return dict.fromkeys(names.split(), box)


def four_axes(kernel: Kernel, config: Config, arrays: Mapping[str, Any]) -> dict[str, tuple]:
    """The shapes for `launch`'s `seen_as`. A portable kernel has none."""

    def seen(box: Box, shape: tuple[int, ...]) -> tuple[int, ...]:
        if box.row_axis == 1:
            return (*shape[:2], math.prod(shape[2:-1]), shape[-1])
        matrix = (1, math.prod(shape[4:])) if box.rows == 1 else shape[-2:]
        return (shape[0], math.prod(shape[1:]) // math.prod(matrix), *matrix)

    boxes = kernel.tma_boxes(config).items()
    return {x: seen(box, arrays[x].shape) for x, box in boxes if arrays.get(x) is not None}
