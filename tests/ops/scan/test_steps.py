"""The steps for decoding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accuracy
import oracles
from accuracy import assert_accurate, assert_close, at_first_step, document_ids, during
from covers import gpu_sized
from programs import exported_text
from recurrences import CONV, SELECTIVE, SSD, for_each_recurrence, required

pytestmark = pytest.mark.usefixtures("in_full_precision")


def check(op, implementation, arrays):
    oracle = oracles.one_step_of(op.definition)
    assert_accurate(op.step_using(implementation), oracle, arrays, **op.options)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dtypes(op, implementation, dtype):
    check(op, implementation, at_first_step(op.inputs(3, 1, dtype=dtype)))


@for_each_recurrence
def test_without_options(op, implementation):
    check(op, implementation, required(at_first_step(op.inputs(3, 1))))


@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [
        (SELECTIVE, accuracy.scan_inputs, (1, 1)),
        (SELECTIVE, accuracy.scan_inputs, (3, 5, 3)),
        gpu_sized(SELECTIVE, accuracy.scan_inputs, (300, 16, 2)),
        (SELECTIVE, accuracy.scan_inputs, (9, 256)),
        (SSD, accuracy.ssd_inputs, (1, 1, 1)),
        (SSD, accuracy.ssd_inputs, (6, 40, 100, 2)),
        (CONV, accuracy.conv_inputs, (1, 2)),
        gpu_sized(CONV, accuracy.conv_inputs, (1030, 8)),
    ],
)
def test_ragged_sizes(kernel, op, inputs, sizes):
    check(op, kernel, at_first_step(inputs(2, 1, *sizes)))


@for_each_recurrence
def test_a_prefill_and_steps_equal_one_call_at_any_split(op, kernel):
    """Padding stands in for each length of prefill, so that one call makes all their states."""
    length = 19 if op in (SELECTIVE, CONV) else 67
    splits = np.array([0, 1, 2, 3, length - 4, length - 3, length - 2, length - 1])
    arrays, run, step = (
        op.inputs(1, length),
        op.using(kernel),
        op.step_using(kernel),
    )
    expected, final_state = run(**arrays)
    copies = {name: x.repeat(len(splits), 0) for name, x in arrays.items() if x.shape[0] == 1}
    ids = np.where(np.arange(length) < splits[:, None], 0, -1)
    _, states = run(**arrays | copies, segment_ids=ids)
    del arrays["initial_state"]
    for split, state in zip(splits, states[:, None], strict=True):
        for t in range(split, min(split + 4, length)):
            y, state = step(state, **during(arrays, t))
            assert_close(y, expected[:, t], 5e-5)
    assert_close(state, final_state)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize("split", [1, 11])
def test_two_parts_equal_one_call(op, kernel, split):
    arrays, run = op.inputs(1, 30) | {"segment_ids": document_ids(20, 10)}, op.using(kernel)
    early, state = run(**during(arrays, slice(split)))
    late, state = run(**during(arrays, slice(split, None)) | {"initial_state": state})
    assert_close((jnp.concatenate([early, late], 1), state), run(**arrays))


@for_each_recurrence
def test_a_donated_state_is_updated_in_place(op, kernel):
    arrays = at_first_step(op.inputs(8, 1, **({"width": 8} if op is CONV else {"state": 64})))
    before, step = arrays.pop("state"), op.step_using(kernel)
    kept = jnp.array(before)
    expected = jax.jit(step)(kept, **arrays)
    np.testing.assert_array_equal(kept, before)

    donated = jnp.array(before) + 0
    address = donated.unsafe_buffer_pointer()
    compiled = jax.jit(step, donate_argnums=0).lower(donated, **arrays).compile()
    actual = compiled(donated, **arrays)
    accuracy.assert_same_bits(actual, expected)
    assert actual[1].unsafe_buffer_pointer() == address
    if kernel == "triton" or jax.default_backend() == "cpu":  # A host callback copies.
        assert compiled.memory_analysis().temp_size_in_bytes < before.nbytes


@for_each_recurrence
def test_the_launch_takes_the_states_memory_unless_vmap_shares_it(op):
    arrays, step = at_first_step(op.inputs(2, 1)), op.step_using("triton")
    assert "output_operand_aliases" in exported_text(lambda x: step(**x), arrays)
    shared = jax.vmap(lambda x: functools.partial(step, **arrays)(**{op.x: x}))
    assert "output_operand_aliases" not in exported_text(shared, np.stack([arrays[op.x]] * 3))
