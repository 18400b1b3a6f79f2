"""States in the slots of a pool."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_accurate, assert_close, assert_same_bits, at_first_step, during, normal
from jax_fused import check_bounds
from recurrences import CONV, SSD, for_each_recurrence, for_each_scan

pytestmark = pytest.mark.usefixtures("in_full_precision")


def with_pool(arrays, name, slots):
    return arrays | {name: normal(20, (slots, *arrays[name].shape[1:]), arrays[name].dtype)}


def with_nan(arrays, is_idle):
    """`is_idle` has the leading axes of each array with a number for each token."""
    return arrays | {
        name: np.where(np.expand_dims(is_idle, tuple(range(is_idle.ndim, x.ndim))), np.nan, x)
        for name, x in arrays.items()
        if name in oracles.PER_STEP
    }


@for_each_recurrence
def test_a_row_is_idle_without_a_slot_or_before_another_with_its_slot(op, implementation):
    arrays = with_pool(at_first_step(op.inputs(7, 1)), "state", 5)
    indices = np.int32([2, -1, 4, 5, 2, -(2**31), 2**31 - 1])
    step, is_live = op.step_using(implementation), np.isin(np.arange(7), [2, 4])
    with check_bounds():
        y, pool = step(**with_nan(arrays, ~is_live), state_indices=indices)
    rows = {name: x[is_live] for name, x in arrays.items() if name in oracles.PER_STEP}
    plain = oracles.one_step_of(op.definition)
    expected = plain(**arrays | rows | {"state": arrays["state"][[4, 2]]}, **op.options)
    assert_close((y[is_live], pool[np.array([4, 2])]), expected)
    assert not np.asarray(y)[~is_live].any()
    assert_same_bits(pool[np.array([0, 1, 3])], arrays["state"][[0, 1, 3]])


@for_each_recurrence
def test_each_document_goes_on_from_its_own_slot(op, implementation):
    """The first is in two stretches, the fifth has no tokens, and the rest are idle or padding."""
    ids = np.repeat([0, -1, 1, 0, 2, 3, 7, 5], [70, 3, 1, 9, 4, 2, 2, 3])[None]
    indices = np.int32([3, 0, -1, 1, 0, 1])
    arrays = with_pool(op.inputs(1, ids.size), "initial_state", 5)
    run = functools.partial(op.using(implementation), segment_ids=ids, state_indices=indices)
    with check_bounds():
        y, pool = map(np.asarray, run(**with_nan(arrays, ~np.isin(ids, [0, 1, 5]))))
    for document in (0, 1, 5):
        slot, own = indices[document], ids[0] == document
        alone = during(arrays, own) | {"initial_state": arrays["initial_state"][[slot]]}
        expected = op.definition(**alone, **op.options, return_final_state=True)
        assert_close((y[:, own], pool[[slot]]), expected, 5e-5)
    assert not y[~np.isin(ids, [0, 1, 5])].any()
    assert_same_bits(pool[[2, 4]], arrays["initial_state"][[2, 4]])


@for_each_recurrence
def test_gradients_in_16_bits(op, implementation):
    arrays = with_pool(op.inputs(1, 90, dtype="bfloat16"), "initial_state", 3)
    where = {"segment_ids": np.int32([1, -1, 0]).repeat([67, 3, 20])[None], "state_indices": [2, 0]}
    oracle = oracles.documents_in_pool(op.definition)
    function = functools.partial(op.public, implementation=implementation)
    assert_accurate(function, oracle, arrays, **where, **op.options, return_final_state=True)


@for_each_recurrence
@pytest.mark.parametrize("steps", [False, True], ids=["documents", "step"])
def test_a_donated_pool_is_updated_in_place(op, kernel, steps):
    sizes = {"width": 8} if op is CONV else {"state": 64}
    if steps:
        arrays, name, run = at_first_step(op.inputs(2, 1, **sizes)), "state", op.step_using(kernel)
    else:
        arrays = op.inputs(1, 5, **sizes) | {"segment_ids": np.int32([[0, 0, 1, 1, 1]])}
        name, run = "initial_state", op.using(kernel)
    before = with_pool(arrays, name, 512)[name]

    def update(pool):
        return run(**arrays | {name: pool}, state_indices=[300, 7])[1]

    donated = jnp.array(before) + 0
    address = donated.unsafe_buffer_pointer()
    compiled = jax.jit(update, donate_argnums=0).lower(donated).compile()
    after = compiled(donated)
    assert after.unsafe_buffer_pointer() == address
    assert np.nonzero((after != before).reshape(512, -1).any(1))[0].tolist() == [7, 300]
    if kernel == "triton" or jax.default_backend() == "cpu":  # A host callback copies.
        assert compiled.memory_analysis().temp_size_in_bytes < before.nbytes


@for_each_recurrence
def test_a_loop_over_stacked_pools_keeps_the_other_slots(op, kernel):
    """XLA would hand the kernel a slice of one stack, and its result a slice of another."""
    arrays = at_first_step(op.inputs(2, 1))
    pools = normal(20, (2, 64, *arrays.pop("state").shape[1:]))
    step = functools.partial(op.step_using(kernel), **arrays, state_indices=[9, 3])
    actual = jax.jit(functools.partial(jax.lax.map, lambda x: step(x)[1]))(pools)
    assert_same_bits(actual, np.stack([step(x)[1] for x in pools]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segment_ids": None}, "state_indices needs the pool as initial_state"),
        ({"return_final_state": False}, "return_final_state=True, which returns the pool"),
        ({"state_indices": [[0]]}, r"It must be \[documents\]"),
        ({"state_indices": [0.5]}, "state_indices has dtype float32. It must hold integers"),
        ({"initial_state": np.zeros((4, 1), "f4")}, r"It must be \[slots, "),
    ],
)
@pytest.mark.parametrize("op", [SSD, CONV], ids=["scan", "conv"])
def test_bad_arguments_are_named(op, changes, message):
    arrays = op.inputs(1, 3) | {"segment_ids": [[0, 0, 0]], "state_indices": [0]}
    with pytest.raises(ValueError, match=message):
        op.using(None)(**arrays | changes)


@for_each_scan
def test_a_pool_is_never_widened_and_documents_are_one_row(op):
    arrays = at_first_step(op.inputs(2, 1))
    with pytest.raises(ValueError, match=r"has dtype bfloat16\. It must be float32"):
        op.step_using(None)(arrays.pop("state").astype("bfloat16"), **arrays, state_indices=[0, 1])
    with pytest.raises(ValueError, match="pack all documents into one row"):
        op.using(None)(**op.inputs(2, 1), segment_ids=[[0], [1]], state_indices=[0, 1])


@for_each_recurrence
@pytest.mark.parametrize(("tokens", "documents", "slots"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_arrays(op, tokens, documents, slots):
    arrays = with_pool(op.inputs(1, tokens), "initial_state", slots)
    where = {"segment_ids": np.zeros((1, tokens), np.int32), "state_indices": np.arange(documents)}
    expected = np.zeros_like(arrays[op.x]), arrays["initial_state"]
    assert_same_bits(op.using("interpret")(**arrays, **where), expected)
