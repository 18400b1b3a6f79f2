"""Lets kernels skip what a `mask` or `mask_mod` hides, as FlexAttention does (Dong et al., 2024).

One pass classifies the mask's cells, and packs a dense mask into bits. It reads nothing of a
layer's own, so XLA runs it once for all layers and both passes. A second, far smaller one joins the
cells with the band and the documents, into a list of blocks for each tile of one kernel.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import DeviceFunction, cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import configs, visibility
from jax_fused._ops.attention.problem import MASK_MOD_ARGS, Call, Problem, device_function
from jax_fused._ops.attention.visibility import CELL, MAX_WINDOW
from jax_fused._runtime.settings import Backend

_WIDEST_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class CellProblem:
    queries: int
    keys: int
    lowest: int = -MAX_WINDOW  # Cells outside this band are not looked at.
    highest: int = MAX_WINDOW
    query_offset: int = 0
    mask_mod: DeviceFunction | None = None


def arguments(
    call: Call,
    rows: int,
    columns: int,
    *,
    rows_are_keys: bool = False,
    whole_tiles: bool = False,
    groups: int = 1,
    counts_back: bool = False,
) -> tuple[dict[str, jax.Array | None], Problem]:
    """`Call.arguments` with the lists, for programs that own `groups` blocks of `rows`.

    If their tiles `counts_back` from the last row, the first tile may start before row 0.
    """
    sides = {"rows_are_keys": rows_are_keys, "whole_tiles": whole_tiles}
    inputs, problem = call.arguments(rows, max(rows, columns), **sides)
    if call.has_masks:
        inputs |= listed(call, max(groups * rows, CELL), columns, counts_back=counts_back, **sides)
    return inputs, problem


def listed(
    call: Call,
    rows: int,
    columns: int,
    *,
    rows_are_keys: bool = False,
    whole_tiles: bool = False,
    counts_back: bool = False,
    packs_gqa: bool = False,
) -> dict[str, jax.Array | None]:
    """The inputs of `MaskInfo` that the lists add or replace."""
    of_mask = _of_mask(call) if "mask" in call.arrays else {}
    cells = {"mask_cells": of_mask["cells"]} if of_mask else {}
    cells |= {"mod_cells": _of_mod(call)} if call.options.mask_mod else {}
    if rows_are_keys or packs_gqa:
        cells = {name: _by_kv_head(x, call.arrays["key"].shape[2]) for name, x in cells.items()}
    inputs, problem = call.arguments(CELL, rows_are_keys=rows_are_keys, whole_tiles=whole_tiles)
    in_band = {name: x for name in ("band", "doc_ranges") if (x := inputs.get(name)) is not None}
    lengths = call.arrays["query"].shape[1], visibility.key_count(call.arrays)
    own, others = lengths[:: -1 if rows_are_keys else 1]
    shift = -cdiv(own, CELL) * CELL % rows if counts_back else 0
    batch = max(len(x) for x in (in_band | cells).values())
    grid = (batch, max(x.shape[1] for x in cells.values()), cdiv(own, rows))
    lists = launch(
        configs.LIST_BLOCKS,
        call.backend,
        configs.LIST_BLOCKS.config(call.backend, rows, columns, shift),
        grid,
        in_band | cells,
        {"lists": jax.ShapeDtypeStruct((*grid, 2 + cdiv(others, columns)), jnp.int32)},
        problem=problem.of_band(),
    )["lists"]
    bits = of_mask.get("key_bits" if rows_are_keys else "query_bits")
    return {"block_lists": lists} | ({} if bits is None else {"mask": None, "mask_bits": bits})


def _of_mask(call: Call) -> Arrays:
    mask = call.arrays["mask"]
    *leading, queries, keys = mask.shape

    def bits(rows: int, columns: int) -> jax.ShapeDtypeStruct:
        words = cdiv(columns, _WIDEST_BLOCK) * _WIDEST_BLOCK // 32
        return jax.ShapeDtypeStruct((*leading, words, rows), jnp.int32)

    packed = {"query_bits": bits(queries, keys), "key_bits": bits(keys, queries)}
    problem = CellProblem(run_time(queries), run_time(keys))
    return _cells(
        call.backend, leading, {"mask": mask}, {} if 1 in (queries, keys) else packed, problem
    )


def _of_mod(call: Call) -> jax.Array:
    options, (batch, queries, heads, _) = call.options, call.arrays["query"].shape
    assert options.mask_mod is not None
    used = options.mask_mod.indices
    names = (name for name, index in MASK_MOD_ARGS.items() if not index or index in used)
    inputs = {name: call.arrays[name] for name in names if name in call.arrays}
    is_by_sequence = bool(inputs.keys() & {"batch_index", "query_offset", "key_offset"})
    bounds = {"lowest": options.lowest, "highest": options.highest}
    problem = CellProblem(
        run_time(queries),
        run_time(visibility.key_count(call.arrays)),
        query_offset=run_time(options.query_offset),
        mask_mod=device_function(options.mask_mod),
        **{name: run_time(bound) for name, bound in bounds.items() if bound is not None},
    )
    leading = [batch if is_by_sequence else 1, heads if "head" in used else 1]
    inputs = inputs or {"key_offset": jnp.zeros(1, jnp.int32)}  # XLA merges no call without any.
    return _cells(call.backend, leading, inputs, {}, problem)["cells"]


def _cells(
    backend: Backend, leading: list[int], inputs: Arrays, outputs: dict, problem: CellProblem
) -> Arrays:
    grid = (*leading, cdiv(problem.queries, CELL), cdiv(problem.keys, CELL))
    outputs = outputs | {"cells": jax.ShapeDtypeStruct(grid, jnp.int8)}
    config = configs.MASK_CELLS.config(backend)
    return launch(configs.MASK_CELLS, backend, config, grid, inputs, outputs, problem=problem)


def _by_kv_head(cells: jax.Array, key_heads: int) -> jax.Array:
    if cells.shape[1] in (1, key_heads):
        return cells
    return jnp.bitwise_or.reduce(cells.reshape(len(cells), key_heads, -1, *cells.shape[2:]), axis=2)
