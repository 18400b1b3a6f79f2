"""Random calls of the matmuls with adapters."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
import oracles
from accuracy import dropout_factors
from fuzz import bases
from fuzz.case import Case

_MOST_ENTRIES = 8e6
_RANKS = (1, 3, 4, 8, 8, 16, 16, 17, 32, 48, 64, 64, 65, 128, 200, 256, 300)


def _base(draw, public, oracle, most_rows=(5000,)):
    """A case with x, w and perhaps a bias, and its leading dimensions, K and N."""
    is_quantized = draw.chance(draw.quantized_share)
    multiple = bases.side_multiple(draw, is_quantized)
    few_rows = (16, 16, 65) * is_quantized  # Only those read a block-scaled base as it is.
    while True:
        rows = draw.size(draw.by_size((16, 90), (16, 65, 300, 1500, *most_rows, *few_rows)))
        sides = (draw.size(draw.by_size((80,), (200, 400, 1100, 4200, 9000))) for _ in range(2))
        inputs, outputs = (-(-side // multiple) * multiple for side in sides)
        if max(inputs * outputs, rows * inputs, rows * outputs) <= _MOST_ENTRIES:
            break
    batch = draw.pick(*(x for x in range(1, 9) if rows % x == 0))
    leading = (batch, rows // batch) if draw.chance(0.4) else (rows,)
    case = Case(public, oracle, draw.dtype, ill_conditioned=lambda name: True)
    case.arrays["x"] = draw.normal((*leading, inputs), draw.pick(1, 1, 5), draw.pick(0, 0, 1))
    if draw.chance(0.2):
        case.arrays["x"][..., ::37] *= 20  # Real activations have such channels.
    w = draw.normal((inputs, outputs), inputs**-0.5)
    if is_quantized:
        case.constants["w"], case.oracle = bases.quantized(draw, w), oracles.dequantizing(oracle)
    else:
        case.arrays["w"] = w
    if draw.chance(0.5):
        case.arrays["bias"] = draw.normal(outputs, dtype=draw.weight_dtype())
    draw.precision(case)
    if draw.chance(0.25):
        case.own_options["implementation"] = None  # It picks between a kernel and XLA by size.
    return case, leading, inputs, outputs


def draw_pair(draw, inputs, outputs, rank, dtype, stacked=()):
    return (
        draw.normal((*stacked, inputs, rank), inputs**-0.5, dtype=dtype),
        draw.normal((*stacked, rank, outputs), rank**-0.5, dtype=dtype),
    )


def draw_scale(draw, case):
    if draw.chance(0.15):
        case.arrays["scale"] = np.asarray(1.7, np.float32)
    elif draw.chance(0.7):
        case.options["scale"] = draw.pick(2.0, 0.25, -1.5, 4.0)


def lora(draw):
    case, leading, inputs, outputs = _base(draw, jax_fused.lora_matmul, oracles.lora)
    if draw.chance(0.07):
        case.options |= {"a": None, "b": None}
    else:
        pair = draw_pair(
            draw, inputs, outputs, draw.by_size((1, 3, 17), _RANKS), draw.weight_dtype()
        )
        case.arrays["a"], case.arrays["b"] = pair
        draw_scale(draw, case)
    if "a" in case.arrays and inputs <= 4200 and draw.chance(0.3):
        rate, key = draw.pick(0.1, 0.5), jax.random.key(draw.integer(0, 999))
        case.own_options |= {"dropout_rate": rate, "dropout_key": key}
        case.oracle_arrays["dropout_factors"] = dropout_factors((*leading, inputs), rate, key)
    elif _is_plain_int8(case.constants.get("w")) and draw.chance(0.6):
        case.own_options["int8_activations"] = True
        case.constants["x"], case.oracle = case.arrays.pop("x"), _with_int8_activations
        return case
    activation = draw.pick(None, None, None, "gelu", "silu", "relu")
    if activation == "relu":  # Near its kink, rounding decides the side.
        given = case.arrays | case.constants | case.options | case.oracle_arrays
        y = np.abs(np.float32(jax.jit(lambda: case.oracle(**given))()))
        typical = np.sqrt((y**2).mean(-1, keepdims=True) + (y**2).mean())
        case.unweighted["output 0"], case.may_stack = y < 0.15 * typical, False
    case.options["activation"] = activation
    return case


def _is_plain_int8(w):
    return w is not None and w.values.dtype == "int8" and w.scales.ndim == 1


def _with_int8_activations(x, w, **others):
    """In float64 it does not round, so that the rounding counts as plain JAX's error."""
    y = oracles.dequantizing(oracles.lora)(x, w, **others)
    if x.dtype == "float64":
        return y
    scaled = x.astype("float32") * (1 if w.input_scales is None else w.input_scales)
    step = jnp.abs(scaled).max(-1, keepdims=True) / 127
    lost = jnp.round(scaled / step) * step - scaled
    return (y + lost @ w.values.astype("float32") * w.scales).astype(y.dtype)


def dora(draw):
    case, _, inputs, outputs = _base(draw, jax_fused.dora_matmul, oracles.dora)
    rank = draw.by_size((1, 3, 17), (1, 4, 8, 16, 17, 32, 64, 64, 65))
    case.arrays["a"], case.arrays["b"] = draw_pair(draw, inputs, outputs, rank, draw.weight_dtype())
    case.arrays["magnitude"] = draw.normal(outputs, 0.3, 1, draw.weight_dtype())
    if "w" in case.arrays and draw.chance(0.5):  # A trained update is not orthogonal to its base.
        update = np.float32(case.arrays["a"]) @ np.float32(case.arrays["b"])
        case.arrays["w"] = (case.arrays["w"] + 2 * update).astype(draw.dtype)
    draw_scale(draw, case)
    if draw.chance(0.2):
        case.public = _dora_with_its_norm
    return case


def _dora_with_its_norm(w, a, b, scale=1.0, **others):
    norm = jax_fused.dora_norm(w, a, b, scale=scale)
    return jax_fused.dora_matmul(w=w, a=a, b=b, scale=scale, norm=norm, **others)


def loha(draw):
    case, _, inputs, outputs = _base(draw, jax_fused.loha_matmul, oracles.loha)
    pair = functools.partial(draw_pair, draw, inputs, outputs, dtype=draw.weight_dtype())
    case.arrays["a1"], case.arrays["b1"] = pair(draw.pick(1, 2, 4, 8, 17))
    a2, case.arrays["b2"] = pair(draw.pick(1, 3, 4, 8, 32))
    case.arrays["a2"] = draw.normal(a2.shape, dtype=a2.dtype)
    draw_scale(draw, case)
    return case


def lokr(draw):
    case, _, *sides = _base(draw, jax_fused.lokr_matmul, oracles.lokr)
    first = [draw.pick(*(x for x in range(1, 65) if side % x == 0)) for side in sides]
    dtype = draw.weight_dtype()
    for name, shape in (("w1", first), ("w2", np.floor_divide(sides, first))):
        case.arrays[name] = draw.normal(shape, shape[0] ** -0.5, dtype=dtype)
    draw_scale(draw, case)
    return case


def multi_lora(draw):
    functions, most_rows = (jax_fused.multi_lora_matmul, oracles.multi_lora), (5000, 12_000, 20_000)
    case, leading, inputs, outputs = _base(draw, *functions, most_rows)  # Slots grow past 4096.
    while True:
        adapters = draw.by_size((1, 2, 5), (1, 2, 3, 8, 17, 64, 130, 600))
        rank = draw.by_size((1, 4, 17), (1, 4, 8, 16, 16, 24, 64, 65, 128))
        if adapters * rank * max(inputs, outputs, math.prod(leading)) <= _MOST_ENTRIES:
            break
    pair = draw_pair(draw, inputs, outputs, rank, draw.weight_dtype(), [adapters])
    case.arrays["a"], case.arrays["b"] = pair
    shape = leading[:1] if draw.chance(0.3) else leading
    ids = draw.generator.integers(-1, adapters + 1, shape)
    common = draw.pick(draw.integer(0, adapters - 1), 0, 2**31 - 1, -(2**31), -adapters)
    ids = np.where(draw.generator.random(shape) < draw.pick(0, 0, 0.3, 0.9, 1), common, ids)
    case.constants["adapter_ids"] = np.int32(np.sort(ids) if draw.chance(0.2) else ids)
    if draw.chance(0.5):
        case.arrays["scale"] = draw.normal(adapters, 1, 1, "float32")
    else:
        case.options["scale"] = draw.pick(1.0, 2.0, -0.5)
    case.mark(case.padding, ~np.isin(np.arange(adapters), ids), "a", "b", "scale")
    if "implementation" in case.own_options:  # XLA's scatter adds in any order.
        case.unrepeatable = ("a", "b", "scale")
    return case
