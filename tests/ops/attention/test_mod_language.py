"""What a mod may be written in: each primitive in a kernel, against JAX's own result for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_close, attention_inputs, normal
from catalog import with_gradients
from jax_fused import dot_product_attention

lax = jax.lax
FLOATS = np.float32(
    [0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-6, -1e-6, 0.3, 3, -7.25, 20, 3e9, -3e9]
)
FLOATS = np.append(FLOATS, np.float32([np.inf, -np.inf, np.nan]))
INTEGERS = np.int32([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 100, -100, 2**31 - 1, -(2**31), 5, 64])
TABLE, CUBE = normal(0, (5, 7)), normal(1, (3, 4, 2))


def small(x):
    return jnp.clip(x, -30, 30)


ON_FLOATS = {
    "arithmetic": lambda x, y: [x + y, x - y, x * y, x / y, -x, x**3, x**-2, jnp.square(x), x / 3],
    "order": lambda x, y: [x < y, x <= y, x == y, x != y, jnp.maximum(x, y), jnp.minimum(x, y)],
    "rounding": lambda x, y: [jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x), jnp.sign(x)],
    "kinds": lambda x, y: [jnp.isfinite(x), jnp.isnan(x), abs(x), lax.clamp(-1.0, x, 2.0), x > y],
    "exponents": lambda x, y: [jnp.exp(x), jnp.exp2(x), jnp.expm1(x), small(x) ** small(y)],
    "logarithms": lambda x, y: [jnp.log(x), jnp.log2(x), jnp.log1p(x), jnp.sqrt(x), lax.rsqrt(x)],
    "sigmoids": lambda x, y: [jnp.tanh(x), jax.nn.sigmoid(x), lax.erf(x), jax.nn.softplus(x)],
    "waves": lambda x, y: [jnp.sin(small(x)), jnp.cos(small(x)), jax.nn.relu(x)],
    "casts": lambda x, y: [x.astype(t) for t in ("int32", "uint8", "bool", "float16", "bfloat16")],
    "16 bits": lambda x, y: [jnp.float16(x) * jnp.float16(y), jnp.bfloat16(x) + jnp.bfloat16(y)],
}
ON_INTEGERS = {
    "arithmetic": lambda x, y: [x + y, x - y, x * y, -x, abs(x), jnp.sign(x), x**2, 2 ** (y & 7)],
    "division": lambda x, y: [x // y, x % y, lax.div(x, y), lax.rem(x, y), x // 7, x % 8, x / 4],
    "bits": lambda x, y: [x & y, x | y, x ^ y, ~x, x << y, x >> y, lax.shift_right_logical(x, y)],
    "unsigned": lambda x, y: [f(jnp.uint32(x), jnp.uint32(y)) for f in (lax.div, lax.rem, lax.lt)],
    "bytes": lambda x, y: [jnp.int8(x) * jnp.int8(y), jnp.uint8(x) >> 2, jnp.uint16(x) + 70],
    "bools": lambda x, y: [~(x > y), (x > 0) ^ (y > 0), (x > 0) == (y > 0), (x > 0) + (y > 0)],
    "views": lambda x, y: [lax.bitcast_convert_type(x & 0x3F800000, "float32"), x.view("uint32")],
    "choice": lambda x, y: [lax.select_n(x & 1, x, y), lax.select_n(abs(x % 3), x, y, x + y)],
}


def indexing(table, cube):
    pair = lambda x, y: jnp.stack([x, y])  # noqa: E731
    return {
        "entries": lambda x, y: [
            table[x, y],
            table[x][y],
            table[2, y],
            table.T[y, x],
            cube[x, y, 1],
        ],
        "modes": lambda x, y: [
            jnp.take(table[1], x),
            table.at[x, y].get(mode="fill", fill_value=9),
            jnp.take_along_axis(cube[x], (pair(x, y) % 4)[None], 0).sum(),
        ],
        "rows": lambda x, y: [
            abs(cube[x, 1] - cube[y, 2]).max(),
            (table[x] > table[y]).any(),
            table[pair(x, y)].sum(1)[x & 1],
            sum(cube[x, y]),
        ],
        "shapes": lambda x, y: [
            cube[x].T.reshape(-1)[y],
            jnp.concatenate([table[x, ::3], cube[y, 0]])[x + y],
            jnp.split(cube[x], 2)[1][y, 0],
            pair(x, y)[y & 1],
            lax.pad(table[x], 9.0, [(2, -1, 1)])[y],
        ],
        "hoisted": lambda x, y: [jnp.sort(jnp.cumsum(table * jnp.log(2.0)))[x], jnp.arange(9)[y]],
    }


def check_values(implementation, function, values):
    """Query i and key j agree on `function(values[i], values[j])` only if the mod computes it."""
    values = jnp.asarray(values)
    expected = jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (0, None)))(values, values)

    def agreements(b, h, q, k):
        agrees = True
        for nth, (x, own) in enumerate(zip(function(values[q], values[k]), expected, strict=True)):
            is_same = x == own[q, k]
            if jnp.issubdtype(x.dtype, jnp.floating):
                is_near = (
                    abs(jnp.float32(x) - own[q, k]) <= 1e-5 * abs(jnp.float32(own[q, k])) + 1e-12
                )
                is_same |= (is_near & jnp.isfinite(own[q, k])) | (
                    jnp.isnan(x) & jnp.isnan(own[q, k])
                )
            agrees &= is_same | (h != nth)
        return agrees

    count = len(values)
    query, key = np.zeros((count, len(expected), 8), "float16"), np.zeros((count, 1, 8), "float16")
    value = np.eye(count, 24, dtype="float16")[:, None]
    weights = dot_product_attention(
        query, key, value, mask_mod=agreements, implementation=implementation
    )
    wrong = np.argwhere(np.asarray(weights[..., :count]) == 0)
    assert [(nth, values[q].item(), values[k].item()) for q, nth, k in wrong[:5]] == []


@pytest.mark.parametrize("function", ON_FLOATS.values(), ids=ON_FLOATS)
def test_floats(implementation, function):
    check_values(implementation, function, FLOATS)


@pytest.mark.parametrize("function", ON_INTEGERS.values(), ids=ON_INTEGERS)
def test_integers(implementation, function):
    check_values(implementation, function, INTEGERS)


@pytest.mark.parametrize("name", indexing(TABLE, CUBE))
def test_indexing(implementation, name):
    check_values(implementation, indexing(jnp.asarray(TABLE), jnp.asarray(CUBE))[name], INTEGERS)


def test_negative_indices_are_divided_one_by_one(implementation):
    """A compiler that knows keys to be consecutive may take a run of quotients for equal."""

    def score_mod(s, b, h, q, k):
        return s + jnp.asarray(TABLE)[lax.div(k - 128, 64), 0] + (k - 128) % 64 / 32 + (q - 64) // 8

    arrays = attention_inputs(1, 128, 192, 1, 1, 8, "float16")
    actual = dot_product_attention(**arrays, score_mod=score_mod, implementation=implementation)
    assert_close(actual, oracles.attention(**arrays, score_mod=score_mod), 4e-3)


def test_a_wrong_value_is_found():
    calls = iter(range(9))
    with pytest.raises(AssertionError):
        check_values("interpret", lambda x, y: [x + y + next(calls)], INTEGERS)


@pytest.mark.parametrize("function", ON_FLOATS.values(), ids=ON_FLOATS)
def test_kernels_take_each_derivative(function):
    """JAX's releases differ in the primitives that they use for one."""

    def score_mod(s, b, h, q, k):
        return sum(jnp.float32(x) for x in function(s, jnp.asarray(TABLE)[q, k]))

    attend = functools.partial(dot_product_attention, score_mod=score_mod, implementation="triton")
    assert "fused_attention" in str(jax.make_jaxpr(attend)(**attention_inputs(1, 3, 3, 1, 1, 8)))


@jax.custom_jvp
def rounded_straight_through(x):
    return jnp.round(x)


rounded_straight_through.defjvps(lambda tangent, *_: tangent)


@jax.custom_vjp
def reversing_gradients(x):
    return x


reversing_gradients.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def check_gradients(implementation, body):
    def attend(function, table, **arrays):
        return function(**arrays, score_mod=lambda s, b, h, q, k: body(s, table, q, k))

    arrays = attention_inputs(1, 20, 20, 1, 1, 8) | {"table": TABLE}
    ours = functools.partial(dot_product_attention, implementation=implementation)
    run = lambda f: jax.jit(with_gradients(functools.partial(attend, f)))(arrays)  # noqa: E731
    assert_close(run(ours), run(oracles.attention), 1e-4)


DERIVATIVES = {
    "custom_jvp": lambda s, t, q, k: s + rounded_straight_through(3 * t[q % 5, k % 7]),
    "stop_gradient": lambda s, t, q, k: s * lax.stop_gradient(s + t[0, k % 7]) + t[1, k % 7],
    "jit and checkpoint": lambda s, t, q, k: jax.checkpoint(jax.jit(jnp.sin))(s * t[2, k % 7]),
    "a loop": lambda s, t, q, k: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x + t[i, k % 7]), s),
    "a row": lambda s, t, q, k: s + (t[q % 5] * t[k % 5]).sum(),
    "a product": lambda s, t, q, k: s + t[k % 5, :3].prod(),
    "erf and softplus": lambda s, t, q, k: lax.erf(s) * jax.nn.softplus(t[4, k % 7]),
    "no score": lambda s, t, q, k: t[3, k % 7],
}
UNSUPPORTED = {
    "the primitive dot_general": lambda s, t, q, k: s + t[q % 5] @ t[k % 5],
    "the primitive lgamma": lambda s, t, q, k: s + lax.lgamma(1.0 + abs(q - k) * t[0, 0] ** 2),
    "the primitive cond": lambda s, t, q, k: lax.cond(q > k, lambda: s * t[0, 0], lambda: s),
    "the primitive custom_vjp_call": lambda s, t, q, k: reversing_gradients(s * t[0, k % 7]),
    "the primitive rem on float32": lambda s, t, q, k: s + t[0, 0] * k % 2.5,
    "reduce_sum over 70 terms": lambda s, t, q, k: jnp.sin(s * jnp.stack([t, t])).sum(),
}


@pytest.mark.usefixtures("in_full_precision")
@pytest.mark.parametrize("body", DERIVATIVES.values(), ids=DERIVATIVES)
def test_derivatives_are_jaxs_own(implementation, body):
    check_gradients(implementation, body)


@pytest.mark.usefixtures("in_full_precision")
@pytest.mark.parametrize(("name", "body"), UNSUPPORTED.items(), ids=UNSUPPORTED)
def test_what_kernels_lack_is_named_and_the_default_takes_xla(name, body):
    with pytest.raises(ValueError, match=f"score_mod uses {name}.*Use implementation=None"):
        check_gradients("interpret", body)
    check_gradients(None, body)


@pytest.mark.parametrize(
    ("mod", "error", "message"),
    [
        ({"mask_mod": lambda b, h, q, k: q - k}, ValueError, r"returned int32\[\].*one bool"),
        ({"mask_mod": lambda b, h, q, k: None}, ValueError, "returned None"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, ValueError, r"returned bool\[\].*one score"),
        ({"score_mod": lambda s, *_: s + jnp.ones(2)}, ValueError, r"returned float32\[2\]"),
        ({"score_mod": lambda s, *_: s * 1j}, ValueError, "returned complex64"),
        ({"mask_mod": np.ones((3, 3), bool)}, TypeError, "mask_mod must be a function"),
        ({"score_mod": lambda b, h, q, k: q}, TypeError, "4 positional arguments but 5"),
    ],
)
def test_a_wrong_function_is_refused(mod, error, message):
    with pytest.raises(error, match=message):
        dot_product_attention(**attention_inputs(1, 3, 3, 1, 1, 8), **mod)
