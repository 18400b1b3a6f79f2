"""Checks a planned launch against its binary and the hardware."""

import itertools
import re

import pytest

import binaries
from jax_fused._kernel.specialization import specialize
from jax_fused._runtime.plan import Pointer, Scalar, TensorMap
from jax_fused._runtime.targets import TARGETS

# KiB of shared memory for one program, and the matrix instruction, from the vendors' manuals.
HARDWARE = {
    "sm_80": (163, "mma.sync"),
    "sm_86": (99, "mma.sync"),
    "sm_87": (163, "mma.sync"),
    "sm_89": (99, "mma.sync"),
    "sm_90": (227, "wgmma.mma_async"),
    "sm_100": (227, "tcgen05.mma"),
    "sm_103": (227, "tcgen05.mma"),
    "sm_110": (227, "tcgen05.mma"),
    "sm_120": (99, "mma.sync"),
    "sm_121": (99, "mma.sync"),
    "gfx90a": (64, "v_mfma_f32"),
    "gfx942": (64, "v_mfma_f32"),
    "gfx950": (160, "v_mfma_f32"),
    "gfx1100": (64, "v_wmma_f32"),
    "gfx1201": (64, "v_wmma_f32"),
}
# Cases that between them launch nearly every kernel.
_FOR_THE_OLDEST_TRITON = {
    *("attention", "attention-ragged", "lora", "scan-slices", "ssd-slices", "conv", "conv-step"),
    *("ssd-step", "dora-ragged", "dropout-ragged", "decoding-int8"),
    *("paged", "multi-ragged", "few-ragged", "grouped-rank-16", "layer"),
    *("decoding-nf4", "decoding-int4", "loss-tied-capped", "loss-ragged"),
    *("delta-fused", "kda-slices", "kda-ragged"),
}


def for_each_target_and_case(cases, on_hopper, hopper_only=None, slow=()):
    """Each case but the `slow` on one target, taken in turn, and those `on_hopper` on sm_90.

    `--exhaustive` compiles every case for every target.
    """
    others = [target for target in TARGETS if target != "sm_90"]
    parameters = [_case("sm_90", *x, runs=True) for x in (hopper_only or {}).items()]
    for (name, case), in_turn in zip(cases.items(), itertools.cycle(others)):
        chosen = [in_turn] * (name not in slow) + ["sm_90"] * (name in on_hopper)
        parameters += [_case(target, name, case, runs=target in chosen) for target in TARGETS]
    return pytest.mark.parametrize(("target", "case"), parameters)


def _case(target, name, case, runs):
    marks = [] if runs else [pytest.mark.exhaustive]
    marks += [pytest.mark.oldest_triton] * (name in _FOR_THE_OLDEST_TRITON)
    return pytest.param(target, case, id=f"{target}-{name}", marks=marks)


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
    symbols = specialize(call)[0].arguments.symbols
    expected += [(8 if x.type == "i64" else 4, False) for x in symbols]
    assert first_scratch == second_scratch == Scalar(0)
    assert [(x.size, x.is_pointer) for x in facts.parameters] == [*expected, (8, True), (8, True)]
    assert len(facts.parameters) == len(plan.parameters)
    buffers = [x.buffer for x in parameters if not isinstance(x, Scalar)]
    zeroed = sum(x.is_zeroed and x.nbytes > 0 for x in call.outputs)
    zeros = range(len(call.inputs), len(call.inputs) + zeroed)
    assert sorted([*buffers, *zeros]) == list(range(len(call.buffers) + len(zeros)))
