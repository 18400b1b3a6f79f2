"""Launches the two kernels that do a whole matmul with a LoRA for each of a few tokens."""

import dataclasses
from collections.abc import Collection

import jax

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.lora.launch_few_rows import REGISTERS
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Size, base_inputs, for_rows, problem_for
from jax_fused._ops.multi_lora import tiles as tables
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.multi_lora.kernels.few_tokens"


def multiply_few(
    backend: Backend, options: Options, wanted: Collection[str], arrays: Arrays, size: Size
) -> Arrays:
    options, dtype = for_rows(options, arrays["x"]), arrays["x"].dtype
    tiles = tables.token_sum_tiles(size)
    inputs = base_inputs(arrays) | dict.fromkeys(("x", "w", "input_scales"))
    inputs |= {name: arrays.get(name) for name in ("adapter_ids", "b", "adapter_scales", "bias")}
    return launch(
        f"{_KERNELS}:multi_lora_sum",
        backend,
        grid=(cdiv(size.outputs, tiles.columns), size.rows),
        inputs=inputs | _spans(backend, dataclasses.replace(options, scale=1.0), arrays, size),
        outputs={
            "y": jax.ShapeDtypeStruct((size.rows, size.outputs), dtype),
            "hidden": float32(size.rows, size.rank) if "hidden" in wanted else None,
        },
        constants={"problem": problem_for(backend, options, dtype), "tiles": tiles},
        warps=tiles.warps,
        registers=REGISTERS,
    )


def _spans(backend: Backend, options: Options, arrays: Arrays, size: Size) -> Arrays:
    tiles = tables.token_span_tiles(backend.target, size, options)
    spans = cdiv(size.inputs, tiles.span)
    base_tiles = cdiv(size.rows, tiles.rows) * cdiv(size.outputs, tiles.columns)
    return launch(
        f"{_KERNELS}:multi_lora_spans",
        backend,
        grid=(base_tiles + size.rows * cdiv(size.rank, tiles.rank), spans),
        inputs=base_inputs(arrays) | {name: arrays[name] for name in ("adapter_ids", "a")},
        outputs={
            "base_parts": float32(spans, size.rows, size.outputs),
            "hidden_parts": float32(spans, size.rows, size.rank),
        },
        constants={
            "problem": problem_for(backend, options, arrays["x"].dtype),
            "tiles": tiles,
            "token_depth": tables.token_depth(tiles),
        },
        warps=tiles.warps,
        stages=tiles.stages,
        registers=REGISTERS,
    )
