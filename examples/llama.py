"""The Llama architecture on jax_fused's attention, with a LoRA adapter on every projection.

Weights keep their `transformers` names. Those of the layers are stacked along a first axis, and
projections are [inputs, outputs], plain or quantised.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused

PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


@dataclasses.dataclass(frozen=True)
class Llama:
    rope_frequencies: tuple[float, ...]  # One for each pair of a head's features.
    norm_epsilon: float
    lora_scale: float = 2.0
    implementation: str | None = None
    int8_activations: bool = False

    def __call__(self, adapters: dict, weights: dict, tokens: jax.Array) -> jax.Array:
        """tokens [batch, time] to float32 logits [batch, time, vocabulary]."""
        return self.logits(weights, self.through_layers(adapters, weights, tokens))

    def loss(self, adapters: dict, weights: dict, batch: jax.Array) -> jax.Array:
        """Of predicting each next token, in nats. It never holds all the logits."""
        stream = self.through_layers(adapters, weights, batch[:, :-1])
        return jax_fused.linear_cross_entropy(
            self.norm(stream, weights["norm"]),
            weights.get("head", weights["embedding"]),
            batch[:, 1:],
            transposed=True,
            reduction="mean",
            implementation=self.implementation,
        )

    def through_layers(self, adapters: dict, weights: dict, tokens: jax.Array) -> jax.Array:
        def through_layer(stream: jax.Array, own: tuple[dict, dict]) -> tuple[jax.Array, None]:
            return self.layer(stream, own[0], functools.partial(self.project, *own)), None

        stream = weights["embedding"][tokens]
        return jax.lax.scan(through_layer, stream, (weights["layers"], adapters))[0]

    def logits(self, weights: dict, stream: jax.Array) -> jax.Array:
        head = weights.get("head", weights["embedding"])
        stream = self.norm(stream, weights["norm"])
        return jnp.einsum("btd,vd->btv", stream, head, preferred_element_type=jnp.float32)

    def project(self, weights: dict, adapters: dict, name: str, x: jax.Array) -> jax.Array:
        return jax_fused.lora_matmul(
            x,
            weights[f"{name}.weight"],
            *adapters.get(name, (None, None)),
            scale=self.lora_scale,
            bias=weights.get(f"{name}.bias"),
            int8_activations=self.int8_activations,
            implementation=self.implementation,
        )

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        query, key = (self.rotate(x, jnp.arange(x.shape[1])) for x in (query, key))
        return jax_fused.dot_product_attention(
            query, key, value, is_causal=True, implementation=self.implementation
        )

    def layer(
        self, stream: jax.Array, weights: dict, project: Callable, attend: Callable | None = None
    ) -> jax.Array:
        x = self.norm(stream, weights["input_layernorm.weight"])
        heads = (*x.shape[:2], -1, 2 * len(self.rope_frequencies))
        query, key, value = (project(f"self_attn.{name}_proj", x).reshape(heads) for name in "qkv")
        attended = (attend or self.attend)(query, key, value)
        stream += project("self_attn.o_proj", jax.lax.collapse(attended, 2))

        x = self.norm(stream, weights["post_attention_layernorm.weight"])
        gated = jax.nn.silu(project("mlp.gate_proj", x)) * project("mlp.up_proj", x)
        return stream + project("mlp.down_proj", gated)

    def norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.norm_epsilon)
        return wide.astype(x.dtype) * weight

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[..., None, None] * jnp.array(self.rope_frequencies)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def quantized(
    weights: dict, dtype: str, group_size: int | None = None, largest: dict | None = None
) -> dict:
    """With the `largest` size of each projection's inputs, it applies SmoothQuant."""
    if any(isinstance(x, jax_fused.QuantizedWeight) for x in weights["layers"].values()):
        raise ValueError("the checkpoint is quantised already.")
    projections = {
        f"{name}.weight": jax_fused.quantize(
            weights["layers"][f"{name}.weight"],
            dtype,
            group_size,
            activation_max=largest and largest[name],
        )
        for name in PROJECTIONS
    }
    return weights | {"layers": weights["layers"] | projections}


def peft_layers(adapters: dict, scale: float) -> dict[str, jax_fused.peft.LoRA]:
    """The adapters under the names of the modules in `transformers`."""
    return {
        f"model.layers.{layer}.{name}": jax_fused.peft.LoRA(a, b, scale)
        for name, stacks in jax.device_get(adapters).items()
        for layer, (a, b) in enumerate(zip(*stacks, strict=True))
    }


def initial_adapters(weights: dict, rank: int, seed: int = 0) -> dict:
    """Float32 (a, b) for each projection. b is 0, so the model starts unchanged."""
    generator, adapters = np.random.default_rng(seed), {}
    for name in PROJECTIONS:
        layers, inputs, outputs = weights["layers"][f"{name}.weight"].shape
        a = generator.uniform(-1, 1, (layers, inputs, rank)) * inputs**-0.5
        adapters[name] = jnp.asarray(a, jnp.float32), jnp.zeros((layers, rank, outputs))
    return adapters
