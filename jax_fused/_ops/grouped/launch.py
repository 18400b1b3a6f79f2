"""Both passes of the grouped matmul, by kernels, for one shard. op.py has the shapes."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._gemm.options import Options
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped.groups import WEIGHTS, of_rows, only_on_first
from jax_fused._ops.grouped.launch_gemm import input_gradients, matmul
from jax_fused._ops.grouped.launch_weight_gradient import weight_gradients
from jax_fused._ops.grouped.problem import Shard
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    weights = only_on_first(arrays["input_numbers"], arrays, "bias")
    return matmul(Shard(backend, options, of_rows(arrays)), arrays["x"], weights)


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    shard, d_y = Shard(backend, options, of_rows(arrays)), arrays["d_y"]
    sides = arrays | {"ones": jnp.ones_like(d_y, shape=(len(d_y), 1))}
    for name in ("hidden", "ones"):  # Each shard of the inputs has the whole of these.
        sides = only_on_first(arrays["input_numbers"], sides, name)
    if "d_x" in wanted or "d_a" in wanted:
        sides |= input_gradients(shard, d_y, arrays, "d_x" in wanted)
    trained = {name: arrays[name] for name in WEIGHTS if f"d_{name}" in wanted}
    return sides | {f"d_{k}": x for k, x in weight_gradients(shard, trained, sides).items()}
