"""Random quantised bases, in every format and with every optional part."""

import dataclasses

import jax
import numpy as np

import jax_fused

_EIGHT_BIT = ("int8", "int8", "float8_e4m3fn")


def side_multiple(draw, is_quantized):
    """Of K and N. Groups want more than an aligned row."""
    if is_quantized and draw.chance(0.75):
        return draw.by_size((16, 32), (16, 32, 64, 128, 128))
    return 8 if draw.chance(0.8) else 1


def quantized(draw, w, may_pack=True):
    """`w` is [..., K, N]."""
    *stack, inputs, _ = w.shape
    sizes = [x for x in (16, 32, 48, 64, 128, 256) if inputs % x == 0] * 3 + [inputs]
    sizes += [x for x in (1, 3, 8) if inputs % x == 0][-1:]
    if draw.chance(0.3):
        stored, group_size = draw.pick(*_EIGHT_BIT), None
    else:
        four_bit = ("nf4", "nf4", "int4", "int4", "mxfp4", "mxfp4", "fp4") * may_pack
        stored, group_size = draw.pick(*four_bit, *_EIGHT_BIT[1:]), draw.pick(*sizes)
    smooths = draw.chance(0.1 if group_size else 0.5)
    largest = np.exp(draw.normal((*stack, inputs), dtype="float32")) if smooths else None
    w = jax.device_get(jax_fused.quantize(w, stored, group_size, activation_max=largest))
    if not group_size:
        return w
    changes = {}
    if w.scales.dtype != np.uint8:
        changes["scales"] = w.scales.astype(draw.weight_dtype())
    if stored == "int8" and draw.chance(0.5):
        changes["zeros"] = draw.generator.integers(-128, 128, w.scales.shape, np.int8)
    elif stored == "int4" and draw.chance(0.3):
        changes["zeros"] = None
    if draw.chance(0.1):
        groups = w.scales.shape[-2]
        changes["group_index"] = draw.generator.integers(0, groups, (*stack, inputs), np.int32)
    return dataclasses.replace(w, **changes)
