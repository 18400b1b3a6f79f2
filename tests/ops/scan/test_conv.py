import numpy as np
import pytest

from accuracy import conv_inputs, document_ids
from covers import gpu_sized
from jax_fused import causal_conv1d
from recurrences import CONV, required

check = CONV.check


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dtypes(implementation, dtype):
    check(implementation, conv_inputs(1, 37, 40, 4, dtype))


@pytest.mark.parametrize(
    ("length", "channels", "width"),
    [(1, 1, 2), (2, 5, 8), gpu_sized(16, 300, 3), (128, 16, 4), (127, 33, 2), gpu_sized(259, 8, 5)],
)
def test_ragged_sizes(kernel, length, channels, width):
    check(kernel, conv_inputs(1, length, channels, width))


@pytest.mark.each_value
@pytest.mark.parametrize("option", [None, "bias", "initial_state"])
@pytest.mark.parametrize(("activation", "keeps_state"), [(None, True), ("swish", False)])
def test_each_option_alone(implementation, option, activation, keeps_state):
    arrays = conv_inputs(2, 9, 6, 3)
    arrays = required(arrays) | {name: x for name, x in arrays.items() if name == option}
    check(implementation, arrays, activation=activation, return_final_state=keeps_state)


@pytest.mark.parametrize("width", [1, 9])
def test_other_widths_run_as_plain_jax(width):
    check(None, conv_inputs(1, 12, 3, width))
    check(None, conv_inputs(1, 12, 3, width), segment_ids=document_ids(10, -1, 1))


def test_the_last_row_weighs_the_current_step(implementation):
    x, weight = np.float32([[[1], [2], [3], [4]]]), np.float32([[100], [10], [1]])
    y, state = causal_conv1d(x, weight, return_final_state=True, implementation=implementation)
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([1, 12, 123, 234], [3, 4])


def test_many_slices_and_blocks(gpu_kernel):
    ids = document_ids(500, -3, 2, 496).repeat(3, 0)
    check(gpu_kernel, conv_inputs(3, 1001, 600, 4, "bfloat16"), segment_ids=ids)
