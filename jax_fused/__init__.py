"""Fused attention, LoRA matmul and selective scan for JAX, as Triton kernels."""

from jax_fused._abi.export import export
from jax_fused._abi.handler import register
from jax_fused._abi.settings import check_bounds, compile_for, use_launcher
from jax_fused._abi.tracing import trace_programs
from jax_fused._attention.api import dot_product_attention
from jax_fused._lora.api import lora_matmul
from jax_fused._scan.api import selective_scan

__all__ = [
    "check_bounds",
    "compile_for",
    "dot_product_attention",
    "export",
    "lora_matmul",
    "register",
    "selective_scan",
    "trace_programs",
    "use_launcher",
]
