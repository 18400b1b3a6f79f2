"""`grouped_matmul` and `moe_mlp`. M rows, E groups or experts, K inputs, N outputs, rank r."""

import dataclasses
import functools
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._gemm import arguments
from jax_fused._gemm.formats import is_packed, shape_of
from jax_fused._gemm.options import Call
from jax_fused._gemm.quantized import QuantizedWeight
from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped import op, sharding
from jax_fused._ops.grouped.groups import PAIRED, operand_name, weights_of
from jax_fused._ops.grouped.options import Gating, LayerOptions

Adapter = tuple[ArrayLike, ArrayLike]


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike | QuantizedWeight,
    group_sizes: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ w[e] + scale * (x @ a[e]) @ b[e] + bias[e]`, where e is each row's group.

    The layout is that of `jax.lax.ragged_dot`: group 0 has the first `group_sizes[0]` rows, and so
    on. A negative size counts as 0, and the groups are cut off at row M. Rows past their sum give
    0, whatever they hold. No group's values, even NaN, reach another's rows or gradients. The
    products take operands in x's dtype and are summed in float32.

    M, E, K and N may be sharded. Weights that are sharded along E are never gathered.

    Args:
      x: [M, K], sorted by group.
      w: [E, K, N], in x's dtype, or a frozen `QuantizedWeight`.
      group_sizes: [E] integers, which may be traced.
      a: [E, K, r], in any float dtype, or None for no adapter.
      b: [E, r, N], likewise.
      scale: of the adapter.
      bias: [E, N], in any float dtype.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      [M, N], in x's dtype.
    """
    x = arguments.shaped("x", x, "[M, K]", None, None)
    if (a is None) != (b is None):
        raise ValueError(f"{'b' if b is None else 'a'} is None. An adapter needs both a and b.")
    names = {"w": "w", "a": "a", "b": "b", "bias": "bias"}
    arrays = {"x": x} | _projection(names, x, w, a, b, bias, E=None, K=x.shape[1], N=None)
    sizes = checks.integer_array("group_sizes", group_sizes)
    checks.check_shape("group_sizes", sizes, "[E]", arrays["w"].shape[0])
    call, arrays = _call("fused_grouped_matmul", arrays, w, "a", scale, precision, implementation)
    return _matmul(call, arrays, sizes)


def moe_mlp(
    x: ArrayLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    gate_up: ArrayLike | QuantizedWeight,
    down: ArrayLike | QuantizedWeight,
    *,
    activation: Gating = "silu",
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
    scale: ArrayLike = 1.0,
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The sum over j of `expert_weights[j] * down_e(activation(gate_e(x)) * up_e(x))`.

    e is `expert_ids[j]`, and each of the three is a `grouped_matmul`. No token is dropped. An id
    outside `[0, E)` adds nothing, whatever its weight. No expert's values, even NaN, reach a token
    that did not choose it. Sums are float32, and each matmul's result is rounded to x's dtype.

    The leading dimensions, E and I may be sharded. To shard I, give `gate_up`, its b and its bias
    a last axis of `[2, I]` in place of `[2I]`. Weights so sharded, or along E, are never gathered.
    As `[2I]`, each call first exchanges their shards, or under Auto mesh axes may gather them.

    Args:
      x: [..., D].
      expert_ids: [..., k] integers. A token may name an expert twice.
      expert_weights: [..., k], in any float dtype.
      gate_up: [E, D, 2I], with the gate first, in x's dtype. Or a frozen `QuantizedWeight`.
      down: [E, I, D], likewise.
      activation: "silu", "gelu" in its tanh form, or "gpt_oss". The last caps the gate at 7, clips
        up to [-7, 7], and gives `gate * sigmoid(1.702 * gate) * (up + 1)`.
      gate_up_adapter: a pair `(a, b)` of [E, D, r] and [E, r, 2I], in any float dtype.
      down_adapter: a pair of [E, I, r] and [E, r, D]. Its rank may differ.
      scale: of both adapters.
      gate_up_bias: [E, 2I], in any float dtype.
      down_bias: [E, D], likewise.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      [..., D], in x's dtype.
    """
    x = checks.float_array("x", x)
    if not 1 <= x.ndim <= op.MAX_LEADING_DIMENSIONS + 1:
        raise ValueError(
            f"x has shape {x.shape}. It must be [..., D], with at most "
            f"{op.MAX_LEADING_DIMENSIONS} leading dimensions."
        )
    if activation not in get_args(Gating):
        raise ValueError(
            f'activation={activation!r} is not known. Use "silu", "gelu" or "gpt_oss".'
        )
    ids = checks.indices("expert_ids", expert_ids)
    checks.check_shape("expert_ids", ids, "[..., k]", *x.shape[:-1], None)
    weights = checks.real_array("expert_weights", expert_weights)
    arrays = {
        "x": x,
        "expert_weights": arguments.shaped("expert_weights", weights, "[..., k]", *ids.shape),
    }
    width = x.shape[-1]
    arrays |= _of_layer("down", x, down, down_adapter, down_bias, E=None, I=None, D=width)
    experts, hidden = arrays["down"].shape[:2]
    sizes = {"E": experts, "D": width, "2I": 2 * hidden}
    arrays |= _of_layer("gate_up", x, gate_up, gate_up_adapter, gate_up_bias, **sizes)
    call, arrays = _call(
        "fused_moe_mlp", arrays, gate_up, "gate_up_a down_a", scale, precision, implementation
    )
    own: dict[str, Any] = {"gating": activation, "down_four_bit": arguments.four_bit(down)}
    options = LayerOptions(**vars(call.options) | own)
    return _layer(dataclasses.replace(call, options=options), arrays, ids)


def _projection(
    names: dict[str, str], x: jax.Array, w: Any, a: Any, b: Any, bias: Any, /, **sizes: Any
) -> Arrays:
    """`names` are the caller's for w, a, b and the bias."""
    arrays = arguments.weight(names["w"], w, x, **sizes)
    (groups, inputs, outputs), (_, k, n) = shape_of(arrays), sizes
    if a is not None or b is not None:
        arrays["a"] = arguments.shaped(names["a"], a, f"[E, {k}, r]", groups, inputs, None)
        rank = arrays["a"].shape[2]
        arrays["b"] = arguments.shaped(names["b"], b, f"[E, r, {n}]", groups, rank, outputs)
    if bias is not None:
        arrays["bias"] = arguments.shaped(names["bias"], bias, f"[E, {n}]", groups, outputs)
    return arrays


def _of_layer(name: str, x: jax.Array, w: Any, adapter: Any, bias: Any, /, **sizes: Any) -> Arrays:
    is_pair = isinstance(adapter, tuple | list) and len(adapter) == 2
    if adapter is not None and not (is_pair and adapter[0] is not None):
        raise ValueError(
            f"{name}_adapter is {type(adapter).__name__}. Pass arrays (a, b), or None."
        )
    pair = f"{name}_adapter"
    names = {"w": name, "a": f"{pair}[0]", "b": f"{pair}[1]", "bias": f"{name}_bias"}
    given = dict(zip(names, (w, *(adapter or (None, None)), bias), strict=True))
    in_halves: Arrays = {}
    for own, ndim in {"w": 3, "b": 3, "bias": 2}.items():
        if name == "gate_up" and getattr(given[own], "shape", ())[ndim - 1 : -1] == (2,):
            # Only the checks see these in the usual form, and under jit nothing computes it.
            parts, given[own] = _parts_and_joined(names[own], own, given[own])
            in_halves |= parts
    arrays = _projection(names, x, *given.values(), **sizes)
    if name == "gate_up" and is_packed(arrays["w"]) and sizes["2I"] % 4:
        raise ValueError(f"gate_up is in 4 bits, so I must be even, not {sizes['2I'] // 2}.")
    return {operand_name(name, own): array for own, array in (arrays | in_halves).items()}


def _parts_and_joined(name: str, own: str, value: Any) -> tuple[Arrays, Any]:
    """Its arrays that end in `[2, I]`, and the whole with `[2I]` in their place."""
    if not isinstance(value, QuantizedWeight):
        array = checks.float_array(name, value)
        return {own: array}, sharding.joined_halves(array)
    fields = {"w": "values", "scales": "scales", "zeros": "zeros"}
    given = {own: getattr(value, field) for own, field in fields.items()}
    parts = {own: checks.array(name, x) for own, x in given.items() if x is not None}
    if stray := [fields[own] for own, x in parts.items() if x.shape[-2:-1] != (2,)]:
        raise ValueError(f"{name}.values ends in [2, I], so {name}.{stray[0]} must too.")
    joined: dict[str, Any] = {fields[own]: sharding.joined_halves(x) for own, x in parts.items()}
    return parts, dataclasses.replace(value, **joined)


def _call(
    name: str, arrays: Arrays, w: Any, scaled: str, scale: Any, precision: Any, implementation: Any
) -> tuple[Call, Arrays]:
    options = {"scale": scale, "precision": precision, "implementation": implementation}
    return arguments.call(name, arrays, scaled, w=w, **options, int8_activations=False)


@functools.partial(jax.jit, static_argnums=0)
def _matmul(call: Call, arrays: Arrays, group_sizes: jax.Array) -> jax.Array:
    x, sizes = arrays["x"], sharding.whole(group_sizes)
    rows = jnp.asarray(x.shape[0], jnp.int32)
    # A sum reaches M before it can wrap round, and the running maximum then stays there.
    sums = jnp.cumsum(checks.clipped(sizes, 0, rows).astype(jnp.uint32), dtype=jnp.uint32)
    stops = jax.lax.cummax(jnp.minimum(sums, rows.astype(jnp.uint32))).astype(jnp.int32)
    bounds = {"starts": jnp.pad(stops, (1, 0))[:-1], "stops": stops}
    taken = sharding.axes_along(arrays["w"], 0)
    y = op.matmul(call, arrays | bounds | {"x": sharding.gathered(x, taken)})
    return sharding.split_like(x, y, taken)


@functools.partial(jax.jit, static_argnums=0)
def _layer(call: Call, arrays: Arrays, ids: jax.Array) -> jax.Array:
    x, experts = arrays["x"], arrays["down"].shape[0]
    if x.ndim == 1:  # vmap needs a row dimension to merge into.
        one_row = {name: arrays[name][None] for name in ("x", "expert_weights")}
        return _layer(call, arrays | one_row, ids[None])[0]
    weights = weights_of("gate_up", arrays)
    for name in weights.keys() & PAIRED:
        # Scales and zero points are in the form of their values.
        if weights[name if name in ("b", "bias") else "w"].ndim == (2 if name == "bias" else 3):
            arrays = arrays | {operand_name("gate_up", name): sharding.in_halves(weights[name])}
    is_known = (ids >= 0) & (ids < jnp.asarray(experts, jnp.int32))
    arrays = arrays | {"chosen_numbers": jnp.where(is_known, ids + 1, 0)}
    return sharding.over_experts(call, arrays | {"expert_numbers": op.numbers(experts)})
