"""The adapters' options, compiled for GPUs."""

import dataclasses
import functools
import re

import jax
import numpy as np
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

FP8 = "float8_e4m3fn"
DROPOUT = {"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}
GELU, INT8_ACTIVATIONS = {"activation": "gelu"}, {"int8_activations": True}


@dataclasses.dataclass(frozen=True)
class Case:
    kernels: str  # The end of each launch's name, in order, where "matmul" is Hopper's if it fits.
    options: dict = dataclasses.field(default_factory=dict)
    rows: int = 4096
    rank: int = 16
    stored: str | None = None
    public: str = "lora"
    dtype: str = "bfloat16"
    widths: tuple = (4096, 4096)
    checks_bounds: bool = False

    def lower(self, target, implementation="triton"):
        small = {
            "lora": functools.partial(accuracy.lora_inputs, (1,), *self.widths, self.rank),
            "dora": functools.partial(accuracy.dora_inputs, (1,), *self.widths, self.rank),
            "loha": functools.partial(accuracy.loha_inputs, (1,), *self.widths, (self.rank,) * 2),
            "lokr": functools.partial(accuracy.lokr_inputs, (1,), (64, 64), (64, 64)),
        }[self.public](self.dtype, "float32")
        arrays = small | {"x": jax.ShapeDtypeStruct((self.rows, self.widths[0]), self.dtype)}
        w, public = arrays.pop("w"), getattr(jax_fused, f"{self.public}_matmul")
        if self.stored:
            largest = w[:, 0] if self.stored == FP8 else None
            quantize = functools.partial(jax_fused.quantize, dtype=self.stored)
            w = jax.eval_shape(quantize, w, activation_max=largest)

        def run(w, arrays):
            call = functools.partial(public, w=w, **self.options, implementation=implementation)
            is_inference = "int8_activations" in self.options
            return call(**arrays) if is_inference else with_gradients(call)(arrays)

        with override_settings(checks_bounds=self.checks_bounds):
            return lowered_for(target, run, w, arrays)


TWICE, MASKED, DECODING = (
    "matmul matmul",
    "dropout matmul matmul dropout",
    "split_k reduce split_k reduce",
)
PACKED = "split_k reduce dequantize split_k reduce"
RAGGED = {"dtype": "float16", "widths": (100, 130)}
NARROW = {"widths": (2048, 2048)}  # So that 64 rows take split-K on a GPU of few SMs too.
CASES = {
    "dora": Case(f"norm {TWICE}", public="dora"),
    "dora-float32": Case(f"norm {TWICE}", public="dora", dtype="float32"),
    "dora-ragged": Case(f"norm {TWICE}", rows=81, rank=1, public="dora", **RAGGED),
    "dora-checks_bounds": Case(f"norm {TWICE}", rows=128, public="dora", checks_bounds=True),
    "loha": Case(TWICE, public="loha"),
    "lokr": Case(TWICE, public="lokr"),
    "gelu-dropout": Case(MASKED, GELU | DROPOUT),
    "dropout-float32": Case(MASKED, DROPOUT, rank=256, dtype="float32"),
    "dropout-ragged": Case(MASKED, GELU | DROPOUT, 81, 1, **RAGGED),
    "dropout-checks_bounds": Case(MASKED, GELU | DROPOUT, 128, checks_bounds=True),
    **{
        f"rank-{rank}": Case(TWICE if rows > 64 else DECODING, {}, rows, rank, **RAGGED)
        for rows, rank in [(1, 4), (17, 8), (81, 24), (17, 96)]
    },
    "int8": Case(TWICE, stored="int8"),
    "fp8-smoothed": Case(TWICE, GELU, stored=FP8),
    "int8-float32": Case(TWICE, stored="int8", dtype="float32"),
    "int8-activations": Case("matmul", INT8_ACTIVATIONS, stored="int8"),
    "decoding": Case(DECODING, rows=64, rank=64, **NARROW),
    "decoding-dropout": Case(f"{DECODING} dropout", GELU | DROPOUT, 64, 64, **NARROW),
    "decoding-int8": Case(DECODING, rows=16, stored="int8"),
    "decoding-fp8": Case(DECODING, rows=32, rank=64, stored=FP8, widths=(4096, 14336)),
    "decoding-float32": Case(DECODING, rows=32, rank=64, dtype="float32"),
    "decoding-int8-float32": Case(DECODING, rows=16, rank=64, stored="int8", dtype="float32"),
    "decoding-ragged": Case(DECODING, GELU, 1, 1, "int8", **RAGGED),
    "decoding-checks_bounds": Case(DECODING, rows=3, stored="int8", checks_bounds=True),
    "decoding-int8-activations": Case("split_k reduce", INT8_ACTIVATIONS, 32, 64, "int8"),
    "nf4": Case("dequantize matmul dequantize matmul", stored="nf4"),
    **{
        f"decoding-{stored}": Case(PACKED, rows=rows, stored=stored, widths=(4096, 14336))
        for stored, rows in [("nf4", 16), ("int4", 1), ("mxfp4", 32)]
    },
    "decoding-fp4-float16": Case(PACKED, rows=3, stored="fp4", dtype="float16", widths=(80, 132)),
    "decoding-int4-checks_bounds": Case(PACKED, rows=3, stored="int4", checks_bounds=True),
}


ON_HOPPER = [
    "gelu-dropout",
    "int8",
    "int8-activations",
    "decoding",
    "decoding-int8",
    "decoding-nf4",
]


@for_each_target_and_case(CASES, ON_HOPPER)
def test_each_option_compiles_and_fits(target, case, kernels_planned):
    case.lower(target)
    is_hopper = target == "sm_90" and case.dtype == "bfloat16" and case.stored in (None, "nf4")
    large = "gemm_sm90" if is_hopper else "gemm"
    names = {"matmul": large, "norm": "dora_norm_squares", "dropout": "lora_dropout_matmul"}
    names["dequantize"] = "dequantize"
    expected = [names.get(x, f"gemm_{x}") for x in case.kernels.split()]
    assert [launch.call.name for launch in kernels_planned] == expected
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert not has_float_atomics(launch)
        code = machine_code(launch)
        if case.dtype != "float32" and launch.call.name != "dequantize":
            assert re.search("mma|mfma", code)
        assert_no_known_fault(launch)
        if launch.call.name == "gemm_sm90" and not case.checks_bounds:
            assert_products_overlap(launch.plan.image)


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (CASES["dora"], "squares sm90 sm90"),
        (CASES["gelu-dropout"], "dropout sm90 sm90 dropout"),
        (CASES["decoding-int8"], DECODING),
        (CASES["int8"], "dequantize sm90 dequantize sm90"),
        (CASES["decoding-nf4"], PACKED),
        (Case("", rows=64, stored="int8", widths=(18944, 3584)), "split_k reduce"),  # Backward.
        (Case("", rows=256, stored="int8"), ""),
        (CASES["int8-activations"], ""),
        (CASES["lokr"], ""),
        (CASES["dropout-float32"], "dropout"),
        (CASES["rank-24"], ""),  # Its rows are not aligned.
        (Case("", rows=640, widths=(18944, 3584)), "sm90"),  # Forward, 70 tiles are too few.
    ],
)
def test_the_default_takes_a_kernel_where_it_wins(case, kernels, calls_lowered):
    case.lower("sm_90", implementation=None)
    assert len(calls_lowered) == len(kernels.split())
    assert all(part in x.name for part, x in zip(kernels.split(), calls_lowered, strict=True))
