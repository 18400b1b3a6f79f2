"""The example's Llama against the one in `transformers`. `make test-llama` runs these."""

import dataclasses

import jax
import numpy as np
import pytest

import llama
import llama_checkpoint
import tiny_llama
from accuracy import assert_close

pytestmark = pytest.mark.checkpoint

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def assert_same_logits(folder, tokens, implementation):
    import torch
    import transformers

    theirs = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    model, weights = llama_checkpoint.load_model(folder, "float32")
    model = jax.jit(dataclasses.replace(model, implementation=implementation))
    with jax.default_matmul_precision("highest"):
        actual = model(llama.initial_adapters(weights, rank=4), weights, np.array(tokens))
    assert_close(actual, expected, 2e-5)


def test_smollm2():
    folder = llama_checkpoint.find_folder("HuggingFaceTB/SmolLM2-135M")
    text = "A kernel that was asked for runs or raises. It never falls back in silence. " * 4
    assert_same_logits(folder, [llama_checkpoint.load_tokenizer(folder).encode(text).ids], None)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": False, "head_dim": 16, "rope_theta": 500.0},
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ],
    ids=["untied", "llama3-biased", "linear"],
)
def test_sharded_checkpoints_of_other_configurations(kernel, tmp_path, changes):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_llama.CONFIG | changes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_same_logits(tmp_path, np.random.default_rng(0).integers(256, size=(1, 40)), kernel)
