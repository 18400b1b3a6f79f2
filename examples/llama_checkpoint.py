"""Loads a Llama checkpoint in the `transformers` format. What it cannot honour, it refuses."""

import json
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import jax_fused
from llama import PROJECTIONS, Llama
from text_data import read_text

_FILES = ["*config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
# Rotations are computed here, and activations are not rounded.
_INERT = ("rotary_emb.inv_freq", ".input_scale", ".input_zero_point")
_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_dropout": 0,
}


def find_folder(name: str) -> pathlib.Path:
    """`name` is a folder, or a model on the Hugging Face Hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is no folder, and the hub did not provide it: {error}") from None


def load_tokenizer(folder: pathlib.Path) -> tokenizers.Tokenizer:
    text = read_text(folder / "tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_model(folder: pathlib.Path, dtype: Any) -> tuple[Llama, dict]:
    config = _read_json(folder / "config.json")
    for key, supported in _SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise ValueError(f"config.json has {key}={config[key]!r}. It must be {supported!r}.")
    try:
        model = Llama(tuple(_rope_frequencies(config)), config.get("rms_norm_eps", 1e-6))
        return model, _arrange(jax_fused.checkpoints.load(folder), config, dtype)
    except KeyError as error:
        raise ValueError(f"the checkpoint in {folder} lacks {error}.") from None


def encode_prompt(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:  # Python keeps such bytes of a command line as lone surrogates.
        raise ValueError(f"the prompt {text!r} is not in the terminal's encoding.") from None
    if not (tokens := tokenizer.encode(text).ids):
        raise ValueError(f"the prompt {text!r} has no tokens.")
    return tokens


def check_tokens(weights: dict, tokens: Iterable[int]) -> None:
    """JAX would silently clamp an id that is out of range."""
    if (largest := max(tokens)) >= (count := len(weights["embedding"])):
        raise ValueError(f"the tokenizer gives the id {largest}, but the model has {count} tokens.")


def _read_json(path: pathlib.Path) -> dict:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _rope_frequencies(config: dict) -> np.ndarray:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":  # Slow rotations are stretched, fast ones kept, and those between blended.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return frequencies * (kept + (1 - kept) / rope["factor"])
        case other:
            raise ValueError(
                f"config.json has rope_type={other!r}. It must be default, linear or llama3."
            )


def _arrange(tensors: Mapping[str, Any], config: dict, dtype: Any) -> dict:
    names = [
        f"{name}.weight" for name in ("input_layernorm", "post_attention_layernorm", *PROJECTIONS)
    ]
    has_bias = {"self_attn": config.get("attention_bias"), "mlp": config.get("mlp_bias")}
    for name in PROJECTIONS:  # AutoGPTQ saves a bias whatever the config says.
        if has_bias[name.split(".")[0]] or f"model.layers.0.{name}.bias" in tensors:
            names.append(f"{name}.bias")
    layers, unused = range(config["num_hidden_layers"]), set(tensors)

    def take(name: str) -> Any:
        unused.discard(name)
        return tensors[name]

    def plain(name: str) -> jax.Array:
        if isinstance(w := take(name), jax_fused.QuantizedWeight):
            return w.dequantize(dtype).T
        return jnp.asarray(w, dtype)

    def stacked(name: str) -> Any:
        parts = [take(f"model.layers.{layer}.{name}") for layer in layers]
        if len({jax.tree.structure(part) for part in parts}) > 1:
            raise ValueError(f"the layers' {name} are not all quantised alike, as a scan needs.")
        if isinstance(parts[0], jax_fused.QuantizedWeight):  # It is [inputs, outputs] already.
            return jax.tree.map(lambda *x: jnp.asarray(np.stack(x)), *parts)
        return jnp.asarray(np.stack([part.T for part in parts]), dtype)

    weights = {
        "embedding": plain("model.embed_tokens.weight"),
        "layers": {name: stacked(name) for name in names},
        "norm": plain("model.norm.weight"),
    }
    if "lm_head.weight" in tensors or not config.get("tie_word_embeddings"):
        weights["head"] = plain("lm_head.weight")
    if strays := sorted(name for name in unused if not name.endswith(_INERT)):
        raise ValueError(f"the checkpoint has {strays[0]}, which its config.json does not explain.")
    return weights
