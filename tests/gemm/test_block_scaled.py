"""Bases with a scale for each group of inputs, in 4 or 8 bits: the quantiser, and each op."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import accuracy
import jax_fused
import oracles
from accuracy import assert_accurate, assert_close, lora_inputs, normal
from catalog import DORA, LOHA, LOKR, for_each, with_gradients
from jax_fused import QuantizedWeight, dequantize, lora_matmul, quantize
from meshes import AUTO, EXPLICIT, for_each_axis_type, make_mesh, on
from programs import moved_shapes

FP8 = "float8_e4m3fn"
FOUR_BIT = ["nf4", "int4", "mxfp4", "fp4"]


def quantized(w, stored, group_size=16, **options):
    return jax.device_get(quantize(w, stored, group_size, **options))


def skewed(shape):
    """Each group of 16 inputs has its own size and mean."""
    sizes = np.exp(3 * normal(1, (shape[0] // 16, 1, shape[1])))
    return (sizes * (normal(0, shape).reshape(-1, 16, shape[1]) + normal(2, sizes.shape))).reshape(
        shape
    )


def check(function, oracle, arrays, implementation, **bases):
    own = {name: x for name, x in arrays.items() if name not in bases}
    function = functools.partial(function, implementation=implementation)
    assert_accurate(function, oracles.dequantizing(oracle), own, **bases)


@pytest.mark.parametrize("stored", FOUR_BIT)
def test_each_entry_gets_the_nearest_code(stored):
    w = skewed((64, 33))
    q = quantized(w, stored)
    assert (q.shape, q.values.shape, q.scales.shape) == ((64, 33), (64, 17), (4, 33))
    restored = np.asarray(dequantize(q))
    np.testing.assert_allclose(restored, oracles.dequantized(q, "float32"), rtol=1e-5)
    every = (dataclasses.replace(q, values=np.full_like(q.values, 17 * code)) for code in range(16))
    least = np.min([abs(dequantize(x) - w) for x in every], 0)
    largest = abs(w).reshape(4, 16, 33).max(1).repeat(16, 0)
    assert (abs(restored - w) <= least + 1e-6 * largest).all()
    widest_gap = {"nf4": 0.304, "int4": 2 / 15, "mxfp4": 1 / 2, "fp4": 1 / 3}[stored]
    assert (least <= 0.5001 * widest_gap * largest).all()


def test_mxfp4_rounds_as_its_standard_says():
    w = np.r_[4, np.arange(-31, 32) / 4].astype("float32")[:, None]  # With every tie.
    expected = w.clip(-6, 6).astype(jnp.float4_e2m1fn).astype("float32")
    np.testing.assert_array_equal(dequantize(quantize(w * 2**-20, "mxfp4", 64)), expected * 2**-20)


@pytest.mark.parametrize("stored", [*FOUR_BIT, FP8])
def test_zeros_stay_zero_and_nan_stays_in_its_group(stored):
    w = normal(0, (48, 4))
    w[:16, 0], w[20, 1], w[40, 2] = 0, np.nan, np.inf
    restored = np.asarray(dequantize(quantize(w, stored, 16))).reshape(3, 16, 4)
    assert not restored[0, :, 0].any()
    np.testing.assert_array_equal(np.argwhere(~np.isfinite(restored).all(1)), [[1, 1], [2, 2]])


@pytest.mark.parametrize(("stored", "inputs", "groups"), [("nf4", 128, 2), ("int4", 576, 9)])
def test_the_default_group_divides_k(stored, inputs, groups):
    assert quantize(np.ones((inputs, 2)), stored).scales.shape == (groups, 2)


@pytest.mark.each_pair
@pytest.mark.parametrize("stored", FOUR_BIT)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_pair_of_codes_converts_exactly(kernel, stored, dtype, in_full_precision):
    """Neighbouring inputs share a register and a lookup, and neighbouring outputs a word."""
    codes = np.random.default_rng(0).permuted(np.tile(np.arange(256), (8, 1)), axis=1)
    codes = np.stack([codes & 15, codes >> 4], 1).reshape(16, 256).astype("uint8")
    values = codes[:, ::2] | codes[:, 1::2] << 4
    w = QuantizedWeight(values, np.full((1, 256), 2, "float32"), format=stored)
    expected = 2 * (oracles.CODES[stored][codes] - 8 * (stored == "int4"))
    multiply = functools.partial(lora_matmul, w=w, a=None, b=None, implementation=kernel)
    for rows in (16, 80):
        y = multiply(np.eye(rows, 16, dtype=jnp.dtype(dtype)))[:16]
        np.testing.assert_allclose(np.float64(y), np.float64(expected.astype(y.dtype)), rtol=1e-5)


@pytest.mark.each_value
@pytest.mark.parametrize("stored", [*FOUR_BIT, "int8", FP8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group_size"),
    [(1, 576, 132, 64), (19, 96, 40, 48), (3, 256, 36, 256), (5, 24, 33, 8), (70, 64, 40, 32)],
)
def test_lora(implementation, stored, dtype, rows, inputs, outputs, group_size):
    arrays = lora_inputs((rows,), inputs, outputs, 5, dtype, "float32")
    w = quantized(arrays["w"], stored, group_size)
    check(lora_matmul, oracles.lora, arrays, implementation, w=w)


@pytest.mark.each_value
@pytest.mark.parametrize("stored", ["nf4", "int4", "mxfp4", FP8])
@pytest.mark.parametrize("rows", [1, 16, 33, 300])
def test_many_tiles(gpu_kernel, stored, rows):
    arrays = lora_inputs((rows,), 1152, 8712, 16, "bfloat16")
    check(lora_matmul, oracles.lora, arrays, gpu_kernel, w=quantized(arrays["w"], stored, 64))


OPTIONAL_PARTS = {
    "16-bit scales": lambda w: {"scales": w.scales.astype("float16")},
    "no zeros": lambda w: {"zeros": None},
    "g_idx": lambda w: {"group_index": np.random.default_rng(0).integers(4, size=64, dtype="i4")},
    "smoothed": lambda w: {"input_scales": np.exp(normal(3, 64))},
}


@pytest.mark.each_value
@pytest.mark.parametrize("changes", OPTIONAL_PARTS.values(), ids=OPTIONAL_PARTS)
def test_each_optional_part(implementation, changes):
    arrays = lora_inputs((3,), 64, 40, 5, "bfloat16")
    w = quantized(arrays["w"], "int4")
    check(lora_matmul, oracles.lora, arrays, implementation, w=dataclasses.replace(w, **changes(w)))


def test_what_stands_for_no_number_gives_nan(implementation):
    x, w = np.ones((2, 32), jnp.bfloat16), quantized(np.ones((32, 8)), "mxfp4")
    multiply = functools.partial(lora_matmul, x, a=None, b=None, implementation=implementation)
    scales = np.where(np.arange(8) == 3, 255, w.scales).astype("uint8")
    y = multiply(dataclasses.replace(w, scales=scales))
    np.testing.assert_array_equal(np.isnan(np.float32(y[0])), np.arange(8) == 3)
    for stray in (-1, 2):
        y = multiply(dataclasses.replace(w, group_index=np.int32([stray] + [0] * 31)))
        assert np.isnan(np.float32(y)).all()


@pytest.mark.each_value
@for_each([DORA, LOHA, LOKR])
def test_the_other_kinds(op, implementation):
    arrays = op.inputs("float16")
    check(op.function, op.oracle, arrays, implementation, w=quantized(arrays["w"], "nf4"))


@pytest.mark.each_value
@pytest.mark.parametrize("rows", [5, 70])
def test_many_adapters(implementation, rows):
    arrays, ids = (
        accuracy.multi_lora_inputs((rows,), 64, 40, 3, 4, "bfloat16"),
        accuracy.random_ids(rows, 3),
    )
    functions = (
        functools.partial(f, adapter_ids=ids)
        for f in (jax_fused.multi_lora_matmul, oracles.multi_lora)
    )
    check(*functions, arrays, implementation, w=quantized(arrays["w"], "nf4"))


def experts_case(tokens, dtype):
    arrays = accuracy.moe_inputs((tokens,), 2, 32, 64, 4, 3, dtype)
    bases = {
        "gate_up": quantized(arrays["gate_up"], "mxfp4"),
        "down": quantized(arrays["down"], "int4"),
    }
    layers = map(accuracy.with_flat_adapters, (jax_fused.moe_mlp, oracles.moe))
    ids = accuracy.random_ids((tokens, 2), 4)
    return *(functools.partial(layer, expert_ids=ids) for layer in layers), arrays, bases


@pytest.mark.each_value
@pytest.mark.parametrize("tokens", [3, 70])
def test_experts(implementation, tokens):
    layer, oracle, arrays, bases = experts_case(tokens, "bfloat16")
    check(layer, oracle, arrays, implementation, **bases)


def test_columns_can_be_reordered_without_rounding_again():
    w, columns = quantized(skewed((32, 10)), "int4"), np.r_[0:10:2, 1:8:2]
    np.testing.assert_array_equal(dequantize(w.take_columns(columns)), dequantize(w)[:, columns])
    with pytest.raises(ValueError, match=r"integers in \[0, 10\)"):
        w.take_columns([10])


@pytest.mark.parametrize("implementation", [None, "xla", "interpret"])
@pytest.mark.usefixtures("on_the_cpu")
def test_no_widened_copy_is_kept_for_the_backward_pass(implementation):
    x, w, a, b, _ = lora_inputs((3,), 64, 48, 2).values()
    w = quantize(w, "nf4")
    _, pull_back = jax.vjp(
        lambda x, a: lora_matmul(x, w, a, b, implementation=implementation), x, a
    )
    assert max(kept.nbytes for kept in jax.tree.leaves(pull_back)) == w.values.nbytes


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.parametrize("axis", [0, 2], ids=["experts", "hidden"])
@pytest.mark.usefixtures("on_the_cpu")
def test_sharded_experts_stay_packed_and_in_place(axis_type, implementation, axis):
    layer, oracle, arrays, bases = experts_case(4, "float32")
    arrays = {name: arrays[name] for name in ("x", "expert_weights")}
    expected = with_gradients(functools.partial(oracles.dequantizing(oracle), **bases))(arrays)
    bases["gate_up"] = jax.tree.map(lambda x: x.reshape(*x.shape[:2], 2, -1), bases["gate_up"])
    specs = (P("model"),) * 2 if axis == 0 else (P(None, None, None, "model"), P(None, "model"))
    with jax.set_mesh(mesh := make_mesh((1, 2), axis_type)):
        bases = jax.device_put(bases, on(mesh, dict(zip(bases, specs, strict=True))))
        run = functools.partial(layer, implementation=implementation)
        both = jax.jit(lambda x, w: with_gradients(functools.partial(run, **w))(x))
        program = both.lower(arrays, bases).compile()
        assert_close(program(arrays, bases), expected, 1e-4)
    assert "all-gather" not in moved_shapes(program)


@pytest.mark.parametrize("spec", [P("model"), P(None, "model"), P("data", "model")], ids=str)
@pytest.mark.usefixtures("on_the_cpu")
def test_a_sharded_weight_is_quantised_where_it_lies(spec):
    w, mesh = skewed((64, 16)), make_mesh((2, 2), EXPLICIT)
    expected = dequantize(quantize(w, "int4", 16))
    with jax.set_mesh(mesh):
        restored = dequantize(quantize(jax.device_put(w, spec), "int4", 16))
    assert restored.sharding.is_equivalent_to(on(mesh, spec), 2)
    np.testing.assert_allclose(restored, expected, rtol=1e-6)


@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.usefixtures("on_the_cpu")
def test_shards_that_would_cut_a_group(implementation):
    """XLA then gathers what it must. Explicit axes are the user's own choice, and are refused."""
    x, w, a, b, _ = lora_inputs((3,), 48, 8, 2).values()
    w = quantized(w, "nf4")

    def multiply(mesh):
        values = jax.device_put(w.values, on(mesh, P("model")))
        given = jax.device_put(x, on(mesh, P(None, "model"))), dataclasses.replace(w, values=values)
        return jax.jit(functools.partial(lora_matmul, implementation=implementation))(*given, a, b)

    assert_close(multiply(make_mesh((1, 2), AUTO)), oracles.lora(x, dequantize(w), a, b))
    with pytest.raises(ValueError, match="would cut the groups"):
        multiply(make_mesh((1, 2), EXPLICIT))


def test_a_program_that_takes_one_can_be_stored():
    x, w, a, b, _ = lora_inputs((3,), 16, 8, 2).values()
    arguments = x, quantized(w, "int4"), a, b
    stored = jax.export.export(jax.jit(lora_matmul))(*arguments).serialize()
    jax_fused.register()
    assert_close(jax.export.deserialize(stored).call(*arguments), lora_matmul(*arguments))


BYTES, SCALES = np.zeros((32, 4), "uint8"), np.ones((2, 8), "float32")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": None}, "w.values is uint8. With format=None"),
        ({"format": "nf3"}, "format='nf3' is not known"),
        ({"scales": SCALES[0]}, r"w.scales has shape \(8,\).*G, N"),
        ({"scales": SCALES[:, :6]}, r"w.scales has shape \(2, 6\)"),
        ({"scales": np.ones((3, 8))}, "3 groups, which must divide K = 32"),
        ({"scales": SCALES.astype("uint8")}, "w.scales has dtype uint8"),
        ({"zeros": BYTES[:2], "format": "nf4"}, 'only for "int4"'),
        ({"zeros": BYTES[:1]}, r"w.zeros has shape \(1, 4\)"),
        ({"group_index": np.zeros(31, "i4")}, r"w.group_index has shape \(31,\)"),
    ],
)
def test_parts_that_do_not_fit_are_named(fields, message):
    w = QuantizedWeight(**{"values": BYTES, "scales": SCALES, "format": "int4"} | fields)
    with pytest.raises(ValueError, match=message):
        lora_matmul(np.ones((1, 32), "float32"), w, None, None)


@pytest.mark.parametrize(
    ("group_size", "message"),
    [(None, "Groups of 16 do not divide K = 40"), (32, "Groups of 32"), (0, "integer above 0")],
)
def test_a_group_size_that_does_not_fit_is_named(group_size, message):
    with pytest.raises(ValueError, match=message):
        quantize(np.ones((40, 8)), "nf4", group_size)
