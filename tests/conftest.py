import os

# Several test processes share one GPU, and XLA's autotuning would take most of their time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import jax
import pytest

from jax_fused._abi import cache
from jax_fused._abi.settings import override_settings
from jax_fused._abi.targets import local_target
from programs import python

jax.config.update("jax_num_cpu_devices", 8)
# On a CPU, most tests spend longer in LLVM than in the tiny programs that it optimises.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")

KERNELS = [
    "interpret",
    pytest.param("triton", marks=pytest.mark.gpu),
    pytest.param("triton-portable", marks=pytest.mark.gpu),
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


def _poisoned(name):
    with override_settings(poison_outputs=True, portable_only=name.endswith("-portable")):
        yield name.removesuffix("-portable")


@pytest.fixture(params=KERNELS)
def kernel(request):
    """Each `implementation` that runs kernels. Their outputs start as NaN."""
    yield from _poisoned(request.param)


@pytest.fixture(params=KERNELS[1:])
def gpu_kernel(request):
    yield from _poisoned(request.param)


@pytest.fixture(params=["xla", *KERNELS])
def implementation(request):
    yield from _poisoned(request.param)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def kernels_planned(monkeypatch):
    """The binary of each launch that is lowered from now on, whatever was cached before."""
    from jax_fused._triton import compiler

    compile_call, binaries = compiler.compile_call, []

    def recording(call, target):
        binaries.append(compile_call(call, target))
        return binaries[-1]

    monkeypatch.setattr(compiler, "compile_call", recording)
    monkeypatch.setattr(cache, "read_or_make", lambda _, make: make())
    jax.clear_caches()
    return binaries


@pytest.fixture
def stored_folder(tmp_path):
    """Programs for this host's GPU, exported by a process that sees none."""
    script = """
        import stored_programs
        stored_programs.write(*sys.argv[1:])"""
    python(script, tmp_path, local_target("cuda").architecture, JAX_PLATFORMS="cpu")
    return tmp_path
