import numpy as np
import pytest

from jax_fused._ops.grouped.groups import count_below


@pytest.mark.parametrize("length", [0, 50, 2**15], ids=["empty", "compared", "searched"])
def test_count_below(length):
    ascending = np.sort(np.random.default_rng(0).integers(0, 40, length, np.int32))
    limits = np.arange(-1, 43, dtype=np.int32)
    np.testing.assert_array_equal(count_below(ascending, limits), ascending.searchsorted(limits))
