"""`moe_mlp`: any routing, each option, and experts that stay apart."""

import functools

import jax
import numpy as np
import pytest

import jax_fused
import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    moe_inputs,
    normal,
    outputs_and_gradients,
    random_ids,
    with_flat_adapters,
)
from catalog import with_gradients
from covers import gpu_sized
from hard_inputs import filled

moe_mlp, oracle = with_flat_adapters(jax_fused.moe_mlp), with_flat_adapters(oracles.moe)

ROUTINGS = {
    "random, with repeats and strays": lambda shape: random_ids(shape, 4),
    "one expert": lambda shape: np.full(shape, 2),
    "no expert": lambda shape: np.resize([-1, 4, -(2**31), 2**31 - 1], shape),
}


def check(implementation, arrays, ids=None, **options):
    if ids is None:
        ids = random_ids(arrays["expert_weights"].shape, len(arrays["down"]))
    layer = functools.partial(moe_mlp, implementation=implementation)
    assert_accurate(layer, oracle, arrays, expert_ids=np.int32(ids), **options)


def inputs_for(implementation, tokens, dtype="bfloat16"):
    sizes = (16, 8) if implementation == "interpret" else (136, 200)
    return moe_inputs((tokens,), 3, *sizes, 4, 5, dtype)


@pytest.mark.each_value
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize("tokens", [5, 50])
def test_any_routing(implementation, routing, tokens):
    check(implementation, inputs_for(implementation, tokens), routing((tokens, 3)), scale=0.5)


@pytest.mark.each_value
@pytest.mark.parametrize(
    "shape",
    [
        ((), 1, 8, 8, 1),
        ((2, 3), 9, 33, 67, 11),
        gpu_sized(((70,), 2, 72, 24, 3)),
        gpu_sized(((700,), 4, 264, 328, 9)),
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("dtypes", [("bfloat16",), ("float16", "float32"), ("float32",)], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_ragged_shapes(implementation, shape, rank, dtypes, activation):
    check(implementation, moe_inputs(*shape, rank, *dtypes), activation=activation)


def test_a_hidden_width_that_ends_between_the_parts_of_a_tile(gpu_kernel):
    check(gpu_kernel, moe_inputs((100,), 2, 192, 96, 3, None, "bfloat16"))


@pytest.mark.parametrize("tokens", [7, gpu_sized(300)])
def test_gpt_oss_at_and_beyond_its_limits(implementation, tokens):
    """Gate and up are small integers, so no rounding moves one across a limit."""
    arrays = moe_inputs((tokens,), 2, 72, 80, 4, 1, "bfloat16")
    del arrays["gate_up_a"], arrays["gate_up_b"]
    for name, factor in {"x": 1, "gate_up": 6, "gate_up_bias": 1}.items():
        arrays[name] = (arrays[name] * factor).round().astype("bfloat16")
    total = np.float32(arrays["x"]) @ np.float32(arrays["gate_up"])
    assert {-8, -7, 7, 8} <= set(total.ravel())
    check(implementation, arrays, activation="gpt_oss")


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gates_far_from_zero(kernel, activation):
    arrays = moe_inputs((7,), 2, 16, 8, 3, None, "bfloat16")
    arrays["gate_up"][..., :8] *= 1e10
    check(kernel, arrays, activation=activation)


@pytest.mark.parametrize(
    "shape",
    [((0,), 2, 8, 8, 3), ((4,), 0, 8, 8, 3), ((4,), 2, 8, 0, 3), ((4,), 2, 8, 8, 0)],
    ids=str,
)
@pytest.mark.parametrize("implementation", ["interpret", "xla"])
def test_empty_arrays(implementation, shape):
    check(implementation, moe_inputs(*shape, 2))


def test_adapters_of_two_ranks_share_a_traced_scale(implementation):
    arrays, other = (moe_inputs((6,), 2, 16, 8, 3, rank) for rank in (2, 5))
    arrays |= {"down_a": other["down_a"], "down_b": other["down_b"], "scale": np.float32(0.7)}
    check(implementation, arrays)


def test_gate_and_up_may_have_an_axis_of_their_own():
    arrays, ids = moe_inputs((6,), 2, 16, 8, 3, 2), random_ids((6, 2), 3)
    paired = ("gate_up", "gate_up_b", "gate_up_bias")
    halves = {name: arrays[name].reshape(*arrays[name].shape[:-1], 2, 8) for name in paired}
    assert_same_bits(*(moe_mlp(**arrays | own, expert_ids=ids) for own in (halves, {})))


@pytest.mark.parametrize("tokens", [5, gpu_sized(200)])
def test_quantised_experts(implementation, tokens):
    arrays = moe_inputs((tokens,), 2, 40, 24, 3, 4, "bfloat16")
    frozen = {
        "gate_up": jax_fused.quantize(arrays.pop("gate_up"), activation_max=np.ones((3, 40))),
        "down": jax_fused.quantize(arrays.pop("down"), dtype="float8_e4m3fn"),
    }
    exact = {name: np.float64(w.dequantize()) for name, w in frozen.items()}
    assert_accurate(
        functools.partial(moe_mlp, **frozen, implementation=implementation),
        lambda x, **others: oracle(
            x=x, **{k: w.astype(x.dtype) for k, w in exact.items()}, **others
        ),
        arrays,
        expert_ids=random_ids((tokens, 2), 3),
    )


@pytest.mark.parametrize("tokens", [12, 50])
def test_an_experts_nan_reaches_only_its_tokens(implementation, tokens):
    """Nor does the weight of a stray id reach anything."""
    arrays, ids = inputs_for(implementation, tokens), random_ids((tokens, 3), 4)
    marked = dict.fromkeys(arrays, np.arange(4) == 1)
    marked |= {"x": np.zeros(tokens, bool), "expert_weights": (ids < 0) | (ids > 3)}
    layer = functools.partial(moe_mlp, expert_ids=ids, implementation=implementation)
    run = jax.jit(functools.partial(outputs_and_gradients, layer))
    is_apart = (ids != 1).all(1)
    assert is_apart.any()

    def others(value):
        given = {name: filled(x, marked[name], value) for name, x in arrays.items()}
        results = jax.device_get(run(given, normal(9, arrays["x"].shape, "bfloat16")))
        gradients = results["gradients"]
        by_token = results["outputs"], gradients.pop("x"), gradients.pop("expert_weights")
        return [x[is_apart] for x in by_token], [np.delete(x, 1, 0) for x in gradients.values()]

    assert_same_bits(others(np.nan), others(1))


def test_the_same_bits_on_every_run(gpu_kernel):
    arrays = moe_inputs((4000,), 3, 136, 200, 4, 5, "bfloat16")
    layer = functools.partial(
        moe_mlp, expert_ids=random_ids((4000, 3), 4), implementation=gpu_kernel
    )
    run = jax.jit(with_gradients(layer))
    assert_same_bits([run(arrays) for _ in range(5)], [run(arrays)] * 5)


def test_the_xla_path_has_forward_derivatives(in_full_precision):
    arrays, ids = moe_inputs((6,), 2, 8, 8, 3, 2), random_ids((6, 2), 3)
    layers = functools.partial(moe_mlp, implementation="xla"), oracle
    assert_close(
        *(jax.jvp(lambda x, f=f: f(**x, expert_ids=ids), [arrays], [arrays]) for f in layers)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "relu"}, "activation='relu' is not known"),
        ({"expert_ids": np.zeros((5, 2), "i")}, r"expert_ids .* \[..., k\] = \[6, any\]"),
        ({"expert_ids": np.zeros((6, 2), "f")}, "expert_ids has dtype float32"),
        ({"expert_weights": np.zeros((6, 3), "f")}, r"expert_weights .* = \[6, 2\]"),
        ({"gate_up": np.zeros((3, 8, 16), "f").mT}, r"gate_up .* \[E, D, 2I\] = \[3, 8, 8\]"),
        ({"gate_up": np.zeros((3, 8, 4, 2), "f")}, r"gate_up has shape \(3, 8, 4, 2\)"),
        ({"down": np.zeros((3, 8, 4), "f")}, r"down .* \[E, I, D\] = \[any, any, 8\]"),
        ({"down": np.zeros((3, 4, 8), "float16")}, "down has dtype float16, but x has float32"),
        ({"down_adapter": np.zeros((2, 3, 4), "f")}, r"down_adapter is ndarray. Pass arrays"),
        ({"down_adapter": (np.zeros((3, 4, 2), "f"), None)}, r"down_adapter\[1\] is NoneType"),
        ({"gate_up_bias": np.zeros((3, 4), "f")}, r"gate_up_bias .* \[E, 2I\] = \[3, 8\]"),
    ],
)
def test_bad_arguments(changes, message):
    arrays = moe_inputs((6,), 2, 8, 4, 3, None) | {"expert_ids": random_ids((6, 2), 3)}
    with pytest.raises(ValueError, match=message):
        jax_fused.moe_mlp(**arrays | changes)
