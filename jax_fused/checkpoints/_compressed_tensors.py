"""compressed-tensors: packed integers, MXFP4 and NVFP4, and unpacked int8 and fp8."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_fused import QuantizedWeight
from jax_fused.checkpoints._layouts import in_blocks, unpacked, weight
from jax_fused.checkpoints._scheme import Config, Parts, Scheme, group_size, setting

_FORMATS = [f"{x}-quantized" for x in ["pack", "mxfp4-pack", "nvfp4-pack", "int", "float", "naive"]]
_ZEROS, _INDEX, _GLOBAL = ".weight_zero_point", ".weight_g_idx", ".weight_global_scale"


def schemes(config: Config) -> list[Scheme]:
    setting(config.get("sparsity_config") or {}, "format", ["dense"], "dense")
    if config.get("transform_config"):
        raise ValueError("its config has a transform_config, whose rotations no matmul follows.")
    whole = setting(config, "format", [*_FORMATS, "mixed-precision"])
    groups = [x for x in config.get("config_groups", {}).values() if x.get("weights")]
    for group in groups:
        setting(group, "format", _FORMATS, whole)
        setting(group["weights"], "num_bits", (4, 8))
    kinds = [group["weights"] for group in groups]
    packed = (".weight_packed", ".weight_scale"), (".weight_shape", _ZEROS, _INDEX, _GLOBAL)
    return [
        Scheme(functools.partial(_packed, kinds), *packed),
        Scheme(functools.partial(_unpacked, kinds), (".weight_scale", ".weight"), (_ZEROS,)),
    ]


def _only(what: str, candidates: Iterable) -> Any:
    """Groups name layers by their PyTorch class, so a layer's shapes must tell which is its own."""
    if len(found := set(candidates)) != 1:
        raise ValueError(f"the config's groups give it {len(found)} {what} that fit its shapes.")
    return found.pop()


def _block(kinds: Sequence[Config], shape: tuple[int, ...], scales: np.ndarray) -> tuple[int, int]:
    def of_kind(kind: Config) -> tuple[int, ...]:
        if kind.get("strategy") == "tensor":
            return shape
        sizes = kind.get("block_structure") or (1, kind.get("group_size"))
        return tuple(min(group_size(x, size), size) for x, size in zip(sizes, shape, strict=True))

    counts = [*scales.shape, 1, 1][:2]
    blocks = (x for x in map(of_kind, kinds) if (-(np.negative(shape) // x)).tolist() == counts)
    return _only("sizes of a group", blocks)


def _packed(kinds: Sequence[Config], parts: Parts) -> QuantizedWeight:
    words, scales = parts[".weight_packed"], parts[".weight_scale"]
    four_bit: str | None
    if words.dtype == np.uint8:
        shape, bits, four_bit = (len(words), 2 * words.shape[1]), 4, "mxfp4"
        if _GLOBAL in parts:
            scales = scales.astype(np.float32) / parts[_GLOBAL].astype(np.float32)
    else:
        shape, widths = tuple(parts[".weight_shape"].tolist()), (x["num_bits"] for x in kinds)
        bits = _only("widths", (x for x in widths if -(-shape[1] * x // 32) == words.shape[1]))
        four_bit = "int4" if bits == 4 else None
    codes, (rows, size) = (
        unpacked("weight_packed", words, bits, *shape),
        _block(kinds, shape, scales),
    )
    scales = scales.reshape(-(-shape[0] // rows), -1)[np.arange(shape[0]) // rows].T
    zeros, index = parts.get(_ZEROS), parts.get(_INDEX)
    if zeros is not None and zeros.dtype == np.int32:
        zeros = unpacked("weight_zero_point, transposed,", zeros.T, bits, *scales.shape)
    elif zeros is not None and zeros.astype(np.float32).any():
        zeros = (zeros.astype(np.int32) + 2 ** (bits - 1)).astype(np.uint8)
        zeros = zeros.reshape(-1, len(scales))[np.arange(shape[0]) // rows].T
    else:
        zeros = None
    index = None if index is None or (index == -1).all() else index  # As it starts out.
    return weight(codes.T, scales, four_bit, size, zeros, index)


def _unpacked(kinds: Sequence[Config], parts: Parts) -> QuantizedWeight:
    values, scales = parts[".weight"], parts[".weight_scale"]
    return in_blocks(values, scales, _block(kinds, values.shape, scales), parts.get(_ZEROS))
