import collections
import gc
import importlib.metadata
import os
import pathlib
from dataclasses import replace

# Several test processes share one GPU. Tuning XLA's kernels, and compiling every candidate for its
# own matmul, would take most of their time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
# On a CPU, most of a test's time goes to compiling, which XLA's older emitters do twice as fast.
# Later releases lack them, and abort on a flag that they do not know.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Idle BLAS threads spin, and each core already has a test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_FUSED_COMPILE_WORKERS", "0")

import jax
import pytest

from catalog import with_gradients
from jax_fused._kernel import planning, primitive
from jax_fused._kernel.specialization import specialize
from jax_fused._op import lowering
from jax_fused._runtime import cache, releases
from jax_fused._runtime.settings import override_settings
from jax_fused._runtime.targets import KernelsUnavailableError, local_target
from overrides import short_time_slices
from programs import Launch, lowered_for, python

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # They take a tenth of a test's time.

KERNELS = [
    "interpret",
    pytest.param("triton", marks=pytest.mark.gpu),
    pytest.param("triton-portable", marks=pytest.mark.gpu),
]


# Folders whose tests all have a marker, and so a make target, of their own.
_MARKED_FOLDERS = {"integration": "integration", "benchmarks": "integration", "targets": "targets"}


def pytest_collectstart():
    """Only processes that run tests get here, so xdist's controller takes no GPU memory."""
    # On a CPU, most tests spend longer in LLVM than in the tiny programs that it optimises.
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # For the processes that tests start.


def pytest_itemcollected(item):
    if marker := _MARKED_FOLDERS.get(item.path.parent.name):
        item.add_marker(marker)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


def pytest_collection_finish():
    """Tracing makes millions of objects, and each full collection would visit all of JAX's."""
    gc.freeze()
    gc.set_threshold(200_000, 30, 100)


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton's bindings would report their frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if "sm_110" in item.name and releases.major_minor(releases.triton_version()) < (3, 7):
        pytest.skip("this Triton has no ptxas for sm_110")


def pytest_runtest_teardown():
    """Each cached CPU program holds memory maps, and XLA crashes at Linux's limit of 65530."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30000:
        jax.clear_caches()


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
def jax_triton():
    try:
        releases.require_jax_triton("cuda")
    except KernelsUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def in_full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def on_a_tiny_gpu(monkeypatch):
    """Heuristics see one SM, so a program takes the work that they would spread over many."""
    choose = lowering.choose

    def with_one_sm(*arguments):
        backend = choose(*arguments)
        return backend and replace(backend, target=replace(backend.target, sms=1))

    monkeypatch.setattr(lowering, "choose", with_one_sm)
    with override_settings(config_overrides=(("no kernel", "sms", 1),)):  # A key of its own in jit.
        yield


@pytest.fixture
def short_slices():
    with short_time_slices():
        yield


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def kernels_planned(monkeypatch):
    """Each launch that is lowered for the handler from now on, whatever was cached before."""
    from jax_fused._kernel.compiler import compile_specialization

    plan_launch, launches = planning.plan_launch, []

    def recording(call, target, **options):
        plan = plan_launch(call, target, **options)
        stages = compile_specialization(specialize(call)[0], target).stages
        launches.append(Launch(call, plan, stages))
        return plan

    monkeypatch.setattr(planning, "plan_launch", recording)
    monkeypatch.setattr(cache, "read_or_make", lambda _, make: make())
    jax.clear_caches()
    return launches


@pytest.fixture
def calls_lowered(monkeypatch):
    """Each call that is lowered for the handler from now on. None is compiled, so none can run."""
    calls = []
    monkeypatch.setattr(planning, "plan_launch", lambda call, *_, **__: calls.append(call))
    monkeypatch.setattr(primitive, "call_attributes", lambda _: {})
    jax.clear_caches()
    yield calls
    jax.clear_caches()


@pytest.fixture
def products(monkeypatch):
    """How many tiles each interpreted program has multiplied, by its number."""
    from jax_fused._kernel import compat

    multiply, counts = compat._dot_rounded_once, collections.Counter()

    def counting(*operands):
        counts[compat.interpreter.interpreter_builder.grid_idx] += 1
        return multiply(*operands)

    monkeypatch.setattr(compat, "_dot_rounded_once", counting)
    return counts


@pytest.fixture
def launches_for(kernels_planned):
    """Lowers a function with its gradients for a target, and returns its launches."""

    def lower(target, function, arrays):
        lowered_for(target, with_gradients(function), arrays)
        return kernels_planned

    return lower


@pytest.fixture
def stored_folder(tmp_path):
    """Programs for this host's GPU, exported by a process that sees none."""
    script = """
        import stored_programs
        stored_programs.write(*sys.argv[1:])"""
    python(script, tmp_path, local_target("cuda").architecture, JAX_PLATFORMS="cpu")
    return tmp_path
