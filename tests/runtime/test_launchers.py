"""Registering the handler, and choosing a launcher and an assembler, or saying why none fits."""

import functools
import pathlib
import re
import shutil
from dataclasses import replace

import jax
import pytest

import binaries
import jax_fused
from catalog import LORA
from jax_fused._kernel.compiler import compile_specialization
from jax_fused._kernel.specialization import specialize
from jax_fused._runtime import assemblers, handler, releases
from jax_fused._runtime.assemblers import Assembler
from jax_fused._runtime.plan import CALL_TARGET
from jax_fused._runtime.targets import TARGETS, KernelsUnavailableError
from pretended_gpus import variables_for
from programs import LIBRARY, install, python
from stand_ins import CUDA, FFI, ROCM, built

PRELUDE = """
    import jax_fused, pretended_gpus
    from pretended_gpus import lower
    registered = pretended_gpus.pretend()
"""


def assert_prints(script, host, expected, **options):
    lines = python(PRELUDE + script, **variables_for(host), **options).splitlines()
    assert len(lines) == len(expected), lines
    for pattern, line in zip(expected, lines, strict=True):
        assert re.fullmatch(pattern, line), line


@pytest.mark.integration
@pytest.mark.parametrize("host", [CUDA, ROCM], ids=["cuda", "rocm"])
def test_a_gpu_gets_the_handler_under_its_platforms_name(host):
    script = """
    lower()
    jax_fused.register()
    print(*sum(registered, ()))"""
    name = host.platform.upper()
    assert_prints(script, host, ["runs: jax_fused", f"jax_fused_probe {name} {CALL_TARGET} {name}"])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("host", "reason"),
    [
        (replace(ROCM, warp_size=32), "warps of 64 threads, but this device has 32"),
        (replace(ROCM, architectures=("gfx1030",)), "no kernels for gfx1030. Use one of sm_80"),
        (replace(ROCM, architectures=("gfx942", "gfx90a")), r"several kinds \(gfx90a, gfx942\)"),
        (replace(CUDA, version=11080), "this driver is for CUDA 11.8. Update the driver"),
    ],
    ids=["wave-size", "unknown", "mixed", "old-driver"],
)
def test_on_a_gpu_that_cannot_serve_the_default_warns_once_and_a_request_raises(host, reason):
    script = """
    sys.modules["jax_triton"] = None
    lower(), lower(), lower("triton")
    with jax_fused.use_launcher("native"):
        lower()"""
    refusal = f"error: fused_lora_matmul cannot run its kernel: .*{reason}.*"
    warning = f"warning: jax_fused runs plain XLA, which is slower: .*{reason}.*"
    assert_prints(script, host, [warning, "runs: xla", "runs: xla", refusal, refusal])


@pytest.mark.integration
@pytest.mark.usefixtures("jax_triton")
@pytest.mark.parametrize(
    ("contents", "reason"), [(None, "was not built"), (b"\x7fELF", "cannot load /")]
)
def test_jax_triton_takes_over_from_a_library_that_is_missing_or_broken(contents, reason, tmp_path):
    library = install(tmp_path) / LIBRARY
    library.write_bytes(contents) if contents else library.unlink()
    script = """
    pretended_gpus.record_jax_triton()
    lower(), lower("triton")
    for setting in [jax_fused.use_launcher("native"), jax_fused.check_bounds()]:
        with setting:
            lower()"""
    expected = [
        f"warning: jax_fused launches through jax-triton, which is slower: .*{reason}.*",
        *["runs: triton"] * 2,
        rf"error: .*{reason}.* Install jax_fused again with a C\+\+17 compiler.*",
        "error: check_bounds needs the native launcher, but jax-triton is in use.",
    ]
    assert_prints(script, CUDA, expected, cwd=tmp_path)


@pytest.mark.integration
@pytest.mark.usefixtures("jax_triton")
def test_the_variable_chooses_the_launcher_and_a_block_overrides_it():
    script = """
    pretended_gpus.record_jax_triton()
    lower()
    with jax_fused.use_launcher(None):
        lower()
    with jax_fused.compile_for("gfx1100"):
        lower()"""
    fits = releases.triton_version().startswith("3.6.")
    expected = [
        "runs: triton" if fits else "error: .*cannot compile for AMD GPUs with Triton 3.*",
        "runs: jax_fused",
        "error: .*cannot launch on gfx1100.*",
    ]
    assert_prints(script, ROCM, expected, JAX_FUSED_LAUNCHER="jax-triton")


@pytest.mark.integration
def test_an_unknown_launcher_is_refused():
    with pytest.raises(ValueError, match="launcher='jax_triton' is not known"):
        jax_fused.use_launcher("jax_triton")
    script = """
        try:
            import jax_fused
        except ValueError as error:
            print(error)"""
    assert "Use native or jax-triton" in python(script, JAX_FUSED_LAUNCHER="triton")


def test_the_probe_finds_the_version_in_this_jaxlibs_header():
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    expected = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    versions = handler.ffi_versions("cpu")
    assert versions.built <= versions.runtime == expected


@pytest.mark.integration
def test_a_handler_built_for_a_later_xla_is_refused_and_jax_goes_on(tmp_path):
    header = tmp_path / "future.h"
    header.write_text(
        '#include "xla/ffi/api/c_api.h"\n#undef XLA_FFI_API_MINOR\n#define XLA_FFI_API_MINOR 99\n'
        'extern "C" void jax_fused_examine() {}\n'
    )
    future = built("future.so", f"-include{header}", FFI / "probe.cc", "-shared", "-fPIC")
    shutil.copy(future, install(tmp_path) / LIBRARY)
    script = """
    with jax_fused.use_launcher("native"):
        lower()
    x = pretended_gpus.jax.numpy.ones((8, 8))
    print(len(registered), jax_fused.lora_matmul(x, x, x, x, implementation="interpret").max())"""
    refusal = r"error: .*built for version 0.99 of XLA's FFI, and JAX \S+ has 0.\d on cuda. Inst.*"
    assert_prints(script, CUDA, [refusal, "1 72.0"], cwd=tmp_path)


def test_a_registration_that_xla_refuses_raises_with_the_fix():
    handler.register_target("taken", "cpu", execute="jax_fused_interpret")
    with pytest.raises(KernelsUnavailableError, match=r"XLA refused it \(.*taken.*Upgrade"):
        handler.register_target("taken", "cpu", execute="jax_fused_cuda_execute")
    assert jax.jit(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize(
    ("jax_triton", "jax_version", "triton", "complaint"),
    [
        ("0.3.1", "0.10.2", "3.6.0", None),
        ("0.4.1", "0.12.1", "3.9.0", None),
        (None, "0.11.2", "3.9.0", "not installed. Run: pip install jax-triton"),
        ("0.4.1", "0.11.2", "3.6.0", "JAX 0.11.2 and Triton 3.6.0. Run: .* jax-triton==0.3.1"),
        ("0.3.1", "0.12.1", "3.9.0", "0.3.1 does not work with JAX 0.12.1 .* jax-triton==0.4.1"),
        ("0.3.0", "0.10.2", "3.6.0", "0.3.0 does not work with .* jax-triton==0.3.1"),
        ("0.4.1", "0.12.1", "3.6.0", "No known release does"),
    ],
)
def test_releases_of_jax_triton(jax_triton, jax_version, triton, complaint, monkeypatch):
    monkeypatch.setattr(releases, "installed_version", lambda _: jax_triton)
    monkeypatch.setattr(releases, "triton_version", lambda: triton)
    monkeypatch.setattr(jax, "__version__", jax_version)
    if complaint is None:
        assert releases.require_jax_triton("cuda") is None
    else:
        with pytest.raises(KernelsUnavailableError, match=complaint):
            releases.require_jax_triton("cuda")


def test_a_later_jax_triton_gets_a_warning(monkeypatch):
    monkeypatch.setattr(releases, "installed_version", lambda _: "0.99.0")
    with pytest.warns(UserWarning, match="tested up to jax-triton 0.4, but found 0.99.0"):
        releases.require_jax_triton("cuda")


@pytest.fixture
def place_assemblers(tmp_path, monkeypatch):
    """Takes the release of the ptxas in each place. No other is to be found."""
    paths = {
        "triton": "triton/backends/nvidia/bin/ptxas",
        "pip": "site/nvidia/cuda_nvcc/bin/ptxas",
        "home": "cuda/bin/ptxas",
        "path": "bin/ptxas",
    }
    monkeypatch.setattr(assemblers, "for_driver", assemblers.for_driver.__wrapped__)
    monkeypatch.setattr(assemblers, "triton_folder", lambda: tmp_path / "triton")
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def place(**found):
        for name, release in found.items():
            path = tmp_path / paths[name]
            path.parent.mkdir(parents=True)
            path.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V1")
            path.chmod(0o755)

    return place


def chosen_assembler(own, architecture, driver):
    target = replace(TARGETS[architecture], cuda_driver=driver)
    return assemblers.choose(Assembler("own", own), target).release


@pytest.mark.parametrize(
    ("found", "driver", "expected"),
    [
        ({"triton": "12.9"}, 13, (13, 4)),
        ({"triton": "12.9", "pip": "12.8"}, 12, (12, 9)),
        ({"triton": "13.4", "pip": "12.8", "home": "12.9"}, 12, (12, 8)),
        ({"pip": "13.0", "home": "12.9"}, 12, (12, 9)),
        ({"pip": "broken", "home": "12.4", "path": "12.10"}, 12, (12, 10)),
        ({"triton": "12.9"}, None, (12, 9)),
        ({"path": "12.9"}, None, (13, 4)),  # An export must not depend on the host.
    ],
)
def test_an_assembler_too_new_for_the_driver_gives_way(found, driver, expected, place_assemblers):
    place_assemblers(**found)
    assert chosen_assembler((13, 4), "sm_80", driver) == expected


@pytest.mark.parametrize(
    ("found", "driver", "expected"),
    [
        ({"triton": "12.9"}, 13, (12, 9)),
        ({"triton": "13.1", "pip": "12.8", "home": "12.9"}, 12, (12, 9)),
        ({"triton": "13.1", "path": "12.9"}, None, (13, 1)),
    ],
)
def test_hopper_never_gets_ptxas_12_8(found, driver, expected, place_assemblers):
    place_assemblers(**found)
    assert chosen_assembler((12, 8), "sm_90", driver) == expected
    assert chosen_assembler((12, 8), "sm_89", driver) == (12, 8)


@pytest.mark.parametrize(
    ("driver", "message"),
    [(12, r"for CUDA 12, but no ptxas from 12.9 .* pip install"), (None, "needs 12.9 or later")],
)
def test_no_fitting_assembler_names_the_fix(place_assemblers, driver, message):
    place_assemblers(triton="12.8", path="13.4")
    with pytest.raises(KernelsUnavailableError, match=message):
        chosen_assembler((12, 8), "sm_90", driver)


def test_each_driver_gets_a_cubin_that_it_loads_and_the_stamp_tells_its_toolkit(launches_for):
    call = launches_for("sm_90", LORA.using("triton"), LORA.inputs("float32"))[0].call
    for_driver = functools.partial(replace, TARGETS["sm_90"])
    try:
        assemblers.for_driver(for_driver(cuda_driver=12))
    except KernelsUnavailableError as error:
        pytest.skip(str(error))
    for driver in (13, 12, 14):
        binary = compile_specialization(specialize(call)[0], for_driver(cuda_driver=driver))
        assert binary.toolchain == binaries.facts_of(binary.image).toolchain < (driver + 1,)
