"""Checks a planned launch against its binary and the hardware."""

import re

import pytest

import binaries
from jax_fused._runtime.plan import Pointer, Scalar, TensorMap
from jax_fused._runtime.targets import TARGETS

# KiB of shared memory for one program, and the matrix instruction, from the vendors' manuals.
HARDWARE = {
    "sm_80": (163, "mma.sync"),
    "sm_86": (99, "mma.sync"),
    "sm_89": (99, "mma.sync"),
    "sm_90": (227, "wgmma.mma_async"),
    "sm_100": (227, "tcgen05.mma"),
    "sm_120": (99, "mma.sync"),
    "gfx90a": (64, "v_mfma_f32"),
    "gfx942": (64, "v_mfma_f32"),
    "gfx950": (160, "v_mfma_f32"),
    "gfx1100": (64, "v_wmma_f32"),
    "gfx1201": (64, "v_wmma_f32"),
}


def for_each_target_and_case(cases, sample, hopper_only=None):
    """`sample` names, for each target, the cases that are not left to `make test-targets`."""
    pairs = []
    for target in TARGETS:
        own = cases | hopper_only if hopper_only and target == "sm_90" else cases
        for name, case in own.items():
            marks = () if name in sample.get(target, ()) else pytest.mark.matrix
            pairs.append(pytest.param(target, case, id=f"{target}-{name}", marks=marks))
    return pytest.mark.parametrize(("target", "case"), pairs)


def machine_code(launch):
    return launch.stages["ptx" if launch.plan.stamp.platform == "cuda" else "amdgcn"]


def has_float_atomics(launch):
    return bool(re.search(r"tt\.atomic_rmw f|tma_reduce", launch.stages["ttgir"]))


def assert_plan_fits_binary(call, plan):
    facts, stamp = binaries.facts_of(plan.image), plan.stamp
    assert (plan.kernel_name, plan.threads) == (facts.kernel_name, facts.threads)
    assert (stamp.architecture, stamp.toolchain) == (facts.architecture, facts.toolchain)
    assert stamp.warp_size == facts.warp_size
    assert stamp.shared_bytes + facts.static_shared_bytes <= HARDWARE[facts.architecture][0] * 1024

    *parameters, first_scratch, second_scratch = plan.parameters
    expected = []  # The size of each, and whether the binary should take it for a pointer.
    for i, parameter in enumerate(parameters):
        if isinstance(parameter, Pointer):
            expected.append((8, True))
        elif isinstance(parameter, TensorMap):
            rank = len(parameter.sizes)
            expected += [(128, False)] + [(4, False)] * rank + [(8, False)] * rank
            strides = [x // parameter.byte_strides[0] for x in parameter.byte_strides[::-1]]
            scalars = [*parameter.sizes[::-1], *strides]
            assert parameters[i + 1 :][: 2 * rank] == list(map(Scalar, scalars))
    assert first_scratch == second_scratch == Scalar(0)
    assert [(x.size, x.is_pointer) for x in facts.parameters] == [*expected, (8, True), (8, True)]
    assert len(facts.parameters) == len(plan.parameters)
    buffers = [x.buffer for x in parameters if not isinstance(x, Scalar)]
    zeros = range(len(call.inputs), len(call.inputs) + sum(x.is_zeroed for x in call.outputs))
    assert sorted([*buffers, *zeros]) == list(range(len(call.buffers) + len(zeros)))
