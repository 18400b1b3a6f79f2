"""Users' kernels, compiled for GPUs and launched by the handler over stand-ins for the drivers."""

import dataclasses
import functools
import re
import struct

import jax
import numpy as np
import pytest
import triton
import triton.language as tl

import binaries
import jax_fused
import user_kernels as kernels
from accuracy import normal
from jax_fused._extend import compiler
from jax_fused._runtime.plan import Pointer, Scalar, call_attributes
from jax_fused._runtime.targets import TARGETS
from jax_fused.extend import triton_call
from programs import exported_text, lowered_for
from stand_ins import CUDA, ROCM, Call
from user_kernels import call_axpy

pytestmark = [pytest.mark.targets, pytest.mark.oldest_triton]

X = normal(0, 37)


@pytest.fixture
def plan_of(monkeypatch):
    plan_launch, plans = compiler.plan_launch, []
    monkeypatch.setattr(
        compiler, "plan_launch", lambda *x: plans.append(plan_launch(*x)) or plans[-1]
    )

    def plan_of(function, *arrays, target="sm_90"):
        jax.clear_caches()
        assert exported_text(function, *arrays, target=target).count("@jax_fused_launch") == 1
        facts, plan = binaries.facts_of(plans[-1].image), plans[-1]
        assert (facts.kernel_name, facts.threads) == (plan.kernel_name, plan.threads)
        assert (facts.architecture, len(facts.parameters)) == (target, len(plan.parameters))
        return plan

    return plan_of


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_gluon", [False, True], ids=["triton", "gluon"])
def test_it_exports_for_every_target_under_vmap(target, is_gluon, plan_of):
    gluon = {"kernel": kernels.gluon_axpy, "WARP": TARGETS[target].warp_size}
    run = jax.vmap(functools.partial(call_axpy, **gluon if is_gluon else {}), (0, None))
    plan = plan_of(run, normal(0, (5, 37)), X, target=target)
    assert (plan.programs, plan.programs_yz) == (1 if is_gluon else 3, (1, 5))


@pytest.mark.parametrize(
    ("target", "host"), [("sm_90", dataclasses.replace(CUDA, version=13040)), ("gfx942", ROCM)]
)
def test_the_driver_gets_each_argument_at_the_binarys_width(target, host, plan_of):
    @triton.jit
    def kernel(x, flag, small, one, wide, half: tl.float16, number, out):
        tl.store(out, tl.load(x) + flag + small + one + wide + half + number)

    call = {"kernel": kernel, "out_shape": X, "grid": (2, 3, 4), "num_warps": 2}
    plan = plan_of(
        lambda x: triton_call(x, True, -3, 1, 2**40, 1.5, 0.25, **call), X, target=target
    )
    sizes = [x.size for x in binaries.facts_of(plan.image).parameters]
    call = Call(**call_attributes(plan), buffers=(4096, 148, 8192, 148))
    (launch,) = host.run(call, parameter_bytes=sizes).of("launch")
    assert (launch.grid, launch.block) == ([2, 3, 4], [2 * host.warp_size, 1, 1])
    expected = struct.pack("=Q?iqefQQQ", 4096, True, -3, 2**40, 1.5, 0.25, 8192, 0, 0)
    assert b"".join(launch.bytes) == expected


def test_lengths_and_scales_share_a_binary_for_each_alignment(plan_of):
    def image(length, a):
        return plan_of(lambda x: call_axpy(x, x, a, BLOCK=512), normal(0, length)).image

    ragged, aligned = ({image(n, n / 7) for n in x} for x in [(100, 999), (512, 4096)])
    assert (len(ragged), len(aligned)) == (1, 1)
    has_vectors = ["LDG.E.128" in binaries.cuobjdump(*x, "-sass") for x in (ragged, aligned)]
    assert has_vectors == [False, True]


def test_vmap_promises_no_alignment_that_an_element_lacks(plan_of):
    def has_vectors(length):
        def run(x):
            return triton_call(x, x, 512, 1.0, kernel=kernels.axpy, out_shape=x, grid=1, BLOCK=512)

        image = plan_of(jax.vmap(run), normal(0, (3, length))).image
        return "LDG.E.128" in binaries.cuobjdump(image, "-sass")

    assert [has_vectors(512), has_vectors(513)] == [True, False]


@pytest.mark.parametrize(("target", "per_program"), [("sm_90", 3 * 128), ("sm_80", 0)])
def test_scratch_is_the_last_result(target, per_program, plan_of):
    a, b = normal(0, (5, 100, 64), "float16"), normal(1, (64, 64), "float16")
    plan = plan_of(jax.vmap(kernels.call_matmul, (0, None)), a, b, target=target)
    assert sum(plan.buffer_bytes[3:]) == 5 * 2 * per_program
    assert plan.parameters[-2:] == (Pointer(3) if per_program else Scalar(0), Scalar(0))


def test_options_reach_the_compiler_and_the_launch(plan_of):
    options = {"num_ctas": 2, "launch_pdl": True, "launch_cooperative_grid": True}
    plan = plan_of(lambda x: call_axpy(x, x, BLOCK=512, num_warps=8, backend_options=options), X)
    assert (plan.threads, plan.cluster) == (256, 2)
    assert (plan.is_cooperative, plan.uses_pdl) == (True, True)


def test_check_bounds_keeps_a_kernels_own_asserts(plan_of):
    @triton.jit
    def kernel(x, out):
        tl.device_assert(tl.load(x) > 0, "is not positive")
        tl.store(out, 1)

    def has_assert(enabled):
        with jax_fused.check_bounds(enabled):
            plan = plan_of(lambda x: triton_call(x, kernel=kernel, out_shape=x, grid=1), X)
        return b"is not positive" in plan.image

    assert [has_assert(False), has_assert(True)] == [False, True]


def test_structured_arguments_compile(plan_of):
    def run(x):
        call = {"kernel": kernels.combine, "activation": kernels.squared, "dtype": tl.float16}
        return triton_call(kernels.Scaled(x, 0.5), (x, 1, None), **call, out_shape=x, grid=1)

    assert len(plan_of(jax.vmap(run), normal(0, (2, 8))).buffer_bytes) == 3


def test_an_alias_and_a_name_reach_xla():
    def run(total, x):
        call = {"kernel": kernels.add_to, "input_output_aliases": {1: 0}, "name": "my_sum"}
        return triton_call(5, total, x, **call, out_type=total, grid=3)

    text = lowered_for("sm_90", run, X[:5], X).as_text(debug_info=True)
    assert re.search(r"output_operand_alias<[^>]*operand_index = 0", text)
    assert "my_sum" in text


@triton.jit
def _large_tiles(x, out):
    i = tl.arange(0, 256)[:, None] * 256 + tl.arange(0, 256)[None, :]
    tl.store(out + i, tl.dot(tl.load(x + i), tl.load(x + i + 16)))


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("sm_90", {"waves_per_eu": 2}, "no option waves_per_eu for cuda"),
        ("sm_90", {"num_ctas": 16}, "num_ctas=16 is not supported"),
        ("sm_90", {"grid": (1, 65536)}, r"grid \(1, 65536, 1\), but sm_90 allows"),
        ("gfx942", {"grid": 2**24}, r"but gfx942 allows \(16777215,"),
        ("gfx942", {"launch_cooperative_grid": True}, "not supported on ROCm"),
        ("sm_86", {"kernel": _large_tiles, "num_warps": 32}, "shared memory, but sm_86 has 101376"),
    ],
)
def test_a_limit_is_named(target, changes, message):
    call = {"kernel": kernels.coordinates, "out_shape": X, "grid": 1} | changes
    with pytest.raises((ValueError, NotImplementedError), match=message):
        lowered_for(target, lambda x: triton_call(x, **call), np.float16(X))


def test_a_compilation_error_shows_the_users_line():
    @triton.jit
    def kernel(x, out):
        tl.store(out, tl.arange(0, 3))

    with pytest.raises(triton.CompilationError, match=r"arange\(0, 3\)"):
        lowered_for("sm_90", lambda x: triton_call(x, kernel=kernel, out_shape=x, grid=1), X)


def test_assembly_that_reads_the_grid_is_refused_under_vmap_alone(plan_of):
    @triton.jit
    def kernel(x, out):
        tl.store(
            out, tl.inline_asm_elementwise("mov.u32 $0, %ctaid.z;", "=r", [], tl.int32, True, 1)
        )

    def run(x):
        return triton_call(x, kernel=kernel, out_shape=x, grid=1)

    plan_of(run, X)
    with pytest.raises(NotImplementedError, match="reads the grid in inline assembly"):
        plan_of(jax.vmap(run), X)
