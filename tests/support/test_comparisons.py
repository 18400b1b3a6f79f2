"""The checks that other tests rely on can fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_accurate, assert_close, assert_same_bits, attention_inputs


@pytest.mark.parametrize("compare", [assert_close, assert_same_bits])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([np.nan, 1], [np.nan, 1]),
        ([-np.inf, 5], [-np.inf, 1]),
        ([0, 1], [-np.inf, 1]),
        (1, [1, 1]),
    ],
    ids=["unwritten", "beside-infinity", "for-infinity", "broadcast"],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_wrong_array_fails(compare, actual, expected, dtype):
    right = jnp.array([-np.inf, 1], dtype)
    compare(right, right)
    with pytest.raises(AssertionError):
        compare(jnp.array(actual, dtype), jnp.array(expected, dtype))


def test_another_dtype_has_other_bits():
    with pytest.raises(AssertionError):
        assert_same_bits(np.ones(2, "float16"), np.ones(2, "float32"))


def test_an_oracle_that_overflows_excuses_nothing():
    def square(x):
        return x * x

    with pytest.raises(AssertionError, match="not finite"):
        assert_accurate(lambda x: x, square, {"x": np.float16([300])})


@pytest.mark.parametrize("sizes", [(1, 1), (1e-3, 1e-3), (1, 1e-2)], ids=["unit", "small", "mixed"])
def test_one_heads_dq_that_is_a_tenth_off_fails(sizes):
    """`sizes` scale each head's values, and so its dq."""

    def attention(query, error, **others):
        wide = query.astype("float32")
        wide += (wide - jax.lax.stop_gradient(wide)) * np.float32([[0], [error]])
        return oracles.attention(query=wide.astype(query.dtype), **others)

    arrays = attention_inputs(1, 32, 32, 2, 2, 16, "bfloat16")
    arrays["value"] = (arrays["value"] * np.float32(sizes)[:, None]).astype("bfloat16")
    assert_accurate(lambda **x: attention(**x, error=0), oracles.attention, arrays)
    with pytest.raises(AssertionError, match=r"gradient of query is off.* head 1"):
        assert_accurate(lambda **x: attention(**x, error=0.1), oracles.attention, arrays)
