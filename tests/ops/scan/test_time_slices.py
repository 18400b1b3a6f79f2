"""A scan that would leave the GPU idle splits time between programs."""

import logging

import numpy as np
import pytest

import jax_fused
from accuracy import document_ids, scan_inputs, ssd_inputs
from jax_fused._ops.scan.selective import configs
from jax_fused._runtime.settings import Backend, Settings
from jax_fused._runtime.targets import TARGETS
from recurrences import SELECTIVE, SSD, for_each_scan, required, slice_of


@pytest.fixture
def check_split(caplog, short_slices):
    def check(op, *arguments, **options):
        with caplog.at_level(logging.DEBUG, "jax_fused"):
            op.check(*arguments, **options)
        assert [getattr(x, "kernel", None) for x in caplog.records].count("scan_chain_slices") == 2

    return check


@pytest.mark.each_value
@for_each_scan
@pytest.mark.parametrize(("slices", "more"), [(3, 0), (2, 3)], ids=["whole", "ragged"])
def test_a_state_crosses_every_slice(op, kernel, check_split, slices, more):
    arrays = op.inputs(1, slices * slice_of(op) + more, groups=2)
    with jax_fused.check_bounds():
        check_split(op, kernel, arrays | {"A": arrays["A"] / 30})


@for_each_scan
def test_without_options(op, kernel, check_split):
    arrays = required(op.inputs(1, 3 * slice_of(op) - 1, dtype="float16"))
    arrays["dt"] = np.abs(arrays["dt"]) / 200
    check_split(op, kernel, arrays, dt_softplus=False, return_final_state=False)


@for_each_scan
def test_documents_and_padding_at_a_slices_ends(op, kernel, check_split):
    steps = slice_of(op)
    ids = np.concatenate(
        [
            document_ids(steps, 2 * steps - 1, 1),
            document_ids(steps - 1, steps + 2, steps - 4, -3),
            np.where(abs(np.arange(3 * steps) - 1.5 * steps) < steps, -1, 0)[None],
        ]
    )
    arrays = op.inputs(3, 3 * steps, state=1)
    check_split(op, kernel, arrays | {"A": arrays["A"] / 30}, segment_ids=ids)


@for_each_scan
def test_extreme_decays(op, kernel, check_split):
    arrays = required(op.inputs(1, 3 * slice_of(op)))
    arrays["dt"] = np.where(arrays["dt"] > 2, 100, -100 * (arrays["dt"] < 0)).astype(np.float32)
    check_split(op, kernel, arrays | {"A": np.full_like(arrays["A"], -16)})


@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [(SELECTIVE, scan_inputs, (1, 9001, 200, 16)), (SSD, ssd_inputs, (1, 9001, 3, 64, 16))],
    ids=["selective_scan", "ssd_scan"],
)
def test_many_long_slices(gpu_kernel, op, inputs, sizes):
    arrays = inputs(*sizes, dtype="bfloat16")
    op.check(gpu_kernel, arrays | {"A": arrays["A"] / 100}, segment_ids=document_ids(7000, 2001))


@pytest.mark.parametrize(
    ("batch", "length", "channels", "splits_forward", "splits_backward"),
    [
        (8, 2048, 4096, False, False),
        (64, 2048, 5120, False, False),
        (1, 60, 64, False, False),
        (1, 16384, 2048, True, True),
        (4, 4096, 4096, False, True),  # Half a wave of programs.
        (8, 2048, 5120, False, True),  # A little over one.
    ],
)
def test_time_is_split_only_where_that_pays(
    batch, length, channels, splits_forward, splits_backward
):
    arguments = Backend(TARGETS["sm_90"], Settings()), (batch, length, 1, channels), 16
    assert (configs.FORWARD.config(*arguments).slice_len < length) == splits_forward
    assert (configs.BACKWARD.config(*arguments).slice_len < length) == splits_backward
