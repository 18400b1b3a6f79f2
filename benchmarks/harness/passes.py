"""The two passes that a benchmark runs, and the reference that it checks them against."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from harness.case import Arrays

# XLA's options for a reference, which should compile quickly.
UNTIMED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def forward(function: Callable, arrays: Arrays) -> jax.Array:
    return function(**arrays)


def both(trained: Sequence[str], function: Callable, arrays: Arrays, d_out: jax.Array) -> Any:
    out, pull_back = jax.vjp(lambda x: function(**arrays | x), {n: arrays[n] for n in trained})
    return out, pull_back(d_out)


def widened(inputs: Any) -> Any:
    narrow = jnp.bfloat16, jnp.float16
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype in narrow else x, inputs)


def compiled(run: Callable, function: Callable, *inputs: Any) -> jax.stages.Compiled:
    """`run` is a pass, such as `forward`."""
    return jax.jit(functools.partial(run, function)).lower(*inputs).compile()


def compiled_reference(case: Any, run: Callable, *inputs: Any) -> Callable:
    """Of `case.reference`. It takes the `widened` inputs."""
    with jax.default_matmul_precision("highest"):
        wide = jax.eval_shape(widened, inputs)
        reference = jax.jit(functools.partial(run, case.reference)).lower(*wide)
    return reference.compile(UNTIMED)
