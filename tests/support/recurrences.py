"""The ops that carry a state through time, for the tests that they share."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import pytest

import accuracy
import jax_fused
import oracles

OPTIONAL = ("D", "z", "dt_bias", "bias", "initial_state")


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    public: Callable
    public_step: Callable
    definition: Callable
    options: dict
    inputs: Callable  # (batch, length, dtype=...) -> small arrays
    x: str = "x"  # The input that has the output's shape.
    name: str = ""

    def using(self, implementation, **options):
        options = self.options | {"return_final_state": True} | options
        return functools.partial(self.public, implementation=implementation, **options)

    def step_using(self, implementation):
        return functools.partial(self.public_step, implementation=implementation, **self.options)

    def check(self, implementation, arrays, **options):
        function = functools.partial(self.public, implementation=implementation)
        options = self.options | {"return_final_state": True} | options
        with jax.default_matmul_precision("highest"):
            accuracy.assert_accurate(function, self.definition, arrays, **options)


SELECTIVE = Recurrence(
    jax_fused.selective_scan,
    jax_fused.selective_scan_step,
    oracles.scan,
    {"dt_softplus": True},
    functools.partial(accuracy.scan_inputs, channels=6, state=3),
)
SSD = Recurrence(
    jax_fused.ssd_scan,
    jax_fused.ssd_step,
    oracles.ssd,
    {"dt_softplus": True},
    functools.partial(accuracy.ssd_inputs, heads=2, head_size=5, state=3),
)
CONV = Recurrence(
    jax_fused.causal_conv1d,
    jax_fused.causal_conv1d_step,
    oracles.conv,
    {"activation": "silu"},
    functools.partial(accuracy.conv_inputs, channels=6, width=4),
)


DELTA = Recurrence(
    jax_fused.gated_delta_rule,
    jax_fused.gated_delta_step,
    oracles.delta,
    {"normalize_qk": True},
    functools.partial(accuracy.delta_inputs, heads=2, key_heads=1, state=3, width=5),
    "value",
)
KDA = dataclasses.replace(
    DELTA, inputs=functools.partial(DELTA.inputs, by_channel=True), name="kda"
)


def _for_each(*ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name or op.public.__name__)


def for_each_recurrence(test):
    """KDA differs little from the delta rule, and so is among the exhaustive cases."""
    kda = pytest.param(KDA, marks=pytest.mark.exhaustive)
    return _for_each(SELECTIVE, SSD, CONV, DELTA, kda)(test)


for_each_scan, for_each_delta_rule = _for_each(SELECTIVE, SSD), _for_each(DELTA, KDA)


def slice_of(op):
    """Steps that are whole slices under `short_time_slices`, in any dtype."""
    return 32 if op is SELECTIVE else 64


def required(arrays):
    return {name: x for name, x in arrays.items() if name not in OPTIONAL}
