"""`linear_cross_entropy` on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_accurate, assert_close, loss_inputs, normal, random_labels
from jax_fused import linear_cross_entropy, quantize
from jax_fused._ops.cross_entropy import passes
from programs import launch_count, lowered_for_cpu

ORACLE = oracles.dequantizing(oracles.cross_entropy)


def check(implementation, arrays, **options):
    function = functools.partial(linear_cross_entropy, implementation=implementation)
    assert_accurate(function, ORACLE, arrays, **options)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(passes, "_MOST_TOKENS", 128)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("cap", [None, 4.0])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("inputs", "words", "rank"), [(72, 264, 5), (33, 131, None), (8, 1, 17)])
def test_each_option(implementation, dtype, reduction, cap, transposed, inputs, words, rank):
    arrays = loss_inputs((2, 19), inputs, words, rank, dtype, "float32")
    arrays["w"] = arrays["w"].T if transposed else arrays["w"]
    arrays["weights"] = np.abs(normal(8, (2, 19)))
    options = {"reduction": reduction, "logits_soft_cap": cap, "transposed": transposed}
    check(implementation, arrays, labels=random_labels((2, 19), words), scale=0.5, **options)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("implementation", [None, "xla", "interpret"])
@pytest.mark.usefixtures("short_chunks", "on_the_cpu")
def test_several_chunks_and_a_short_one(implementation, reduction):
    arrays = loss_inputs((300,), 16, 24, 3, "bfloat16")
    check(implementation, arrays, labels=random_labels(300, 24), reduction=reduction)


@pytest.mark.large
@pytest.mark.parametrize("transposed", [False, True])
def test_many_tiles_and_chunks(gpu_kernel, transposed):
    arrays = loss_inputs((8300,), 136, 2568, 16, "bfloat16")
    arrays["w"] = arrays["w"].T if transposed else arrays["w"]
    check(gpu_kernel, arrays, labels=random_labels(8300, 2568), transposed=transposed)


@pytest.mark.each_value
@pytest.mark.parametrize("stored", ["nf4", "int8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_quantised_head(implementation, stored, transposed):
    arrays = loss_inputs((9,), 32, 48, 3, "bfloat16")
    w = jax.device_get(quantize(arrays["w"].T if transposed else arrays["w"], stored))
    del arrays["w"]
    check(implementation, arrays, w=w, labels=random_labels(9, 48), transposed=transposed)


def test_a_confident_model_keeps_its_small_gradients(implementation):
    """Its probability of the label rounds to 1 in 16 bits."""
    x, w = 9 * np.eye(16, dtype=jnp.bfloat16), np.eye(16, 40, dtype=jnp.bfloat16)
    loss = functools.partial(linear_cross_entropy, implementation=implementation, reduction="sum")
    value, d_x = jax.value_and_grad(loss)(x, w, np.arange(16))
    others = 39 / (np.exp(9) + 39)
    np.testing.assert_allclose(value, -16 * np.log1p(-others), rtol=1e-3)
    np.testing.assert_allclose(np.float32(d_x).diagonal(), -others, rtol=1e-2)


@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.usefixtures("on_the_cpu")
def test_float16_keeps_the_gradient_of_a_mean_over_many_words(implementation):
    """Each word's share of it is below float16's range, until the loss scale multiplies it."""
    arrays, labels = loss_inputs((8,), 16, 520, None, "float16"), random_labels(8, 520)

    def gradient(loss, x, w):
        return jax.grad(lambda x: 2.0**20 * loss(x, w, labels, weights=np.full(8, 2.0**-20)).sum())(
            x
        )

    loss = functools.partial(linear_cross_entropy, implementation=implementation, reduction="sum")
    expected = gradient(ORACLE, *map(np.float32, arrays.values()))
    assert_close(gradient(loss, *arrays.values()), expected, 3e-3)


def test_large_logits_and_words_that_are_ruled_out(implementation, in_full_precision):
    (x, w), labels = loss_inputs((9,), 16, 300, None).values(), np.arange(9)
    bias = np.where(np.arange(300) < 20, 3e4, -np.inf).astype("float32")  # Whole tiles are out.

    def both(loss, **options):
        return jax.value_and_grad(loss)(x, w, labels, bias=bias, reduction="sum", **options)

    assert_close(both(linear_cross_entropy, implementation=implementation), both(ORACLE), 1e-2)


@pytest.mark.each_value
@pytest.mark.parametrize("label", [40, 41, 2**31 - 1, 2**32 + 3])
def test_a_label_past_the_vocabulary_gives_nan(implementation, label):
    (x, w), labels = loss_inputs((3,), 16, 40, None).values(), np.array([1, label, 2])
    loss = functools.partial(linear_cross_entropy, w=w, implementation=implementation)
    with jax.enable_x64(label > 2**31):
        np.testing.assert_array_equal(np.isnan(loss(x, labels=labels)), [False, True, False])
        mean, d_x = jax.value_and_grad(loss)(x, labels=labels, reduction="mean")
    assert np.isnan(mean)
    np.testing.assert_array_equal(np.isnan(d_x).any(1), [False, True, False])


@pytest.mark.each_value
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ignored_tokens_may_hold_anything(implementation, reduction, in_full_precision):
    arrays, labels = loss_inputs((4,), 16, 40, 3), np.array([5, -100, 7, -1])
    arrays["weights"] = np.float32([1, 2, 3, 4])

    def both(loss, arrays, poison):
        out, pull_back = jax.vjp(lambda x: loss(**x, labels=labels, reduction=reduction), arrays)
        return out, pull_back(jnp.where(labels < 0, poison, 1.0) if out.ndim else jnp.float32(1))

    dirty = {name: arrays[name].copy() for name in ("x", "weights")}
    dirty["x"][[1, 3]], dirty["weights"][[1, 3]] = np.nan, np.inf
    loss = functools.partial(linear_cross_entropy, implementation=implementation)
    assert_close(both(loss, arrays | dirty, np.nan), both(ORACLE, arrays, 0.0), 1e-4)


@pytest.mark.parametrize("labels", [np.int32([]), np.int32([-1, -1]), np.int32(-1)], ids=repr)
def test_the_mean_of_no_tokens_is_zero(implementation, labels):
    x, w = loss_inputs(labels.shape, 16, 40, None).values()
    loss = functools.partial(linear_cross_entropy, reduction="mean", implementation=implementation)
    value, (d_x, d_w) = jax.value_and_grad(loss, (0, 1))(x, w, labels)
    assert (value, np.abs(d_x).sum(), np.abs(d_w).sum()) == (0, 0, 0)


@pytest.mark.parametrize(
    ("trained", "reduction", "passes"),
    [("x", "none", 1), ("x", "mean", 1), ("xw", "mean", 1), ("xw", "none", 2)],
)
def test_how_often_the_logits_are_computed(trained, reduction, passes):
    arrays, labels = loss_inputs((9,), 16, 40, None), random_labels(9, 40)

    def loss(own, rest):
        options = {"reduction": reduction, "implementation": "interpret"}
        return jnp.square(linear_cross_entropy(**rest | own, labels=labels, **options)).sum()

    text = lowered_for_cpu(jax.grad(loss), {name: arrays[name] for name in trained}, arrays)
    assert launch_count(text) == passes + 1  # The last turns them into their gradient.


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.usefixtures("on_the_cpu")
def test_no_array_has_the_logits_of_all_tokens(implementation, reduction):
    tokens, words, like = 2**16, 2**15, jax.ShapeDtypeStruct
    loss = functools.partial(
        linear_cross_entropy, reduction=reduction, implementation=implementation
    )
    both = jax.jit(jax.grad(lambda *arrays: jnp.square(loss(*arrays)).sum(), (0, 1)))
    program = both.lower(
        like((tokens, 8), "f"), like((8, words), "f"), like((tokens,), "i")
    ).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens * words  # A quarter of them.


X, W, LABELS = np.ones((3, 16), "float32"), np.ones((16, 8), "float32"), np.arange(3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": W.T}, r"w has shape \(8, 16\).*\[K, V\]"),
        ({"transposed": True}, r"w has shape \(16, 8\).*\[V, K\]"),
        ({"w": W[:, :0]}, "vocabulary must not be empty"),
        ({"labels": LABELS[:2]}, r"labels has shape \(2,\)"),
        ({"labels": X[:, 0]}, "labels has dtype float32"),
        ({"weights": X}, r"weights has shape \(3, 16\)"),
        ({"a": W}, "b is NoneType|b is None"),
        ({"bias": X[0]}, r"bias has shape \(16,\)"),
        ({"reduction": "max"}, "reduction='max' is not known"),
        ({"logits_soft_cap": 0}, "must be above 0"),
        ({"vocabulary_axis": "model"}, "vocabulary_axis"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**{"x": X, "w": W, "labels": LABELS} | changes)
