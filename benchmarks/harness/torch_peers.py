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
