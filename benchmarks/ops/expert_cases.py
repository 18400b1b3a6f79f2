"""The grouped matmul and the layer of experts, at Qwen3-30B-A3B's sizes, and their peers."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.case import Arrays, Case, normal
from harness.torch_peers import TorchResults, torch_on_gpu


@dataclasses.dataclass(frozen=True)
class Sizes:
    experts: int = 128
    width: int = 2048
    hidden: int = 768
    choices: int = 8


def _weights(seed: int, sizes: Sizes, inputs: int, outputs: int, rank: int) -> tuple:
    w = normal(seed, sizes.experts, inputs, outputs, scale=inputs**-0.5)
    a = normal(seed + 1, sizes.experts, inputs, rank, scale=inputs**-0.5)
    return w, a, normal(seed + 2, sizes.experts, rank, outputs, scale=0.1)


def _case(name: str, shape: str, make_inputs: Callable, ours: Callable, trained: tuple) -> Case:
    reference = functools.partial(ours, implementation="xla")
    return Case(name, shape, make_inputs, reference, ours, "XLA", reference, trained)


def grouped_case(sizes: Sizes, rows: int, is_even: bool = False, rank: int = 0) -> Case:
    """Uneven sizes are from Dirichlet(4), in multiples of 16. An adapter's base is frozen."""

    def make_inputs() -> Arrays:
        shares = np.random.default_rng(0).dirichlet([1e9 if is_even else 4] * sizes.experts)
        counts = 16 * np.diff(np.round(np.cumsum(shares) * (rows // 16)), prepend=0)
        w, a, b = _weights(1, sizes, sizes.width, 2 * sizes.hidden, rank)
        arrays = {"x": normal(0, rows, sizes.width), "w": w, "group_sizes": jnp.int32(counts)}
        return arrays | ({"a": a, "b": b} if rank else {})

    name = f"{'even' if is_even else 'uneven'} groups" + f", rank {rank}" * bool(rank)
    trained = ("x", "a", "b") if rank else ("x", "w")
    return _case(name, f"M {rows}", make_inputs, jax_fused.grouped_matmul, trained)


def layer_case(sizes: Sizes, tokens: int, rank: int = 0) -> Case:
    """The router's logits are random."""

    def make_inputs() -> Arrays:
        logits, ids = jax.lax.top_k(normal(7, tokens, sizes.experts, dtype="f"), sizes.choices)
        arrays: dict[str, Any] = {"x": normal(0, tokens, sizes.width), "expert_ids": ids}
        arrays["expert_weights"] = jax.nn.softmax(logits)
        for seed, name, *shape in (
            (1, "gate_up", sizes.width, 2 * sizes.hidden),
            (4, "down", sizes.hidden, sizes.width),
        ):
            arrays[name], *adapter = _weights(seed, sizes, *shape, rank)
            arrays |= {f"{name}_adapter": adapter} if rank else {}
        return arrays

    weights = tuple(name + "_adapter" * bool(rank) for name in ("gate_up", "down"))
    name, trained = "layer" + f", rank {rank}" * bool(rank), ("x", "expert_weights", *weights)
    return _case(name, f"{tokens} tokens", make_inputs, jax_fused.moe_mlp, trained)


def jla_matmul() -> Callable | None:
    """That of jax-linear-attention, if it is installed."""
    if importlib.util.find_spec("jla") is None:
        return None
    ragged_dot = importlib.import_module("jla.ops.mosaic_gpu.ragged_dot").ragged_dot
    return lambda x, w, group_sizes: ragged_dot(x, w, group_sizes)  # Its names differ.


def torch_pass(arrays: Arrays, d_out: jax.Array | None = None) -> Callable | None:
    """A call of `torch._grouped_mm` on these arrays, if PyTorch is installed and has the GPU."""
    if not (torch := torch_on_gpu()):
        return None
    x, w = (torch.from_dlpack(arrays[name]).requires_grad_(d_out is not None) for name in "xw")
    stops = torch.from_dlpack(jnp.cumsum(arrays["group_sizes"]))
    cotangent = None if d_out is None else torch.from_dlpack(d_out)

    def run() -> TorchResults:
        y = torch._grouped_mm(x, w, stops)
        gradients = () if cotangent is None else torch.autograd.grad(y, (x, w), cotangent)
        return TorchResults((y.detach(), *gradients), torch.cuda.synchronize)

    return run
