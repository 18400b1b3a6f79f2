"""Random calls of the scans, the convolution, and their steps."""

import math

import numpy as np

import jax_fused
import oracles
from accuracy import at_first_step
from fuzz.case import Case
from overrides import one_cta_for_each_head, short_time_slices

_MOST_STATES = 3e7  # The oracle keeps one for each step.


def selective(draw):
    while True:
        batch, length, groups = _leading(draw, small_length=36)
        channels = groups * draw.size(draw.by_size((6,), (40, 300, 900)))
        state = draw.by_size((1, 4, 16), (16, 16, 16, 1, 4, 8, 12, 32, 64, 100, 256))
        if batch * length * channels * state <= _MOST_STATES:
            break
    case = _scan(
        draw, jax_fused.selective_scan, oracles.scan, (batch, length, channels), groups, state
    )
    return _whole_or_step(draw, case, jax_fused.selective_scan_step)


def ssd(draw):
    while True:
        batch, length, groups = _leading(draw, small_length=90)
        heads = groups * draw.by_size((1, 2), (1, 2, 3, 8))
        head_size = draw.by_size((3, 16), (64, 64, 64, 32, 128, 16, 7, 80, 200))
        state = draw.by_size((1, 4, 16), (16, 32, 64, 64, 128, 128, 256, 5, 24, 130))
        if batch * length * heads * head_size * state <= _MOST_STATES:
            break
    shape = (batch, length, heads, head_size)
    case = _scan(draw, jax_fused.ssd_scan, oracles.ssd, shape, groups, state)
    if draw.chance(0.25):
        case.options["dt_limit"] = draw.pick((0.0013, 0.11), (0.0, math.inf), (0.021, math.inf))
    case = _whole_or_step(draw, case, jax_fused.ssd_step)
    if case.public is jax_fused.ssd_scan:
        draw.precision(case)
    return case


def delta(draw):
    sizes = (3, 16, 20), (*[128] * 6, 64, 64, 96, 96, 40, 32, 256, 7, 200)
    while True:
        batch, length, key_heads = _leading(draw, small_length=90)
        heads, size = key_heads * draw.by_size((1, 2), (1, 1, 2, 4)), draw.by_size(*sizes)
        width = draw.pick(size, size, draw.by_size(*sizes))
        if batch * length * heads * size * width <= _MOST_STATES:
            break
    case, steps = (
        Case(jax_fused.gated_delta_rule, oracles.delta, draw.dtype),
        (batch, length, heads),
    )
    keys = _keys(draw, (batch, length, key_heads, size))
    normalizes = case.options["normalize_qk"] = draw.chance(0.6)
    length_of_keys = draw.pick(0.05, 1, 20) if normalizes else 1 / np.linalg.norm(keys, axis=3)
    level, spread = draw.pick((-9, 1), (-4, 1), (-4, 1), (-2, 3), (1, 1))  # Of the log of -g.
    by_channel = [size] * draw.chance(0.45)
    case.arrays = {
        "query": draw.normal(keys.shape, draw.pick(1, 1, 8)),
        "key": (keys * np.expand_dims(length_of_keys, -1)).astype(draw.dtype),
        "value": draw.normal((*steps, width), draw.pick(1, 1, 4), draw.pick(0, 0, 1)),
        "g": -np.exp(draw.normal((*steps, *by_channel), spread, level, "float32")),
        "beta": draw.generator.uniform(*draw.pick((0, 1), (0, 1), (0, 1e-3), (1, 1.9)), steps),
        "initial_state": draw.normal((batch, heads, size, width), dtype="float32"),
    }
    case.arrays["beta"] *= draw.generator.random(steps) > 0.05
    for name in ("g", "beta"):
        case.arrays[name] = case.arrays[name].clip(-1e4).astype(draw.weight_dtype())
    if draw.chance(0.3):
        case.options["scale"] = draw.pick(1.0, 0.3, -0.1)
    case = _whole_or_step(draw, case, jax_fused.gated_delta_step)
    if case.public is jax_fused.gated_delta_rule:
        draw.precision(case)
        whole = one_cta_for_each_head if min(size, width) > 64 else case.configs
        case.configs = draw.pick(case.configs, whole, whole, short_time_slices)
    return case


def _keys(draw, shape):
    """They may lean one way, as after SiLU, and may come in runs of equal ones."""
    keys = draw.normal(shape, 1, draw.pick(0, 0, 1), "float32")
    return keys[:, np.cumsum(draw.generator.random(shape[1]) < draw.pick(1, 1, 0.3, 0.02)) - 1]


def conv(draw):
    batch, length = draw.integer(1, 3), draw.size(draw.by_size((8, 140), (8, 400, 1500)))
    channels, width = draw.size(draw.by_size((20,), (1100,))), draw.integer(2, 8)
    case = Case(jax_fused.causal_conv1d, oracles.conv, draw.dtype)
    case.arrays = {
        "x": draw.normal((batch, length, channels), draw.pick(1, 10), draw.pick(0, 0, 3)),
        "weight": draw.normal((width, channels), width**-0.5, dtype=draw.weight_dtype()),
        "initial_state": draw.normal((batch, width - 1, channels)),
    }
    if draw.chance(0.6):
        case.arrays["bias"] = draw.normal(channels, dtype=draw.weight_dtype())
    case.options["activation"] = draw.pick("silu", "silu", None)
    return _whole_or_step(draw, case, jax_fused.causal_conv1d_step)


def _leading(draw, small_length):
    longest = draw.by_size((small_length,), (100, 600, 1400, 2600))
    return draw.by_size((1, 2), (1, 1, 2, 3, 9)), draw.size(longest), draw.pick(1, 1, 2, 3)


def _scan(draw, public, oracle, shape, groups, state):
    case, (batch, length, heads, *head_size) = Case(public, oracle, draw.dtype), shape
    arrays, wide = case.arrays, {"dtype": "float32"}
    arrays["x"] = draw.normal(shape, draw.pick(1, 1, 4), draw.pick(0, 0, 1))
    level = draw.pick(-6.0, -3.0, -3.0, 1.0)  # Of the log of the steps.
    if draw.chance(0.7):
        case.options["dt_softplus"] = True
        if draw.chance(0.7):
            arrays["dt_bias"], level = draw.normal(heads, 1, level, **wide), 0
        arrays["dt"] = draw.normal(shape[:3], draw.pick(1, 1, 3), level, draw.weight_dtype())
    else:
        arrays["dt"] = np.exp(draw.normal(shape[:3], 0.7, level, draw.weight_dtype()))
    rates = heads if head_size else (heads, state)
    arrays["A"] = -np.exp(draw.normal(rates, 1, draw.pick(0, 0, 2), **wide))
    by_state = (batch, length, *[groups] * (groups > 1 or draw.chance(0.3)), state)
    dtype = "float32" if draw.chance(0.15) else draw.dtype
    arrays["B"] = draw.normal(by_state, dtype=dtype)
    arrays["C"] = draw.normal(by_state, state**-0.5, dtype=dtype)
    if draw.chance(0.6):
        arrays["D"] = draw.normal((heads, *head_size) if draw.chance(0.4) else heads, **wide)
    if draw.chance(0.5):
        arrays["z"] = draw.normal(shape, draw.pick(1, 4))
    arrays["initial_state"] = draw.normal((batch, heads, *head_size, state), **wide)
    return case


def _first(case):
    return next(x for name, x in case.arrays.items() if name in oracles.PER_STEP)


def _in_pool(draw, case, name, count):
    state, slots = case.arrays[name], count + draw.integer(0, 3)
    case.arrays[name] = draw.normal((slots, *state.shape[1:]), dtype=state.dtype)
    indices = draw.generator.permutation(slots)[:count]
    for i in range(count):
        indices[i] = draw.pick(*[indices[i]] * 6, indices[0], -1, slots, -(2**31), 2**31 - 1)
    case.constants["state_indices"] = np.int32(indices)
    return indices


def _documents_in_pool(draw, case):
    case.arrays |= {name: x[:1] for name, x in case.arrays.items() if name in oracles.PER_STEP}
    count, ids = draw.integer(1, 4), draw.segment_ids(1, _first(case).shape[1])
    ids = case.constants["segment_ids"] = np.where(ids < 0, ids, ids % (count + 1))
    _in_pool(draw, case, "initial_state", count)
    case.oracle, case.infers = oracles.documents_in_pool(case.oracle), draw.chance(0.6)
    case.options["return_final_state"] = True
    case.mark(case.padding, (ids < 0) | (ids == count), *oracles.PER_STEP)
    case.padding["output 0"] = case.padding[next(iter(case.arrays))]
    return case


def _whole_or_step(draw, case, step):
    case.ill_conditioned = lambda name: True
    if draw.chance(0.25):
        case.public, case.arrays, whole = step, at_first_step(case.arrays), case.oracle
        case.oracle = oracles.one_step_of(whole)
        if draw.chance(0.6):
            indices = _in_pool(draw, case, "state", len(_first(case)))
            case.oracle = oracles.steps_in_pool(whole)
            case.mark(case.padding, indices < 0, *oracles.PER_STEP)
        return case
    if draw.chance(0.25):
        return _documents_in_pool(draw, case)
    if draw.chance(0.5):
        del case.arrays["initial_state"]
    case.options["return_final_state"] = draw.chance(0.6)
    if draw.chance(0.6):
        ids = case.constants["segment_ids"] = draw.segment_ids(*_first(case).shape[:2])
        is_chosen = (ids == draw.one_document(ids)) | (ids < 0)
        for masks, where in ((case.padding, ids < 0), (case.document, is_chosen)):
            case.mark(masks, where, *oracles.PER_STEP)
            masks["output 0"] = masks[next(iter(case.arrays))]
    return case
