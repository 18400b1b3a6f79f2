"""Each kernel, forward and backward, compiled for GPUs and checked against its binary."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import accuracy
from catalog import ATTENTION, CONV, CONV_STEP, LORA, SCAN, SCAN_STEP, SSD, SSD_STEP, Entry
from jax_fused._runtime import tracing
from jax_fused._runtime.settings import override_settings
from jax_fused._runtime.targets import TARGETS
from miscompiles import assert_no_known_fault
from mod_recipes import closing_over, recipes
from planned import (
    HARDWARE,
    assert_plan_fits_binary,
    for_each_target_and_case,
    has_float_atomics,
    machine_code,
)
from programs import lowered_for
from register_races import assert_products_overlap

CLOCK = re.compile(r"%globaltimer|s_memrealtime|MSG_RTN_GET_REALTIME")


@dataclasses.dataclass(frozen=True)
class Case:
    op: Entry
    sizes: tuple
    dtype: str = "bfloat16"
    precision: str = "default"
    switch: str | None = None
    has_options: bool = False  # Attention's, all at once.
    has_mods: bool = False
    value_size: int | None = None
    is_packed: bool = False
    splits_time: bool = False  # As its sizes should have it.

    def function(self):
        if self.is_packed:
            ids = np.zeros(self.sizes[:2], np.int32)
            return functools.partial(self.op.using("triton"), segment_ids=ids)
        if self.has_mods:
            return closing_over(
                self.op.using("triton"),
                score_mod=lambda table: recipes.t5_bias(table),
                mask_mod=lambda: recipes.neighbourhood(32, 16, 7),
            )
        if not self.has_options:
            return self.op.using("triton")
        batch, length = self.sizes[:2]
        return functools.partial(
            self.op.using("triton"),
            mask=np.ones((length, length), bool),
            segment_ids=np.zeros((batch, length), np.int32),
            query_offset=np.zeros(batch, np.int32),
            local_window_size=100,
            logits_soft_cap=30.0,
            dropout_rate=0.1,
            dropout_key=jax.random.key(0),
        )

    def inputs(self):
        make = {
            ATTENTION: accuracy.attention_inputs,
            LORA: accuracy.lora_inputs,
            **dict.fromkeys([SCAN, SCAN_STEP], accuracy.scan_inputs),
            **dict.fromkeys([SSD, SSD_STEP], accuracy.ssd_inputs),
            **dict.fromkeys([CONV, CONV_STEP], accuracy.conv_inputs),
        }[self.op]
        arrays = make(*self.sizes, dtype=self.dtype)
        if self.value_size:
            arrays["value"] = arrays["value"][..., : self.value_size]
        if self.has_options:
            arrays |= dict.fromkeys(["sinks", "alibi_slopes"], accuracy.normal(0, self.sizes[3]))
            arrays["bias"] = accuracy.normal(0, self.sizes[1:3])
        if self.has_mods:
            arrays["table"] = accuracy.normal(0, (32, self.sizes[3]))
        return accuracy.at_first_step(arrays) if "state" in self.op.dimensions else arrays


def attention(head, *others, **options):
    return Case(ATTENTION, (1, 512, 512, 2, 1, head), *others, **options)


# Aligned sizes reach each entry of the tables of tiles, and need the most shared memory.
USUAL = {
    "attention": attention(128),
    "lora": Case(LORA, ((4096,), 256, 4096, 16)),
    "scan": Case(SCAN, (8, 32, 2048, 16)),
    "ssd": Case(SSD, (2, 256, 64, 64, 128)),
    "conv": Case(CONV, (2, 256, 512, 4), is_packed=True),
    "ssd-step": Case(SSD_STEP, (4, 1, 8, 64, 128)),
}
CASES = USUAL | {
    **{f"attention-{head}": attention(head) for head in (64, 192, 256, 512)},
    "attention-512-float32": attention(512, "float32"),
    "attention-512-options": attention(512, has_options=True),
    "attention-mods": attention(128, has_mods=True),
    **{f"attention-{head}-float32": attention(head, "float32") for head in (64, 128, 256)},
    **{f"attention-{head}-options": attention(head, has_options=True) for head in (64, 128, 256)},
    "attention-256-float32-options": attention(256, "float32", has_options=True),
    "attention-256-highest": attention(256, "float32", "highest"),
    **{f"attention-{x}-long": Case(ATTENTION, (1, 512, 8192, 2, 1, x)) for x in (64, 128, 256)},
    "attention-ragged": Case(ATTENTION, (2, 131, 67, 3, 1, 20), "float16"),
    "lora-rank-1": Case(LORA, ((81,), 100, 130, 1), "float16"),
    "lora-rank-256": Case(LORA, ((1536,), 256, 1280, 256)),
    "lora-float32": Case(LORA, ((256,), 256, 256, 256), "float32"),
    "lora-highest": Case(LORA, ((256,), 256, 256, 16), "float32", "highest"),
    "scan-ragged": Case(SCAN, (2, 37, 42, 1, 2), "float16"),
    "scan-256": Case(SCAN, (1, 64, 64, 256), "float32"),
    "scan-slices": Case(SCAN, (1, 2001, 1024, 4), is_packed=True, splits_time=True),
    "scan-step": Case(SCAN_STEP, (3, 1, 42, 5, 2), "float16"),
    "ssd-slices": Case(SSD, (1, 1001, 6, 20, 5, 2), "float16", is_packed=True, splits_time=True),
    "ssd-256": Case(SSD, (1, 128, 2, 128, 256), is_packed=True),
    **{f"ssd-{n}-float32": Case(SSD, (1, 128, 2, 64, n), "float32") for n in (128, 256)},
    **{f"ssd-{n}-float16": Case(SSD, (1, 128, 2, 64, n), "float16") for n in (128, 256)},
    "ssd-highest": Case(SSD, (1, 128, 2, 32, 32), "float32", "highest"),
    "conv-ragged": Case(CONV, (2, 37, 42, 8), "float16"),
    "conv-step": Case(CONV_STEP, (3, 1, 1024, 4)),
    **{
        f"{name}-{switch}": dataclasses.replace(case, switch=switch)
        for name, case in USUAL.items()
        for switch in ("checks_bounds", "traces")
    },
}
ON_HOPPER = [
    *("attention", "attention-64", "attention-256", "attention-256-options"),
    *("attention-512", "attention-mods"),
    *("attention-checks_bounds", "attention-traces", "lora", "lora-rank-256", "lora-checks_bounds"),
    *("ssd", "ssd-checks_bounds", "scan-ragged"),
]
SLOW = [
    *("attention-64-options", "attention-256-options", "attention-64-long", "attention-256-long"),
    *("attention-192", "attention-512-options"),
    *("attention-64-float32", "attention-traces", "scan-traces", "ssd-traces", "ssd-128-float16"),
]
HOPPER_ONLY = {
    "lora-small": Case(LORA, ((128,), 256, 256, 16)),
    "lora-flat": Case(LORA, ((256,), 256, 4096, 16)),
    "attention-mla": Case(ATTENTION, (1, 512, 512, 2, 1, 192), value_size=128),
    "ssd-packed": Case(SSD, (2, 250, 64, 64, 128), is_packed=True),
    "attention-portable": attention(64, switch="portable_only"),
    "lora-portable": dataclasses.replace(USUAL["lora"], switch="portable_only"),
}


def matrix_instruction(target, case):
    """None where the hardware has none that keeps the case's precision."""
    instruction = HARDWARE[target][1]
    if case.op not in (ATTENTION, LORA, SSD):
        return None
    has_small_tiles = case.op is SSD and case.sizes[3:5] != (64, 128)
    has_small_tiles |= case.op is ATTENTION and case.sizes[-1] == 512
    if case.dtype != "float32" and not (has_small_tiles and target.startswith("sm_")):
        return instruction
    if target.startswith("sm_"):  # Small tiles may be below the newest one's least.
        return None if case.precision == "highest" else f"{instruction}|mma.sync"
    return instruction if target.startswith("gfx9") else None


def backward_kernels(target, case, is_hopper):
    """A closure's gradient takes two portable passes over the queries, one of which gives dq."""
    head_size, trains_closure = case.sizes[-1], case.has_options or case.has_mods
    if not is_hopper:
        is_tuned = target == "sm_90" and case.dtype != "float32" and not case.has_options
        of_keys, of_queries = ["key_value"] * (1 + (is_tuned and head_size == 256)), ["query"]
    elif head_size <= 128:
        of_keys, of_queries = ["sm90"], []
    else:
        of_keys, of_queries = ["rows_sm90"] * (1 if case.value_size else 2), ["rows_sm90"]
    of_queries = ["query"] * 2 if trains_closure else of_queries
    names = of_keys + of_queries + ["bias"] * case.has_options
    return sorted(f"backward_{name}" for name in names)


@for_each_target_and_case(CASES, ON_HOPPER, HOPPER_ONLY, SLOW)
def test_a_kernel_compiles_and_its_plan_fits_its_binary(target, case, launches_for, monkeypatch):
    monkeypatch.setattr(tracing, "collect", lambda *_: None)  # A host callback needs the device.
    switches = {case.switch: True} if case.switch else {}
    with override_settings(**switches), jax.default_matmul_precision(case.precision):
        launches = launches_for(target, case.function(), case.inputs())
    has_hopper = target == "sm_90" and case.op in (ATTENTION, LORA)
    is_aligned = case.dtype == "bfloat16"  # The float16 cases are not.
    has_hopper |= target == "sm_90" and case.op is SSD and case.sizes[3:5] == (64, 128)
    is_hopper = has_hopper and is_aligned and case.switch != "portable_only"
    assert any(x.call.name.endswith("_sm90") for x in launches) == is_hopper
    sums_atomically = False
    if case.op is ATTENTION:
        names = [x.call.name.removeprefix("attention_") for x in launches]
        assert sorted(x for x in names if x.startswith("backward")) == backward_kernels(
            target, case, is_hopper
        )
        sums_atomically = "backward_sm90" in names and not (case.has_options or case.has_mods)
    else:
        others = 4 * case.splits_time + (case.is_packed and case.op is SSD)  # That one has marks.
        assert len(launches) == case.op.launches(False) - case.op.merged_launches + others

    for launch in launches:
        assert_plan_fits_binary(launch.call, launch.plan)
        is_shared = launch.plan.kernel_name.startswith("scan_")
        assert is_shared or launch.plan.kernel_name.startswith((case.op.name, "gemm"))
        assert has_float_atomics(launch) == (sums_atomically and launch is launches[1])
        code = machine_code(launch)
        assert_no_known_fault(launch)
        finds_blocks = launch.call.name in ("attention_mask_cells", "attention_list_blocks")
        if not (is_shared or finds_blocks) and (instruction := matrix_instruction(target, case)):
            assert re.search(instruction, code), launch.call.name
        # The machine code may lose asserts that LLVM can prove.
        assert ("tt.assert" in launch.stages["ttgir"]) == (case.switch == "checks_bounds")
        assert bool(CLOCK.search(code)) == (case.switch == "traces")


@pytest.mark.parametrize("head_size", [pytest.param(64, marks=pytest.mark.exhaustive), 128])
def test_hopper_serves_ragged_packed_windows_and_can_do_without_atomics(head_size, launches_for):
    function = functools.partial(
        ATTENTION.using("triton"),
        segment_ids=accuracy.document_ids(1000, 1001),
        key_value_seq_lengths=[1999],
        local_window_size=300,
        logits_soft_cap=30.0,
        deterministic_backward=True,
    )
    arrays = accuracy.attention_inputs(1, 2001, 2001, 21, 3, head_size, "float16")
    launches = launches_for("sm_90", function, arrays)
    names = [launch.call.name.removeprefix("attention_") for launch in launches]
    assert names == ["forward_sm90", "backward_sm90", "backward_rows_sm90"]
    assert not any(map(has_float_atomics, launches))


@pytest.mark.parametrize("head_size", [128, 256])
def test_hoppers_largest_tiles_leave_room_for_each_small_array(head_size, launches_for):
    function = functools.partial(
        ATTENTION.using("triton"),
        mask=np.ones(512, bool),
        segment_ids=accuracy.document_ids(512),
        dropout_rate=0.1,
        dropout_key=jax.random.key(0),
    )
    arrays = attention(head_size, has_options=True).inputs() | {"bias": accuracy.normal(0, 512)}
    with override_settings(portable_only=True):
        for launch in launches_for("sm_90", function, arrays):
            assert_plan_fits_binary(launch.call, launch.plan)


@pytest.mark.each_value
@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize(("queries", "head_size"), [(512, 128), (512, 256), (4, 128)])
def test_a_mod_with_many_reads_fits_in_shared_memory(target, queries, head_size, launches_for):
    function = closing_over(
        ATTENTION.using("triton"),
        score_mod=lambda table: lambda s, b, h, q, k: s + table[h, q - k].prod(),
        mask_mod=lambda table: lambda b, h, q, k: table[0, q + k].sum() > 0,
    )
    arrays = accuracy.attention_inputs(1, queries, 512, 16, 1, head_size, "bfloat16")
    with override_settings(portable_only=True):
        for launch in launches_for(target, function, arrays | {"table": np.ones((16, 99, 3), "f")}):
            assert_plan_fits_binary(launch.call, launch.plan)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_hoppers_products_still_overlap_with_promotion(head_size, kernels_planned):
    arrays = accuracy.attention_inputs(1, 384, 8192, 2, 1, head_size, "bfloat16")
    lowered_for("sm_90", lambda x: jax.vjp(lambda x: ATTENTION.using("triton")(**x), x), arrays)
    (forward,) = kernels_planned
    assert dict(forward.call.constants)["problem"].promotes
    assert_products_overlap(forward.plan.image)


def test_hopper_compiles_a_single_tile_whose_second_group_is_idle(launches_for):
    arrays = accuracy.attention_inputs(1, 20, 20, 1, 1, 8, "float16")
    function = functools.partial(ATTENTION.using("triton"), mask=np.ones(20, bool))
    names = [launch.call.name for launch in launches_for("sm_90", function, arrays)]
    assert {"attention_forward_sm90", "attention_backward_sm90"} <= set(names)


@pytest.mark.oldest_triton
def test_hopper_compiles_documents_with_dropout(launches_for):
    """Triton 3.6 gave one name to two functions whose tuples nest differently."""
    options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
    function = functools.partial(
        ATTENTION.using("triton"), segment_ids=accuracy.document_ids(512), **options
    )
    launches = launches_for("sm_90", function, attention(64).inputs())
    assert [x.call.name for x in launches] == ["attention_forward_sm90", "attention_backward_sm90"]


def test_sequences_that_share_a_mask_read_its_one_set_of_cells(launches_for):
    """The interpreter knows that axis to have size 1 even where compiled code may not."""
    function = functools.partial(
        ATTENTION.using("triton"), mask_mod=recipes.chunks(9), key_value_seq_lengths=[9, 20]
    )
    lists = launches_for("sm_80", function, accuracy.attention_inputs(2, 20, 20, 1, 1, 8))[1]
    assert lists.call.name == "attention_list_blocks"
    assert lists.stages["ttgir"].count("%mod_cells2_mod_cells3_x1_") == 1  # As a parameter.


def test_a_kernel_too_large_for_the_target_is_refused_by_name(launches_for, monkeypatch):
    monkeypatch.setitem(TARGETS, "sm_86", dataclasses.replace(TARGETS["sm_86"], shared_memory=999))
    message = r"gemm needs \d+ bytes of shared memory, but sm_86 has 999.* for x \(264, 16\)"
    with pytest.raises(ValueError, match=message):
        launches_for("sm_86", LORA.using("triton"), LORA.inputs("float16"))


def test_an_array_of_3_gib_gets_no_buffer_instructions_on_amd(launches_for):
    """Their offsets have 32 bits. The large array is y, and then its cotangent."""
    arrays = accuracy.lora_inputs((1,), 64, 32768, 16, "bfloat16")
    arrays["x"] = jax.ShapeDtypeStruct((49152, 64), "bfloat16")
    for launch in launches_for("gfx942", LORA.using("triton"), arrays):
        code = launch.stages["ttgir"]
        assert "tt.pointer_range" not in code
        assert all("%bias[" in line for line in re.findall(r"buffer_(?:load|store).*", code))
