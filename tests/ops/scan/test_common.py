"""What holds for both scans. Each one's own sizes and options have their own file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accuracy import assert_close, normal
from recurrences import SELECTIVE, for_each_recurrence, for_each_scan, required


@pytest.mark.each_value
@for_each_scan
@pytest.mark.parametrize("option", ["D", "z", "dt_bias", "initial_state"])
def test_each_option_alone(op, implementation, option):
    arrays = op.inputs(1, 9)
    op.check(implementation, required(arrays) | {n: x for n, x in arrays.items() if n == option})


@for_each_scan
def test_without_softplus(op, implementation):
    arrays = op.inputs(1, 9)
    positive = {name: np.abs(arrays[name]) / 20 for name in ("dt", "dt_bias")}
    op.check(implementation, arrays | positive, dt_softplus=False)


@pytest.mark.each_value
@for_each_scan
@pytest.mark.parametrize("dt", [1.0, 100.0, -100.0])
def test_extreme_decays(op, implementation, dt):
    arrays = required(op.inputs(1, 32 if op is SELECTIVE else 70))
    arrays |= {"A": np.full_like(arrays["A"], -16), "dt": np.full_like(arrays["dt"], dt)}
    op.check(implementation, arrays)


@pytest.mark.each_value
@for_each_scan
@pytest.mark.parametrize("large", [5.0, 1e4])
def test_small_steps_after_large_ones_keep_their_digits(op, implementation, large):
    """Differences of one float32 running sum would lose them."""
    arrays = required(op.inputs(1, 70))
    is_large = (np.arange(70)[:, None] % 32 < 12) & (normal(0, arrays["dt"].shape) > -1)
    arrays["A"] = np.full_like(arrays["A"], -16)
    arrays["dt"] = np.where(is_large, large, np.abs(arrays["dt"]) / 300).astype(np.float32)
    arrays["x"] = (arrays["x"].T / np.maximum(arrays["dt"], 0.01).T).T  # All steps add alike.
    op.check(implementation, arrays, dt_softplus=False)


@for_each_scan
def test_slow_decays_do_not_drift(op, gpu_kernel):
    arrays = op.inputs(1, 4000)
    op.check(gpu_kernel, arrays | {"A": arrays["A"] / 100})


def ones(op):
    arrays = {name: np.ones_like(x) for name, x in op.inputs(1, 1, dtype="bfloat16").items()}
    return required(arrays) | {"A": 0 * arrays["A"], "initial_state": arrays["initial_state"]}


@for_each_scan
def test_carried_state_stays_float32(op, implementation):
    arrays, scan = ones(op), op.using(implementation, dt_softplus=False)
    state = (256 * arrays["initial_state"]).astype(jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    for _ in range(3):
        _, state = scan(**arrays | {"initial_state": state})
    np.testing.assert_array_equal(state, 259 * arrays["initial_state"], strict=True)


@for_each_scan
def test_1024_calls_count_to_1024(op, gpu_kernel):
    arrays, scan = ones(op), op.using(gpu_kernel, dt_softplus=False)
    one = arrays.pop("initial_state")
    state = jax.lax.fori_loop(0, 1024, lambda _, x: scan(**arrays, initial_state=x)[1], 0 * one)
    np.testing.assert_array_equal(state, 1024 * one, strict=True)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize(("batch", "length"), [(0, 4), (2, 0)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_empty_dimensions(op, implementation, batch, length, is_packed):
    ids = np.zeros((batch, length), np.int32) if is_packed else None
    op.check(implementation, op.inputs(batch, length), segment_ids=ids)


@for_each_scan
def test_an_empty_state(op, implementation):
    op.check(implementation, op.inputs(2, 4, state=0))


@for_each_recurrence
def test_float64_runs_as_plain_jax(op):
    with jax.enable_x64():
        arrays = {name: x.astype(np.float64) for name, x in op.inputs(1, 70).items()}
        expected = op.definition(**arrays, **op.options, return_final_state=True)
        assert_close(op.using(None)(**arrays), expected, 1e-13)


@for_each_scan
def test_the_xla_path_keeps_no_state_for_each_step(op):
    sizes = {"channels": 64} if op is SELECTIVE else {"heads": 1, "head_size": 64}
    arrays = op.inputs(1, 2048, state=64, **sizes)
    gradient = jax.grad(lambda arrays: op.using("xla")(**arrays)[0].sum())
    scratch = jax.jit(gradient).lower(arrays).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 2048 * 64 * 64 * 4 / 2
