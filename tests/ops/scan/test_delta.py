"""The gated delta rule and KDA. What all recurrences share is in the files beside this one."""

import functools
import logging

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
    at_first_step,
    delta_inputs,
    document_ids,
    normal,
    outputs_and_gradients,
)
from covers import gpu_sized
from jax_fused._runtime.settings import override_settings
from overrides import one_cta_for_each_head, short_time_slices
from recurrences import DELTA, KDA, for_each_delta_rule, required

pytestmark = pytest.mark.usefixtures("in_full_precision")

HOPPER = {"heads": 2, "key_heads": 1, "state": 128, "width": 128, "dtype": "bfloat16"}


def test_two_steps_by_hand(implementation):
    """The decay comes before the correction: (4 * 0.5 + 0.5 * (6 - 2)) * 3 = 12."""
    arrays = [[1, 3], [1, 1], [4, 6], [0, np.log(0.5)], [1, 0.5]]
    query, key, value, g, beta = np.float32(arrays)[:, None, :, None, None]
    y, state = DELTA.public(
        query,
        key,
        value,
        g[..., 0],
        beta[..., 0],
        return_final_state=True,
        implementation=implementation,
    )
    assert_close((y.ravel(), state.ravel()), (np.float32([4, 12]), np.float32([4])))


@pytest.mark.each_value
@for_each_delta_rule
@pytest.mark.parametrize(
    ("length", "heads", "key_heads", "size", "width", "dtype"),
    [
        (1, 1, 1, 1, 1, "float32"),
        (70, 3, 1, 40, 24, "float32"),
        (131, 2, 2, 20, 70, "bfloat16"),
        (40, 1, 1, 130, 9, "bfloat16"),
        (35, 1, 1, 9, 256, "float16"),
        gpu_sized(300, 4, 2, 256, 256, "bfloat16"),
        gpu_sized(577, 4, 2, 128, 128, "bfloat16"),
        gpu_sized(200, 2, 1, 64, 96, "bfloat16"),
    ],
)
def test_ragged_sizes(op, implementation, length, heads, key_heads, size, width, dtype):
    sizes = {"heads": heads, "key_heads": key_heads, "state": size, "width": width}
    with jax_fused.check_bounds():
        op.check(implementation, op.inputs(1, length, **sizes, dtype=dtype))


@for_each_delta_rule
def test_without_options(op, implementation):
    arrays = required(op.inputs(1, 40))
    arrays["key"] = arrays["key"] / 4
    op.check(implementation, arrays, normalize_qk=False, return_final_state=False)


def test_each_input_may_have_its_own_dtype(implementation):
    arrays = KDA.inputs(1, 9, dtype="bfloat16")
    dtypes = {"query": "float32", "g": "bfloat16", "beta": "float16", "initial_state": "bfloat16"}
    KDA.check(
        implementation, arrays | {k: arrays[k].astype(jnp.dtype(x)) for k, x in dtypes.items()}
    )


@pytest.mark.each_value
@pytest.mark.parametrize("scale", [0.0, -2.5])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_scale(implementation, scale, is_traced):
    given = {"scale": np.array(scale, np.float32)}
    arrays, ids = DELTA.inputs(1, 6) | (given if is_traced else {}), document_ids(2, -1, 3)
    DELTA.check(implementation, arrays, segment_ids=ids, **({} if is_traced else {"scale": scale}))


def test_paddings_cotangent_does_not_reach_a_traced_scale():
    ids, arrays = document_ids(2, -1), DELTA.inputs(1, 3)
    y, pull_back = jax.vjp(lambda x: DELTA.using(None)(**arrays, scale=x, segment_ids=ids)[0], 1.0)
    assert_close(pull_back(y.at[:, 2].set(np.nan))[0], np.square(y).sum())


def with_equal_keys(op, dtype, beta):
    """Two runs that each cross a chunk's edge, with values whose mean is not 0."""
    arrays = op.inputs(1, 140, heads=1, state=32, width=16, dtype=dtype)
    return arrays | {
        "key": arrays["key"][:, np.arange(140) // 75],
        "value": (arrays["value"] + 2).astype(arrays["value"].dtype),
        "g": arrays["g"] / 4,
        "beta": np.full_like(arrays["beta"], beta),
    }


@pytest.mark.each_value
@for_each_delta_rule
@pytest.mark.parametrize("beta", [0.0, 1e-25, 1e-4, 0.9, 1.0, 1.9, 2.0])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_runs_of_equal_keys(op, implementation, beta, dtype):
    """An inverse that is rounded to bfloat16 is off by 4% at a beta of 0.9, and by 15% at 1.9.

    The gradients of g and beta all but cancel here, so they get a wider bound. So does a beta of 2,
    where each step is a reflection and nothing damps an error.
    """
    arrays = with_equal_keys(op, dtype, beta)
    cotangents = normal(7, arrays["value"].shape, dtype), arrays["initial_state"]
    run = jax.jit(outputs_and_gradients, static_argnums=0)
    actual = run(op.using(implementation), arrays, cotangents)
    with jax.enable_x64(), jax.default_device("cpu"):
        oracle = functools.partial(op.definition, **op.options, return_final_state=True)
        exact = jax.device_get(run(oracle, *jax.tree.map(np.float64, (arrays, cotangents))))
    for (path, x), expected in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(exact), strict=True
    ):
        cancels = getattr(path[-1], "key", "") in ("g", "beta")
        limit = (0.015 if dtype == "bfloat16" else 2e-5) * (4 if cancels else 2 if beta == 2 else 1)
        error = np.linalg.norm(np.ravel(np.float64(x) - expected))
        assert error <= limit * np.linalg.norm(expected.ravel()), path


@pytest.mark.each_value
@for_each_delta_rule
@pytest.mark.parametrize("strong", [-4.0, -100.0, -1e30, -np.inf])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_decays_that_underflow_inside_a_chunk(op, implementation, strong, dtype):
    """The slow decays between them must keep their digits."""
    arrays = op.inputs(1, 70, heads=1, state=16, dtype=dtype)
    is_strong = normal(8, arrays["g"].shape) > np.where(np.arange(70) % 32 < 12, -1, 2.5).reshape(
        70, *[1] * (arrays["g"].ndim - 2)
    )
    op.check(implementation, arrays | {"g": np.where(is_strong, np.float32(strong), arrays["g"])})


def test_long_keys_under_a_strong_decay(implementation):
    """The state is bounded. Without its decay, the chunk's inverse would overflow."""
    arrays = DELTA.inputs(1, 64, heads=1, state=16, dtype="bfloat16")
    arrays |= {"key": normal(2, arrays["key"].shape, "bfloat16", 8), "g": arrays["g"] - 10}
    DELTA.check(implementation, arrays, normalize_qk=False)


def test_keys_and_queries_of_zeros(implementation):
    arrays = DELTA.inputs(1, 9)
    arrays["key"][:, 2:4], arrays["query"][:, 3:5] = 0, 0
    DELTA.check(implementation, arrays)


def test_one_decay_for_all_channels_is_the_delta_rule(kernel):
    arrays = DELTA.inputs(1, 40)
    by_channel = arrays | {"g": arrays["g"][..., None].repeat(3, -1)}
    assert_close(KDA.using(kernel)(**by_channel), DELTA.using(kernel)(**arrays))


def test_a_state_may_outgrow_float16(implementation):
    arrays = DELTA.inputs(1, 9, dtype="float16")
    DELTA.check(
        implementation,
        arrays | {"initial_state": arrays["initial_state"] * 1e5},
        scale=1e-3,
        forward_only=True,
    )


@pytest.mark.each_value
@for_each_delta_rule
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_state_crosses_every_time_slice(op, kernel, is_packed, caplog, short_slices):
    """With documents, one row restarts on a slice's first step, and one has a slice of padding."""
    ids = np.concatenate(
        [document_ids(32, 67), np.where(abs(np.arange(99) - 48) < 20, -1, 0)[None]]
    )
    arrays = op.inputs(1 + is_packed, 99, heads=1)
    arrays["beta"] = arrays["beta"] / 30
    with jax_fused.check_bounds(), caplog.at_level(logging.DEBUG, "jax_fused"):
        op.check(kernel, arrays, segment_ids=ids if is_packed else None)
    assert [getattr(x, "kernel", None) for x in caplog.records].count("delta_chain_slices") == 2


@pytest.mark.parametrize("sizes", [{"state": 0}, {"width": 0}], ids=str)
def test_an_empty_state(implementation, sizes):
    DELTA.check(implementation, DELTA.inputs(2, 4, **sizes))


def test_the_carried_state_stays_float32(implementation):
    """In bfloat16, 256 + 1 is 256."""
    ones = np.ones((1, 1, 1, 1), jnp.bfloat16)
    arrays = ones, ones, 512 * ones, 0 * ones[0], ones[0] / 256
    state = DELTA.using(implementation, normalize_qk=False)(*arrays, initial_state=256 * ones)[1]
    np.testing.assert_array_equal(state, np.full(ones.shape, 257, np.float32), strict=True)


def test_nan_in_a_real_token_shows(implementation):
    arrays = DELTA.inputs(1, 9)
    for name in ("value", "key", "g", "beta"):
        spoilt = arrays[name].copy()
        spoilt[:, 2] = np.nan
        run = DELTA.using(implementation, segment_ids=document_ids(5, 4))
        assert np.isnan(run(**arrays | {name: spoilt})[0][:, 2:5]).all(), name


@for_each_delta_rule
def test_the_xla_path_keeps_no_state_for_each_step(op):
    arrays = op.inputs(1, 2048, heads=1, state=64, width=64)
    gradient = jax.grad(lambda arrays: op.using("xla")(**arrays)[0].sum())
    scratch = jax.jit(gradient).lower(arrays).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 2048 * 64 * 64 * 4 / 4


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "width"), [(1, 1, 1, 1), (4, 2, 40, 70), (1, 1, 256, 256)]
)
def test_a_step_at_ragged_sizes(kernel, heads, key_heads, size, width):
    arrays = at_first_step(delta_inputs(2, 1, heads, key_heads, size, width, by_channel=True))
    assert_accurate(
        KDA.step_using(kernel), oracles.one_step_of(oracles.delta), arrays, **KDA.options
    )


@pytest.mark.parametrize(
    ("op", "configs"),
    [
        (DELTA, one_cta_for_each_head),
        (DELTA, short_time_slices),
        (KDA, one_cta_for_each_head),
        (DELTA, functools.partial(override_settings, portable_only=True)),
    ],
    ids=["fused", "slices", "kda", "portable"],
)
def test_hoppers_kernels_keep_documents_apart(gpu_kernel, op, configs):
    ids = document_ids(-3, 100, 30, 1, -70, 200, 41, -2)
    arrays, is_spoilt = op.inputs(1, ids.size, **HOPPER), ids == ids[0, 110]
    d_y = normal(0, arrays["value"].shape, "bfloat16")

    def results(huge, padding):
        def spoilt(x):
            own, real = (np.expand_dims(m, tuple(range(2, x.ndim))) for m in (is_spoilt, ids >= 0))
            return np.where(real, np.where(own, x * huge, x), padding).astype(x.dtype)

        timed = {name: spoilt(x) for name, x in arrays.items() if name in oracles.PER_STEP}
        found = run(arrays | timed, (spoilt(d_y), arrays["initial_state"]))
        (y, state), gradients = found["outputs"], found["gradients"]
        by_token = [x[~is_spoilt] for x in (y, *map(gradients.get, timed))]
        return by_token, state, gradients["initial_state"]

    run = jax.jit(functools.partial(outputs_and_gradients, op.using(gpu_kernel, segment_ids=ids)))
    with configs():
        op.check(gpu_kernel, arrays, segment_ids=ids)
        assert_same_bits([results(1e30, np.nan), results(1e10, np.inf)], [results(1, 0)] * 2)
