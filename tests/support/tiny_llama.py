"""Writes a small random checkpoint in the `transformers` format."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from accuracy import normal

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_LAYER = {
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (48, 32),
    "mlp.up_proj": (48, 32),
    "mlp.down_proj": (32, 48),
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


def write_tokenizer(folder, first_id=0):
    letters = tokenizers.models.BPE({chr(i): first_id + i for i in range(256)}, merges=[])
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))


def write_checkpoint(folder):
    shapes = {"embed_tokens": (256, 32), "norm": (32,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in _LAYER.items()}
    tensors = {
        f"model.{name}.weight": normal(seed, shape, scale=0.2) + np.float32(len(shape) == 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    write_config(folder)
    write_tokenizer(folder)
    return folder
