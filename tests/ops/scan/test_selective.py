import functools

import jax
import numpy as np
import pytest

from accuracy import assert_same_bits, normal, scan_inputs
from covers import gpu_sized
from jax_fused import selective_scan
from recurrences import SELECTIVE, required

check = SELECTIVE.check


@pytest.mark.parametrize("dtype", ["bfloat16", gpu_sized("float16"), "float32"])
def test_dtypes(implementation, dtype, on_a_tiny_gpu):
    check(implementation, scan_inputs(1, 21, 40, 4, dtype=dtype))


@pytest.mark.parametrize(
    ("length", "channels", "state"),
    [(1, 1, 1), (16, 20, 3), (70, 5, 1), (17, 3, 40), gpu_sized(17, 9, 64), gpu_sized(19, 10, 256)],
)
def test_ragged_sizes(kernel, length, channels, state):
    check(kernel, scan_inputs(1, length, channels, state))


@pytest.mark.parametrize("groups", [gpu_sized(1), 3])
def test_groups(implementation, groups):
    check(implementation, scan_inputs(2, 9, 15, 4, groups))


def test_many_chunks_and_blocks(gpu_kernel):
    check(gpu_kernel, scan_inputs(3, 1001, 600, 16, groups=2, dtype="bfloat16"))


@pytest.mark.parametrize("length", [8, 32, *map(gpu_sized, [16, 64, 256])])
def test_gradients_go_back_through_one_number(kernel, length):
    arrays = required(scan_inputs(1, length, 1, 1))
    check(kernel, arrays | {"A": -np.ones((1, 1), np.float32)})


def test_tiny_steps_keep_their_digits(implementation):
    dt = np.linspace(-30, 30, 64, dtype=np.float32).reshape(1, 1, 64)
    x, one = np.ones_like(dt), np.ones((1, 1, 1), np.float32)
    y = selective_scan(x, dt, -x[0].T, one, one, dt_softplus=True, implementation=implementation)
    np.testing.assert_allclose(y, np.logaddexp(dt.astype(float), 0), rtol=3e-6)


def test_a_later_nan_does_not_reach_earlier_steps(implementation):
    arrays = required(scan_inputs(1, 12, 4, 4))
    scan = SELECTIVE.using(implementation, return_final_state=False)
    expected = scan(**arrays)
    arrays["dt"] = np.where(np.arange(12)[:, None] == 5, np.nan, normal(2, (1, 12, 4)))
    y = scan(**arrays)
    assert_same_bits(y[:, :5], expected[:, :5])
    assert np.isnan(y[:, 5:]).all()


def test_the_gradient_through_softplus_keeps_its_digits_at_every_size(kernel, on_a_tiny_gpu):
    """With one step from a zero state and all else 1, y is softplus(dt)."""
    dt = np.linspace(-20, 20, 101, dtype=np.float32)[None, None]
    x, A, B = np.ones_like(dt), -np.ones((101, 1), np.float32), np.ones((1, 1, 1), np.float32)
    scan = functools.partial(selective_scan, dt_softplus=True, implementation=kernel)
    slope = jax.grad(lambda dt: scan(x, dt, A, B, B).sum())(dt)
    np.testing.assert_allclose(slope, 1 / (1 + np.exp(-dt.astype(float))), rtol=2e-6)


def test_a_loop_over_layers_keeps_x_once_for_the_scan_and_another_use():
    arrays = required(scan_inputs(2, 20, 15, 4))

    def kept_copies(other_use):
        def layer(x, _):
            return selective_scan(**arrays | {"x": x}) + other_use(x), None

        pull_back = jax.vjp(lambda x: jax.lax.scan(layer, x, length=7)[0], arrays["x"])[1]
        return sum(x.size == 7 * arrays["x"].size for x in jax.tree.leaves(pull_back))

    assert kept_copies(lambda x: x * x) == kept_copies(lambda x: x) == 1
