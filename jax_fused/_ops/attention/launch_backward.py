"""Plans and launches attention's backward kernels for one shard. op.py has the shapes.

Each recomputes the weights, and from them `d_logits = weights * (d_weights - row_offset)`.
"""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.view import Grid
from jax_fused._kernel.arguments import Box, cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import delta, hopper_tiles, reference, segments, visibility
from jax_fused._ops.attention.hopper_tiles import GROUP_ROWS
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import KERNELS, Call
from jax_fused._ops.attention.tiles import portable_tiles
from jax_fused._runtime.settings import Backend

_ENOUGH_PROGRAMS = 512  # A few for each processor of the largest GPUs.
_LARGE_EXPONENT = 512  # Below it, float32 holds an exponent far better than 16 bits hold a weight.
_TMA_FLOATS = 4  # A descriptor's strides are multiples of 16 bytes.


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    unit = options.unit(reference.is_biased(arrays))
    gradients = reference.row_gradients(unit, arrays, wanted)
    others = [name for name in wanted if name not in gradients]
    if delta.is_measured(call := Call.of(backend, options, arrays), others):
        if call.is_full_float32 and "d_query" in others and "d_alibi_slopes" not in others:
            found_sums, gradients["d_query"] = _sums_with_query(backend, options, arrays)
            others.remove("d_query")
        else:
            found_sums = d_logit_sums(backend, options, **arrays)
        arrays = delta.corrected(unit, delta.as_multiplied(call, arrays), found_sums)
    return gradients | from_scores(backend, options, others, **arrays)


def _sums_with_query(backend: Backend, options: Options, arrays: Arrays) -> tuple:
    """Without the matrix units, dq's own pass can measure and correct at almost no cost."""
    call = _with_rows(backend, options, arrays, merges=False)
    right_sums = jax.lax.collapse(reference.d_logit_sums(call.unit, arrays)[1], 1, 3)
    results = _query(call, ["d_logit_sums", "d_query"], right_sums)
    found_sums = results["d_logit_sums"].reshape(arrays["row_sum"].shape)
    return found_sums, results["d_query"].reshape(arrays["query"].shape)


def d_logit_sums(backend: Backend, options: Options, **arrays: jax.Array) -> jax.Array:
    """Of each row, over these keys."""
    call = _with_rows(backend, options, arrays, merges=False)
    return _query(call, ["d_logit_sums"])["d_logit_sums"].reshape(arrays["row_sum"].shape)


def from_scores(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    """The gradients that kernels compute. `arrays` may have only some of the rows' keys."""
    call = Call.of(backend, options, arrays)
    tiles = hopper_tiles.backward_tiles(call) if call.fits_hopper else None
    call = _with_rows(backend, options, arrays, merges=bool(tiles))
    gradients: Arrays = {}
    if "d_key" in wanted or "d_value" in wanted:
        has_own_pass = options.deterministic_backward or "d_alibi_slopes" in wanted
        sums_query = "d_query" in wanted and not has_own_pass
        gradients |= _hopper(call, tiles, sums_query) if tiles else _key_value(call, wanted)
    if "d_query" not in gradients and ("d_query" in wanted or "d_alibi_slopes" in wanted):
        gradients |= _query(call, wanted)
    if "d_bias" in wanted:
        gradients["d_bias"] = _bias(call)
    inputs = {name: arrays[name.removeprefix("d_")] for name in wanted}
    return {name: gradients[name].reshape(x.shape).astype(x.dtype) for name, x in inputs.items()}


def _with_rows(backend: Backend, options: Options, arrays: Arrays, merges: bool) -> Call:
    if visibility.is_decoding(arrays):
        arrays = visibility.zeroed_where_unseen(options, arrays)
    call = Call.of(backend, options, arrays)
    row_offset = reference.row_offset(delta.as_multiplied(call, arrays))
    return dataclasses.replace(call, arrays=call.arrays | _rows(call, row_offset, merges))


def _rows(call: Call, row_offset: jax.Array, merges: bool) -> Arrays:
    """`rows` [B, N, 3, T], padded: each query's maximum, the log2 of its sum, and its offset.

    With `merges`, the second takes in the first unless that is large, which saves reading it.
    """
    row_max = jnp.where(call.arrays["row_sum"] == 0, 0, call.arrays["row_max"])
    log2_sum = jnp.log2(reference.nonzero(call.arrays["row_sum"]))
    if merges and "query_ids" in call.arrays:
        # A hidden weight must be 0 even in a row that overflowed, whose other weights become inf.
        is_finite = jnp.isfinite(row_max) & jnp.isfinite(log2_sum)
        row_max, log2_sum = jnp.where(is_finite, row_max, 0), jnp.where(is_finite, log2_sum, -1e38)
    if merges:
        exponent = row_max * (call.unit / math.log(2))
        is_small = jnp.abs(exponent) < _LARGE_EXPONENT
        row_max = jnp.where(is_small, 0, row_max)
        log2_sum += jnp.where(is_small, exponent, 0)
    rows = jax.lax.collapse(jnp.stack([row_max, log2_sum, row_offset], -2), 1, 3)
    return {
        "rows": jnp.pad(rows, [(0, 0)] * 3 + [(0, -rows.shape[-1] % _TMA_FLOATS)]),
        "has_maximum": jax.lax.collapse((row_max != 0).any(-1), 1, 3),
    }


def _inputs(call: Call, shared: dict) -> dict:
    return shared | {name: call.arrays[name] for name in ("d_out", "rows")}


def _query(call: Call, wanted: Collection[str], right_sums: jax.Array | None = None) -> Arrays:
    batch, queries, heads, _ = call.arrays["query"].shape
    tiles = portable_tiles("backward_query", call)
    inputs, problem = call.arguments(tiles.queries, whole_tiles=True)
    by_row, for_slopes = float32(batch, heads, queries), "d_alibi_slopes" in wanted
    outputs = {
        "d_query": like(inputs["query"]) if "d_query" in wanted else None,
        "d_slopes": by_row if for_slopes else None,
        "d_logit_sums": by_row if "d_logit_sums" in wanted else None,
    }
    results = launch(
        f"{KERNELS}.backward:attention_backward_query",
        call.backend,
        grid=(batch, heads, cdiv(queries, tiles.queries)),
        inputs=_inputs(call, inputs) | {"right_sums": right_sums},
        outputs=outputs,
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )
    return results | ({"d_alibi_slopes": results["d_slopes"].sum((0, 2))} if for_slopes else {})


def _key_value(call: Call, wanted: Collection[str]) -> Arrays:
    batch, keys, key_heads, _ = call.arrays["key"].shape
    tiles = portable_tiles("backward_key_value", call)
    inputs, problem = call.arguments(tiles.keys, rows_are_keys=True, whole_tiles=True)
    types = {f"d_{name}": like(inputs[name]) for name in ("key", "value")}
    names = [name for name in types if name in wanted]
    gradients: Arrays = {}
    for together in [names] if tiles.holds_both else [[name] for name in names]:
        gradients |= launch(
            f"{KERNELS}.backward:attention_backward_key_value",
            call.backend,
            grid=(batch, key_heads, cdiv(keys, tiles.keys)),
            inputs=_inputs(call, inputs),
            outputs={name: x if name in together else None for name, x in types.items()},
            constants={"problem": problem, "tiles": tiles},
            warps=tiles.warps,
            stages=tiles.stages,
        )
    return gradients


def _parts(size: int, programs: int) -> int:
    """Into how many equal parts to cut a sum of `size` terms, so that there are enough programs."""
    most = min(size, cdiv(_ENOUGH_PROGRAMS, programs))
    return next(count for count in range(most, 0, -1) if size % count == 0)


def _bias(call: Call) -> jax.Array:
    """A program sums over most of what the bias is broadcast along, and XLA over the rest."""
    bias, (batch, queries, heads, _) = call.arrays["bias"], call.arrays["query"].shape
    keys = call.arrays["key"].shape[1]
    tiles = portable_tiles("backward_bias", call)
    inputs, problem = call.arguments(tiles.queries)
    shape = [*bias.shape[:2], queries if bias.shape[3] == 1 else bias.shape[2], bias.shape[3]]
    blocks = [cdiv(shape[2], tiles.queries), cdiv(shape[3], tiles.keys)]
    for axis, size in enumerate((batch, heads)):
        if shape[axis] == 1:
            shape[axis] = _parts(size, math.prod(shape[:2] + blocks))
    grid = (*shape[:2], *blocks)
    whole = batch, heads, cdiv(queries, tiles.queries), cdiv(keys, tiles.keys)
    steps = tuple(size // own for size, own in zip(whole, grid, strict=True))
    summed = tuple(axis for axis in range(4) if shape[axis] != bias.shape[axis])
    parts = launch(
        f"{KERNELS}.backward_bias:attention_backward_bias",
        call.backend,
        grid=grid,
        inputs=_inputs(call, inputs),
        outputs={"d_bias": jax.ShapeDtypeStruct(shape, jnp.float32 if summed else bias.dtype)},
        constants={"steps": Grid(steps, math.prod(steps)), "problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )["d_bias"]
    return parts.sum(summed) if summed else parts


def _hopper(call: Call, tiles: hopper_tiles.Tiles, sums_query: bool) -> Arrays:
    """Few keys would leave processors idle, so a group of heads may be cut into teams."""
    batch, keys, key_heads, head_size = call.arrays["key"].shape
    inputs, problem = call.arguments(GROUP_ROWS, rows_are_keys=True)
    blocks = cdiv(keys, tiles.groups * GROUP_ROWS)
    teams = key_heads * _parts(problem.group, batch * key_heads * blocks)
    grid = (1, batch * teams, blocks)
    parts = {
        name: jax.ShapeDtypeStruct((batch, keys, teams, size), call.dtype)
        for name, size in zip(("d_key", "d_value"), call.head_sizes, strict=True)
    }
    leading = call.arrays["query"].shape[:3]
    sums = jax.ShapeDtypeStruct((*leading, cdiv(head_size, 32) * 32), jnp.float32)
    inputs = _inputs(call, inputs) | {"has_maximum": call.arrays["has_maximum"], "order": None}
    if inputs["spans"] is not None and hopper_tiles.sorts_packed_blocks(grid):
        band = visibility.band_of(call.options, call.arrays).mirrored()
        inputs["order"] = segments.slowest_first(inputs["spans"], band, GROUP_ROWS, tiles.groups)
    results = launch(
        f"{KERNELS}.hopper_backward:attention_backward_hopper",
        call.backend,
        grid=grid,
        inputs=inputs,
        outputs={
            **parts,
            "d_query": sums if sums_query else None,
            "counter": hopper_tiles.counter(grid),
        },
        constants={
            "run": hopper_tiles.backward_run(call, blocks),
            "problem": problem,
            "tiles": tiles,
        },
        warps=4,
        boxes={
            **dict.fromkeys(["query", "d_out"], Box(tiles.columns, tiles.head, row_axis=1)),
            **dict.fromkeys(["key", "value", *parts], Box(GROUP_ROWS, tiles.head, row_axis=1)),
            "rows": Box(4, tiles.columns),
            "d_query": Box(64, 64, row_axis=1),
        },
        persistent=True,
        zeroed=["d_query", "counter"],
        zeroed_after="rows",
    )
    shape = (batch, keys, key_heads, teams // key_heads, -1)
    gradients = {name: results[name].reshape(shape).sum(3) for name in parts}
    if sums_query:  # The kernel's `_in_thread_order` is its own inverse.
        total = results["d_query"].reshape(*leading, -1, 4, 4, 2).swapaxes(-2, -3)
        gradients["d_query"] = total.reshape(sums.shape)[..., :head_size] * call.options.scale
    return gradients
