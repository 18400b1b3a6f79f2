"""The arrays of the one matmul that the matmul ops share.

    hidden = scale * (dropout(x) @ a)
    total  = x @ w + hidden @ b
    y      = activation(gain * total + bias)

Factors: k inputs, n outputs, r rank, and one letter for each leading dimension of x. Only x and w
are always there. A quantised w comes with the other arrays of `QuantizedWeight`, where G counts the
groups of inputs, and P the bytes of a packed row. `x_int8` and its `token_scales` take x's place
beside w. The mask comes from the two arrays of noise.
"""

import dataclasses
import string
from collections.abc import Mapping
from typing import Any

from jax_fused._gemm.formats import is_block_scaled, is_packed
from jax_fused._op.rule import Operand, Result, Rule, Span

_LEADING_FACTORS = [letter for letter in string.ascii_lowercase if letter not in "knr"]
MAX_LEADING_DIMENSIONS = len(_LEADING_FACTORS)

BASE = ("w", "scales", "input_scales", "zeros", "group_index")
NOISE = ("token_noise", "input_noise")
EPILOGUE = ("gain", "bias")

_SPANS = dict.fromkeys("ab", Span(-0.1, 0.1)) | {"scales": Span(0.001, 0.01)}
_EXPONENTS = Span(119, 123)


def leading_factors(x: Any) -> str:
    return "".join(_LEADING_FACTORS[: x.ndim - 1])


def weight(name: str, factors: str) -> Operand:
    """An example's floats are small enough that no sum leaves float16."""
    return Operand(name, factors, is_weight=True, span=_SPANS.get(name))


BIAS = Operand("bias", "n", is_weight=True, is_addend=True)


def base_operands(
    base: Mapping[str, Any], k: str = "k", n: str = "n", stack: str = "", blocks: str = "GP"
) -> list[Operand]:
    """Those of `BASE` that it has. `blocks` are the letters for its groups and its packed bytes."""
    group, pair = blocks[0], blocks[1]
    group *= is_block_scaled(base)
    stored = n[:-1] + pair if is_packed(base["w"]) else n
    factors = (k + stored, group + n, k, group + stored, k)
    operands = {name: weight(name, stack + own) for name, own in zip(BASE, factors, strict=True)}

    def change(name: str, **fields: Any) -> None:
        operands[name] = dataclasses.replace(operands[name], **fields)

    if stored != n:
        change("w", blocks=(pair + n[-1],))
    if "group_index" in base:
        change("group_index", span=Span(0, 1, group))
    if group and "group_index" not in base and base["scales"].shape[len(stack)] != 1:
        change("scales", blocks=(group + k,))
    elif group:  # Every shard has all the groups. Rows that pad a shard would not decode to 0.
        change("scales", blocks=(k + k,))
    if group and is_packed(base["scales"]):
        change("scales", span=_EXPONENTS)
    return [operand for name, operand in operands.items() if name in base]


def matmul_rule(arrays: Mapping[str, Any], has_epilogue: bool) -> Rule:
    """A bias alone is no epilogue: it needs no saved `total`, and can enter a sum across shards."""
    x = arrays["x"]
    rows = leading_factors(x)
    operands = (
        Operand("x", rows + "k"),
        *base_operands(arrays),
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
    results += [saved("hidden", "r")] if "a" in arrays else []
    results += [saved("total", "n")] if has_epilogue else []
    return Rule(operands, tuple(results), split=rows + "kn")
