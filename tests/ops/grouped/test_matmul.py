"""`grouped_matmul`: any sizes of groups, each option, and groups that stay apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    grouped_inputs,
    normal,
    outputs_and_gradients,
    uneven_sizes,
)
from covers import gpu_sized, large
from hard_inputs import filled
from jax_fused import grouped_matmul, quantize
from programs import launch_count, lowered_for_cpu

SIZES = {
    "uneven": [130, 0, 1, 64, 105],
    "all in the first": [300, 0, 0, 0, 0],
    "all in the last": [0, 0, 0, 0, 300],
    "rows left over": [3, 0, 129, 5, 0],
    "none": [0, 0, 0, 0, 0],
    "negative": [40, -7, 100, -(2**31), 20],
    "past the end": [100, 150, 100, 1, 0],
    "overflowing": [7, 2**31 - 1, 2**31 - 1, 2**31 - 1, 9],
}


def check(implementation, arrays, sizes, **options):
    matmul = functools.partial(grouped_matmul, implementation=implementation)
    assert_accurate(matmul, oracles.grouped, arrays, group_sizes=np.int32(sizes), **options)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_any_sizes_of_groups(implementation, sizes):
    width = 24 if implementation == "interpret" else 136
    check(implementation, grouped_inputs(300, width, width + 16, 5, 5, "bfloat16"), sizes, scale=2)


@pytest.mark.each_value
@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 8, 1),
        (7, 100, 67, 9),
        (70, 33, 130, 2),
        gpu_sized((128, 72, 264, 3)),
        gpu_sized((2500, 328, 520, 7)),
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", [None, 1, 72])
@pytest.mark.parametrize("dtypes", [("bfloat16",), ("float16", "float32"), ("float32",)], ids=str)
def test_ragged_shapes(implementation, shape, rank, dtypes):
    check(implementation, grouped_inputs(*shape, rank, *dtypes), uneven_sizes(shape[0], shape[3]))


@pytest.mark.parametrize("widths", [(32, 320), (192, 64)], ids=str)
def test_widths_that_end_between_the_parts_of_a_tile(gpu_kernel, widths):
    check(gpu_kernel, grouped_inputs(300, *widths, 3, None, "bfloat16"), [8, 200, 92])


@pytest.mark.parametrize("rows", [gpu_sized(40), gpu_sized(17000)])
def test_1024_groups(kernel, rows):
    check(kernel, grouped_inputs(rows, 72, 80, 1024, None, "bfloat16"), uneven_sizes(rows, 1024))


def test_more_groups_than_one_step_of_their_count(kernel):
    arrays = grouped_inputs(6, 8, 8, 300, None, "bfloat16")
    check(kernel, arrays, np.bincount([0, 255, 256, 257, 299, 299]), forward_only=True)


def test_it_is_ragged_dot(implementation, in_full_precision):
    arrays, sizes = grouped_inputs(50, 24, 16, 4, None), np.int32([20, 0, 9, 13])
    actual = grouped_matmul(*arrays.values(), sizes, implementation=implementation)
    assert_close(actual, jax.lax.ragged_dot(*arrays.values(), sizes))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_sizes_of_any_integer_dtype(dtype):
    arrays, largest = grouped_inputs(300, 8, 8, 3, None), np.iinfo(dtype).max
    sizes = np.array([100, 100, largest], dtype)
    expected = oracles.grouped(**arrays, group_sizes=np.int32([100, 100, min(largest, 300)]))
    assert_close(grouped_matmul(**arrays, group_sizes=sizes), expected, 1e-3)


@pytest.mark.parametrize("shape", [(0, 8, 8, 2), (5, 0, 8, 2), (5, 8, 0, 2), (5, 8, 8, 0)], ids=str)
@pytest.mark.parametrize("implementation", ["interpret", "xla"])
def test_empty_arrays(implementation, shape):
    check(implementation, grouped_inputs(*shape, 2), [2] * shape[3])


def test_a_traced_scale_has_its_gradient(implementation):
    arrays = grouped_inputs(40, 16, 24, 3, 4) | {"scale": np.float32(0.7)}
    check(implementation, arrays, [11, 0, 25])


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("is_smoothed", [False, True])
@pytest.mark.parametrize("rows", [9, 150])
def test_a_quantised_base(implementation, dtype, is_smoothed, rows):
    arrays = grouped_inputs(rows, 40, 72, 3, 4, "bfloat16")
    largest = np.exp(normal(7, (3, 40))) if is_smoothed else None
    w = quantize(arrays.pop("w"), dtype=dtype, activation_max=largest)
    exact = np.float64(w.dequantize())

    def oracle(x, **others):
        return oracles.grouped(x, exact.astype(x.dtype), **others)

    matmul = functools.partial(grouped_matmul, w=w, implementation=implementation)
    assert_accurate(matmul, oracle, arrays, group_sizes=uneven_sizes(rows, 3))


def test_a_quantised_base_is_frozen():
    arrays = grouped_inputs(4, 8, 8, 2, None)
    gradient = jax.grad(lambda w: grouped_matmul(arrays["x"], w, [1, 3]).sum(), allow_int=True)
    with pytest.raises(NotImplementedError, match="QuantizedWeight is frozen"):
        gradient(quantize(arrays["w"]))


@pytest.mark.parametrize("rows", [20, 300])
def test_nan_stays_in_its_group_or_past_the_last(implementation, rows):
    width = 16 if implementation == "interpret" else 136
    arrays = grouped_inputs(rows, width, width + 16, 5, 5, "bfloat16")
    sizes = np.int32([3, 2, 0, 6, 4]) * rows // 20 + [1, 0, 0, 0, 0]
    group = np.repeat(np.arange(6), [*sizes, rows - sizes.sum()])
    marked = {name: np.isin(np.arange(5), [1, 2]) for name in arrays}
    marked["x"] = (group == 1) | (group == 5)
    matmul = functools.partial(grouped_matmul, group_sizes=sizes, implementation=implementation)
    run = jax.jit(functools.partial(outputs_and_gradients, matmul))

    def others(value):
        given = {name: filled(x, marked[name], value) for name, x in arrays.items()}
        d_y = filled(normal(9, (rows, width + 16), "bfloat16"), marked["x"], value)
        results = jax.device_get(run(given, d_y))
        by_row = results["outputs"], results["gradients"].pop("x")
        by_group = [np.delete(x, 1, 0) for x in results["gradients"].values()]
        return [x[group != 1] for x in by_row], by_group

    assert_same_bits(others(np.nan), others(1))


@pytest.mark.parametrize(("trained", "launches"), [("x", 0), ("w", 1), ("a", 1), ("xab", 2)])
def test_only_trained_weights_cost_a_launch(trained, launches):
    arrays = grouped_inputs(40, 16, 24, 3, 4)

    def loss(own):
        return grouped_matmul(
            **arrays | own, group_sizes=[9, 9, 9], implementation="interpret"
        ).sum()

    text = lowered_for_cpu(jax.grad(loss), {name: arrays[name] for name in trained})
    assert launch_count(text) > 0
    assert text.count("weight_gradient:grouped_weight_gradient") == launches


def test_the_xla_path_does_not_multiply_every_row_by_every_group():
    rows, width, groups = 8192, 256, 64
    x, w = (jax.ShapeDtypeStruct(s, "f") for s in ((rows, width), (groups, width, width)))

    def both(x, w, sizes):
        y, pull_back = jax.vjp(lambda *a: grouped_matmul(*a, sizes, implementation="xla"), x, w)
        return pull_back(y)

    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(both).lower(x, w, np.zeros(groups, np.int32)).compile()
    assert compiled.cost_analysis()["flops"] < 2.2 * 3 * 2 * rows * width * width
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * (x.size + w.size)


@pytest.mark.parametrize("inputs_and_outputs", [large((64, 32768)), large((32768, 72))], ids=str)
def test_the_last_rows_of_arrays_past_2_to_the_31(gpu_kernel, inputs_and_outputs):
    small = grouped_inputs(200, *inputs_and_outputs, 2, None, "bfloat16")

    @functools.partial(jax.jit, static_argnums=0)
    def last_rows(before, x, w):
        sizes = np.int32([before + 70, 130])
        matmul = functools.partial(grouped_matmul, group_sizes=sizes, implementation=gpu_kernel)
        y, pull_back = jax.vjp(matmul, jnp.pad(x, ((before, 0), (0, 0))), w)
        d_x, d_w = pull_back(y)
        return y[before:], d_x[before:], d_w

    assert_close(last_rows(65600, **small), last_rows(0, **small), 1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros((2, 3, 8), "f")}, r"x has shape \(2, 3, 8\). It must be \[M, K\]"),
        ({"w": np.zeros((8, 4), "f")}, r"w has shape \(8, 4\). It must be \[E, K, N\] = \[any, 8,"),
        ({"w": np.zeros((2, 8, 4), "float16")}, "w has dtype float16, but x has float32"),
        ({"group_sizes": [1, 2, 3]}, r"group_sizes has shape \(3,\). It must be \[E\] = \[2\]"),
        ({"group_sizes": [1.0, 2.0]}, "group_sizes has dtype float32. It must hold integers"),
        ({"b": None}, "b is None. An adapter needs both"),
        ({"a": np.zeros((8, 3), "f")}, r"a has shape \(8, 3\). It must be \[E, K, r\]"),
        ({"b": np.zeros((2, 4, 4), "f")}, r"It must be \[E, r, N\] = \[2, 3, 4\]"),
        ({"bias": np.zeros(4, "f")}, r"bias has shape \(4,\). It must be \[E, N\] = \[2, 4\]"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul(**grouped_inputs(6, 8, 4, 2, 3) | {"group_sizes": [3, 3]} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("mapped", ["w", "b"])
def test_xla_adds_a_shared_bias_to_each_element_of_a_vmap(mapped):
    arrays = grouped_inputs(40, 64, 256, 1, 16)
    stack = np.stack([arrays[mapped], -arrays[mapped]])

    def run(own):
        given = arrays | {mapped: own, "group_sizes": np.int32([40])}
        return 2 * grouped_matmul(**given, precision="highest", implementation="xla")

    x, w, a, b, bias = (np.float64(arrays[name]) for name in ("x", "w", "a", "b", "bias"))
    signs = np.reshape([1, -1], (2, 1, 1))
    w, b = (signs * w, b) if mapped == "w" else (w, signs * b)
    assert_close(jax.jit(jax.vmap(run))(stack), 2 * (x @ w + x @ a @ b + bias))
