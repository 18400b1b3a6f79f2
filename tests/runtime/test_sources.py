"""A kernel's cache key follows the source that it runs, and nothing else."""

import dis
import functools
import pkgutil

import pytest
from triton.runtime.jit import JITCallable

from declared import declared_kernels
from jax_fused._runtime import sources

KERNELS = {kernel.name: kernel.source for kernel in declared_kernels()}
_CACHED = (sources.function_digest, sources._top_level, sources._modules_digest)


def digests():
    for function in _CACHED:
        function.cache_clear()
    own = {name: sources.function_digest(source) for name, source in KERNELS.items()}
    return own | {"compiler": sources.compiler_digest()}


_unedited = functools.cache(digests)


@pytest.fixture
def changed_by(monkeypatch):
    """The kernels whose keys an edit changes, and "compiler" if it changes every key."""

    def edit(module, old, new):
        before, text = _unedited(), sources._IMPORTED[f"jax_fused.{module}"].decode()
        assert old in text
        edited = text.replace(old, new).encode()
        monkeypatch.setitem(sources._IMPORTED, f"jax_fused.{module}", edited)
        return {name for name, digest in digests().items() if digest != before[name]}

    yield edit
    for function in _CACHED:
        function.cache_clear()


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        (
            "_ops.attention.kernels.portable.combine",
            "part == 0",
            "part == 1",
            {"attention_combine"},
        ),
        ("_ops.attention.kernels.portable.decode", "Signed division takes", "A comment.", set()),
        ("_ops.attention.kernels.portable.decode", "The first two indices", "A docstring", set()),
        ("_ops.scan.selective.configs", "CHUNK = 16", "CHUNK = 8", {"selective_scan_forward"}),
        ("_ops.scan.selective.configs", "_SHORTEST_SLICE = 32", "_SHORTEST_SLICE = 8", set()),
        (
            "_ops.attention.visibility",
            "first < band.rows",
            "first <= band.rows",
            {f"attention_{x}" for x in ("decode", "plan", "paged_sm90", "mla_sm90")},
        ),
        (
            "_device.sm90.flags",
            'sem="release"',
            'sem="relaxed"',
            {"gemm_sm90", "grouped_gemm_sm90"},
        ),
        ("_kernel.entry", "tl.store(row, start)", "tl.store(row, end)", {"compiler"}),
    ],
    ids=["kernel", "comment", "docstring", "constant", "heuristic", "shared", "helper", "compiler"],
)
def test_an_edit_changes_only_the_keys_of_what_runs_it(changed_by, module, old, new, expected):
    assert changed_by(module, old, new) == expected


def test_an_edit_to_addressing_changes_every_kernels_key(changed_by):
    assert changed_by("_device.addressing", "element = work * 0", "element = work") == set(KERNELS)


@pytest.mark.parametrize("name", KERNELS)
def test_a_key_covers_each_function_that_python_would_find(name):
    """By way of the compiled code's global names, and not of the syntax tree."""
    found, waiting = set(), [pkgutil.resolve_name(KERNELS[name])]
    while waiting:
        function = waiting.pop().fn
        if function not in found and function.__code__.co_filename.count("jax_fused"):
            found.add(function)
            names = (x.argval for x in dis.get_instructions(function) if x.opname == "LOAD_GLOBAL")
            used = map(function.__globals__.get, names)
            waiting += (x for x in used if isinstance(x, JITCallable))
    reached = sources.reached(*KERNELS[name].split(":"))
    assert len(found) > 3
    assert {(x.__module__, x.__name__) for x in found} <= reached


def test_a_function_outside_the_package_has_no_key():
    assert sources.function_digest("toy_kernels:toy_matmul_forward") is None
