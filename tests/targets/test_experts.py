"""The grouped matmul and the layer of experts, compiled for GPUs."""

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

_WITHOUT_PRODUCTS = {"grouped_tiles", "moe_combine", "moe_gating_backward", "dequantize"}


@dataclasses.dataclass(frozen=True)
class Case:
    on_hopper: str = ""  # The kernels that have a Hopper form there.
    tokens: int = 4096
    choices: int | None = None  # None is the grouped matmul.
    rank: int | None = None
    widths: tuple = (2048, 768)
    dtype: str = "bfloat16"
    stored: str | None = None
    options: dict = dataclasses.field(default_factory=dict)
    checks_bounds: bool = False

    def lower(self, target, implementation="triton"):
        sizes = *self.widths, 8, self.rank, self.dtype, "float32"
        if self.choices:
            public = accuracy.with_flat_adapters(jax_fused.moe_mlp)
            arrays = accuracy.moe_inputs((self.tokens,), self.choices, *sizes)
            fixed = {"expert_ids": accuracy.random_ids((self.tokens, self.choices), 8)}
        else:
            public, arrays = jax_fused.grouped_matmul, accuracy.grouped_inputs(self.tokens, *sizes)
            fixed = {"group_sizes": accuracy.uneven_sizes(self.tokens, 8)}
        for name in arrays.keys() & {"w", "gate_up", "down"} if self.stored else ():
            w, quantize = arrays.pop(name), functools.partial(jax_fused.quantize, dtype=self.stored)
            fixed[name] = jax.eval_shape(
                quantize, w, activation_max=w[..., 0] if "8" in self.stored else None
            )

        def run(fixed, arrays):
            options = self.options | {"implementation": implementation}
            return with_gradients(functools.partial(public, **fixed, **options))(arrays)

        with override_settings(checks_bounds=self.checks_bounds):
            return lowered_for(target, run, fixed, arrays)


BOTH = "gemm weight_gradient"
RAGGED = {"tokens": 333, "rank": 1, "widths": (100, 130), "dtype": "float16"}
CASES = {
    "grouped": Case(BOTH),
    "grouped-rank-16": Case(BOTH, rank=16),
    "grouped-rank-256": Case(BOTH, rank=256, widths=(512, 128)),
    "grouped-few": Case("weight_gradient", tokens=128, rank=16),
    "grouped-float32": Case(rank=64, dtype="float32"),
    "grouped-few-float32": Case(tokens=16, rank=64, dtype="float32"),
    "grouped-ragged": Case(**RAGGED),
    "grouped-int8": Case(stored="int8"),
    "grouped-few-fp8": Case(tokens=16, stored="float8_e4m3fn"),
    "grouped-checks_bounds": Case(BOTH, rank=16, checks_bounds=True),
    "layer": Case(BOTH, choices=8),
    "layer-gpt-oss": Case(BOTH, choices=4, rank=16, options={"activation": "gpt_oss"}),
    "layer-few": Case(tokens=8, choices=8),
    "layer-float32": Case(choices=2, dtype="float32"),
    "layer-ragged": Case(choices=3, **RAGGED, options={"activation": "gelu"}),
    "layer-int8": Case(choices=2, stored="int8"),
    "layer-few-mxfp4": Case(tokens=8, choices=4, stored="mxfp4"),
    "layer-checks_bounds": Case(BOTH, choices=2, checks_bounds=True),
}
SLOW = ["layer-gpt-oss", "layer-ragged", "grouped-checks_bounds"]


@for_each_target_and_case(CASES, ["grouped-rank-16", "layer"], slow=SLOW)
def test_each_option_compiles_and_fits(target, case, kernels_planned):
    case.lower(target)
    for_hopper = {x.call.name for x in kernels_planned if x.call.name.endswith("_sm90")}
    assert for_hopper == {f"grouped_{x}_sm90" for x in case.on_hopper.split() if target == "sm_90"}
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert not has_float_atomics(launch)
        if case.dtype != "float32" and launch.call.name not in _WITHOUT_PRODUCTS:
            assert re.search("mma|mfma", machine_code(launch))
        assert_no_known_fault(launch)
        if launch.call.name in for_hopper and not case.checks_bounds:
            assert_products_overlap(launch.plan.image)


@pytest.mark.parametrize("name", ["grouped", "grouped-ragged", "layer-few", "layer-int8"])
def test_the_default_takes_the_kernels_at_any_size(name, calls_lowered):
    CASES[name].lower("sm_90", implementation=None)
    assert "grouped_tiles" in {call.name for call in calls_lowered}
