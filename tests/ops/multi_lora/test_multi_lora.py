import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    multi_lora_inputs,
    normal,
    outputs_and_gradients,
    random_ids,
)
from catalog import with_gradients
from covers import gpu_sized, large
from jax_fused import QuantizedWeight, check_bounds, lora_matmul, multi_lora_matmul, quantize
from jax_fused._gemm.routing import ROUTE
from meshes import for_each_axis_type, make_mesh, placed
from transformed import stacked

# Up to 64 tokens get programs of their own. More are sorted into slots.
MANY = 70
for_few_and_many = pytest.mark.parametrize("rows", [6, MANY])


def check(implementation, arrays, ids, **options):
    function = functools.partial(multi_lora_matmul, implementation=implementation)
    assert_accurate(function, oracles.multi_lora, arrays, adapter_ids=ids, **options)


def with_fixed_ids(function, arrays):
    ids = arrays.pop("adapter_ids")
    return with_gradients(functools.partial(function, adapter_ids=ids))(arrays)


def both_passes(implementation, arrays, ids, cotangent=None):
    """y, and the gradient of each array by its name."""
    function = functools.partial(multi_lora_matmul, adapter_ids=ids, implementation=implementation)
    if cotangent is None:
        cotangent = normal(9, (len(ids), arrays["w"].shape[1]), arrays["x"].dtype)
    results = jax.jit(outputs_and_gradients, static_argnums=0)(function, arrays, cotangent)
    return jax.device_get({"y": results["outputs"]} | results["gradients"])


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("dtype", "adapter_dtype"),
    [("bfloat16", None), ("float16", None), ("float32", None), ("bfloat16", "float32")],
)
@for_few_and_many
def test_dtypes(implementation, dtype, adapter_dtype, rows):
    arrays = multi_lora_inputs((rows,), 72, 40, 3, 16, dtype, adapter_dtype)
    check(implementation, arrays, random_ids(rows, 3))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"),
    [
        *[(1, 100, 130, 1), (17, 72, 40, 24), (9, 40, 24, 96), (5, 1100, 8, 4), (5, 8, 1100, 4)],
        *[
            gpu_sized(64, 24, 72, 4),
            (65, 100, 130, 1),
            (MANY, 40, 24, 96),
            gpu_sized(MANY, 1100, 8, 24),
        ],
    ],
)
def test_ranks_ragged_sizes_and_several_splits(kernel, rows, inputs, outputs, rank):
    arrays = multi_lora_inputs((rows,), inputs, outputs, 2, rank, "float16")
    with check_bounds():
        check(kernel, arrays, np.arange(rows) % 3)


@pytest.mark.parametrize(
    "counts",
    [
        gpu_sized((70, 0, 0, 0)),
        (0, 0, 70, 0),
        (0, 0, 0, 70),
        (16, 32, 16, 16),
        gpu_sized((17, 17, 17, 17)),
        gpu_sized((15, 1, 31, 1)),
        (1, 1, 1, 1),
    ],
    ids=str,
)
def test_any_share_of_tokens_for_each_adapter(kernel, counts):
    ids = np.random.default_rng(0).permutation(np.repeat(range(4), counts))
    with check_bounds():
        check(kernel, multi_lora_inputs(ids.shape, 16, 16, 3, 4, "float16"), ids)


def test_the_taller_slots_and_the_longer_sort_of_many_tokens(kernel):
    ids = np.random.default_rng(0).permutation(np.repeat(range(4), (33, 130, 0, 32)))
    with check_bounds(), ROUTE.override(block_m=32, block_ids=32, num_warps=1):
        check(kernel, multi_lora_inputs(ids.shape, 16, 16, 3, 4, "float16"), ids)


@for_few_and_many
def test_1024_adapters(implementation, rows):
    ids = np.resize(np.int32([1023, 0, 512, 1024, 1023, 77]), rows)
    arrays = multi_lora_inputs(ids.shape, 8, 8, 1024, 2)
    actual = multi_lora_matmul(
        **arrays, adapter_ids=ids, precision="highest", implementation=implementation
    )
    with jax.default_matmul_precision("highest"):
        assert_close(actual, oracles.multi_lora(**arrays, adapter_ids=ids))


@pytest.mark.parametrize(
    ("tokens", "adapters"), [(48, 32), (256, 32), (9000, 32), (300, 1024), large(9000, 1024)]
)
def test_serving_sizes(gpu_kernel, tokens, adapters):
    arrays = multi_lora_inputs((tokens,), 1032, 520, adapters, 16, "bfloat16", "float32")
    check(gpu_kernel, arrays, random_ids(tokens, adapters))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 128, 600])
def test_the_default_choice_of_base(tokens):
    check(None, multi_lora_inputs((tokens,), 512, 1024, 8, 64, "bfloat16"), random_ids(tokens, 8))


@pytest.mark.parametrize(
    ("leading", "id_shape"),
    [((), ()), ((3, 3), ()), ((3, 3), (3,)), ((3, 3), (1, 3)), ((2, 3, 2), (2, 3))],
    ids=str,
)
def test_ids_follow_the_first_dimensions(kernel, leading, id_shape):
    arrays = multi_lora_inputs(leading, 16, 8, 6, 4, "float16")
    del arrays["bias"]
    check(kernel, arrays, np.arange(np.prod(id_shape, dtype=int)).reshape(id_shape))


@for_few_and_many
def test_one_scale_may_be_static_or_traced(kernel, rows):
    arrays, ids = multi_lora_inputs((rows,), 16, 8, 3, 4, "float16"), random_ids(rows, 3)
    del arrays["scale"]
    check(kernel, arrays, ids, scale=0.3)
    check(kernel, arrays | {"scale": np.float32(0.3)}, ids)
    check(kernel, arrays, ids, scale=[2, 0, 1])


@pytest.mark.each_value
@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
@for_few_and_many
def test_a_quantised_base(implementation, stored, rows):
    arrays, ids = multi_lora_inputs((rows,), 32, 16, 3, 4, "float16"), random_ids(rows, 3)
    w = quantize(arrays.pop("w"), dtype=stored)
    function = functools.partial(multi_lora_matmul, w=w, implementation=implementation)
    oracle = functools.partial(oracles.dequantizing(oracles.multi_lora), w=w)
    assert_accurate(function, oracle, arrays, adapter_ids=ids)


@pytest.mark.each_value
@pytest.mark.parametrize(
    "ids",
    [np.int32([-1, -3, 3, 2**31 - 1, -(2**31)]), np.uint32([2**32 - 1] * 5), np.int8([-128] * 5)],
    ids=lambda ids: ids.dtype.name,
)
@for_few_and_many
def test_an_id_out_of_range_means_the_base_alone(implementation, in_full_precision, ids, rows):
    arrays, ids = multi_lora_inputs((rows,), 16, 8, 3, 4), np.resize(ids, rows)
    arrays |= {name: arrays[name] * np.nan for name in ("a", "b", "scale")}
    cotangent = normal(9, (rows, 8))
    with check_bounds():
        actual = both_passes(implementation, arrays, ids, cotangent)
    assert_close(actual["y"], arrays["x"] @ arrays["w"] + arrays["bias"])
    assert_close(actual["x"], cotangent @ arrays["w"].T)
    assert not any(actual[name].any() for name in ("a", "b", "scale"))


def test_a_64_bit_id_does_not_wrap_into_range(in_full_precision):
    arrays = multi_lora_inputs((2,), 16, 8, 3, 4)
    with jax.enable_x64():
        y = multi_lora_matmul(**arrays, adapter_ids=jnp.int64([2**32 + 1, -(2**32)]))
    assert_close(y, arrays["x"] @ arrays["w"] + arrays["bias"])


@pytest.mark.each_pair
@pytest.mark.parametrize("spoilt", ["a", "b", "scale", "x", "cotangent"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [12, MANY])
def test_adapters_are_isolated(implementation, spoilt, value, rows):
    ids = random_ids(rows, 3)
    arrays = multi_lora_inputs((rows,), 16, 8, 3, 4, "float16")
    arrays["cotangent"] = normal(9, (rows, 8), "float16")

    def run():
        others = {name: x for name, x in arrays.items() if name != "cotangent"}
        return both_passes(implementation, others, ids, arrays["cotangent"])

    clean = run()
    arrays[spoilt] = arrays[spoilt].copy()
    arrays[spoilt][ids == 0 if spoilt in ("x", "cotangent") else 0] = value
    dirty = run()
    assert not np.isfinite(dirty["x" if spoilt == "cotangent" else "y"][ids == 0]).any()
    for name in ("y", "x"):
        assert_same_bits(dirty[name][ids != 0], clean[name][ids != 0])
    for name in ("a", "b", "scale"):
        accumulates_in_any_order = implementation == "xla" and jax.default_backend() == "gpu"
        compare = functools.partial(assert_close, tolerance=1e-3)
        (compare if accumulates_in_any_order else assert_same_bits)(
            dirty[name][1:], clean[name][1:]
        )


@pytest.mark.parametrize("rows", [40, MANY])
def test_a_token_does_not_depend_on_the_others_ids(kernel, rows):
    arrays, ids = multi_lora_inputs((rows,), 24, 16, 3, 4, "bfloat16"), random_ids(rows, 3)
    run = functools.partial(multi_lora_matmul, **arrays, implementation=kernel)
    others_changed = np.where(np.arange(rows) % 2, ids, 1)
    assert_same_bits(run(adapter_ids=ids)[1::2], run(adapter_ids=others_changed)[1::2])


def test_a_lower_rank_is_padded_with_zeros_and_stays_so(implementation, in_full_precision):
    arrays, ids = multi_lora_inputs((10,), 16, 8, 2, 8), np.arange(10) % 2
    arrays["a"][1, :, 3:], arrays["b"][1, 3:] = 0, 0
    actual = both_passes(implementation, arrays, ids)
    x, w, a, b, bias, scale = arrays.values()
    alone = lora_matmul(x[1::2], w, a[1, :, :3], b[1, :3], scale=scale[1], bias=bias)
    assert_close(actual["y"][1::2], alone)
    assert not actual["a"][1, :, 3:].any()
    assert not actual["b"][1, 3:].any()


@pytest.mark.parametrize(("tokens", "adapters", "rank"), [(0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_empty_arrays(implementation, tokens, adapters, rank):
    arrays = multi_lora_inputs((tokens,), 16, 8, adapters, rank)
    check(implementation, arrays, np.zeros(tokens, np.int32))


def test_new_ids_and_weights_compile_nothing(implementation, caplog, in_full_precision):
    arrays = multi_lora_inputs((10,), 16, 8, 3, 4) | {"adapter_ids": random_ids(10, 3)}
    multi_lora_matmul(**arrays, implementation=implementation)
    changed = {name: x[::-1].copy() for name, x in arrays.items()}
    with jax.log_compiles():
        actual = multi_lora_matmul(**changed, implementation=implementation)
        assert not caplog.records
        assert_close(actual, oracles.multi_lora(**changed))
        jax.jit(lambda x: x + 1)(1)
    assert caplog.records


def test_matmuls_with_the_same_ids_are_routed_once(on_the_cpu):
    def layer(first, second, ids):
        run = functools.partial(multi_lora_matmul, adapter_ids=ids, implementation="interpret")
        return run(**second | {"x": run(**first)}).sum()

    first, second = (multi_lora_inputs((2, MANY), *x) for x in [(16, 8, 3, 4), (8, 24, 3, 2)])
    compiled = jax.jit(jax.grad(layer, (0, 1))).lower(first, second, np.int32([0, 2])).compile()
    calls = [line for line in compiled.as_text().splitlines() if " custom-call(" in line]
    assert sum("route_tokens" in line for line in calls) == 1


@pytest.mark.parametrize("mapped", [("a", "b", "scale"), ("adapter_ids",), ("w", "a")], ids=str)
def test_vmap_over_sorted_tokens(kernel, mapped):
    """The tests that ops share have few tokens."""
    arrays = multi_lora_inputs((MANY,), 16, 8, 3, 4, "float16")
    arrays["adapter_ids"] = random_ids(MANY, 3)
    axes = {name: 0 if name in mapped else None for name in arrays}
    arrays |= stacked(arrays, list(mapped), copies=2)

    actual, expected = (
        jax.jit(jax.vmap(functools.partial(with_fixed_ids, function), (axes,)))(arrays)
        for function in (
            functools.partial(multi_lora_matmul, implementation=kernel),
            oracles.multi_lora,
        )
    )
    assert_close(actual, expected, 1e-2)


def test_a_quantised_base_is_frozen():
    arrays = multi_lora_inputs((4,), 16, 8, 3, 4) | {"adapter_ids": np.arange(4)}
    w = quantize(arrays.pop("w"))

    def loss(scales):
        return multi_lora_matmul(w=QuantizedWeight(w.values, scales), **arrays).sum()

    with pytest.raises(NotImplementedError, match="frozen, but the gradient of scales"):
        jax.grad(loss)(w.scales)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.zeros((16, 4))}, "a has shape (16, 4). It must be [E, K, r] = [any, 16, any]"),
        ({"b": np.zeros((2, 4, 8))}, "b has shape (2, 4, 8). It must be [E, r, N] = [3, 4, 8]"),
        ({"b": None}, "b is NoneType. Pass a JAX or NumPy array"),
        ({"scale": [1, 2]}, "scale has shape (2,). It must be one number, or [E] = [3]"),
        ({"scale": [1j, 2, 3]}, "scale has dtype complex64. It must be real"),
        ({"scale": ["1", "2", "3"]}, "scale is not an array of numbers"),
        ({"scale": np.nan}, "scale=nan must be one finite real number"),
        ({"scale": None}, "scale=None must be one finite real number"),
        ({"adapter_ids": np.zeros(2)}, "adapter_ids has dtype float32. It must hold integers"),
        ({"adapter_ids": [True, False]}, "adapter_ids has dtype bool. It must hold integers"),
        ({"adapter_ids": [0] * 5}, "shape (5,). It must be x's leading dimensions (2, 5), or the"),
        ({"adapter_ids": np.zeros((2, 5, 1), int)}, "adapter_ids has shape (2, 5, 1)"),
        ({"adapter_ids": np.array([2**32, 0])}, "adapter_ids holds values that do not fit"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arrays = multi_lora_inputs((2, 5), 16, 8, 3, 4) | {"adapter_ids": [0, 1]}
    with pytest.raises(ValueError, match=re.escape(message)):
        multi_lora_matmul(**arrays | changes)


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("length", [6, MANY])
def test_an_id_for_each_sequence_and_sharded_adapters(axis_type, on_the_cpu, length):
    arrays = multi_lora_inputs((4, length), 16, 8, 4, 4) | {"adapter_ids": np.int32([3, 0, 4, 1])}
    specs = {"x": P("data", "model"), "adapter_ids": P("data")}
    specs |= dict.fromkeys(["a", "b", "scale"], P("model"))
    sharded = placed(arrays, make_mesh((2, 2), axis_type), dict.fromkeys(arrays, P()) | specs)

    interpreted = functools.partial(multi_lora_matmul, implementation="interpret")
    actual = jax.jit(with_fixed_ids, static_argnums=0)(interpreted, sharded)
    assert_close(actual, with_fixed_ids(oracles.multi_lora, arrays))
