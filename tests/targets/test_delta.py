"""The gated delta rule's kernels, compiled for GPUs and checked against their binaries."""

import dataclasses
import functools
import re

import jax
import numpy as np

import accuracy
from catalog import DELTA, DELTA_STEP, with_gradients
from jax_fused._runtime.settings import override_settings
from miscompiles import assert_no_known_fault
from planned import (
    assert_plan_fits_binary,
    for_each_target_and_case,
    has_float_atomics,
    machine_code,
)
from programs import lowered_for


@dataclasses.dataclass(frozen=True)
class Case:
    sizes: tuple  # As for `delta_inputs`.
    on_hopper: str  # The Gluon kernels that it takes there.
    dtype: str = "bfloat16"
    by_channel: bool = False
    is_packed: bool = False
    serves: bool = False  # From a pool, and then a step.
    checks_bounds: bool = False

    def lower(self, target):
        arrays = accuracy.delta_inputs(*self.sizes, self.dtype, self.by_channel)
        ids = np.zeros(self.sizes[:2], np.int32) if self.is_packed else None
        scan = functools.partial(DELTA.using("triton"), segment_ids=ids)

        def serve(arrays):
            step = DELTA_STEP.using("triton")(**accuracy.at_first_step(arrays), state_indices=[0])
            return scan(**arrays, state_indices=[0, 1]), step

        with override_settings(checks_bounds=self.checks_bounds):
            lowered_for(target, serve if self.serves else with_gradients(scan), arrays)


_KDA = "prepare scan gradients channel_gradients"
CASES = {
    "delta-fused": Case((1, 200, 70, 35, 128, 128), "fused gradients", is_packed=True),
    "delta-64": Case((1, 128, 2, 1, 64, 64), "prepare scan gradients"),
    "kda-slices": Case((1, 2000, 1, 1, 128, 128), _KDA, by_channel=True, is_packed=True),
    "kda-ragged": Case((2, 37, 3, 1, 20, 5), "", "float16", by_channel=True),
    "kda-256": Case((1, 128, 1, 1, 256, 256), "", by_channel=True),
    "delta-256-float32": Case((1, 128, 1, 1, 256, 256), "", "float32"),
    "delta-float32": Case((1, 128, 1, 1, 128, 128), "", "float32", is_packed=True),
    "delta-pool": Case((1, 128, 2, 1, 128, 128), "prepare", is_packed=True, serves=True),
    "delta-checks_bounds": Case((1, 99, 70, 70, 72, 72), "fused gradients", checks_bounds=True),
    "kda-checks_bounds": Case((1, 99, 1, 1, 40, 40), _KDA, by_channel=True, checks_bounds=True),
}
ON_HOPPER = ["delta-fused", "delta-64", "kda-slices", "delta-pool", "kda-checks_bounds"]


@for_each_target_and_case(CASES, ON_HOPPER, slow=["delta-float32", "delta-checks_bounds"])
def test_each_kernel_compiles_and_fits(target, case, kernels_planned):
    with jax.default_matmul_precision("default"):
        case.lower(target)
    gluon = {x.call.name for x in kernels_planned if x.call.name.endswith("_sm90")}
    assert gluon == {f"delta_{name}_sm90" for name in case.on_hopper.split() if target == "sm_90"}
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert_no_known_fault(launch)
        assert not has_float_atomics(launch)
        multiplies = not re.search("^scan_|chain|step", launch.call.name)
        if multiplies and case.dtype == "bfloat16":
            assert re.search("mma|mfma", machine_code(launch)), launch.call.name
        if launch.call.name.endswith("gradients_sm90"):  # Two CTAs must share an SM.
            assert launch.plan.stamp.shared_bytes <= 113 * 1024
