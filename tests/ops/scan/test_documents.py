"""Segment ids in the scans and the convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fused
import oracles
from accuracy import (
    assert_close,
    assert_same_bits,
    document_ids,
    during,
    normal,
    outputs_and_gradients,
)
from catalog import with_gradients
from meshes import for_each_axis_type, make_mesh, placed
from programs import collectives
from recurrences import (
    CONV,
    SELECTIVE,
    SSD,
    for_each_recurrence,
    for_each_scan,
    slice_of,
)

pytestmark = pytest.mark.usefixtures("in_full_precision")


def chunk_of(op):
    return 16 if op in (SELECTIVE, CONV) else 64


def random_ids(seed, batch, length):
    """Runs of any length. Padding is common, and ids come back, after it and after others."""
    generator = np.random.default_rng(seed)
    runs = generator.geometric(generator.choice([0.7, 0.1], length))
    rows = [np.repeat(generator.integers(-1, 2, length), runs)[:length] for _ in range(batch)]
    return np.int32(rows)


@for_each_recurrence
def test_boundaries_on_and_beside_a_chunks_edge(op, implementation):
    chunk = chunk_of(op)
    ids = document_ids(1, chunk - 2, 1, 1, chunk + 2, 2, -2)
    op.check(implementation, op.inputs(1, ids.shape[1]), segment_ids=ids)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize("seed", range(3))
def test_random_documents(op, implementation, seed):
    length, dtype = chunk_of(op) + 9, ["float32", "float16", "bfloat16"][seed]
    ids = random_ids(seed, 2, length)
    ids[0] = -1  # Its final state is its initial one.
    with jax_fused.check_bounds():
        op.check(implementation, op.inputs(2, length, dtype=dtype), segment_ids=ids)


@for_each_recurrence
def test_each_document_is_a_call_of_its_own(op, kernel):
    """The first continues the initial state, and the last gives the final one."""
    arrays, run = op.inputs(1, 14), op.using(kernel)
    y, state = run(**arrays, segment_ids=np.int32([[-1, 5, 5, 5, -7, 5, 0, 0, 5, 5, 5, 5, 5, -1]]))
    for i, steps in enumerate([[1, 2, 3, 5], [6, 7], [8, 9, 10, 11, 12]]):
        alone, last = run(**during(arrays, steps) | ({"initial_state": None} if i else {}))
        assert_close(y[:, steps], alone)
    assert_close(state, last)
    np.testing.assert_array_equal(y[:, [0, 4, 13]], 0)


@pytest.mark.each_value
@for_each_scan
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_state_that_never_decays_restarts_too(op, implementation, rate):
    arrays = op.inputs(1, 20)
    arrays["A"] = np.full_like(arrays["A"], rate)
    arrays["initial_state"] = arrays["initial_state"] * 1e30
    run = op.using(implementation)
    y, state = run(**arrays, segment_ids=document_ids(9, 11))
    assert_close((y[:, 9:], state), run(**during(arrays, slice(9, 20)) | {"initial_state": None}))


@for_each_recurrence
def test_padding_may_hold_anything(op, implementation):
    arrays, ids = op.inputs(1, 16), document_ids(-2, 3, 1, -3, 5, -2)

    def spoilt(x, value):
        return np.where((ids < 0).reshape(ids.shape + (1,) * (x.ndim - 2)), value, x)

    function = jax.jit(op.using(implementation, segment_ids=ids))

    def run(value):
        timed = {name: spoilt(x, value) for name, x in arrays.items() if name in oracles.PER_STEP}
        (y, state), pull_back = jax.vjp(lambda x: function(**x), arrays | timed)
        return y, state, pull_back((spoilt(normal(0, y.shape), value), state))

    expected = run(1.0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_same_bits([run(np.nan), run(np.inf)], [expected] * 2)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize(("dtype", "other"), [("uint8", 255), ("uint32", 2**31), ("int64", 2**32)])
def test_ids_of_any_width(op, kernel, dtype, other):
    arrays, run = op.inputs(1, 4), op.using(kernel)
    with jax.enable_x64():
        actual = run(**arrays, segment_ids=np.array([[0, 0, other, other]], dtype))
    assert_same_bits(actual, run(**arrays, segment_ids=document_ids(2, 2)))


@for_each_recurrence
def test_vmap_over_the_ids_alone(op, kernel):
    arrays, ids = op.inputs(1, 9), random_ids(5, 3, 9)[:, None]

    def mapped(function):
        return with_gradients(lambda **x: jax.vmap(lambda ids: function(**x, segment_ids=ids))(ids))

    def oracle(**arguments):
        return op.definition(**arguments, **op.options, return_final_state=True)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(mapped(op.using(kernel)))(arrays)
    assert_close(actual, jax.jit(mapped(oracle))(arrays))


@pytest.mark.each_value
@for_each_recurrence
@for_each_axis_type
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("path", ["interpret", "xla"])
def test_ids_follow_a_sharded_batch(op, axis_type, path):
    arrays, mesh = op.inputs(2, 9), make_mesh((2, 2), axis_type)
    arrays["segment_ids"] = jnp.asarray(random_ids(6, 2, 9))

    @jax.jit
    def both(segment_ids, **arrays):
        return with_gradients(op.using(path, segment_ids=segment_ids))(arrays)

    sharded = placed(arrays, mesh, {op.x: P("data", None, "model"), "segment_ids": P("data")})
    with jax.set_mesh(mesh):
        actual = both(**sharded)
        assert collectives(jax.jit(op.using(path)).lower(**sharded).compile()) == {}
    assert_close(actual, both(**arrays))


def results_with_a_spoilt_document(op, implementation, dtype):
    """Maps a way to spoil one document to the others' results.

    The spoilt one crosses a time slice, and ends in a chunk.
    """
    chunk = slice_of(op)
    ids = document_ids(5, chunk + 2, chunk)
    arrays, is_spoilt = op.inputs(1, ids.shape[1], dtype=dtype), ids == ids[0, 5]
    run = jax.jit(
        functools.partial(outputs_and_gradients, op.using(implementation, segment_ids=ids))
    )

    def results_with(spoil):
        def spoilt(x):
            where = is_spoilt.reshape(ids.shape + (1,) * (x.ndim - 2))
            return np.where(where, spoil(x), x).astype(x.dtype)

        timed = {name: spoilt(x) for name, x in arrays.items() if name in oracles.PER_STEP}
        d_y = spoilt(normal(0, arrays[op.x].shape, dtype))
        results = run(arrays | timed, (d_y, arrays["initial_state"]))
        (y, state), gradients = results["outputs"], results["gradients"]
        by_token = [x[~is_spoilt] for x in (y, *map(gradients.get, timed))]
        return by_token, state, gradients["initial_state"]

    return results_with


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize(
    ("dtype", "huge"), [("float16", 6e4), ("bfloat16", 1e20), ("float32", 3e38)]
)
def test_huge_values_stay_in_their_document(op, implementation, dtype, huge, short_slices):
    results = results_with_a_spoilt_document(op, implementation, dtype)
    assert_same_bits(results(lambda x: np.sign(np.float32(x)) * huge), results(lambda x: x))


@pytest.mark.parametrize("op", [SELECTIVE, CONV], ids=["selective_scan", "causal_conv1d"])
def test_nan_stays_in_its_document(op, implementation, short_slices):
    results = results_with_a_spoilt_document(op, implementation, "float32")
    assert_same_bits(results(lambda _: np.nan), results(lambda x: x))


@pytest.mark.parametrize(
    ("op", "lengths"),
    [(SELECTIVE, (100, 50)), (SSD, (100, 50)), (SSD, (70, 10))],
    ids=["selective_scan", "ssd_scan", "ssd_scan-short"],
)
def test_a_state_may_outgrow_float16(op, lengths, implementation):
    """The first document's state and its output before the gate pass 65504, and no result does."""
    arrays = op.inputs(1, sum(lengths), dtype="float16")
    values = {"x": 300, "B": 300, "C": 0.1, "dt": 3, "A": -0.01, "z": -14}
    arrays |= {name: np.full_like(arrays[name], x) for name, x in values.items()}
    op.check(implementation, arrays, segment_ids=document_ids(*lengths), return_final_state=False)


def test_the_largest_float32_stays_in_its_document_in_tf32(gpu_kernel):
    results = results_with_a_spoilt_document(SSD, gpu_kernel, "float32")
    with jax.default_matmul_precision("default"):
        assert_same_bits(results(lambda _: np.finfo("float32").max), results(lambda x: x))
