"""Launches the two kernels that do a whole adapted matmul for a few rows."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora import tiles as tables
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Size, base_inputs, for_rows, problem_for
from jax_fused._ops.lora.rule import EPILOGUE, NOISE
from jax_fused._runtime.settings import Backend

REGISTERS = 255  # To save some, the assembler would make one load wait for another.


def multiply_few(
    backend: Backend, options: Options, wanted: Collection[str], arrays: Arrays, size: Size
) -> Arrays:
    options = for_rows(options, arrays["x"])
    parts = _spans(backend, options, arrays, size)
    dtype, tiles = arrays["x"].dtype, tables.sum_tiles(size)
    inputs = base_inputs(arrays) | dict.fromkeys(("x", "w", "input_scales"))
    inputs |= {name: (arrays | parts).get(name) for name in ("base_parts", "hidden_parts", "b")}
    inputs |= {name: arrays.get(name) for name in EPILOGUE}
    inputs |= {name: arrays.get(name) if options.transposed else None for name in NOISE}
    widths = {"y": size.outputs, "hidden": size.rank, "total": size.outputs}
    return launch(
        "jax_fused._ops.lora.kernels.few_rows:lora_matmul_sum",
        backend,
        grid=(cdiv(size.outputs, tiles.columns), cdiv(size.rows, tiles.rows)),
        inputs=inputs,
        outputs={
            name: jax.ShapeDtypeStruct((size.rows, width), dtype) if name in wanted else None
            for name, width in widths.items()
        },
        constants={"problem": problem_for(backend, options, dtype), "tiles": tiles},
        warps=tiles.warps,
        registers=REGISTERS,
    )


def _spans(backend: Backend, options: Options, arrays: Arrays, size: Size) -> Arrays:
    x, is_rounded = arrays["x"], "x_int8" in arrays
    tiles = tables.span_tiles(backend.target, size, options)
    spans = cdiv(size.inputs, tiles.span)
    column_tiles = cdiv(size.outputs, tiles.columns) + cdiv(size.rank, tiles.rank)
    inputs = base_inputs(arrays) | {"unrounded": x if is_rounded else None}
    inputs |= {name: arrays.get(name) for name in ("a", "b", *EPILOGUE)}
    inputs |= {name: None if options.transposed else arrays.get(name) for name in NOISE}
    sums = jnp.int32 if is_rounded else jnp.float32
    return launch(
        "jax_fused._ops.lora.kernels.few_rows:lora_matmul_spans",
        backend,
        grid=(spans, column_tiles, cdiv(size.rows, tiles.rows)),
        inputs=inputs,
        outputs={
            "base_parts": jax.ShapeDtypeStruct((spans, size.rows, size.outputs), sums),
            "hidden_parts": float32(spans, size.rows, size.rank) if size.rank else None,
        },
        constants={"problem": problem_for(backend, options, x.dtype), "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
        registers=REGISTERS,
    )
