"""An op can give every GEMM kernel an epilogue of its own."""

import dataclasses

import jax
import numpy as np
import pytest

from accuracy import assert_close, lora_inputs, normal
from jax_fused._gemm.epilogues import Epilogue
from jax_fused._gemm.launch import gemm
from jax_fused._gemm.options import Options
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import DeviceFunction
from jax_fused._kernel.entry import entry_for
from jax_fused._kernel.specialization import specialize
from jax_fused._op.apply import apply
from jax_fused._op.dispatch import make_request
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Operand, Result, Rule
from miscompiles import assert_no_known_fault
from programs import lowered_for

FACTORS = {"x": "mk", "w": "kn", "a": "kr", "b": "rn", "of_rows": "m", "of_columns": "n"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capped(Epilogue):
    ceiling: float


CAPPED = Capped(
    load=DeviceFunction("toy_kernels:load_outer"),
    apply=DeviceFunction("toy_kernels:apply_outer"),
    ceiling=1.5,
)


def _launch(backend, options, wanted, *, of_rows, of_columns, **arrays):
    own = {"of_rows": of_rows, "of_columns": of_columns}
    return gemm(backend, options, wanted, arrays, CAPPED, own)


def capped_matmul(implementation, arrays):
    operands = tuple(map(Operand, FACTORS, FACTORS.values()))
    rule = Rule(operands, (Result("y", "mn", arrays["x"].dtype),), "")
    options, request = (
        Options(1.0, jax.lax.Precision.DEFAULT),
        make_request("", implementation, None),
    )
    return apply(Op(Definition("capped_matmul", None, _launch), rule, options, request), arrays)[
        "y"
    ]


def inputs(rows):
    arrays = lora_inputs((rows,), 72, 136, 8, "float16")
    return arrays | {"of_rows": normal(7, rows), "of_columns": arrays.pop("bias").astype("float32")}


@pytest.mark.oldest_triton
@pytest.mark.parametrize("rows", [5, 150], ids=["split-k", "tiled"])
def test_it_is_applied_to_each_tile(kernel, rows):
    x, w, a, b, of_rows, of_columns = (np.float64(inputs(rows)[name]) for name in FACTORS)
    expected = np.minimum((x @ w + x @ a @ b) * of_rows[:, None] + of_columns, 1.5)
    assert_close(capped_matmul(kernel, inputs(rows)), expected, 2e-3)


@pytest.mark.targets
@pytest.mark.oldest_triton
@pytest.mark.parametrize(
    ("target", "rows", "kernels"),
    [
        ("sm_90", 150, ["gemm_sm90"]),
        ("sm_90", 5, ["gemm_split_k", "gemm_reduce"]),
        ("gfx942", 150, ["gemm"]),
    ],
)
def test_it_compiles_into_each_kernel(target, rows, kernels, kernels_planned):
    lowered_for(target, lambda arrays: capped_matmul("triton", arrays), inputs(rows))
    assert [launch.call.name for launch in kernels_planned] == kernels
    assert "arith.minnumf" in kernels_planned[-1].stages["ttgir"]
    assert_no_known_fault(kernels_planned[-1])


def test_tritons_cache_key_has_the_functions_bodies(calls_lowered):
    lowered_for("sm_80", lambda arrays: capped_matmul("triton", arrays), inputs(150))
    constants = entry_for(specialize(calls_lowered[0])[0], "cuda").constants
    keys = [compat.kernel_named(x.device_function).cache_key for x in (CAPPED.load, CAPPED.apply)]
    assert all(key in repr(constants) for key in keys)
