"""The accuracy contract on a trained model's activations. `make test-llama` runs this."""

import functools

import jax
import jax.numpy as jnp
import pytest

import llama_checkpoint
import oracles
from accuracy import assert_accurate
from jax_fused import dot_product_attention

pytestmark = pytest.mark.checkpoint

TEXT = (
    "The river rose for three days after the storm. By Tuesday the lower road was closed, and the "
    "baker carried her flour upstairs, sack by sack. Nobody in the town remembered water so high, "
    "though the mark on the mill wall said that it had been higher in 1921. When it fell at last, "
    "it left a line of grey mud on every door, and a rowing boat in the school yard."
)


def attention_inputs_of_smollm2():
    """The heads of all layers, side by side."""
    folder = llama_checkpoint.find_folder("HuggingFaceTB/SmolLM2-135M")
    model, weights = llama_checkpoint.load_model(folder, "bfloat16")
    tokens = jnp.array([llama_checkpoint.load_tokenizer(folder).encode(TEXT).ids])

    def through_layer(stream, own):
        seen = {}

        def attend(query, key, value):
            query, key = (model.rotate(x, jnp.arange(x.shape[1])) for x in (query, key))
            seen.update(query=query, key=key, value=value)
            return jax.nn.dot_product_attention(query, key, value, is_causal=True)

        return model.layer(stream, own, functools.partial(model.project, own, {}), attend), seen

    _, layers = jax.lax.scan(through_layer, weights["embedding"][tokens], weights["layers"])
    return {name: jnp.concatenate(x, 2) for name, x in layers.items()}


def test_every_attention_head_of_smollm2(implementation):
    attend = functools.partial(dot_product_attention, implementation=implementation)
    assert_accurate(attend, oracles.attention, attention_inputs_of_smollm2(), is_causal=True)
