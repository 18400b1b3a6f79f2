"""The two float formats of transformers: gpt-oss's MXFP4, and DeepSeek's fp8 in blocks."""

import functools

import numpy as np

from jax_fused import QuantizedWeight
from jax_fused.checkpoints._layouts import fitting, in_blocks, unpacked, weight
from jax_fused.checkpoints._scheme import Config, Parts, Scheme, group_size

_MX_BLOCK = 32


def mxfp4_schemes(_: Config) -> list[Scheme]:
    return [Scheme(_mxfp4, ("_blocks", "_scales"))]


def _mxfp4(parts: Parts) -> QuantizedWeight:
    scales = parts["_scales"]
    fitting("scales", scales, *scales.shape, dtype="uint8")
    codes = unpacked("blocks", parts["_blocks"], 4, *scales.shape, _MX_BLOCK)
    codes = codes.reshape(*scales.shape[:-1], -1)
    return weight(np.swapaxes(codes, -1, -2), np.swapaxes(scales, -1, -2), "mxfp4", _MX_BLOCK)


def fp8_schemes(config: Config) -> list[Scheme]:
    """Despite its name, `weight_scale_inv` multiplies the values too."""
    convert = functools.partial(_fp8, config.get("weight_block_size"))
    return [Scheme(convert, (end, ".weight")) for end in (".weight_scale_inv", ".weight_scale")]


def _fp8(block: list[int] | None, parts: Parts) -> QuantizedWeight:
    values, scales = parts[".weight"], next(x for end, x in parts.items() if end != ".weight")
    fitting("weight", values, *values.shape, dtype="float8_e4m3fn")
    sizes = block or (None if scales.size == 1 else 1, None)
    rows, columns = (group_size(*x) for x in zip(sizes, values.shape, strict=True))
    return in_blocks(values, scales, (rows, columns))
