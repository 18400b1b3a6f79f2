"""GPTQ and AWQ, whose tensors have the same names and are packed differently."""

import functools

import numpy as np

from jax_fused import QuantizedWeight
from jax_fused.checkpoints._layouts import unpacked, weight
from jax_fused.checkpoints._scheme import Config, Parts, Scheme, group_size, setting

_PARTS = (".qweight", ".qzeros", ".scales")
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # Of a word's columns among its nibbles.


def gptq_schemes(config: Config) -> list[Scheme]:
    bits = setting(config, "bits", (4, 8))
    version = setting(config, "checkpoint_format format", ("gptq", "gptq_v2"), "gptq")
    setting(config, "is_marlin_format", [False], False)
    setting(config, "rotation", [None])
    if config.get("dynamic") and any(config["dynamic"].values()):
        raise ValueError("its config has dynamic settings for some layers, which cannot be read.")
    is_reordered = config.get("desc_act") and not config.get("static_groups")
    needed = _PARTS + (".g_idx",) * bool(is_reordered and config.get("group_size") != -1)
    return [Scheme(functools.partial(_gptq, config, bits, version), needed, (".g_idx",))]


def _gptq(config: Config, bits: int, version: str, parts: Parts) -> QuantizedWeight:
    words, zero_words, scales = (parts[end] for end in _PARTS)
    index, (groups, outputs) = parts.get(".g_idx"), scales.shape
    inputs = len(words) * 8 * words.itemsize // bits if index is None else len(index)
    codes = unpacked("qweight, transposed,", words.T, bits, outputs, inputs).T
    # Version 1 stores zero points less one. GPTQModel subtracts from whole words, which borrows.
    has_borrowed = "gptqmodel" in str((config.get("meta") or {}).get("quantizer")).lower()
    if version == "gptq" and has_borrowed:
        ones = np.full(zero_words.itemsize, 0x11 if bits == 4 else 1, np.uint8)
        zero_words = zero_words + ones.view(zero_words.dtype)
    zeros = unpacked("qzeros", zero_words, bits, groups, outputs)
    if version == "gptq" and not has_borrowed:
        zeros = zeros + 1 & 2**bits - 1
    size = group_size(config.get("group_size"), inputs)
    return weight(codes, scales, "int4" if bits == 4 else None, size, zeros, index)


def awq_schemes(config: Config) -> list[Scheme]:
    setting(config, "bits w_bit", [4])
    setting(config, "version format", ["gemm"], "gemm")
    setting(config, "zero_point", [True], True)
    if str(config.get("backend")).lower() == "llm-awq":
        raise ValueError("its config has backend='llm-awq'. Only AutoAWQ's layout can be read.")
    size = config.get("group_size", config.get("q_group_size"))
    return [Scheme(functools.partial(_awq, size), _PARTS)]


def _awq(size: int | None, parts: Parts) -> QuantizedWeight:
    (groups, outputs), inputs = parts[".scales"].shape, len(parts[".qweight"])

    def codes(name: str, rows: int) -> np.ndarray:
        nibbles = unpacked(name, parts[f".{name}"], 4, rows, outputs)
        return nibbles.reshape(rows, -1, 8)[..., _AWQ_PLACES].reshape(rows, outputs)

    values, zeros = codes("qweight", inputs), codes("qzeros", groups)
    return weight(values, parts[".scales"], "int4", group_size(size, inputs), zeros)
