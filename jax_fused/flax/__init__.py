"""Drop-ins for Flax. The NNX modules need `jax_fused[flax]`, and import it when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_fused.flax._attention import attention_fn, make_attention_fn

if TYPE_CHECKING:
    from jax_fused.flax._add_adapters import add_adapters
    from jax_fused.flax._delta import GatedDeltaNet, KimiDeltaAttention
    from jax_fused.flax._experts import Experts, MoE
    from jax_fused.flax._linear import AdaptedLinear
    from jax_fused.flax._mamba import Mamba, Mamba2

__all__ = [
    "AdaptedLinear",
    "Experts",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "Mamba",
    "Mamba2",
    "MoE",
    "add_adapters",
    "attention_fn",
    "make_attention_fn",
]

_WITH_NNX = {
    "AdaptedLinear": "_linear",
    "add_adapters": "_add_adapters",
    "Experts": "_experts",
    "MoE": "_experts",
    "GatedDeltaNet": "_delta",
    "KimiDeltaAttention": "_delta",
    "Mamba": "_mamba",
    "Mamba2": "_mamba",
}


def __getattr__(name: str) -> Any:
    if name not in _WITH_NNX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        raise ImportError(
            f"{__name__}.{name} needs Flax's NNX, and a JAX release that it supports. Install both "
            f"with the extra jax_fused[flax]. Importing NNX failed with: {error}"
        ) from error
    return getattr(importlib.import_module(f"{__name__}.{_WITH_NNX[name]}"), name)
