"""Random calls of dense attention."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
import oracles
from accuracy import attention_dropout_factors
from fuzz.case import Case
from mod_recipes import closing_over, recipes

_HEAD_SIZES = (*[64, 128] * 4, 8, 16, 20, 32, 40, 72, 80, 96, 100, 120, 136, 192, 192, 256, 256)
_HEAD_SIZES += (256, 264, 512, 512)
_MOST_SCORES = 1.5e7
_SUMS = ("scale", "sinks", "alibi_slopes", "bias", "table", "key_scale", "value_scale")


def heads_and_sizes(draw):
    key_heads = draw.by_size((1, 2), (1, 1, 2, 3, 4, 8))
    heads = key_heads * draw.by_size((1, 2), (1, 1, 2, 3, 4, 5, 7, 8, 16))
    sizes = [draw.by_size((5, 8, 16, 24), _HEAD_SIZES) for _ in range(2)]
    if sizes[0] == 192 and draw.chance(0.7):  # As in DeepSeek.
        return heads, key_heads, 192, 128
    return heads, key_heads, sizes[0], sizes[draw.chance(0.3)]


def fits(batch, queries, keys, heads, *sizes):
    return batch * heads * max(queries * keys, 2 * (queries + keys) * max(sizes)) <= _MOST_SCORES


def skewed(draw, query_shape, key_shape, value_shape):
    """Real keys and values share large means, and large queries put most weight on one key."""
    size = draw.smallness()
    return (
        draw.normal(query_shape, draw.pick(1, 1, 1, 3, 6)),
        draw.normal(key_shape, draw.pick(1, 1, 2), draw.pick(0, 0, 0.5, 10)),
        draw.normal(value_shape, size * draw.pick(1, 1, 10), size * draw.pick(0, 0, 1, 5)),
    )


def shared_options(draw, case, heads, head_size, keys):
    draw.precision(case)
    if draw.chance(0.3):
        case.options["scale"] = draw.pick(0.5, 2.0, -1.0, 1e-3) * head_size**-0.5
    elif draw.chance(0.1):  # A power of two, since a traced scale rounds the query once more.
        case.arrays["scale"] = np.asarray(draw.pick(0.125, -0.0625), np.float32)
        step = float(jnp.finfo(draw.dtype).smallest_subnormal)  # Of the scaled query's gradient.
        case.floors["scale"] = step * np.linalg.norm(np.float64(case.arrays["query"]).ravel())
    if draw.chance(0.2):
        case.options["logits_soft_cap"] = draw.pick(2.0, 30.0, 100.0)
    if draw.chance(0.2):
        case.arrays["sinks"] = draw.normal(heads, draw.pick(1, 5), dtype=draw.weight_dtype())
    if draw.chance(0.2):
        case.arrays["alibi_slopes"] = np.float32(2 ** (-8 * np.arange(1, heads + 1) / heads))
    if draw.chance(0.35):
        case.options["return_residual"] = True
    if draw.chance(0.35):
        left = draw.pick(0, 1, 63, 64, 127, 128, draw.integer(0, keys), draw.integer(0, keys))
        window = left, draw.pick(0, 0, 1, 64, draw.integer(0, keys))
        if draw.chance(0.3):
            case.constants["local_window_size"] = np.int32(window)
        else:
            case.options["local_window_size"] = window
    # Rounding d_logits costs dq in proportion to the keys' mean, which plain JAX may not pay.
    mean = abs(np.float32(case.arrays.get("key", case.arrays.get("key_pages"))).mean())
    has_mean, case.cancels = mean > 5, 1 + mean
    sums = _SUMS + ("query",) * int(has_mean)
    case.ill_conditioned = lambda name: name in sums or draw.dtype == "float32"


def dense(draw):
    decodes = draw.chance(0.2)
    has_long_rows = not draw.is_small and draw.chance(0.15)  # Training then promotes its sums.
    while True:
        heads, key_heads, head_size, value_size = heads_and_sizes(draw)
        batch = draw.by_size((1, 2), (1, 2, 2, 3, 5, 8, 33 if decodes else 4))
        longest = draw.by_size((80,), (64, 200, 700, 1500, 3000))
        queries = draw.pick(1, 1, 2, 3, 7, 16) if decodes else draw.size(longest, 17)
        keys = (
            draw.size(longest * (4 if decodes else 1)) if decodes or draw.chance(0.4) else queries
        )
        keys = draw.size(20000, 4097) if has_long_rows else keys
        if fits(batch, queries, keys, heads, head_size, value_size):
            break
    case = Case(jax_fused.dot_product_attention, oracles.attention, draw.dtype)
    shapes = [(batch, keys, key_heads, size) for size in (head_size, value_size)]
    inputs = skewed(draw, (batch, queries, heads, head_size), *shapes)
    case.arrays |= dict(zip(("query", "key", "value"), inputs, strict=True))
    shared_options(draw, case, heads, head_size, keys)
    scores = (batch, heads, queries, keys)
    case.options["is_causal"] = draw.chance(0.25 if has_long_rows else 0.55)
    if draw.chance(0.2):
        shape = [size if draw.chance(0.6) else 1 for size in scores]
        case.arrays["bias"] = draw.normal(shape, draw.pick(1, 4), dtype=draw.weight_dtype())
    if draw.chance(0.2):
        shape = [size if draw.chance(0.6) else 1 for size in scores]
        case.constants["mask"] = _mask(draw, shape)
    mods(draw, case, scores)
    if draw.chance(0.6 if decodes or has_long_rows else 0.3):
        if draw.chance(0.5):
            case.options["query_offset"] = draw.pick(keys - queries, draw.integer(-queries, keys))
        else:
            offsets = draw.generator.integers(-queries, keys, draw.pick((), batch), np.int32)
            case.constants["query_offset"] = np.asarray(offsets)
    if keys <= 1100 and batch * keys * keys <= _MOST_SCORES and draw.chance(0.15):
        _dropout(draw, case, scores)
    if draw.chance(0.3):
        case.options["deterministic_backward"] = True
    else:
        case.unrepeatable = ("query", "scale")
    _pad(draw, case, scores)
    return case


def _mask(draw, shape):
    """At random, or with whole squares kept and hidden."""
    mask = draw.generator.random(shape) < draw.pick(0.02, 0.5, 0.9)
    if draw.chance(0.6):
        side = draw.by_size((16, 64), (64, 128, 128, 200))
        kinds = draw.generator.integers(0, 3, (*shape[:2], *(x // side + 1 for x in shape[2:])))
        kinds = kinds.repeat(side, 2).repeat(side, 3)[..., : shape[2], : shape[3]]
        mask = (kinds == 1) | (mask & (kinds == 2))
    return mask


def mods(draw, case, scores):
    (batch, heads, queries, keys), makers = scores, {}
    longest, size = max(queries, keys), draw.size(max(keys // 2, 1))
    if draw.chance(0.3):
        images = np.sort(draw.generator.integers(0, 6, (batch, longest), np.int32))
        makers["mask_mod"], numbers = draw.pick(
            (lambda numbers: recipes.prefix_lm(numbers), draw.generator.integers(0, keys, batch)),
            (lambda numbers: recipes.image_blocks(numbers), np.where(images % 2, images, -1)),
            (lambda numbers: recipes.chunks(numbers), size),
            (lambda numbers: recipes.neighbourhood(longest // 20 + 1, 20, numbers), 5),
            (lambda numbers: lambda b, h, q, k: abs(q - k) < numbers * (h + b), size),
        )
        case.constants["numbers"] = np.asarray(numbers, np.int32)
    if draw.chance(0.3):
        makers["score_mod"], shape = draw.pick(
            (lambda: lambda s, *_: 30 * jnp.tanh(s / 30), None),
            (lambda table: recipes.t5_bias(table), (32, heads)),
            (lambda table: lambda s, b, h, q, k: s + table[h, (q - k) % longest], (heads, longest)),
            (lambda table: lambda s, b, h, q, k: s + table[b, k] * (q % 3), (batch, keys)),
            (lambda table: lambda s, b, h, q, k: s * jax.nn.sigmoid(table[h]), (heads,)),
        )
        if shape:
            case.arrays["table"] = draw.normal(shape, dtype=draw.weight_dtype())
    if makers:
        case.public, case.oracle = (closing_over(x, **makers) for x in (case.public, case.oracle))


def _dropout(draw, case, scores):
    rate, key = draw.pick(0.1, 0.5), jax.random.key(draw.integer(0, 999))
    broadcast = {"broadcast_dropout": draw.chance(0.3)}
    case.own_options |= {"dropout_rate": rate, "dropout_key": key, **broadcast}
    is_kept = attention_dropout_factors(scores, rate, key, **broadcast) > 0
    case.oracle_arrays["dropout_factors"] = np.float32(is_kept) / np.float32(1 - rate)


def _pad(draw, case, scores):
    batch, _, queries, keys = scores
    is_padding = [np.zeros((batch, length), bool) for length in (queries, keys)]
    for name, padding in zip(
        ("query_seq_lengths", "key_value_seq_lengths"), is_padding, strict=True
    ):
        if draw.chance(0.35):
            most = padding.shape[1]
            lengths = [draw.pick(0, most, *(draw.size(most) for _ in range(4))) for _ in padding]
            case.constants[name] = np.int32(lengths)
            padding |= np.arange(most) >= case.constants[name][:, None]
    if draw.chance(0.35):
        ids = draw.segment_ids(batch, max(queries, keys))
        pair, chosen = (ids[:, -queries:], ids[:, :keys]), draw.one_document(ids)
        case.constants["segment_ids"] = ids if queries == keys else pair
        is_padding = [padding | (own < 0) for padding, own in zip(is_padding, pair, strict=True)]
        _mark_tokens(case, case.document, *(own == chosen for own in pair))
    _mark_tokens(case, case.padding, *is_padding)
    if "bias" in case.arrays and case.arrays["bias"].shape[::2] == scores[::2]:
        case.padding["bias"] = is_padding[0][:, None, :, None]


def _mark_tokens(case, masks, of_queries, of_keys):
    case.mark(masks, of_queries, "query")
    case.mark(masks, of_keys, "key", "value")
    masks |= {"output 0": masks["query"], "output 1": of_queries[..., None]}
