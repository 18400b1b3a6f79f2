"""Stacks PEFT folders and checks them against a Llama model, and makes random ones."""

import pathlib
from collections.abc import Sequence

import numpy as np

import jax_fused
import llama
from jax_fused.peft import LoRAStack


def load_stacks(folders: Sequence[pathlib.Path], weights: dict) -> dict[str, LoRAStack]:
    """By projection. An adapter's id is its place in `folders`."""
    layers, dtype = weights["layers"], weights["embedding"].dtype
    count = len(layers["input_layernorm.weight"])
    stacks = jax_fused.peft.stack(folders, layers={"model.layers": count}, dtype=dtype)
    stacks = {module.removeprefix("model.layers.*."): x for module, x in stacks.items()}
    for name, stack in stacks.items():
        if name not in llama.PROJECTIONS:
            raise ValueError(f"a folder adapts {name}, which is no projection of this model.")
        own, expected = (stack.a.shape[2], stack.b.shape[3]), layers[f"{name}.weight"].shape[1:]
        if own != expected:
            raise ValueError(f"a folder has a {name} of {own}, but the model's is {expected}.")
    return stacks


def write_random(folder: pathlib.Path, weights: dict, rank: int) -> pathlib.Path:
    """An adapter that is just large enough to change what a trained model writes."""
    generator = np.random.default_rng(rank)
    adapters = {
        name: (a, generator.normal(0, 0.1 * rank**-0.5, b.shape).astype(np.float32))
        for name, (a, b) in llama.initial_adapters(weights, rank, seed=rank).items()
    }
    jax_fused.peft.save(folder, llama.peft_layers(adapters, scale=1.0))
    return folder
