"""`score_mod` and `mask_mod` with the other options, their closures, and the blocks they skip."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused
import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    attention_dropout_factors,
    attention_inputs,
    check_attention,
    document_ids,
    normal,
)
from catalog import with_gradients
from jax_fused import dot_product_attention
from jax_fused._runtime.settings import override_settings
from mod_recipes import closing_over, recipes
from overrides import small_attention_tiles
from programs import lowered_for_cpu


def check(implementation, arrays, makers, **options):
    ours = functools.partial(dot_product_attention, implementation=implementation)
    functions = (closing_over(x, **makers) for x in (ours, oracles.attention))
    assert_accurate(*functions, arrays, return_residual=True, **options)


IMAGES = np.int32([[-1] * 20 + [0] * 70 + [-1] * 10 + [1] * 50, [0] * 129 + [-1] * 21])
MASKS = {
    "prefix": lambda: recipes.prefix_lm(jnp.array([70, 3])),
    "images": lambda: recipes.image_blocks(jnp.asarray(IMAGES)),
    "chunks": lambda: recipes.chunks(64),
    "neighbourhood": lambda: recipes.neighbourhood(15, 10, 3),
    "by head": lambda: lambda b, h, q, k: abs(q - k) < 1 + 70 * h,
    "keys alone": lambda: lambda b, h, q, k: k >= 64,
    "nothing": lambda: lambda b, h, q, k: False,
}


@pytest.mark.parametrize("mask_mod", MASKS.values(), ids=MASKS)
def test_mask_mod(kernel, mask_mod):
    check(kernel, attention_inputs(2, 150, 150, 2, 1, 8, "float16"), {"mask_mod": mask_mod})


@pytest.mark.parametrize(
    "path", ["interpret", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("triton", "xla"))]
)
@pytest.mark.oldest_triton
def test_the_larger_of_two_distances(path):
    """Some releases of `ptxas` drop a minus here, also in XLA's code. So NumPy makes the mask."""

    def is_near(numpy, q, k):
        return numpy.maximum(abs(q // 20 - k // 20), abs(q % 20 - k % 20)) <= 2

    ours = functools.partial(
        dot_product_attention, mask_mod=lambda b, h, q, k: is_near(jnp, q, k), implementation=path
    )
    oracle = functools.partial(oracles.attention, mask=is_near(np, *np.indices((150, 150))))
    assert_accurate(ours, oracle, attention_inputs(1, 150, 150, 1, 1, 8, "float16"))


def forgetting(gates):
    sums = jnp.cumsum(jax.nn.log_sigmoid(gates + 3), 1)
    return lambda s, b, h, q, k: s + sums[b, q, h] - sums[b, k, h]


SCORES = {
    "t5": (lambda table: recipes.t5_bias(table, 20), (16, 2)),
    "relative": (lambda table: lambda s, b, h, q, k: s + table[h, q - k], (2, 200)),
    "forgetting": (lambda table: forgetting(table), (2, 100, 2)),
    "temperature": (lambda table: lambda s, b, h, q, k: s * (1 + table**2), ()),
    "learned cap": (lambda table: lambda s, b, h, q, k: jnp.tanh(s * table[h]) * 4, (2,)),
}


@pytest.mark.each_value
@pytest.mark.parametrize(("score_mod", "shape"), SCORES.values(), ids=SCORES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_closure_gets_its_gradient(implementation, score_mod, shape, dtype):
    arrays = attention_inputs(2, 100, 100, 2, 1, 8, dtype) | {"table": normal(5, shape)}
    check(implementation, arrays, {"score_mod": score_mod}, is_causal=True)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_each_entry_of_a_gradient_has_its_own_precision(kernel, scale):
    def gradient(attend, factors):
        def loss(table):
            return attend(**arrays, score_mod=lambda s, b, h, q, k: s + table[k] * factors[k]).var()

        return jax.jit(jax.grad(loss))(jnp.zeros(20)) / factors

    arrays, factors = attention_inputs(1, 20, 20, 1, 1, 8), jnp.ones(20).at[::2].set(scale)
    ours = functools.partial(dot_product_attention, implementation=kernel, precision="highest")
    with jax.default_matmul_precision("highest"):
        assert_close(gradient(ours, factors), gradient(oracles.attention, factors), 1e-4)


def test_a_closures_gradient_repeats_and_keeps_a_nan(kernel):
    attend = closing_over(dot_product_attention, score_mod=SCORES["relative"][0])
    run = jax.jit(with_gradients(functools.partial(attend, implementation=kernel)))
    arrays = attention_inputs(2, 70, 70, 2, 2, 8, "bfloat16") | {"table": normal(5, (2, 200))}
    assert_same_bits(run(arrays), run(arrays))
    arrays["value"] = jnp.asarray(arrays["value"]).at[0, 0, 1].set(np.nan)
    assert np.isnan(run(arrays)[1]["table"][:, 0]).tolist() == [False, True]


BOTH = {"score_mod": SCORES["learned cap"][0], "mask_mod": lambda: recipes.chunks(40)}
OTHERS = {
    "bias": ({"bias": (2, 70, 90)}, {"logits_soft_cap": 3.0}),
    "a bias for each row": ({"bias": (70, 1)}, {}),
    "alibi and sinks": ({"alibi_slopes": (2,), "sinks": (2,)}, {"query_offset": 20}),
    "offsets": ({}, {"query_offset": np.int32([20, -7]), "local_window_size": 30}),
    "a dense mask": ({}, {"mask": normal(0, (2, 1, 70, 90)) > -0.5}),
    "lengths": ({}, {"query_seq_lengths": [70, 9], "key_value_seq_lengths": [33, 90]}),
    "documents": (
        {},
        {"segment_ids": tuple(np.tile(document_ids(30, -5, x), (2, 1)) for x in (35, 55))},
    ),
}


@pytest.mark.parametrize(("shapes", "options"), OTHERS.values(), ids=OTHERS)
def test_mods_combine_with(implementation, shapes, options):
    arrays = attention_inputs(2, 70, 90, 2, 1, 8, "float16") | {"table": normal(5, 2)}
    arrays |= {name: normal(6, shape, scale=0.1) for name, shape in shapes.items()}
    check(implementation, arrays, BOTH, **options)


def test_mods_combine_with_dropout(kernel):
    key, arrays = jax.random.key(0), attention_inputs(1, 70, 70, 2, 1, 8, "float16")
    ours = functools.partial(
        dot_product_attention, dropout_rate=0.25, dropout_key=key, implementation=kernel
    )
    factors = attention_dropout_factors((1, 2, 70, 70), 0.25, key)
    oracle = functools.partial(oracles.attention, dropout_factors=factors)
    functions = (closing_over(x, **BOTH) for x in (ours, oracle))
    assert_accurate(*functions, arrays | {"table": normal(5, 2)})


@pytest.mark.parametrize("mask_mod", ["chunks", "by head"])
def test_mods_in_decoding(kernel, mask_mod):
    arrays = attention_inputs(2, 3, 600, 4, 2, 8, "float16") | {"table": normal(5, (16, 4))}
    makers = {"score_mod": SCORES["t5"][0], "mask_mod": MASKS[mask_mod]}
    check(kernel, arrays, makers, query_offset=np.int32([597, 62]), is_causal=True)


def test_what_a_mod_makes_of_a_hidden_pair_has_no_effect(implementation):
    """Later keys give the root of a negative number, and padding's own entries are NaN."""

    def attend(weight, table, distance, **arrays):
        def score_mod(s, b, h, q, k):
            return s * jnp.sqrt(distance(q - k) + 1.0) * weight * table[k]

        options = {"is_causal": True, "key_value_seq_lengths": [50], "score_mod": score_mod}
        return dot_product_attention(**arrays, **options, implementation=implementation)

    arrays = attention_inputs(1, 70, 70, 1, 1, 8, "float16") | {"weight": np.float32(0.2)}
    clean, dirty = (np.where(np.arange(70) < 50, normal(5, 70), x) for x in (0, np.nan))
    results = (
        jax.jit(with_gradients(functools.partial(attend, distance=f)))(arrays | {"table": table})
        for f, table in ((jnp.positive, dirty), (jnp.abs, clean))
    )
    assert_close(*results, 1e-3)


def _as_dense(mask_mod, length):
    at = np.arange(length)
    return {"mask": np.asarray(mask_mod(0, 0, at[:, None], at))}


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("queries", [1, 384])
def test_empty_blocks_are_never_read(kernel, is_dense, queries):
    """A weight of 0 would pass on the NaN in them."""
    if is_dense and queries == 1:
        queries = 17  # Decoding reads a dense mask directly.
    mask_mod = lambda b, h, q, k: (k < 128) | ((k >= 256) & (k <= q + 300))  # noqa: E731
    masks = (
        {"mask": _as_dense(mask_mod, 384)["mask"][:queries]} if is_dense else {"mask_mod": mask_mod}
    )
    attend = functools.partial(dot_product_attention, **masks, implementation=kernel)
    arrays = attention_inputs(1, queries, 384, 1, 1, 8, "float16")
    dirty = arrays | {"value": jnp.asarray(arrays["value"]).at[:, 128:256].set(np.nan)}
    assert_close(*map(jax.jit(with_gradients(attend)), (dirty, arrays)), 2e-3)


@pytest.mark.parametrize(
    "shape", [(2, 2, 150, 200), (150, 200), (2, 1, 1, 200), (2, 150, 1)], ids=str
)
def test_a_dense_mask_with_full_partial_and_empty_blocks(kernel, shape):
    coarse = np.kron(normal(0, (2, 2, 3, 4), scale=4), np.ones((64, 64)))[..., :150, :200]
    mask = (coarse + normal(1, coarse.shape).clip(-2, 2) > 0)[(0,) * (4 - len(shape))]
    arrays = attention_inputs(2, 150, 200, 2, 1, 8, "float16")
    check_attention(kernel, arrays, mask=mask[tuple(map(slice, shape))])


def test_blocks_that_are_narrower_than_a_cell():
    with small_attention_tiles():
        arrays = attention_inputs(1, 70, 90, 1, 1, 8, "float16")
        check_attention("interpret", arrays, mask=normal(0, (70, 90)) > 0, is_causal=True)


@pytest.mark.parametrize("kind", ["dense", "closure", "no closure"])
@pytest.mark.parametrize("kernel", ["interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def test_layers_and_passes_share_the_pass_over_the_mask(kind, kernel):
    def model(x, lengths, mask):
        for scale in (1, 2):
            mask_mod = recipes.prefix_lm(lengths) if kind == "closure" else recipes.chunks(8)
            masks = {"mask": mask} if kind == "dense" else {"mask_mod": mask_mod}
            score_mod = lambda s, *_, scale=scale: s * scale  # noqa: E731
            x = dot_product_attention(x, x, x, **masks, score_mod=score_mod, implementation=kernel)
        return x.sum()

    inputs = normal(0, (1, 20, 1, 8), "float16"), np.int32([3]), np.ones((20, 20), bool)
    with jax.default_device(jax.devices("cpu" if kernel == "interpret" else "gpu")[0]):
        text = jax.jit(jax.value_and_grad(model)).lower(*inputs).compile().as_text()
    results = re.findall(r"= (.*) custom-call\(.*jax_fused_", text)
    assert sum("f16[1,20,1," in x and "f32[1,1,20" in x for x in results) >= 2  # Forward passes.
    assert sum("s8[" in x for x in results) == 1


@pytest.mark.usefixtures("on_the_cpu")
def test_finding_the_blocks_takes_little_memory():
    x = jax.ShapeDtypeStruct((1, 2**16, 1, 8), "float16")
    attend = functools.partial(
        dot_product_attention, mask_mod=recipes.chunks(99), implementation="interpret"
    )
    program = jax.jit(with_gradients(attend)).lower(dict.fromkeys(["query", "key", "value"], x))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2**32 / 100


def test_new_values_in_a_closure_compile_nothing():
    def program(size):
        mods = {"mask_mod": recipes.chunks(jnp.int32(size)), "score_mod": forgetting(gates * size)}
        return jax.make_jaxpr(lambda x: dot_product_attention(**x, **mods))(arrays).eqns[-1].params

    arrays, gates = attention_inputs(1, 20, 20, 1, 1, 8), jnp.ones((1, 20, 1))
    assert program(3)["jaxpr"] is program(5)["jaxpr"]


@pytest.mark.usefixtures("in_full_precision")
def test_an_edited_function_gets_new_kernels(implementation):
    settings, arrays = {}, attention_inputs(1, 20, 20, 1, 1, 8)

    def score_mod(s, b, h, q, k):
        return settings["function"](s) * settings["factor"]

    for function, factor in [(jnp.tanh, 2.0), (jnp.tanh, 2.001), (jnp.sin, 2.001)]:
        settings |= {"function": function, "factor": factor}
        actual = dot_product_attention(**arrays, score_mod=score_mod, implementation=implementation)
        assert_close(actual, oracles.attention(**arrays, score_mod=score_mod))


def test_the_check_before_first_use_passes_a_mod_that_divides_by_its_closure():
    def attend(function, **options):
        mod = {"score_mod": lambda s, b, h, q, k: s / jnp.arange(1.0, 41)[h]}
        return jax.jit(with_gradients(functools.partial(function, **mod, **options)))(arrays)

    arrays = attention_inputs(2, 40, 40, 2, 1, 8, "float16")
    with override_settings(checks_first_use=True):
        actual = attend(dot_product_attention, implementation="interpret")
    assert_close(actual, attend(oracles.attention), 1e-2)


def test_the_default_off_a_gpu_needs_no_kernel():
    attend = functools.partial(jax_fused.dot_product_attention, mask_mod=recipes.chunks(4))
    assert "custom_call" not in lowered_for_cpu(
        with_gradients(attend), attention_inputs(1, 9, 9, 1, 1, 8)
    )
