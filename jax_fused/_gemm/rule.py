"""The arrays of the one matmul that the matmul ops share.

    hidden = scale * (dropout(x) @ a)
    total  = x @ w + hidden @ b
    y      = activation(gain * total + bias)

Factors: k inputs, n outputs, r rank, and one letter for each leading dimension of x. Only x and w
are always there. An 8-bit w comes with `scales`, and perhaps with `input_scales`. `x_int8` and its
`token_scales` take x's place beside w. The mask comes from the two arrays of noise.
"""

import string
from collections.abc import Collection
from typing import Any

from jax_fused._op.rule import Operand, Result, Rule, Span

_LEADING_FACTORS = [letter for letter in string.ascii_lowercase if letter not in "knr"]
MAX_LEADING_DIMENSIONS = len(_LEADING_FACTORS)

BASE = ("w", "scales", "input_scales")
NOISE = ("token_noise", "input_noise")
EPILOGUE = ("gain", "bias")

_SPANS = dict.fromkeys("ab", Span(-0.1, 0.1)) | {"scales": Span(0.001, 0.01)}


def leading_factors(x: Any) -> str:
    return "".join(_LEADING_FACTORS[: x.ndim - 1])


def weight(name: str, factors: str) -> Operand:
    """An example's floats are small enough that no sum leaves float16."""
    return Operand(name, factors, is_weight=True, span=_SPANS.get(name))


BASE_OPERANDS = tuple(map(weight, BASE, ("kn", "n", "k")))
BIAS = Operand("bias", "n", is_weight=True, is_addend=True)


def matmul_rule(x: Any, names: Collection[str], has_epilogue: bool) -> Rule:
    """A bias alone is no epilogue: it needs no saved `total`, and can enter a sum across shards."""
    rows = leading_factors(x)
    operands = (
        Operand("x", rows + "k"),
        *BASE_OPERANDS,
        weight("a", "kr"),
        weight("b", "rn"),
        weight("gain", "n"),
        BIAS,
        Operand("x_int8", rows + "k"),
        Operand("token_scales", rows, span=_SPANS["scales"]),
        Operand("token_noise", rows),
        weight("input_noise", "k"),
    )

    def saved(name: str, last: str) -> Result:
        return Result(name, rows + last, x.dtype, summed="k", is_saved=True, is_output=False)

    results = [Result("y", rows + "n", x.dtype, summed="k")]
    results += [saved("hidden", "r")] if "a" in names else []
    results += [saved("total", "n")] if has_epilogue else []
    return Rule(operands, tuple(results), split=rows + "kn")
