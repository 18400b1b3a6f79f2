import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    at_first_step,
    document_ids,
    normal,
    ssd_inputs,
)
from covers import gpu_sized
from jax_fused import ssd_scan
from recurrences import SSD, required

check = SSD.check


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dtypes(implementation, dtype):
    check(implementation, ssd_inputs(1, 70, 2, 32, 32, dtype=dtype))


def test_mixed_dtypes(implementation):
    arrays = ssd_inputs(1, 70, 2, 8, 16, dtype="float16")
    wide = {name: arrays[name].astype(np.float32) for name in ("dt", "B", "z")}
    check(implementation, arrays | wide | {"A": arrays["A"].astype(np.float16)})


@pytest.mark.parametrize(
    ("scales", "loss_scale"),
    [
        pytest.param({"x": 1e-3, "B": 1e-3, "C": 3e3, "D": 1e-3}, 100, id="tiny state"),
        pytest.param({"x": 1e3, "z": 1e-4, "C": 1e3}, 1e-3, id="tiny gradient"),
        pytest.param({"x": 1e-3, "z": 1e3, "C": 1e-4, "D": 1e-4}, 300, id="huge gradient"),
    ],
)
def test_an_intermediate_may_leave_float16s_range(kernel, scales, loss_scale, short_slices):
    arrays = ssd_inputs(1, 150, 4, 16, 16, dtype="float16")
    del arrays["initial_state"]
    arrays |= {name: (arrays[name] * x).astype(arrays[name].dtype) for name, x in scales.items()}
    check(kernel, arrays, loss_scale=loss_scale, return_final_state=False)


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("length", "heads", "head_size", "state"),
    [(1, 1, 1, 1), (64, 3, 16, 16), (65, 1, 80, 3), (127, 2, 7, 72), gpu_sized(35, 1, 40, 256)],
)
def test_ragged_sizes(kernel, length, heads, head_size, state, dtype):
    check(kernel, ssd_inputs(1, length, heads, head_size, state, dtype=dtype))


def test_one_heads_rate_is_precise_beside_its_usual_gradient(kernel):
    arrays = ssd_inputs(1, 65, 1, 80, 3, dtype="float16")
    rate = arrays.pop("A")

    def gradients(scan):
        _, pull_back = jax.vjp(jax.jit(lambda A: scan(A=A, **arrays, dt_softplus=True)), rate)
        return [pull_back(normal(i, arrays["x"].shape, "float16"))[0] for i in range(8)]

    with jax.default_matmul_precision("highest"):
        actual, exact = map(
            gradients, (functools.partial(ssd_scan, implementation=kernel), oracles.ssd)
        )
    assert_close(np.array(actual), np.array(exact), jnp.finfo(jnp.float16).eps)


@pytest.mark.parametrize("groups", [gpu_sized(1), 3, gpu_sized(6)])
def test_groups(implementation, groups):
    check(implementation, ssd_inputs(1, 20, 6, 4, 5, groups))


def test_a_program_sums_over_several_heads(kernel, on_a_tiny_gpu):
    check(kernel, ssd_inputs(1, 23, 6, 40, 33))


@pytest.mark.large
def test_many_chunks_and_heads(gpu_kernel):
    check(gpu_kernel, ssd_inputs(3, 1001, 24, 64, 16, groups=2, dtype="bfloat16"))


@pytest.mark.each_value
@pytest.mark.parametrize("state", [16, 32, 64, 128])
@pytest.mark.parametrize("head_size", [16, 32, 64, 128])
def test_every_shape_of_the_tensor_cores_tiles(gpu_kernel, head_size, state, on_a_tiny_gpu):
    """Triton has miscompiled similar chains of products, and only for some shapes."""
    arrays = ssd_inputs(1, 333, 6, head_size, state, dtype="bfloat16")
    check(gpu_kernel, arrays | {"A": arrays["A"] / 10}, segment_ids=document_ids(200, -3, 130))


def test_a_skip_for_each_column(implementation):
    check(implementation, ssd_inputs(1, 20, 4, 5, 3, 2) | {"D": normal(6, (4, 5))})


@pytest.mark.parametrize("dt_limit", [(0.03, 0.1), (0.0, 0.05), gpu_sized((0.05, math.inf))])
def test_dt_limit(implementation, dt_limit):
    """The lowest step must not apply past the end, or to padding."""
    ids = np.int32([[0] * 15 + [-1] * 5])
    check(implementation, ssd_inputs(1, 20, 3, 4, 5), dt_limit=dt_limit, segment_ids=ids)
    arrays, options = at_first_step(ssd_inputs(8, 1, 3, 4, 5)), {"dt_softplus": True}
    oracle = oracles.one_step_of(oracles.ssd)
    assert_accurate(SSD.step_using(implementation), oracle, arrays, dt_limit=dt_limit, **options)


def test_a_step_at_its_limit_has_its_whole_gradient(implementation):
    arrays = required(ssd_inputs(1, 5, 2, 4, 3))

    def gradient(**options):
        scan = SSD.using(implementation, dt_softplus=False, **options)
        return jax.grad(lambda dt: scan(**arrays | {"dt": dt})[0].sum())(jnp.zeros((1, 5, 2)))

    assert_same_bits(gradient(dt_limit=(0, math.inf)), gradient())


@pytest.mark.parametrize(("setting", "argument"), [("highest", None), ("default", "highest")])
def test_the_highest_precision_is_float32(implementation, setting, argument):
    one = np.ones((1, 1, 1), np.float32)
    x = np.full((1, 1, 1, 16), 1 + 2**-12, np.float32)  # TF32 would round it to 1.
    with jax.default_matmul_precision(setting):
        y = ssd_scan(
            x, one, -one[0, 0], one, one, precision=argument, implementation=implementation
        )
    np.testing.assert_array_equal(y, x)


def test_without_a_gate_xla_gets_no_maximum_to_fold():
    arrays = ssd_inputs(1, 8, 2, 4, 4)
    scan = jax.jit(functools.partial(ssd_scan, implementation="xla"))
    texts = [scan.lower(**arrays | {"z": z}).as_text() for z in (arrays["z"], None)]
    assert ["applies stablehlo.maximum" in text for text in texts] == [True, False]
