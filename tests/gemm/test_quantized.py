"""8-bit base weights: the quantiser, and each matmul on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused
import oracles
from accuracy import assert_accurate, assert_close, dropout_factors, lora_inputs, normal
from catalog import DORA, LOHA, LOKR, for_each
from jax_fused import QuantizedWeight, lora_matmul, quantize
from programs import python

FP8 = "float8_e4m3fn"


def with_outliers(x):
    return x * np.where(np.arange(x.shape[-1]) % 19 == 3, 60, 1).astype(x.dtype)


def quantized(w, dtype="int8", smooths=False):
    statistics = np.exp(normal(9, w.shape[:1])) if smooths else None
    return jax.device_get(quantize(w, dtype=dtype, activation_max=statistics))


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def check(function, oracle, arrays, w, **options):
    arrays = {name: x for name, x in arrays.items() if name != "w"}
    assert_accurate(function, oracles.dequantizing(oracle), arrays, w=w, **options)


def check_lora(implementation, arrays, w, **options):
    function = functools.partial(lora_matmul, implementation=implementation)
    check(function, oracles.lora, arrays, w, **options)


@pytest.mark.parametrize("smooths", [False, True], ids=["plain", "smoothed"])
def test_int8_is_off_by_at_most_half_a_step(smooths):
    w = normal(0, (100, 30)) * np.geomspace(1e-6, 1e3, 30, dtype="float32")
    q = quantized(w, smooths=smooths)
    assert (q.values.dtype, q.scales.dtype) == (np.int8, np.float32)
    np.testing.assert_array_equal(abs(q.values).max(0), 127)
    step = q.scales * (q.input_scales[:, None] if smooths else 1)
    assert (abs(oracles.dequantized(q, "float32") - w) <= 0.5001 * step).all()
    assert_close(q.dequantize(), oracles.dequantized(q, "float32"), 1e-6)


def test_fp8_keeps_four_bits_of_every_normal_number():
    w = normal(0, (100, 30), "bfloat16")
    q = quantized(w, FP8)
    np.testing.assert_array_equal(abs(q.values.astype(float)).max(0), 448)
    error = abs(np.float64(q.dequantize()) - w.astype(float))
    assert (error <= np.maximum(abs(w.astype(float)) / 16, q.scales / 1024) * 1.0001).all()


@pytest.mark.parametrize("smoothing", [0.0, 0.5, 0.8])
def test_smoothquants_formula(smoothing):
    w, largest = normal(0, (40, 30)), np.exp(normal(1, 40))
    q = quantize(w, activation_max=largest, smoothing=smoothing)
    ratio = q.input_scales * largest**smoothing / abs(w).max(1) ** (1 - smoothing)
    np.testing.assert_allclose(ratio, ratio[0], rtol=1e-2)  # A common factor changes nothing.


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["int8", FP8])
@pytest.mark.parametrize("statistic", [0, 1])
def test_zeros_stay_finite_and_nan_stays_in_its_column(dtype, statistic):
    w = normal(0, (16, 8))
    w[3], w[:, 2] = 0, 0
    largest = np.where(np.arange(16) == 5, 0, statistic).astype("float32")
    restored = quantize(w, dtype=dtype, activation_max=largest).dequantize()
    assert np.isfinite(restored).all()
    assert relative_error(np.delete(restored, 5, 0), np.delete(w, 5, 0)) < 0.04
    w[0, 4], w[1, 6] = np.nan, np.inf
    is_lost = np.isnan(quantize(w, dtype=dtype).dequantize()).any(0)
    np.testing.assert_array_equal(np.flatnonzero(is_lost), [4, 6])


def test_stacked_layers_are_quantised_alone_and_scanned(in_full_precision):
    w, largest = normal(0, (3, 16, 16)) * np.float32([[[1]], [[9]], [[0.1]]]), np.ones((3, 16))
    x, stack = normal(1, (5, 16)), quantize(w, activation_max=largest)
    y, _ = jax.lax.scan(lambda x, w: (lora_matmul(x, w, None, None), None), x, stack)
    for layer in w:
        x = x @ quantize(layer, activation_max=largest[0]).dequantize()
    assert_close(y, x)


@pytest.mark.each_value
@pytest.mark.parametrize("rows", [5, 150], ids=["few", "many"])
@pytest.mark.parametrize(
    ("dtype", "stored", "smooths"),
    [
        ("bfloat16", "int8", False),
        ("bfloat16", FP8, True),
        ("float16", "int8", True),
        ("float16", FP8, False),
        ("float32", "int8", True),
    ],
)
def test_lora(implementation, rows, dtype, stored, smooths):
    arrays = lora_inputs((rows,), 100, 130, 5, dtype, "float32")
    check_lora(implementation, arrays, quantized(arrays["w"], stored, smooths), scale=0.5)


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("rows", "outputs", "rank"), [(1, 48, 1), (3, 41, 8), (17, 40, 64), (17, 40, 72)]
)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_few_rows_of_many_inputs(kernel, rows, outputs, rank, activation):
    arrays = lora_inputs((rows,), 1100, outputs, rank, "float16")
    check_lora(kernel, arrays, quantized(arrays["w"]), scale=0.5, activation=activation)


@pytest.mark.parametrize("inputs", [64, 1100])
def test_few_rows_in_inference(kernel, inputs):
    arrays = lora_inputs((3,), inputs, 40, 8, "float16")
    w = quantized(arrays.pop("w"))
    y = lora_matmul(w=w, **arrays, activation="relu", implementation=kernel)
    wide = {name: x.astype("float32") for name, x in arrays.items()}
    assert_close(y, oracles.lora(w=w.dequantize(), **wide, activation="relu"), 2e-3)


@pytest.mark.each_value
@pytest.mark.parametrize("rows", [16, 64, 2100])
@pytest.mark.parametrize("stored", ["int8", FP8])
def test_many_tiles(gpu_kernel, rows, stored):
    arrays = lora_inputs((rows,), 2056, 4104, 16, "bfloat16")
    check_lora(gpu_kernel, arrays, quantized(arrays["w"], stored))


@pytest.mark.each_value
@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(520, 264), (100, 130)], ids=["widened", "xla"])
@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "int8"), ("float16", FP8)])
def test_the_default_for_many_rows(inputs, outputs, dtype, stored):
    arrays = lora_inputs((300,), inputs, outputs, 16, dtype, "float32")
    check_lora(None, arrays, quantized(arrays["w"], stored, smooths=True), activation="gelu")


@pytest.mark.parametrize("rows", [9, 70])
def test_dropout(implementation, rows):
    arrays = lora_inputs((rows,), 72, 40, 4, "float16")
    dropout = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    function = functools.partial(lora_matmul, **dropout, implementation=implementation)
    oracle = functools.partial(oracles.lora, dropout_factors=dropout_factors((rows, 72), **dropout))
    check(function, oracle, arrays, quantized(arrays["w"], smooths=True))


@pytest.mark.each_value
@for_each([DORA, LOHA, LOKR])
@pytest.mark.parametrize("stored", ["int8", FP8])
def test_the_other_kinds(op, implementation, stored):
    arrays = op.inputs("float16")
    check(op.using(implementation), op.oracle, arrays, quantized(arrays["w"], stored, smooths=True))


@pytest.mark.each_value
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("stored", ["int8", FP8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_byte_converts_exactly(implementation, rows, stored, dtype):
    every = np.arange(256, dtype="uint8")
    values = np.concatenate([every, np.roll(every, 1)]).view(jnp.dtype(stored))[None]  # Odd too.
    w, x = QuantizedWeight(values, np.ones(512, "float32")), jnp.ones((rows, 1), dtype)
    y = lora_matmul(x, w, None, None, implementation=implementation)
    np.testing.assert_array_equal(y.astype(float), values.astype(float).repeat(rows, 0))


@pytest.mark.each_value
@pytest.mark.parametrize(("rows", "inputs"), [(5, 100), (5, 1100), (150, 100)])
@pytest.mark.parametrize("smooths", [False, True], ids=["plain", "smoothed"])
def test_int8_activations(implementation, rows, inputs, smooths, in_full_precision):
    x, w, a, b, bias = lora_inputs((rows,), inputs, 130, 5).values()
    x[1], w = 0, quantized(w, smooths=smooths)
    scaled = x * w.input_scales if smooths else x
    step = np.maximum(abs(scaled).max(1, keepdims=True), 1e-30) / 127
    expected = np.round(scaled / step) @ np.float64(w.values) * step * w.scales + x @ a @ b + bias
    y = lora_matmul(x, w, a, b, bias=bias, int8_activations=True, implementation=implementation)
    assert relative_error(y, expected) < 1e-4  # An input that lies on a tie may go either way.
    assert relative_error(y, oracles.lora(x, w.dequantize(), a, b, bias=bias)) > 1e-3


def test_smoothing_saves_int8_activations_from_outliers():
    x, w = with_outliers(normal(0, (64, 256))), normal(1, (256, 64))

    def error(**statistics):
        y = lora_matmul(x, quantize(w, **statistics), None, None, int8_activations=True)
        return relative_error(y, x @ w)

    assert error(activation_max=abs(x).max(0)) < error() / 2


def test_the_largest_int8_sum_fits(implementation):
    inputs = 2**17 if implementation != "interpret" else 2**12
    w = QuantizedWeight(np.full((inputs, 8), -128, "int8"), np.ones(8, "float32"))
    x = np.ones((1, inputs), "float32")
    y = lora_matmul(x, w, None, None, int8_activations=True, implementation=implementation)
    np.testing.assert_allclose(y, np.full((1, 8), -128.0 * inputs), rtol=1e-6)


def test_int8_activations_refuse_a_gradient(implementation):
    x, w, a, b, _ = lora_inputs((3,), 16, 8, 2).values()
    options = {"int8_activations": True, "implementation": implementation}
    with pytest.raises(NotImplementedError, match="for inference"):
        jax.grad(lambda x: lora_matmul(x, quantize(w), a, b, **options).sum())(x)


def test_int8_activations_leave_the_adapters_gradients_exact(implementation, in_full_precision):
    x, w, a, b, _ = lora_inputs((3,), 16, 8, 2).values()
    d_y, options = normal(7, (3, 8)), {"int8_activations": True, "implementation": implementation}
    _, pull_back = jax.vjp(lambda a, b: lora_matmul(x, quantize(w), a, b, **options), a, b)
    d_a, d_b = pull_back(d_y)
    assert_close(d_a, x.T @ d_y @ b.T)
    assert_close(d_b, (x @ a).T @ d_y)


@pytest.mark.parametrize("stored", ["int8", FP8])
def test_the_base_refuses_a_gradient(stored):
    x, w, a, b, _ = lora_inputs((3,), 16, 8, 2).values()
    with pytest.raises(NotImplementedError, match=r"frozen.*stop_gradient"):
        jax.grad(lambda w: lora_matmul(x, w, a, b).sum(), allow_int=True)(quantized(w, stored))


def test_a_program_that_takes_one_can_be_stored():
    x, w, a, b, _ = lora_inputs((3,), 16, 8, 2).values()
    arguments = x, quantized(w, smooths=True), a, b
    stored = jax.export.export(jax.jit(jax_fused.lora_matmul))(*arguments).serialize()
    jax_fused.register()
    assert_close(jax.export.deserialize(stored).call(*arguments), lora_matmul(*arguments))


@pytest.mark.integration
def test_a_program_that_was_stored_with_only_three_fields_runs(tmp_path):
    script = """
        import dataclasses, jax, numpy as np, pathlib
        Weight = dataclasses.make_dataclass("Weight", ["values", "scales", "input_scales"])
        jax.tree_util.register_dataclass(Weight)
        name = "jax_fused.QuantizedWeight"
        jax.export.register_pytree_node_serialization(
            Weight, serialized_name=name, serialize_auxdata=lambda _: b"", deserialize_auxdata=bytes
        )
        widen = jax.jit(lambda w: w.values * w.scales)
        w = Weight(np.ones((4, 2), "int8"), np.ones(2, "float32"), None)
        pathlib.Path(sys.argv[1]).write_bytes(jax.export.export(widen)(w).serialize())"""
    python(script, tmp_path / "program")
    w = quantized(normal(0, (4, 2)))
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    assert_close(program.call(w), w.dequantize())


W = np.ones((16, 8), "float32")


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (W[0], {}, r"w has shape \(8,\)"),
        (W[:0], {}, "K and N above 0"),
        (W.astype("int8"), {}, "w has dtype int8"),
        (W, {"dtype": "int2"}, "dtype='int2' is not supported"),
        (W, {"dtype": "fp8"}, "dtype='fp8' is not supported"),
        (W, {"smoothing": 0.5}, "needs activation_max"),
        (W, {"activation_max": W[0]}, r"activation_max has shape \(8,\)"),
        (W, {"activation_max": -W[:, 0]}, "finite and at least 0"),
        (W, {"activation_max": np.inf * W[:, 0]}, "finite and at least 0"),
        (W, {"activation_max": W[:, 0], "smoothing": 2}, "from 0 to 1"),
    ],
)
def test_the_quantiser_names_a_mistake(w, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(w, **options)


@pytest.mark.parametrize(
    ("w", "int8_activations", "message"),
    [
        (W.astype("int8"), False, r"Pass it as QuantizedWeight\(w, scales\)"),
        (QuantizedWeight(W, W[0]), False, "w.values is float32"),
        (QuantizedWeight(W.astype("int8")[None], W[:1]), False, r"w has shape \(1, 16, 8\)"),
        (QuantizedWeight(W.astype("int8"), W[:, 0]), False, r"w.scales has shape \(16,\)"),
        (QuantizedWeight(W.astype("int8"), W[0], W[0]), False, "w.input_scales has shape"),
        (W, True, "needs an int8 w, not float32"),
        (QuantizedWeight(W.astype(jnp.dtype(FP8)), W[0]), True, "needs an int8 w, not float8"),
        (QuantizedWeight(W.astype("int8"), W[0]), "yes", "must be True or False"),
    ],
)
def test_a_matmul_names_a_mistake(w, int8_activations, message):
    with pytest.raises(ValueError, match=message):
        lora_matmul(W.T, w, None, None, int8_activations=int8_activations)


def test_too_many_int8_inputs_are_refused():
    w = QuantizedWeight(np.ones((2**17 + 1, 1), "int8"), W[0, :1])
    with pytest.raises(ValueError, match="allows 131072 inputs"):
        lora_matmul(w.values.T.astype("float32"), w, None, None, int8_activations=True)
