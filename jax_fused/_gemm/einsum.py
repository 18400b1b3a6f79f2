"""A plain-JAX product that is right on every platform. Only on a CPU are its operands widened."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._gemm.options import Options


def product(
    options: Options, dtype: Any, spec: str, *operands: jax.Array, result: Any = None
) -> jax.Array:
    """An einsum of operands that are rounded to `dtype`, which is also the default `result`."""
    result = dtype if result is None else result
    einsum = functools.partial(jnp.einsum, spec, precision=options.precision)
    plain = functools.partial(einsum, preferred_element_type=result)
    rounded = [operand.astype(dtype) for operand in operands]
    if dtype != jnp.bfloat16:
        return plain(*rounded)

    def widened(*rounded: jax.Array) -> jax.Array:
        """XLA's CPU backend sums some bfloat16 products in 16 bits, and cannot run others."""
        return einsum(*(operand.astype(jnp.float32) for operand in rounded)).astype(result)

    either = functools.partial(jax.lax.platform_dependent, cpu=widened, default=plain)
    return jax.checkpoint(either, prevent_cse=False)(*rounded)  # Or both ways' residuals are kept.


def before_bias(total: jax.Array) -> jax.Array:
    """Keeps XLA from making a bias cuBLASLt's epilogue, which it does wrongly.

    Under a vmap it may read past the bias's end, and a later factor may leave the bias out.
    """
    return jax.lax.optimization_barrier(total)
