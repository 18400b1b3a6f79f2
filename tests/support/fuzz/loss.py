"""Random calls of `linear_cross_entropy`."""

import numpy as np

import jax_fused
import oracles
from fuzz import bases
from fuzz.adapters import draw_pair, draw_scale
from fuzz.case import Case

_MOST_ENTRIES = 1.2e7


def _sizes(draw, multiple):
    """Tokens, K and V. Past 8192 tokens there are several chunks."""
    while True:
        tokens = draw.size(draw.by_size((16, 150), (16, 300, 1500, 5000, 20_000, 20_000)))
        highest = draw.by_size((80,), (100, 400, 1100)), draw.by_size((300,), (300, 2000, 60_000))
        inputs, words = (-(-draw.size(x) // multiple) * multiple for x in highest)
        if max(tokens * words, inputs * words, tokens * inputs) <= _MOST_ENTRIES:
            return tokens, inputs, words


def cross_entropy(draw):
    is_quantized, transposed = draw.chance(0.2), draw.chance(0.4)
    tokens, inputs, words = _sizes(draw, bases.side_multiple(draw, is_quantized))
    batch = draw.pick(*(x for x in range(1, 9) if tokens % x == 0))
    leading = (batch, tokens // batch) if draw.chance(0.4) else (tokens,)
    functions = jax_fused.linear_cross_entropy, oracles.dequantizing(oracles.cross_entropy)
    case = Case(*functions, draw.dtype, ill_conditioned=lambda name: True)
    case.arrays["x"] = draw.normal((*leading, inputs), draw.pick(1, 1, 4, 12), draw.pick(0, 0, 1))
    w = draw.normal((words, inputs) if transposed else (inputs, words), inputs**-0.5)
    if is_quantized:
        case.constants["w"] = bases.quantized(draw, w)
    else:
        case.arrays["w"] = w
    if draw.chance(0.4):
        rank = draw.by_size((1, 3, 17), (1, 8, 16, 17, 64, 72))
        case.arrays["a"], case.arrays["b"] = draw_pair(
            draw, inputs, words, rank, draw.weight_dtype()
        )
        draw_scale(draw, case)
    if draw.chance(0.4):
        case.arrays["bias"] = draw.normal(words, 1, draw.pick(0, 0, -40), draw.weight_dtype())
    if draw.chance(0.4):
        case.arrays["weights"] = np.abs(draw.normal(leading, dtype=draw.weight_dtype()))

    labels = draw.generator.integers(0, words, leading)
    if draw.chance(0.3):  # As a trained model's are, whose loss is near 0.
        labels = (np.float32(case.arrays["x"]) @ np.float32(w.T if transposed else w)).argmax(-1)
    is_ignored = draw.generator.random(leading) < draw.pick(0, 0.1, 0.1, 0.9)
    case.constants["labels"] = np.int32(np.where(is_ignored, draw.pick(-1, -100, -(2**31)), labels))
    case.options["reduction"] = draw.pick("none", "none", "sum", "mean")
    case.options |= {"transposed": transposed, "logits_soft_cap": draw.pick(None, None, 5.0, 30.0)}
    case.mark(case.padding, is_ignored, "x", "weights")
    if case.options["reduction"] == "none":
        case.padding["output 0"] = is_ignored
    draw.precision(case)
    if draw.chance(0.2):
        case.own_options["implementation"] = None
    return case
