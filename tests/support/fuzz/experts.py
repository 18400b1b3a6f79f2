"""Random calls of the grouped matmul and the layer of experts."""

import jax
import numpy as np

import jax_fused
import oracles
from accuracy import with_flat_adapters
from fuzz import bases
from fuzz.adapters import draw_pair, draw_scale
from fuzz.case import Case

_MOST_ENTRIES = 8e6
_MOST_PRODUCTS = 2e10  # The oracle multiplies every row by every expert.


def _sizes(draw, is_quantized, choices=1):
    """Rows or tokens, groups, and the two widths."""
    multiple = bases.side_multiple(draw, is_quantized)
    while True:
        rows = draw.size(draw.by_size((16, 90), (16, 300, 1500, 5000, 5000, 20_000)))
        groups = draw.by_size((1, 2, 5), (1, 2, 3, 8, 8, 17, 64, 130, 1024))
        sides = (draw.size(draw.by_size((40,), (100, 300, 700, 2100))) for _ in range(2))
        sides = [-(-side // multiple) * multiple for side in sides]
        entries = max(groups * np.prod(sides), choices * rows * max(sides))
        if entries <= _MOST_ENTRIES and rows * groups * np.prod(sides) <= _MOST_PRODUCTS:
            return rows, groups, *sides


def _shares(draw, groups):
    return draw.generator.dirichlet([draw.pick(0.02, 0.3, 4, 100)] * groups)


def _case(draw, public, oracle, shape):
    case = Case(public, oracles.dequantizing(oracle), draw.dtype, ill_conditioned=lambda _: True)
    case.arrays["x"] = draw.normal(shape, draw.pick(1, 1, 3), draw.pick(0, 0, 1))
    draw.precision(case)
    return case


def _weights(draw, case, names, is_quantized, is_unused, inputs, outputs):
    """`names` are those of w, a, b and the bias. An unused group's weights may hold anything."""
    groups, (of_w, of_a, of_b, of_bias) = len(is_unused), names
    w = draw.normal((groups, inputs, outputs), inputs**-0.5)
    if is_quantized:
        case.constants[of_w] = bases.quantized(draw, w, of_w != "gate_up" or outputs % 4 == 0)
    else:
        case.arrays[of_w] = w
    if draw.chance(0.6):
        rank = draw.by_size((1, 3, 17), (1, 4, 8, 16, 16, 24, 64, 65, 136))
        rank = min(rank, max(int(_MOST_ENTRIES // (groups * max(inputs, outputs))), 1))
        pair = draw_pair(draw, inputs, outputs, rank, draw.weight_dtype(), [groups])
        case.arrays[of_a], case.arrays[of_b] = pair
    if draw.chance(0.4):
        case.arrays[of_bias] = draw.normal((groups, outputs), dtype=draw.weight_dtype())
    # The gradient of a traced scale is a sum over every adapter.
    case.mark(case.padding, is_unused, of_w, of_b, of_bias, *[of_a] * ("scale" not in case.arrays))


def grouped(draw):
    is_quantized = draw.chance(draw.quantized_share)
    rows, groups, inputs, outputs = _sizes(draw, is_quantized)
    case = _case(draw, jax_fused.grouped_matmul, oracles.grouped, (rows, inputs))
    draw_scale(draw, case)
    total = draw.pick(rows, rows, rows, draw.integer(0, rows), 2 * rows)
    sizes = draw.generator.multinomial(total, _shares(draw, groups))
    sizes = sizes // 64 * 64 if draw.chance(0.15) else sizes
    if draw.chance(0.15):
        sizes[draw.integer(0, groups - 1)] = draw.pick(-1, -(2**31), 2**31 - 1)
    case.constants["group_sizes"] = np.int32(sizes)
    group = np.searchsorted(np.cumsum(sizes.clip(0)), np.arange(rows), side="right")
    is_unused = ~np.isin(range(groups), group)
    _weights(draw, case, ("w", "a", "b", "bias"), is_quantized, is_unused, inputs, outputs)
    for masks, where in ((case.padding, group == groups), (case.document, group == group[-1])):
        masks["x"] = masks["output 0"] = where[:, None]
    return case


def moe(draw):
    choices, is_quantized = (
        draw.by_size((1, 3), (1, 2, 4, 8, 10)),
        draw.chance(draw.quantized_share),
    )
    tokens, experts, width, hidden = _sizes(draw, is_quantized, 2 * choices)
    batch = draw.pick(*(x for x in range(1, 9) if tokens % x == 0))
    leading = (batch, tokens // batch) if draw.chance(0.4) else (tokens,)
    functions = map(with_flat_adapters, (jax_fused.moe_mlp, oracles.moe))
    case = _case(draw, *functions, (*leading, width))
    draw_scale(draw, case)
    ids = draw.generator.choice(experts, (*leading, choices), p=_shares(draw, experts))
    is_stray = draw.generator.random(ids.shape) < draw.pick(0, 0, 0.1, 0.9)
    ids = np.where(is_stray, draw.pick(-1, experts, 2**31 - 1, -(2**31)), ids)
    case.constants["expert_ids"] = np.int32(ids)
    case.arrays["expert_weights"] = draw.normal(ids.shape, 0.3, 0.5, draw.weight_dtype())
    for name, sides in {"gate_up": (width, 2 * hidden), "down": (hidden, width)}.items():
        names = [name + end for end in ("", "_a", "_b", "_bias")]
        is_own_quantized = is_quantized and draw.chance(0.8)
        _weights(draw, case, names, is_own_quantized, ~np.isin(range(experts), ids), *sides)
    case.padding["expert_weights"] = is_stray
    case.padding["x"] = case.padding["output 0"] = is_stray.all(-1, keepdims=True)
    case.document["x"] = case.document["output 0"] = ids[..., :1] == ids.flat[0]
    case.options["activation"] = draw.pick("silu", "silu", "gelu", "gpt_oss")
    if case.options["activation"] == "gpt_oss":
        case.unweighted["output 0"], case.may_stack = _is_near_a_limit(case, ids), False
    return case


def _is_near_a_limit(case, ids):
    """For each token. There, rounding decides whether gpt-oss's activation has a gradient."""
    given = case.arrays | case.constants | case.options
    order = np.argsort(np.where(ids < 0, 2**31 - 1, ids), None, kind="stable")
    experts = len(jax.tree.leaves(given["down"])[0])
    total = oracles.dequantizing(oracles.grouped)(
        x=given["x"].reshape(-1, given["x"].shape[-1])[order // ids.shape[-1]],
        w=given["gate_up"],
        group_sizes=np.bincount(ids[(ids >= 0) & (ids < experts)], minlength=experts),
        scale=given.get("scale", 1.0),
        **{name: given.get(f"gate_up_{name}") for name in ("a", "b", "bias")},
    )
    is_near = (np.abs(np.abs(np.float32(total)) - 7) < 0.25).any(-1)
    return is_near[np.argsort(order)].reshape(ids.shape).any(-1, keepdims=True)
