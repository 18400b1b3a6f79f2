"""`jax.debug_nans` and `jax.debug_infs` stop at what an op returns, and at nothing inside it."""

import contextlib
import functools

import jax
import numpy as np
import pytest

from accuracy import assert_close, attention_inputs, document_ids, normal
from catalog import (
    CONV,
    SCAN,
    SSD,
    TOYS,
    expected_from,
    for_each,
    with_gradients,
)
from jax_fused import dot_product_attention

for_each_mode = pytest.mark.parametrize("mode", ["eager", "jit", "disable_jit"])


@contextlib.contextmanager
def debugging(mode):
    """Gives what to wrap a function in."""
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(mode == "disable_jit"):
        yield jax.jit if mode == "jit" else lambda function: function


@for_each_mode
def test_scores_that_overflow_raise(implementation, mode):
    huge = np.full((1, 20, 1, 8), 1e30, np.float32)
    attend = functools.partial(dot_product_attention, implementation=implementation)
    with debugging(mode) as wrap, pytest.raises(FloatingPointError):
        wrap(attend)(huge, huge, huge)


@for_each(TOYS)
def test_a_nan_in_the_backward_pass_raises(op, implementation):
    out, pull_back = jax.vjp(lambda x: op.using(implementation)(**x), op.inputs("float32"))
    cotangents = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), out)
    with debugging("eager"), pytest.raises(FloatingPointError):
        pull_back(cotangents)


@for_each(TOYS)
@pytest.mark.usefixtures("in_full_precision")
def test_a_finite_call_passes(op):
    expected, arrays = expected_from(op), op.inputs("float32")
    with debugging("eager"):
        actual = with_gradients(op.using("interpret"))(arrays)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("mode", ["eager", "disable_jit"])
def test_masks_and_rows_that_see_nothing_pass(implementation, mode):
    options = {"segment_ids": document_ids(9, -4, 7), "mask": normal(0, (20, 20)) > 0}
    attend = functools.partial(dot_product_attention, **options, implementation=implementation)
    both, arrays = with_gradients(attend), attention_inputs(1, 20, 20, 2, 1, 8, "float32")
    with debugging(mode):
        actual = both(arrays)
    assert_close(actual, both(arrays))


@pytest.mark.parametrize(
    ("op", "mode"),
    [(SCAN, "eager"), (SSD, "eager"), (CONV, "disable_jit")],
    ids=["scan", "ssd", "conv"],
)
def test_restarts_pass(op, implementation, mode):
    ids = np.repeat(document_ids(2, -1, 2), 4, 0)
    both = with_gradients(functools.partial(op.using(implementation), segment_ids=ids))
    with debugging(mode):
        actual = both(op.inputs("float32"))
    assert_close(actual, both(op.inputs("float32")))
