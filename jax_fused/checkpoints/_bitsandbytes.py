"""bitsandbytes: NF4 and FP4, with or without double quantisation, and LLM.int8()."""

import functools
import json
import math

import numpy as np

from jax_fused import QuantizedWeight
from jax_fused.checkpoints._layouts import fitting, in_blocks, unpacked, weight
from jax_fused.checkpoints._scheme import Config, Parts, Scheme

_STATE = ".weight.quant_state.bitsandbytes__"
_NESTED = (".weight.nested_absmax", ".weight.nested_quant_map")


def schemes(_: Config) -> list[Scheme]:
    """Each layer describes itself."""
    parts = ".weight", ".weight.absmax", ".weight.quant_map"
    four_bit = [Scheme(_four_bit, (_STATE + kind, *parts), _NESTED) for kind in ("nf4", "fp4")]
    return [*four_bit, Scheme(_eight_bit, (".SCB", ".weight"), (".weight_format",))]


def _four_bit(parts: Parts) -> QuantizedWeight:
    """Blocks run through the flattened [N, K] matrix, and so may go on into the next row."""
    state = json.loads(next(x for end, x in parts.items() if end.startswith(_STATE)).tobytes())
    (outputs, inputs), block, kind = state["shape"], state["blocksize"], state["quant_type"]
    _check_table(parts[".weight.quant_map"], kind)
    data = parts[".weight"].ravel().view(np.uint8)  # `quant_storage` may have given another dtype.
    codes = unpacked("weight", data >> 4 | data << 4, 4, outputs * inputs)  # The first is high.
    absmax = fitting("absmax", parts[".weight.absmax"], -(-outputs * inputs // block))
    if "nested_blocksize" in state:
        of_blocks, table = (parts[end] for end in _NESTED)
        of_blocks = of_blocks[np.arange(len(absmax)) // state["nested_blocksize"]]
        absmax = table[absmax] * of_blocks + np.float32(state["nested_offset"])
    size = math.gcd(inputs, block)
    scales = absmax[np.arange(0, outputs * inputs, size) // block].reshape(outputs, -1)
    return weight(codes.reshape(outputs, inputs).T, scales.T, kind, size)


@functools.cache
def _our_table(kind: str) -> np.ndarray:
    codes = np.arange(16, dtype=np.uint8)[None]
    return np.asarray(weight(codes, np.ones(codes.shape, np.float32), kind, 1).dequantize())


def _check_table(table: np.ndarray, kind: str) -> None:
    ours = _our_table(kind)
    # A cast of the whole model may have rounded it. The library does not read it either.
    if not np.allclose(fitting("quant_map", table, 16).astype(np.float32), ours, 2**-8, 0):
        raise ValueError(f"its quant_map is not that of {kind}.")


def _eight_bit(parts: Parts) -> QuantizedWeight:
    if np.any(parts.get(".weight_format", 0)):
        raise ValueError("its weight_format is tiled for one GPU. Only rows can be read.")
    values = parts[".weight"]
    return in_blocks(values, parts[".SCB"] / np.float32(127), (1, values.shape[-1]))
