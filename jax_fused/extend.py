"""Your own Triton kernels in JAX: as one launch, or as an op with gradients and sharding."""

from jax_fused._extend.api import triton_call
from jax_fused._extend.definition import define_op

__all__ = ["define_op", "triton_call"]
