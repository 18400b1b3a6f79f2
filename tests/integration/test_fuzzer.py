"""The fuzzer passes right results, and finds each kind of fault that it looks for."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

from fuzz import runner
from fuzz.trial import OPS, Trial

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.parametrize("op", OPS)
def test_a_case_of_each_op_passes(op):
    assert list(Trial.drawn(0, 0, "interpret", [op]).faults()) == []


def faults_with(planted, is_wanted=lambda case: True):
    """Of a plain attention case, whose output goes through `planted(out, value)`."""
    trials = (Trial.drawn(0, index, "xla", ["attention"]) for index in itertools.count())
    trial = next(x for x in trials if x.transformation == "jit" and is_wanted(x.case))
    public = trial.case.public

    @functools.wraps(public)
    def faulty(**arguments):
        out, *others = jax.tree.leaves(public(**arguments))
        return planted(out, arguments["value"]), *others

    trial.case, trial.trained = dataclasses.replace(trial.case, public=faulty), []
    return " ".join(trial.faults())


def test_one_wrong_head_is_found():
    assert "output 0 is off" in faults_with(lambda out, _: out.at[:, :, -1].multiply(1.1))


def test_a_read_of_padding_is_found():
    faults = faults_with(
        lambda out, value: out + 0 * value.sum() ** 2,
        lambda case: case.padding.get("value", np.False_).any(),
    )
    assert "output 0 is nan" in faults


def test_a_leak_between_documents_is_found():
    def has_two_documents(case):
        is_mixed = (0 < x.mean() < 1 for x in case.document.values())
        return case.document and all(is_mixed) and not case.padding["value"].any()

    faults = faults_with(lambda out, value: out + (value.max() > 1e4), has_two_documents)
    assert "changes with the values of another document" in faults


def test_a_result_that_varies_is_found():
    runs = itertools.count()

    def varying(out, _):
        offset = jax.ShapeDtypeStruct((), out.dtype)
        return out + jax.pure_callback(lambda: np.array(next(runs), out.dtype), offset)

    assert "output 0 differs between runs" in faults_with(varying)


def test_a_failure_prints_the_command_that_repeats_it(capsys):
    """Kernels that are asked for on a CPU raise."""
    words = "--seed 3 --implementation triton --ops conv --first 2 --cases 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        assert runner.main([*words.split(), "--workers=1"]) == 1
    assert f'make fuzz FUZZ="{words}"\n0 passed, 1 failed' in capsys.readouterr().out
