"""`python -m jax_fused`, on a healthy install and on ones with a fault."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from catalog import OPS
from jax_fused._report import cases, findings
from jax_fused._report.text import as_text
from pretended_gpus import variables_for
from programs import install, python
from stand_ins import ROCM

ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
CHECKED = [op.public.__name__ for op in OPS] + ["dora_matmul"] + 5 * ["lora_matmul"]
CHECKED += [
    "linear_cross_entropy",
    "gated_delta_rule",
    *5 * ["dot_product_attention"],
    "paged_attention",
]
CHECKED += 3 * ["ragged_paged_attention"]
CHECKED += 2 * ["multi_lora_matmul"] + ["grouped_matmul"] + 2 * ["moe_mlp"]


def report_of(package, *arguments, **variables):
    """Of a copy of the package. An editable install would come before it, so `site` is left out."""
    command = [sys.executable, "-S", "-m", "jax_fused", "--json", *arguments]
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(package), *sys.path])}
    done = subprocess.run(command, cwd=package, env=variables, stdout=subprocess.PIPE, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["faults"]) == (not report["ok"])
    return report


@pytest.mark.gpu
@pytest.mark.longest
def test_on_a_gpu_each_op_is_checked_once(tmp_path):
    report = report_of(install(tmp_path))
    assert (report["faults"], report["abi"]["verdict"]) == ([], "ready")
    assert report["launcher"] == os.environ.get("JAX_FUSED_LAUNCHER", "native")
    assert report["devices"][0]["processors"] == jax.devices()[0].core_count
    assert [x["op"] for x in report["checks"]] == list(dict.fromkeys(CHECKED))
    assert all(x["kernels"] and 0 < x["error"] < x["limit"] for x in report["checks"])


@pytest.mark.integration
def test_without_a_gpu_the_interpreter_finds_the_one_wrong_kernel(tmp_path):
    mistake = (
        "_ops/attention/kernels/portable/forward.py",
        "p, p_kept, values",
        "p, 2 * p_kept, values",
    )
    report = report_of(install(tmp_path, mistake), "--all", **ON_THE_CPU)
    assert (report["versions"]["jax"], report["abi"]["verdict"]) == (jax.__version__, "ready")
    assert [x["op"] for x in report["checks"]] == CHECKED
    runs_it = ["attention_forward" in x["kernels"] for x in report["checks"]]
    assert [bool(x["fault"]) for x in report["checks"]] == runs_it
    assert sum(runs_it) == 8
    assert report["checks"][2]["kernels"] == ["selective_scan_forward", "selective_scan_backward"]
    launched = {kernel for x in report["checks"] for kernel in x["kernels"]}
    assert launched >= {
        "attention_combine",
        "multi_lora_expand",
        "multi_lora_gradient",
        "multi_lora_reduce",
        "gemm",
        "lora_dropout_matmul",
        "gemm_split_k",
        "gemm_reduce",
        "grouped_gemm",
        "grouped_weight_gradient",
        "moe_combine",
    }
    assert "ok   lora_matmul with an fp8 base in float32" in as_text(report)
    fault, *_ = report["faults"]
    assert "dot_product_attention in float32" in fault
    assert "the output by" in fault
    assert fault in as_text(report)
    assert as_text(report).endswith("FAILED")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("statement", "seconds", "fault"),
    [
        ("os.kill(os.getpid(), 9)", 300, "The process died (Killed) while asking the handler"),
        ("__import__('time').sleep(999)", 3, "Gave up after 3 s of "),
    ],
    ids=["crash", "hang"],
)
def test_a_crash_or_a_hang_is_reported(statement, seconds, fault, tmp_path):
    old = 'yield "abi", _abi(platform)'
    package = install(tmp_path, ("_report/findings.py", old, f"print('noise'), {statement}"))
    (found,) = report_of(package, f"--timeout={seconds}", **ON_THE_CPU)["faults"]
    assert found.startswith(fault)


@pytest.mark.integration
@pytest.mark.parametrize(("warp_size", "launcher"), [(64, "native"), (32, None)])
def test_what_the_owner_of_an_amd_card_sees(warp_size, launcher):
    script = """
        import json, pretended_gpus
        from jax_fused._report import cases, findings
        pretended_gpus.pretend()
        sys.modules["jax_triton"] = None
        cases.cases = lambda *_: []  # The stand-in computes nothing.
        print(json.dumps(dict(findings.findings(False))))"""
    found = json.loads(python(script, **variables_for(replace(ROCM, warp_size=warp_size))))
    expected = {"architecture": "gfx942", "driver": "7.1", "processors": 12}
    assert found["devices"].items() >= expected.items()
    assert "not been tested on AMD hardware" in found["notes"]
    assert found.get("launcher") == launcher
    assert ("warps of 64 threads" in found.get("faults", "")) == (launcher is None)


def test_all_adds_every_variant_and_dtype_to_each_op_once():
    default, every = ([(x.op, x.dtype) for x in cases.cases("triton", a)] for a in (False, True))
    assert default == [(op, "bfloat16") for op in dict.fromkeys(CHECKED)]
    assert every == [(op, x) for x in ("bfloat16", "float16", "float32") for op in CHECKED]


@pytest.mark.integration
def test_a_gpu_that_jax_does_not_see_is_a_fault(monkeypatch, tmp_path):
    monkeypatch.setattr(findings, "_DRIVER_FILES", {str(tmp_path): "the extra"})
    monkeypatch.setattr("os.environ", {})
    fault = ("faults", f"This host has {tmp_path}, but JAX finds no GPU. Install the extra.")
    assert fault in findings._without_a_gpu(hides_gpus=False)
    assert fault not in findings._without_a_gpu(hides_gpus=True)
