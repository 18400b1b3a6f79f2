"""DoRA, LoHa and LoKr, against definitions that form the whole update."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    dora_inputs,
    loha_inputs,
    lokr_inputs,
    lora_inputs,
    normal,
)
from catalog import DORA, LOHA, LOKR, LORA, total
from jax_fused import dora_matmul, dora_norm, loha_matmul, lokr_matmul

KINDS = {
    "dora": (dora_matmul, oracles.dora, lambda x, *types: dora_inputs(x, 72, 40, 5, *types)),
    "loha": (loha_matmul, oracles.loha, lambda x, *types: loha_inputs(x, 72, 40, (3, 4), *types)),
    "lokr": (lokr_matmul, oracles.lokr, lambda x, *types: lokr_inputs(x, (8, 5), (9, 8), *types)),
}
for_each_kind = pytest.mark.parametrize("kind", KINDS)


def check(kind, implementation, arrays, **options):
    public, oracle, _ = KINDS[kind]
    function = functools.partial(public, implementation=implementation)
    assert_accurate(function, oracle, arrays, **options)


@pytest.mark.each_value
@for_each_kind
@pytest.mark.parametrize(
    "dtypes", [("bfloat16",), ("float16",), ("float32",), ("bfloat16", "float32")], ids="-".join
)
def test_dtypes(kind, implementation, dtypes):
    check(kind, implementation, KINDS[kind][2]((3, 45), *dtypes), scale=0.5)


@pytest.mark.each_value
@for_each_kind
@pytest.mark.parametrize("leading", [(), (0,)])
def test_one_token_or_none_with_a_traced_scale(kind, implementation, leading):
    arrays = KINDS[kind][2](leading) | {"scale": np.float32(0.5)}
    del arrays["bias"]
    check(kind, implementation, arrays)


@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [(LORA, lora_inputs, (16, 8, 2)), (LOHA, loha_inputs, (16, 8, (9, 9)))],
    ids=["lora", "dense-loha"],
)
def test_23_leading_dimensions_are_the_limit(op, inputs, sizes, implementation):
    arrays = inputs((2, *[1] * 21, 3), *sizes, "float16")
    assert_accurate(op.using(implementation), op.oracle, arrays)
    with pytest.raises(ValueError, match="at most 23 leading dimensions"):
        op.function(**arrays | {"x": arrays["x"][None]})


@for_each_kind
def test_a_small_update_is_not_lost_in_w(kind, implementation):
    """Merged into w = 1 or -1, an update of 2^-10 would round away."""
    x, w = jnp.ones((1, 16), "bfloat16"), jnp.tile(jnp.array([[1], [-1]], "bfloat16"), (8, 8))
    column, row = jnp.ones((16, 1)), jnp.ones((1, 8))
    factors = {
        "dora": (column, row, jnp.full(8, 4.0)),
        "loha": (column, row, column, row),
        "lokr": (column, row),
    }[kind]
    y = KINDS[kind][0](x, w, *factors, scale=2**-10, implementation=implementation)
    np.testing.assert_array_equal(y.astype(float), np.full((1, 8), 2**-6))


@for_each_kind
def test_no_pass_forms_an_update_of_the_size_of_w(kind):
    public, _, inputs = KINDS[kind]
    arrays = inputs((3,))
    w = arrays.pop("w")
    gradient = jax.grad(lambda arrays, w: total(public(w=w, **arrays, implementation="xla")))
    text = jax.jit(gradient).lower(arrays, w).as_text()
    products = re.findall(r"dot_general.* -> tensor<([\dx]+)xf32>", text)
    sizes = [np.prod(list(map(int, shape.split("x")))) for shape in products]
    assert sizes
    assert max(sizes) < w.size


@pytest.mark.parametrize(
    ("rows", "ranks"),
    [(19, (1, 1)), (19, (8, 8)), (19, (10, 12)), (3, (11, 25))],
    ids=["one", "paired", "dense", "factored"],
)
def test_loha_ranks(implementation, rows, ranks):
    check("loha", implementation, loha_inputs((rows,), 100, 130, ranks, "float16"), scale=2.0)


@pytest.mark.parametrize(
    "shapes", [((2, 16), (12, 3)), ((12, 3), (2, 16)), ((1, 1), (7, 9)), ((7, 9), (1, 1))]
)
def test_lokr_in_either_order(implementation, shapes):
    """With more tokens, so small a product would be formed."""
    check("lokr", implementation, lokr_inputs((7,), *shapes, "float16"), scale=2.0)


@pytest.mark.each_value
@pytest.mark.parametrize("path", [None, "xla"])
@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [
        (LORA, lora_inputs, ((64, 64), 64, 48, 16)),
        (LORA, lora_inputs, ((2, 4), 16384, 48, 16)),
        (DORA, dora_inputs, ((64, 64), 64, 48, 16)),
        (LOHA, loha_inputs, ((64, 64), 64, 48, (9, 9))),
        (LOHA, loha_inputs, ((2, 4), 64, 48, (1, 64))),
        (LOHA, loha_inputs, ((2, 2), 4096, 48, (9, 32))),
        (LOKR, lokr_inputs, ((64, 64), (8, 6), (8, 8))),
        (LOKR, lokr_inputs, ((2, 4), (128, 6), (128, 8))),
        (LOKR, lokr_inputs, ((2, 4), (6, 128), (8, 128))),
    ],
)
def test_long_sums_are_in_float32(op, inputs, sizes, path):
    """Plain JAX is no yardstick here: on a CPU it may sum in bfloat16, and be off by 2%."""
    arrays = inputs(*sizes, "bfloat16")
    arrays["d_y"] = normal(9, (*sizes[0], arrays["w"].shape[1]), "bfloat16")

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, d_y, **arrays):
        y, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
        return jax.tree.leaves((y, pull_back(d_y)))

    with jax.default_matmul_precision("highest"):
        exact = run(op.oracle, **{name: x.astype("float32") for name, x in arrays.items()})
    for actual, expected in zip(run(op.using(path), **arrays), exact, strict=True):
        assert np.linalg.norm(np.float32(actual) - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "rank"), [(1100, 130, 1), (600, 72, 64), (40, 8, 65)]
)
def test_doras_norm_over_several_splits(kernel, inputs, outputs, rank):
    check("dora", kernel, dora_inputs((5,), inputs, outputs, rank, "float16", "float32"), scale=2.0)


def test_a_magnitude_of_zero_still_has_a_gradient(implementation):
    arrays = dora_inputs((9,), 32, 24, 4, "float16")
    check("dora", implementation, arrays | {"magnitude": 0 * arrays["magnitude"]})


@pytest.mark.each_value
@pytest.mark.parametrize("rank", [1, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_norm_has_all_of_float32s_digits(rank, dtype):
    _, w, a, b, *_ = dora_inputs((1,), 300, 70, rank, dtype, "float32").values()
    expected = np.linalg.norm(w.astype(float) - 1.5 * a.astype(float) @ b, axis=0)
    norm = dora_norm(w, a, b, scale=-1.5)
    assert norm.dtype == jnp.float32
    np.testing.assert_allclose(norm, expected, rtol=2e-6)
    assert not jax.grad(lambda a: dora_norm(w, a, b).sum())(a).any()


def test_a_given_norm_is_the_one_that_is_used(implementation, in_full_precision):
    x, w, a, b, _, magnitude = dora_inputs((9,), 32, 24, 4).values()
    dora = functools.partial(dora_matmul, x, w, a, b, scale=0.5, implementation=implementation)
    norm = dora_norm(w, a, b, scale=0.5)
    assert_close(dora(magnitude, norm=2 * norm), dora(magnitude) / 2)
    assert_close(dora(norm), oracles.lora(x, w, a, b, scale=0.5))
    assert_close(jax.grad(lambda n: dora(norm, norm=n).sum())(norm), -dora(norm).sum(0) / norm)
