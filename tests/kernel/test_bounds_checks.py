"""`check_bounds` passes our kernels, and catches a planted mistake."""

import re

import pytest

import accuracy
import jax_fused
from jax_fused._runtime.targets import local_target
from programs import install, python

WRONG_HEAD = {
    "portable": ("_ops/attention/kernels/portable/forward.py", "head // problem.gqa_group", "head"),
    "hopper": ("_ops/attention/kernels/sm90/forward.py", "head // problem.gqa_group", "head"),
}


@pytest.mark.parametrize("head_size", [8, 128])
def test_attention_stays_in_bounds_with_documents_and_lengths(kernel, head_size):
    """Three groups of 64 leave the last Hopper tile with a group that has no rows."""
    arrays = accuracy.attention_inputs(1, 192, 192, 1, 1, head_size, "float16")
    options = {"segment_ids": accuracy.document_ids(56, 136), "query_seq_lengths": [150]}
    with jax_fused.check_bounds():
        accuracy.check_attention(kernel, arrays | {"bias": accuracy.normal(0, 192)}, **options)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("implementation", "family"),
    [
        ("interpret", "portable"),
        pytest.param("triton", "portable", marks=pytest.mark.gpu),
        pytest.param("triton", "hopper", marks=pytest.mark.gpu),
    ],
)
def test_a_planted_mistake_is_named(implementation, family, tmp_path, capfd):
    """The wrong head lies inside the array, or past a TMA descriptor: memcheck sees neither."""
    if family == "hopper" and local_target("cuda").architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    script = """
        import catalog, jax, jax_fused
        op = catalog.ATTENTION
        for is_checked in (False, True):
            try:
                with jax_fused.check_bounds(is_checked):
                    jax.device_get(op.using(sys.argv[1])(**op.inputs(sys.argv[2])))
                print("passed")
            except jax.errors.JaxRuntimeError as error:
                print("raised", error, flush=True)
        os._exit(0)  # After a failed assert, XLA cannot free the device's memory."""
    dtype = "float16" if family == "hopper" else "float32"
    package = install(tmp_path, WRONG_HEAD[family])
    output = python(script, implementation, dtype, cwd=package, CUDA_LAUNCH_BLOCKING=1)
    assert re.findall("^passed|^raised", output, re.MULTILINE) == ["passed", "raised"]
    assert "key is indexed out of bounds on axis" in output + capfd.readouterr().err


def test_it_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False, but got 'no'"):
        jax_fused.check_bounds("no")
