"""Choosing an implementation, and compiling for GPUs that this host lacks."""

import functools
import logging
import re

import jax
import pytest
from jax.extend.mlir import ir

import jax_fused
from accuracy import attention_inputs
from catalog import CONV, DELTA, LORA, LORA_INT8, SCAN, SSD, for_each, for_each_op, with_gradients
from jax_fused._runtime.interpreter import INTERPRETER_TARGET
from programs import interpreted_launches, lowered_for, python


@pytest.mark.targets
@for_each([LORA, LORA_INT8, SCAN, SSD, CONV, DELTA])
def test_offsets_are_64_bit(op, launches_for):
    def with_long_time(name, x):
        sizes = zip(op.dimensions[name], x.shape, strict=True)
        return jax.ShapeDtypeStruct([2**26 if own == "t" else n for own, n in sizes], x.dtype)

    arrays = {name: with_long_time(name, x) for name, x in op.inputs("float32").items()}
    for launch in launches_for("sm_80", op.using("triton"), arrays):
        offsets = re.findall(r"tt\.addptr .*(i32|i64)", launch.stages["ttir"])
        assert set(offsets) == {"i64"}


@pytest.mark.each_value
@pytest.mark.targets
@pytest.mark.parametrize(("precision", "uses_tf32"), [("default", True), ("highest", False)])
@pytest.mark.parametrize("op", [LORA, SSD], ids=lambda op: op.name)
def test_precision_reaches_both_passes(op, precision, uses_tf32, launches_for):
    function = functools.partial(op.using("triton"), precision=precision)
    launches = launches_for("sm_80", function, op.inputs("float32"))
    multiplying = [x for x in launches if x.call.name != "scan_running_sums"]
    assert {".tf32" in x.stages["ptx"] for x in multiplying} == {uses_tf32}


@pytest.mark.usefixtures("calls_lowered")
def test_the_zeros_that_dq_is_summed_into_are_no_constant():
    """XLA would make a constant once for all layers, and copy it into each."""

    def is_constant(value):
        return isinstance(value.owner, ir.OpView) and all(map(is_constant, value.owner.operands))

    arrays = attention_inputs(1, 128, 128, 2, 2, 64, "bfloat16")
    module = lowered_for("sm_90", with_gradients(jax_fused.dot_product_attention), arrays)
    functions = module.compiler_ir().body.operations
    steps = [x for function in functions for x in function.body.blocks[0].operations]
    _, backward = (x for x in steps if x.operation.name == "stablehlo.custom_call")
    zeros = backward.operands[-1]
    assert str(zeros.type) == "tensor<1x128x2x64xf32>"
    assert not is_constant(zeros)


@for_each_op
def test_a_kernel_that_was_asked_for_never_falls_back(op):
    traced = jax.jit(op.using("triton")).trace(**op.inputs("float32"))
    with pytest.raises(RuntimeError, match="lowered for cpu, not for a GPU"):
        traced.lower(lowering_platforms=("cpu",))


def test_the_choice_is_logged(caplog):
    function, arrays = jax.jit(SCAN.function), SCAN.inputs("bfloat16")
    jax.clear_caches()
    with caplog.at_level(logging.DEBUG, "jax_fused"):
        function.trace(**arrays).lower(lowering_platforms=("cpu",))
        jax_fused.export(function, target="sm_90")(**arrays)
    assert caplog.messages == [
        "fused_selective_scan: xla (not lowering for a GPU)",
        "fused_selective_scan: triton (compiled for sm_90)",
        "selective_scan_forward: 4 work items (native)",
    ]


def test_each_target_gets_its_own_binary():
    function, arrays = jax.jit(LORA.using("triton")), LORA.inputs("float32")
    for target in ["sm_80", "sm_86", "sm_80"]:
        text = jax_fused.export(function, target=target)(**arrays).mlir_module()
        assert re.findall(r'plan = "jaxfused.*?(sm_\d\d)', text) == [target]


def test_a_target_of_another_platform_is_refused():
    with jax_fused.compile_for("gfx942"), pytest.raises(ValueError, match="names a rocm GPU"):
        jax.jit(LORA.function).trace(**LORA.inputs("float32")).lower(lowering_platforms=("cuda",))


@pytest.mark.integration
def test_importing_starts_no_backend_and_no_triton():
    script = """
        import sys, jax, jax_fused
        jax.config.update("jax_num_cpu_devices", 2)  # It raises once a backend is up.
        print("triton" in sys.modules)"""
    assert python(script) == "False\n"


@pytest.mark.integration
@pytest.mark.parametrize("state", ["missing", "broken"])
def test_without_triton_the_default_warns_once_and_a_request_raises(state, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '3.6.0'; raise ImportError('no libtriton')")
    script = """
        if sys.argv[1] == "missing":
            sys.modules["triton"] = None
        import jax, jax_fused, numpy, warnings
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: print(message)
        for size, implementation in [(512, None), (1024, None), (512, "triton")]:
            f = jax.jit(lambda x: jax_fused.lora_matmul(x, x, x, x, implementation=implementation))
            try:
                jax_fused.export(f, target="sm_90")(numpy.ones((size, size), "float16"))
            except RuntimeError as error:
                print(error)"""
    warning, error = python(script, state, cwd=tmp_path).splitlines()
    assert {"missing": "not installed", "broken": "no libtriton"}[state] in error
    assert re.fullmatch("jax_fused runs plain XLA.*pip install 'triton.*", warning)
    assert re.fullmatch("fused_lora_matmul cannot run its kernel.*pip install 'triton.*", error)


@pytest.mark.integration
def test_python_may_exit_while_the_interpreter_runs():
    script = """
        import catalog, jax
        op = catalog.ATTENTION
        jax.jit(catalog.with_gradients(op.using("interpret")))(op.inputs("float32"))
        print("dispatched")"""
    assert python(script, JAX_PLATFORMS="cpu") == "dispatched\n"


@pytest.mark.usefixtures("on_the_cpu")
def test_the_interpreter_refuses_buffers_that_it_was_not_planned_for():
    arrays = LORA.inputs("float32")
    compiled = jax.jit(LORA.using("interpret")).lower(**arrays).compile()
    (description,) = interpreted_launches(compiled)
    launch = jax.ffi.ffi_call(INTERPRETER_TARGET, jax.ShapeDtypeStruct((12, 32), "float32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="gemm was planned for buffers of"):
        launch(*arrays.values(), call=description).block_until_ready()
