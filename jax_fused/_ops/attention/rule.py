"""The axes of attention's arrays. Sharding, GQA, the ring and the launches all read them here.

Factors: b batch, t queries, s keys, k kv heads, g query heads in one GQA group, h head size, v the
values' head size. A bias or mask has a factor of its own, of size 1, wherever it is broadcast.
With a page table of m entries, keys and values are c pages of z tokens. The queries of a ragged
batch are one row, with u of size 1 in the place of b. Where time is sharded, a bias or mask has the
keys of all shards, y. What a mod closes over is packed along f, i, j or l. A shard finds its place
in the whole from `batch_index`, `head_index` and the two offsets.

The backward pass gets each row's largest score and its sum of weights, since the LSE alone would
lose the sum where scores are large. It also gets `out_low`, which is what rounding took from `out`:
`reference.row_delta` says why, and delta.py what is done where that is too little.
"""

import dataclasses
from typing import Any

import jax

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import DOCUMENT_IDS, Arrays, Operand, Result, Rule, Span
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.reference import unrounded_out

_ROWS, _SCORES, _BROADCAST = "bkgt", "bkgts", "pqrwx"
_PER_SEQUENCE = {
    "query_lengths": Span(0.6, 1, "t"),
    "key_lengths": Span(0.6, 1, "smz"),
    "lowest": Span(-1, -0.25, "t"),
    "highest": Span(0.25, 1, "smz"),
    "query_offset": Span(0, 1, "t"),
    "key_offset": Span(0, 1, "smz"),
    "batch_index": Span(0, 1, "b"),
}
_FLOATS, _INTS = Span(0.5, 1), Span(0, 4)  # Near 1, since a mod may multiply or divide by them.

OPERANDS = {
    operand.name: operand
    for operand in (
        Operand("query", "btkgh"),
        Operand("key", "bskh"),
        Operand("value", "bskv"),
        Operand("key_pages", "czkh"),
        Operand("value_pages", "czkv"),
        Operand("page_table", "bm", span=Span(0, 1, "c")),
        Operand("query_ids", "bt", span=DOCUMENT_IDS),
        Operand("key_ids", "bs", span=DOCUMENT_IDS),
        Operand("query_noise", _ROWS),
        Operand("key_noise", "bkgs"),
        *(Operand(name, "b", span=span) for name, span in _PER_SEQUENCE.items()),
        *(Operand(f"{x}_scale", "kg", is_weight=True, span=_FLOATS) for x in ("key", "value")),
        Operand("sinks", "kg", is_weight=True),
        Operand("head_index", "kg", is_weight=True, span=Span(0, 1, "kg")),
        Operand("score_floats", "f", is_weight=True, span=_FLOATS),
        Operand("score_ints", "i", is_weight=True, span=_INTS),
        Operand("mask_floats", "j", is_weight=True, span=_FLOATS),
        Operand("mask_ints", "l", is_weight=True, span=_INTS),
        Operand("bias", _SCORES),
        Operand("mask", _SCORES),
    )
}
_RESULTS = {
    result.name: result
    for result in (
        Result("out", "btkgv", None, is_saved=True),
        Result("log_sum_exp", _ROWS, None),
        Result("row_max", _ROWS, None, is_saved=True, is_output=False, is_unique=False),
        Result("row_sum", _ROWS, None, is_saved=True, is_output=False, is_unique=False),
        Result("out_low", "btkgv", None, is_saved=True, is_output=False, stands_for=unrounded_out),
    )
}
SAVED = tuple(name for name, result in _RESULTS.items() if result.is_saved)


def axis_of(name: str, factor: str) -> int | None:
    """In an operand, a result or a cotangent. None if it lacks the factor."""
    name = name.removeprefix("d_")
    factors = (OPERANDS.get(name) or _RESULTS[name]).factors
    return factors.index(factor) if factor in factors else None


def attention_rule(arrays: Arrays, options: Options, low_dtype: Any) -> Rule:
    dtype = arrays["query"].dtype
    dtypes = {"out": dtype} | dict.fromkeys(["row_max", "row_sum"], wide_dtype(dtype))
    if options.returns_residual:
        dtypes["log_sum_exp"] = wide_dtype(dtype)
    if dtype != "float64" and options.precision != jax.lax.Precision.HIGHEST:
        dtypes["out_low"] = low_dtype
    operands = (
        _broadcast(x, arrays[name], options.time) if x.factors == _SCORES else x
        for name, x in OPERANDS.items()
        if name in arrays
    )
    results = (dataclasses.replace(x, dtype=dtypes[k]) for k, x in _RESULTS.items() if k in dtypes)
    time = "ts" if "key" in arrays else ""
    sizes = (("v", options.value_size),) if options.value_size else ()
    rule = Rule(tuple(operands), tuple(results), "bkg", sizes, time, options.time)
    return _ragged(rule) if options.is_ragged else rule


def _ragged(rule: Rule) -> Rule:
    def own(array: Any) -> Any:
        if array.name == "query_lengths":
            return dataclasses.replace(array, span=Span(0, 0.5, "t"))
        factors = array.factors.replace("b", "u") if "t" in array.factors else array.factors
        return dataclasses.replace(array, factors=factors)

    operands, results = (tuple(map(own, side)) for side in (rule.operands, rule.results))
    return dataclasses.replace(rule, operands=operands, results=results, split="kg")


def _broadcast(operand: Operand, dense: jax.Array, time: TimeShards) -> Operand:
    choices = zip(dense.shape, _SCORES, _BROADCAST, strict=True)
    factors = "".join(broadcast if size == 1 else factor for size, factor, broadcast in choices)
    if time.count == 1:
        return Operand(operand.name, factors)
    # One row for all queries is small enough to gather.
    return Operand(operand.name, factors.replace("s", "y"), is_weight="t" not in factors)
