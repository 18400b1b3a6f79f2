"""The calls that Triton or `ptxas` got wrong on Hopper, and the searches for such code."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused
import oracles
from accuracy import assert_accurate, attention_inputs, check_attention, dora_inputs, normal
from miscompiles import (
    assert_no_known_fault,
    integer_reads_of_accumulators,
    lost_negations,
    stages_refilled_too_early,
    unset_descriptor_parts,
)


def dora_arrays(inputs):
    """The update lies along w, so that each of the norm's three terms is large."""
    arrays = dora_inputs((63,), inputs, 1344, 64, "bfloat16", "float32")
    return arrays | {"w": (arrays["w"] - arrays["a"] @ arrays["b"]).astype("bfloat16")}


def attention_arrays(head_size, value_size):
    arrays = attention_inputs(3, 32, 32, 40, 8, head_size, "bfloat16", value_size)
    return arrays | {"sinks": normal(4, 40, "bfloat16")}


@pytest.mark.parametrize("inputs", [64, 152, 256, 4096])
def test_doras_norm_in_few_steps_and_in_many(gpu_kernel, inputs):
    matmul = functools.partial(jax_fused.dora_matmul, implementation=gpu_kernel)
    assert_accurate(matmul, oracles.dora, dora_arrays(inputs), scale=-1.5)


@pytest.mark.parametrize("sizes", [(100, 8), (100, 20), (60, 8), (20, 100)], ids=str)
def test_attention_whose_two_products_share_an_address(gpu_kernel, sizes):
    check_attention(gpu_kernel, attention_arrays(*sizes), is_causal=True)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (jax_fused.dora_matmul, dora_arrays(152)),
        (
            functools.partial(jax_fused.dot_product_attention, is_causal=True),
            attention_arrays(100, 8),
        ),
    ],
    ids=["dora", "attention"],
)
def test_their_code_has_no_known_fault(function, arrays, launches_for):
    launches = launches_for("sm_90", functools.partial(function, implementation="triton"), arrays)
    assert "wgmma" in launches[0].stages["ptx"]
    for launch in launches:
        assert_no_known_fault(launch)


@pytest.mark.oldest_triton
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_the_larger_of_two_distances_keeps_both_signs(target, launches_for):
    def mask_mod(b, h, q, k):
        return jnp.maximum(abs(q // 20 - k // 20), abs(q % 20 - k % 20)) * h <= 9

    attend = functools.partial(jax_fused.dot_product_attention, mask_mod=mask_mod)
    for launch in launches_for(target, attend, attention_inputs(1, 64, 64, 2, 1, 16)):
        assert_no_known_fault(launch)


def test_a_lost_negation_is_found():
    assert lost_negations("VIMNMX3 R5, R1, R1, R5, !PT; VIMNMX3 R5, R2, R21, R5, !PT;") == ["R1"]


def test_an_unset_register_is_found():
    lines = ["UMOV UR4, 0x1", "@P0 BRA 0x30", "ULDC.64 UR6, c[0x0][0x208]"]
    lines += ["UIADD3 UR8, UP0, UR7, UR4, URZ", "UIADD3.X UR9, UR5, 0x1, URZ, UP0, !UPT", "EXIT"]
    program = dict(zip(np.arange(6) * 16, lines, strict=True))
    assert unset_descriptor_parts(program) == [f"40: {lines[4]}"]


def test_integer_arithmetic_on_an_accumulator_is_found():
    ptx = """wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r1,%r2}, %rd1, %rd2, %p1;
        mov.b32 %r3, %r2; add.f32 %r4, %r1, 0f00000000;
        add.s32 %r5, %r3, 4096; add.s32 %r6, %r4, 4096; cvt.rna.tf32.f32 %r7, %r1;"""
    assert integer_reads_of_accumulators(ptx) == [
        "add.s32 %r5, %r3, 4096",
        "cvt.rna.tf32.f32 %r7, %r1",
    ]


@pytest.mark.parametrize(("running", "found"), [(0, []), (1, ["%1"])])
def test_a_stage_that_is_refilled_under_a_running_product_is_found(running, found):
    ttgir = f"""%1 = ttg.memdesc_index %w[%i]
        %2 = ttg.memdesc_trans %1
        %3 = ttg.local_load %1 token %t
        %5:2 = ttng.warp_group_dot_wait %4, %2 {{pendings = {running} : i32}}"""
    assert stages_refilled_too_early(ttgir) == found
