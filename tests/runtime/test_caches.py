"""JAX's persistent cache, reproducible lowering, and our own cache of custom calls."""

import concurrent.futures
import json
import os
import re
import shutil
import time

import jax
import pytest

from catalog import OPS, for_each, total
from jax_fused._runtime import cache, eviction, releases, settings, sources
from programs import exported_text, install, outputs_of, python, start_python

PRELUDE = """
    import jax, json
    jax.config.update("jax_num_cpu_devices", 4)
    import cached_steps, jax_fused
    from catalog import LORA, OPS
    assert jax_fused.__file__.startswith(os.getcwd())
    cache = cached_steps.WatchedCache(sys.argv[1])
"""


@pytest.mark.integration
def test_the_persistent_cache_hits_across_processes_and_install_paths(tmp_path):
    script = """
    kinds = ["none", "explicit", "auto"]
    cases = list(zip(OPS, kinds[::-1] * len(OPS)))
    print(json.dumps({
        "hits": [cached_steps.run(op, x, cache, "interpret") for op, x in cases],
        "digests": [cached_steps.digest_for_gpu(op, x) for op, x in zip(OPS[:4], kinds[:2] * 2)],
    }))"""

    def run(folder, seed):
        variables = {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": seed}
        cwd = install(tmp_path / folder)
        return json.loads(python(PRELUDE + script, tmp_path / "cache", cwd=cwd, **variables))

    first, second = run("here", 1), run("far/away", 2)
    assert (first["hits"], second["hits"]) == ([False] * len(OPS), [True] * len(OPS))
    assert first["digests"] == second["digests"]
    assert len(set(first["digests"])) == 4


@pytest.mark.integration
def test_the_persistent_cache_misses_when_source_tiles_or_options_change(tmp_path):
    """Under Auto axes the program holds a fingerprint, and elsewhere the kernel itself."""
    script = """
    scales = map(float, sys.argv[2:])
    print(json.dumps({
        "hits": [cached_steps.run(LORA, "auto", cache, "interpret", scale=x) for x in scales],
        "digest": cached_steps.digest_for_gpu(LORA, "none"),
    }))"""

    def start(folder, scales, *edit):
        cwd = install(tmp_path / folder, *edit)
        arguments = (tmp_path / "cache", *scales)
        return start_python(PRELUDE + script, *arguments, cwd=cwd, JAX_PLATFORMS="cpu")

    (first,) = map(json.loads, outputs_of(start("first", [2])))
    later = outputs_of(
        start("options", [2, 3]),
        start("source", [2], ("_gemm/kernels/sm90_mainloop.py", "state += 1", "state += 2")),
        start(
            "tiles",
            [2],
            ("_gemm/configs.py", "64, 64, num_warps=4, stages=8", "64, 64, num_warps=4, stages=7"),
        ),
    )
    options, source, tiles = map(json.loads, later)
    assert (options["hits"], source["hits"], tiles["hits"]) == ([True, False], [False], [False])
    assert options["digest"] == first["digest"]
    assert len({first["digest"], source["digest"], tiles["digest"]}) == 3


@pytest.mark.integration
def test_auto_axes_warn_when_the_persistent_cache_cannot_hit(tmp_path):
    script = """
        import jax, warnings
        jax.config.update("jax_num_cpu_devices", 4)
        import cached_steps, catalog
        warnings.showwarning = lambda message, *_: print(message)
        for mesh_kind, op in zip(["explicit", "auto", "auto"], catalog.OPS):
            print(mesh_kind)
            arrays = cached_steps.inputs_on(op, mesh_kind, "float32")
            jax.jit(op.using("interpret")).lower(**arrays)"""
    output = python(script, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=tmp_path)
    assert re.fullmatch("explicit\nauto\nUnder Auto .*ptr_from_cache_key.*\nauto\n", output)


@pytest.mark.gpu
def test_a_cached_gpu_program_runs_in_a_fresh_process(tmp_path):
    script = """
    print(json.dumps([cached_steps.run(op, "none", cache, "triton") for op in OPS]))"""
    first, second = (
        json.loads(python(PRELUDE + script, tmp_path / "cache", cwd=install(tmp_path / folder)))
        for folder in "ab"
    )
    assert (first, second) == ([False] * len(OPS), [True] * len(OPS))


@pytest.mark.integration
def test_a_call_is_the_same_from_any_path_and_a_warm_cache_needs_no_triton(tmp_path):
    script = """
        import cached_steps, catalog, jax_fused
        assert jax_fused.__file__.startswith(os.getcwd())
        print(cached_steps.digest_for_gpu(catalog.LORA, "none"), "triton" in sys.modules)"""

    def start(folder, cache):
        variables = {"TRITON_CACHE_DIR": tmp_path / cache, "JAX_PLATFORMS": "cpu"}
        return start_python(script, cwd=install(tmp_path / folder), **variables)

    outputs = outputs_of(start("a", "cache"), start("b", "other")) + outputs_of(start("c", "cache"))
    digests, imported = zip(*map(str.split, outputs), strict=True)
    assert len(set(digests)) == 1
    assert imported == ("True", "True", str(bool(releases.compiler_variables())))


@for_each(OPS)
def test_a_deep_model_lowers_each_kernel_once(op, calls_lowered):
    first = next(name for name in op.dimensions if name != "state")

    def model(layers, x):
        for weights in layers:
            x = jax.tree.leaves(op.using("triton")(**weights | {first: x}))[0][..., : x.shape[-1]]
        return total(x)

    arrays = op.inputs("bfloat16")
    exported_text(jax.value_and_grad(model, (0, 1)), [arrays] * 4, arrays[first])
    assert len(calls_lowered) == op.launches(on_hopper=True) - op.merged_launches


class Maker:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return bytes(range(256))


@pytest.fixture
def make(tmp_path, monkeypatch):
    for name, _ in releases.compiler_variables():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return Maker()


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:50] + b"!" + x[51:]]
)
def test_a_damaged_entry_is_made_again(make, tmp_path, damage):
    expected = cache.read_or_make("key", make)
    (entry,) = tmp_path.glob("cache/jax_fused/*/*")
    assert (cache.read_or_make("key", make), make.count) == (expected, 1)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.read_or_make("key", make) for _ in range(2)] == [expected] * 2
    assert make.count == 2


@pytest.mark.parametrize(
    "hinder",
    [
        lambda patch, folder: (folder / "cache").write_text("not a folder"),
        lambda patch, folder: patch.setenv("TRITON_ALWAYS_COMPILE", "1"),
        lambda patch, folder: patch.setitem(sources._IMPORTED, "jax_fused.removed_since", b""),
    ],
    ids=["unwritable", "compiler-variable", "source-replaced"],
)
@pytest.mark.filterwarnings("ignore:jax_fused cannot write")
def test_nothing_is_stored_when(make, monkeypatch, tmp_path, hinder):
    hinder(monkeypatch, tmp_path)
    assert cache.read_or_make("key", make) == cache.read_or_make("key", make)
    assert make.count == 2


def test_of_several_that_want_an_entry_one_makes_it(make):
    def slowly():
        cache.make_unless_taken("key", make)  # It neither waits nor makes.
        time.sleep(0.2)
        return make()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        found = set(threads.map(lambda _: cache.read_or_make("key", slowly), range(4)))
    assert (len(found), make.count) == (1, 1)


def test_a_stopped_process_does_not_hold_the_others_up(make, monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE", 0.05)
    cache.read_or_make("key", lambda: cache.read_or_make("key", make))
    assert (cache.lacks("key"), make.count) == (False, 1)


def test_the_entries_that_were_used_longest_ago_are_deleted(make, tmp_path, monkeypatch):
    def age_all():
        for path in tmp_path.rglob("*"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)

    files = [tmp_path / "cache" / x for x in ("another/library/x", "jax_fused/triton/hash/x")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(300))
    for key in "abca":
        age_all()
        cache.read_or_make(key, make)
    monkeypatch.setattr(eviction, "LIMIT", 700)  # Two entries.
    eviction.trim(cache.own_folder())
    assert [file.parent.exists() for file in files] == [True, False]
    assert [cache.read_or_make(key, make) and make.count for key in "acb"] == [3, 3, 4]


_LOWER = """
    import cached_steps, catalog, warnings
    warnings.simplefilter("always", RuntimeWarning)
    warnings.showwarning = lambda message, *_: print(message)
    print(cached_steps.digest_for_gpu(catalog.CONV, "none"))"""


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    """A folder, and the digest of the program whose kernels it holds."""
    folder = tmp_path_factory.mktemp("cache")
    return folder, python(_LOWER, TRITON_CACHE_DIR=folder, JAX_PLATFORMS="cpu").strip()


@pytest.mark.integration
def test_a_truncated_cubin_in_tritons_cache_is_compiled_again(filled_cache):
    folder, digest = filled_cache
    shutil.rmtree(folder / "jax_fused" / sources.compiler_digest(), ignore_errors=True)
    cubins = {path: path.read_bytes() for path in folder.rglob("*.cubin")}
    assert cubins
    for path, whole in cubins.items():
        path.write_bytes(whole[: len(whole) // 2])
    assert python(_LOWER, TRITON_CACHE_DIR=folder, JAX_PLATFORMS="cpu").strip() == digest
    assert {path: path.read_bytes() for path in cubins} == cubins


@pytest.mark.integration
@pytest.mark.parametrize("is_full", [False, True], ids=["cannot be made", "full"])
def test_a_cache_that_cannot_be_written_costs_one_warning(filled_cache, tmp_path, is_full):
    fill = """
    def refuse(event, arguments, full=os.environ["TRITON_CACHE_DIR"]):
        if event == "open" and str(arguments[0]).startswith(full):
            if arguments[2] & os.O_CREAT:
                raise OSError(28, "No space left on device")
    sys.addaudithook(refuse)"""
    folder = tmp_path / "cache"
    if not is_full:
        folder.write_text("not a folder")
    output = python(fill * is_full + _LOWER, TRITON_CACHE_DIR=folder, JAX_PLATFORMS="cpu")
    warning, digest = output.splitlines()
    assert warning.startswith(f"jax_fused cannot write to the kernel cache in {folder}")
    assert digest == filled_cache[1]


@pytest.mark.integration
def test_compiling_trims_all_that_we_have_cached(filled_cache, tmp_path):
    folder = shutil.copytree(filled_cache[0], tmp_path / "cache")
    before = {path for path in folder.rglob("*") if path.is_file()}
    assert {path.suffix for path in before} >= {".cubin", ".ptx"}
    script = _LOWER.replace("CONV", "CONV_STEP")
    python(script, TRITON_CACHE_DIR=folder, JAX_PLATFORMS="cpu", JAX_FUSED_CACHE_MIB=0)
    assert [path for path in before if path.exists()] == []


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("JAX_FUSED_CACHE_MIB", "2G")
    with pytest.raises(ValueError, match="JAX_FUSED_CACHE_MIB='2G' must be a whole number"):
        settings.whole_number("JAX_FUSED_CACHE_MIB", 1)
