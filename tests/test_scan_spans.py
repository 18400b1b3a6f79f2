"""A scan with few channels in all splits time between programs."""

import logging

import jax
import numpy as np
import pytest

import jax_fused
from accuracy import document_ids, scan_inputs, ssd_inputs
from recurrences import SELECTIVE, SSD, for_each_scan, required


@pytest.fixture
def check_split(caplog, monkeypatch):
    """With spans of one or two chunks, since the interpreter is slow."""
    monkeypatch.setattr("jax_fused._scan.selective.tiles._SHORTEST_SPAN", 20)
    monkeypatch.setattr("jax_fused._scan.ssd.tiles._SHORTEST_SPAN", 43)

    def check(op, *arguments, **options):
        jax.clear_caches()
        with caplog.at_level(logging.DEBUG, "jax_fused"):
            op.check(*arguments, **options)
        assert [getattr(x, "kernel", None) for x in caplog.records].count("scan_chain_spans") == 2

    return check


def span_of(op):
    return 32 if op is SELECTIVE else 64


@for_each_scan
@pytest.mark.parametrize(("spans", "more"), [(3, 0), (2, 3)], ids=["whole", "ragged"])
def test_a_state_crosses_every_span(op, kernel, check_split, spans, more):
    arrays = op.inputs(2, spans * span_of(op) + more, groups=2)
    with jax_fused.check_bounds():
        check_split(op, kernel, arrays | {"A": arrays["A"] / 30})


@for_each_scan
def test_without_options(op, kernel, check_split):
    arrays = required(op.inputs(1, 3 * span_of(op) - 1, dtype="float16"))
    arrays["dt"] = np.abs(arrays["dt"]) / 200
    check_split(op, kernel, arrays, dt_softplus=False, return_final_state=False)


@for_each_scan
def test_documents_and_padding_at_a_spans_ends(op, kernel, check_split):
    span = span_of(op)
    ids = np.concatenate(
        [
            document_ids(span, 2 * span - 1, 1),
            document_ids(span - 1, span + 2, span - 4, -3),
            np.where(abs(np.arange(3 * span) - 1.5 * span) < span, -1, 0)[None],
        ]
    )
    arrays = op.inputs(3, 3 * span)
    check_split(op, kernel, arrays | {"A": arrays["A"] / 30}, segment_ids=ids)


@for_each_scan
def test_extreme_decays(op, kernel, check_split):
    arrays = required(op.inputs(1, 3 * span_of(op)))
    arrays["dt"] = np.where(arrays["dt"] > 2, 100, -100 * (arrays["dt"] < 0)).astype(np.float32)
    check_split(op, kernel, arrays | {"A": np.full_like(arrays["A"], -16)})


@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [(SELECTIVE, scan_inputs, (1, 9001, 200, 16)), (SSD, ssd_inputs, (1, 9001, 3, 64, 16))],
    ids=["selective_scan", "ssd_scan"],
)
def test_many_long_spans(gpu_kernel, op, inputs, sizes):
    arrays = inputs(*sizes, dtype="bfloat16")
    op.check(gpu_kernel, arrays | {"A": arrays["A"] / 100}, segment_ids=document_ids(7000, 2001))
