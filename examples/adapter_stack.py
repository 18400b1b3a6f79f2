"""Stacks PEFT folders for a Llama model into the arrays that `multi_lora_matmul` takes."""

import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
import llama


class Stack(NamedTuple):
    """One projection's adapters. Lower ranks, and layers that an adapter leaves out, are zeros."""

    a: jax.Array  # [layers, adapters, inputs, rank]
    b: jax.Array  # [layers, adapters, rank, outputs]
    scale: jax.Array  # [layers, adapters]


def load_stacks(folders: Sequence[pathlib.Path], weights: dict) -> dict[str, Stack]:
    """For each projection that any folder adapts. An adapter's id is its place in `folders`."""
    found: dict[str, dict] = {}
    for adapter, folder in enumerate(folders):
        for (name, layer), lora in _checked_layers(folder, weights).items():
            found.setdefault(name, {})[layer, adapter] = lora

    def stack(name: str, loras: dict) -> Stack:
        w = weights["layers"][f"{name}.weight"]
        (layers, inputs, outputs), rank = w.shape, max(len(x.b) for x in loras.values())
        a = np.zeros((layers, len(folders), inputs, rank), w.dtype)
        b = np.zeros((layers, len(folders), rank, outputs), w.dtype)
        scale = np.zeros((layers, len(folders)), np.float32)
        for at, lora in loras.items():
            own = slice(len(lora.b))
            a[at][:, own], b[at][own], scale[at] = lora.a, lora.b, lora.scale
        return Stack(*map(jnp.asarray, (a, b, scale)))

    return {name: stack(name, loras) for name, loras in found.items()}


def _checked_layers(folder: pathlib.Path, weights: dict) -> dict[tuple, jax_fused.peft.LoRA]:
    shapes = {name: weights["layers"][f"{name}.weight"].shape for name in llama.PROJECTIONS}
    places = {
        f"model.layers.{layer}.{name}": (name, layer)
        for name, shape in shapes.items()
        for layer in range(shape[0])
    }
    layers = jax_fused.peft.load(folder).layers
    for module, lora in layers.items():
        if not isinstance(lora, jax_fused.peft.LoRA):
            raise ValueError(f"{folder} holds a {type(lora).__name__} adapter. It must be LoRA.")
        if module not in places:
            raise ValueError(f"{folder} adapts {module}, which is no projection of this model.")
        own, expected = (len(lora.a), lora.b.shape[1]), shapes[places[module][0]][1:]
        if own != expected:
            raise ValueError(f"{folder} has a {module} of {own}, but the model's is {expected}.")
    return {places[module]: lora for module, lora in layers.items()}


def write_random(folder: pathlib.Path, weights: dict, rank: int) -> pathlib.Path:
    """An adapter that is just large enough to change what a trained model writes."""
    generator = np.random.default_rng(rank)
    adapters = {
        name: (a, generator.normal(0, 0.1 * rank**-0.5, b.shape).astype(np.float32))
        for name, (a, b) in llama.initial_adapters(weights, rank, seed=rank).items()
    }
    jax_fused.peft.save(folder, llama.peft_layers(adapters, scale=1.0))
    return folder
