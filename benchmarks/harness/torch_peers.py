"""Lets a peer in PyTorch take turns with JAX's programs."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax


@dataclasses.dataclass
class TorchResults:
    tensors: Any
    block_until_ready: Callable[[], None]  # `jax.block_until_ready` calls it.


def torch_on_gpu() -> Any:
    """The module, if it is installed and both it and JAX have the GPU."""
    if importlib.util.find_spec("torch") is None or jax.default_backend() != "gpu":
        return None
    torch = importlib.import_module("torch")
    return torch if torch.cuda.is_available() else None


def flash_attention_3() -> tuple[Any, Any] | None:
    """PyTorch, and the interface of fa3-fwd, the build on PyPI. It has no backward pass."""
    if importlib.util.find_spec("fa3_fwd_interface") is None or not (torch := torch_on_gpu()):
        return None
    return torch, importlib.import_module("fa3_fwd_interface")
