"""`linear_cross_entropy`, compiled for GPUs."""

import dataclasses
import functools
import re

import jax
import pytest

import accuracy
import jax_fused
from catalog import with_gradients
from jax_fused._runtime.settings import override_settings
from miscompiles import assert_no_known_fault
from planned import (
    assert_plan_fits_binary,
    for_each_target_and_case,
    has_float_atomics,
    machine_code,
)
from programs import lowered_for
from register_races import assert_products_overlap


@dataclasses.dataclass(frozen=True)
class Case:
    options: dict = dataclasses.field(default_factory=dict)
    tokens: int = 1000
    widths: tuple = (1024, 4104)
    rank: int | None = None
    dtype: str = "bfloat16"
    checks_bounds: bool = False

    def lower(self, target, implementation="triton"):
        arrays = accuracy.loss_inputs(
            (self.tokens,), *self.widths, self.rank, self.dtype, "float32"
        )
        arrays["w"] = arrays["w"].T if self.options.get("transposed") else arrays["w"]

        def run(labels, arrays):
            options = self.options | {"labels": labels, "implementation": implementation}
            return with_gradients(functools.partial(jax_fused.linear_cross_entropy, **options))(
                arrays
            )

        with override_settings(checks_bounds=self.checks_bounds):
            return lowered_for(target, run, jax.ShapeDtypeStruct((self.tokens,), "int32"), arrays)


MEAN = {"reduction": "mean"}
CASES = {
    "loss": Case(),
    "loss-tied-capped": Case(MEAN | {"transposed": True, "logits_soft_cap": 30.0}, rank=16),
    "loss-ragged": Case(MEAN, 81, (100, 131), 1, "float16"),
    "loss-float32": Case(MEAN, dtype="float32"),
    "loss-checks_bounds": Case(MEAN, rank=16, checks_bounds=True),
}


@for_each_target_and_case(CASES, ["loss", "loss-tied-capped"])
def test_each_option_compiles_and_fits(target, case, kernels_planned):
    case.lower(target)
    *products, last = kernels_planned
    is_hopper = target == "sm_90" and case.dtype == "bfloat16"
    assert {x.call.name for x in products} == {"cross_entropy_logits" + "_sm90" * is_hopper}
    assert last.call.name == "cross_entropy_normalize"
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert not has_float_atomics(launch)
        assert_no_known_fault(launch)
    for launch in products:
        assert case.dtype == "float32" or re.search("mma|mfma", machine_code(launch))
        if is_hopper and not case.checks_bounds:
            assert_products_overlap(launch.plan.image)


@pytest.mark.parametrize(("name", "count"), [("loss", 3), ("loss-ragged", 0), ("loss-float32", 0)])
def test_the_default_takes_a_kernel_where_it_wins(name, count, calls_lowered):
    CASES[name].lower("sm_90", implementation=None)
    assert len(calls_lowered) == count
