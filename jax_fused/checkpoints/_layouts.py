"""From the ways in which libraries pack codes and scales to those of `QuantizedWeight`."""

import math
from typing import Any

import numpy as np

from jax_fused import QuantizedWeight


def fitting(name: str, array: np.ndarray, *shape: int, dtype: str | None = None) -> np.ndarray:
    if array.shape != shape or dtype not in (None, array.dtype.name):
        raise ValueError(
            f"{name} is {array.dtype}{list(array.shape)}, where the other parts and the config "
            f"call for {dtype or ''}{list(shape)}."
        )
    return array


def unpacked(name: str, words: np.ndarray, bits: int, *shape: int) -> np.ndarray:
    """The codes of this shape, from words along its last axis that hold the first code lowest."""
    fitting(name, words, *shape[:-1], -(-shape[-1] * bits // (8 * words.itemsize)))
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*shape[:-1], -1)
    return codes[..., : shape[-1]]


def _stored(codes: np.ndarray, four_bit: str | None) -> np.ndarray:
    if four_bit:
        pairs = codes[..., ::2].copy(order="K")
        pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
        codes = pairs
    elif codes.dtype == np.uint8:  # Values and zero points both move by 128.
        codes = (codes ^ 128).view(np.int8)
    return np.ascontiguousarray(codes)


def weight(
    codes: np.ndarray,
    scales: np.ndarray,
    four_bit: str | None,
    group_size: int,
    zeros: np.ndarray | None = None,
    group_index: np.ndarray | None = None,
) -> QuantizedWeight:
    """`codes` are [..., K, N], and the next two [..., G, N]. The last group may be short."""
    *stack, inputs, outputs = codes.shape
    groups = -(-inputs // group_size)
    fitting("the array of scales, as groups by outputs,", scales, *stack, groups, outputs)
    in_order = np.arange(inputs) // group_size
    rows: Any = slice(None)
    if group_index is not None and not np.array_equal(group_index, in_order):
        group_index = fitting("g_idx", group_index, inputs).astype(np.int32)
        if not 0 <= group_index.min() <= group_index.max() < groups:
            raise ValueError(f"g_idx names a group outside [0, {groups}).")
    else:  # Equal groups, which are smaller if the last one was short.
        rows, group_index = in_order[:: math.gcd(inputs, min(group_size, inputs))], None
    scales = np.ascontiguousarray(scales[..., rows, :])
    if scales.shape[-2] == 1 and not four_bit and zeros is None and group_index is None:
        scales = scales[..., 0, :]
    if zeros is not None:
        zeros = _stored(fitting("the array of zeros", zeros, groups, outputs)[rows], four_bit)
    fields: Any = _stored(codes, four_bit), scales, None, zeros, group_index, four_bit
    return QuantizedWeight(*fields)


def in_blocks(
    values: np.ndarray, scales: np.ndarray, block: tuple[int, int], zeros: np.ndarray | None = None
) -> QuantizedWeight:
    """For 8-bit `values` of [N, K], with a scale for each `block`. The last may be short."""
    if values.dtype.name not in ("int8", "float8_e4m3fn") or values.ndim != 2:
        raise ValueError(
            f"weight is {values.dtype}{list(values.shape)}. It must be an int8 or e4m3 matrix."
        )
    counts = [-(-size // own) for size, own in zip(values.shape, block, strict=True)]

    def by_output(name: str, array: np.ndarray) -> np.ndarray:
        array = array.reshape(-1, 1) if array.ndim < 2 else array
        return fitting(name, array, *counts)[np.arange(len(values)) // block[0]].T

    if scales.dtype == np.uint8:
        scales = np.exp2(scales.astype(np.float32) - 127)
    scales = by_output("the scale", scales if scales.itemsize > 1 else scales.astype(np.float32))
    if zeros is not None and zeros.astype(np.float32).any():
        zeros = by_output("the zero point", fitting("zeros", zeros, *zeros.shape, dtype="int8"))
        return weight(values.T, scales, None, block[1], zeros)
    return weight(values.T, scales, None, block[1])
