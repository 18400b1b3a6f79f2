"""The checks that other tests rely on can fail."""

import jax.numpy as jnp
import numpy as np
import pytest

from accuracy import assert_accurate, assert_close, assert_same_bits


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
        assert_accurate(square, square, {"x": np.float16([300])})
