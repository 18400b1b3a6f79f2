"""The softmax of a chunk's logits, by kernels. kernels/softmax.py explains it."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._gemm import choice
from jax_fused._gemm.launch import for_tiles, pad_rank
from jax_fused._gemm.problem import Problem, problem_for, size_of
from jax_fused._gemm.widening import with_wide_base
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.cross_entropy import configs, passes, reference
from jax_fused._ops.cross_entropy.options import LossOptions
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import TMA_MULTIPLE


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossProblem(Problem):
    soft_cap: float | None
    words: int


def forward(
    backend: Backend, options: LossOptions, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    saved = [name for name in options.saved if f"saved_{name}" in wanted]
    softmax, arrays = _prepared(backend, options, bool(saved), arrays)
    return passes.forward(softmax, options, saved, arrays)


def backward(
    backend: Backend, options: LossOptions, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    softmax, arrays = _prepared(backend, options, True, arrays)
    return passes.backward(softmax, options, wanted, arrays)


def _prepared(
    backend: Backend, options: LossOptions, has_gradients: bool, arrays: Arrays
) -> tuple[passes.Softmax, Arrays]:
    if "scales" in arrays:
        arrays = with_wide_base(backend, options, arrays)
    reason, dtype = None, arrays["x"].dtype
    if dtype == jnp.float32:
        reason = "it is in float32"
    elif any(size % TMA_MULTIPLE for size in arrays["w"].shape):
        reason = "its rows are not aligned"
    if not choice.runs_despite(backend, "logits", reason, "the loss's"):
        plain = reference.softmax_for(options, arrays)
        return dataclasses.replace(plain, interleaves=False), arrays
    function = functools.partial(_softmax, backend, options)
    return passes.Softmax(function, dtype.itemsize * has_gradients), arrays


def _softmax(backend: Backend, options: LossOptions, arrays: Arrays) -> Arrays:
    labels, words = arrays["labels"], arrays["w"].shape[not options.transposed]
    tiles, width = _tiles(backend, options, arrays, words)

    def shares(largest: jax.Array) -> jax.Array:
        return jnp.exp(tiles["maxima"] - largest)

    largest, sums = passes.over_shards(
        options, tiles["maxima"].max(0), lambda m: (tiles["sums"] * shares(m)).sum(0)
    )
    losses = passes.losses(labels, words, tiles["of_label"], largest, sums)
    if "factors" not in arrays:
        return {"losses": losses}
    d_label = jnp.expm1(-losses) * arrays["factors"]  # From the rounded exps, p - 1 would cancel.
    if options.soft_cap is not None:
        d_label *= 1 - jnp.square(tiles["of_label"] / options.soft_cap)
    inputs = {"exps": tiles["exps"], "labels": labels, "d_label": d_label}
    inputs["factors"] = shares(largest) * (arrays["factors"] / sums)
    config = configs.NORMALIZE.config(backend, width)
    grid = (cdiv(len(labels), config.block_m), cdiv(words, width))
    outputs = {"d_logits": like(tiles["exps"])}
    return {"losses": losses} | launch(configs.NORMALIZE, backend, config, grid, inputs, outputs)


def _tiles(
    backend: Backend, options: LossOptions, arrays: Arrays, words: int
) -> tuple[Arrays, int]:
    """The results of the GEMM, and the width of its tiles."""
    x, w = arrays["x"], arrays["w"]
    inputs = {name: arrays.get(name) for name in ("x", "w", "bias", "padding", "labels")}
    if "hidden" in arrays:
        b = pad_rank(arrays["b"].astype(x.dtype), 0)
        inputs |= {"hidden": pad_rank(arrays["hidden"], 1), "b": b.T if options.transposed else b}
    size = size_of(options, {"x": x, "w": w})
    kernel = configs.LOGITS_SM90 if configs.LOGITS_SM90.supports(backend, w) else configs.LOGITS
    config = kernel.config(backend, size)
    by_tile = float32(cdiv(words, config.block_n), len(x))
    outputs = {"maxima": by_tile, "sums": by_tile, "of_label": float32(len(x))}
    if "factors" in arrays:
        outputs["exps"] = jax.ShapeDtypeStruct((len(x), words), x.dtype)
    shared = for_tiles(problem_for(backend, options, x.dtype), size, config)
    cap = options.soft_cap and run_time(options.soft_cap)
    problem = LossProblem(**vars(shared), soft_cap=cap, words=words)
    grid = (config.tile_count(size),)
    return launch(kernel, backend, config, grid, inputs, outputs, problem=problem), config.block_n
