"""Reads and writes the adapter folders of Hugging Face's PEFT. It needs `jax_fused[peft]`."""

from jax_fused.peft._adapter import Adapter, load, save
from jax_fused.peft._layers import DoRA, ExpertLoRA, LoHa, LoKr, LoRA
from jax_fused.peft._stack import LoRAStack, stack

__all__ = [
    "Adapter",
    "DoRA",
    "ExpertLoRA",
    "LoHa",
    "LoKr",
    "LoRA",
    "LoRAStack",
    "load",
    "save",
    "stack",
]
