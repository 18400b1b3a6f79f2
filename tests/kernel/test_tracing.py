"""`trace_programs` records every program once, in a file that Perfetto reads."""

import collections
import json
import logging

import jax
import numpy as np
import pytest

import accuracy
import jax_fused
import meshes
from accuracy import assert_same_bits
from catalog import ATTENTION, LORA, SCAN, for_each, with_gradients
from jax_fused._runtime import tracing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def slices_in(path):
    return [x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"]


def assert_tracks_do_not_overlap(slices):
    ends = collections.defaultdict(lambda: -1)
    for x in sorted(slices, key=lambda x: x["ts"]):
        assert x["ts"] >= ends[x["pid"], x["tid"]]
        ends[x["pid"], x["tid"]] = x["ts"] + x["dur"]


@for_each([ATTENTION, LORA, SCAN])
def test_every_program_is_recorded_and_the_results_are_the_same(op, kernel, path, caplog):
    function, arrays = jax.jit(with_gradients(op.using(kernel))), op.inputs("float16")
    expected = function(arrays)
    jax.clear_caches()
    with caplog.at_level(logging.DEBUG, "jax_fused"), jax_fused.trace_programs(path):
        actual = function(arrays)
    assert_same_bits(actual, expected)
    programs = collections.defaultdict(list)
    for x in slices_in(path):
        programs[x["name"]].append(x["args"]["program"])
    launches = [x for x in caplog.records if hasattr(x, "kernel")]
    assert len(launches) == op.launches(launches[0].kernel.endswith("_sm90"))
    assert {name: sorted(found) for name, found in programs.items()} == {
        x.kernel: sorted([*range(x.items)] * sum(y.kernel == x.kernel for y in launches))
        for x in launches
    }


@pytest.mark.usefixtures("on_the_cpu")
def test_shards_vmap_and_repeated_calls(path):
    layout = ATTENTION.layouts[0]
    mesh = meshes.make_mesh(layout.mesh, meshes.EXPLICIT)
    arrays = meshes.placed(ATTENTION.inputs("float32"), mesh, meshes.input_specs(ATTENTION, layout))

    @jax.jit
    @jax.vmap
    def attend(scale):
        return ATTENTION.using("interpret")(**arrays | {"key": arrays["key"] * scale})

    for _ in range(2):  # The second block finds the function compiled.
        with jax.set_mesh(mesh), jax_fused.trace_programs(path):
            _kept = attend(np.ones(3)), attend(np.ones(3))
        found = collections.Counter((x["pid"], x["args"]["launch"]) for x in slices_in(path))
        assert found == {(shard, call): 3 * 4 for shard in (1, 2, 3, 4) for call in (0, 1)}


def test_each_pass_of_a_rematerialised_loop_is_recorded(kernel, path):
    arrays = ATTENTION.inputs("float16")

    @jax.checkpoint
    def layer(query, _):
        return ATTENTION.using(kernel)(**arrays | {"query": query})[0], None

    with jax_fused.trace_programs(path), jax_fused.check_bounds():
        _kept = jax.grad(lambda x: jax.lax.scan(layer, x, length=2)[0].sum())(arrays["query"])
    launches = {x["args"]["launch"]: x["name"].split("_")[1] for x in slices_in(path)}
    assert collections.Counter(launches.values()) == {"forward": 4, "backward": 2}


@pytest.mark.gpu
@pytest.mark.usefixtures("jax_triton")
def test_jax_triton_is_traced_too(path, caplog):
    jax.clear_caches()
    with (
        caplog.at_level(logging.DEBUG, "jax_fused"),
        jax_fused.trace_programs(path),
        jax_fused.use_launcher("jax-triton"),
    ):
        LORA.using("triton")(**LORA.inputs("float16"))
    (launch,) = (x for x in caplog.records if hasattr(x, "kernel"))
    found = sorted((x["name"], x["args"]["program"]) for x in slices_in(path))
    assert found == [(launch.kernel, program) for program in range(launch.items)]
    assert all(x["dur"] > 0 for x in slices_in(path))


@pytest.mark.gpu
def test_times_and_units_are_the_devices(gpu_kernel, path):
    arrays = accuracy.attention_inputs(4, 2048, 2048, 16, 16, 128, "bfloat16")
    with jax_fused.trace_programs(path):
        jax_fused.dot_product_attention(**arrays, implementation=gpu_kernel)
    slices = slices_in(path)
    assert len({x["args"]["unit"] for x in slices}) == jax.devices()[0].core_count
    assert_tracks_do_not_overlap(slices)
    # No GPU does these 137 GFLOP in 20 µs, and every program takes some time.
    assert max(x["ts"] + x["dur"] for x in slices) > 20
    assert min(x["dur"] for x in slices) > 0


def test_programs_that_share_a_unit_get_tracks_of_their_own(path):
    """500 programs on 3 units, with a clock of 10 ns and rows to spare."""
    generator, rows = np.random.default_rng(0), np.zeros(600, tracing.ROW)
    rows["start"] = 2**60 + generator.integers(0, 1000, 600)
    rows["end"] = rows["start"] + generator.integers(0, 100, 600)
    rows["unit"], rows["programs"] = generator.integers(0, 3, 600), 500
    with jax_fused.trace_programs(path):
        tracing._receive("kernel", 10, rows.view(np.int32), 0)
    rows, slices = rows[:500], slices_in(path)
    assert_tracks_do_not_overlap(slices)
    durations = {x["args"]["program"]: x["dur"] for x in slices}
    assert durations == pytest.approx(dict(enumerate((rows["end"] - rows["start"]) / 100)))


def test_a_failure_keeps_the_earlier_trace(path):
    path.write_text("earlier")
    with pytest.raises(RuntimeError, match="already open"), jax_fused.trace_programs(path):
        jax_fused.trace_programs(path).__enter__()
    assert path.read_text() == "earlier"
    with pytest.warns(UserWarning, match="no kernel was traced"), jax_fused.trace_programs(path):
        LORA.using("xla")(**LORA.inputs("float32"))
    assert slices_in(path) == []


def test_a_launch_after_the_block_is_not_lost_silently(path):
    arrays = LORA.inputs("float32")
    with pytest.warns(UserWarning, match="is empty"), jax_fused.trace_programs(path):
        compiled = jax.jit(LORA.using("interpret")).lower(**arrays).compile()
    with pytest.warns(RuntimeWarning, match="gemm is in no trace"):
        compiled(**arrays).block_until_ready()


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(FileNotFoundError):
        jax_fused.trace_programs(tmp_path / "missing" / "trace.json").__enter__()


def test_auto_axes_and_export_are_refused(path):
    mesh = meshes.make_mesh((4, 1), meshes.AUTO)
    arrays = meshes.abstract_inputs(LORA, LORA.layouts[0], mesh)
    function = jax.jit(LORA.using("interpret"))
    with pytest.raises(NotImplementedError, match="Auto mesh"), jax_fused.trace_programs(path):
        function.lower(**arrays)
    with pytest.raises(ValueError, match="cannot be traced"), jax_fused.trace_programs(path):
        jax_fused.export(function, target="sm_90")(**LORA.inputs("float32"))
