import json
import types

import jax
import numpy as np
import pytest

import adapter_cases
import adapters
import attention_accuracy
import attention_memory
import elementwise
import launch_cost
import lowering
import measure
import models
import run
import scan_scaling
import scan_steps
import serving
import sharded_time
import studies
import tune

STEP_STUDY = next(name for name in studies.all_studies(True) if "ssd_step" in name)


@pytest.mark.parametrize("op", ["packed", "lora", "mamba-2", "convolution"])
def test_it_writes_json_and_markdown(op, tmp_path):
    run.main(["--small", f"--only={op}", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["pass"] for row in rows] == ["forward", "both"]
    assert f"| {rows[1]['peer']['ms']:.3f} |" in (tmp_path / "results.md").read_text()


def test_the_lowering_benchmark_counts_compilations(tmp_path):
    lowering.main(["--small", "--only=lora", f"--output={tmp_path}"])
    (row,) = json.loads((tmp_path / "lowering.json").read_text())["rows"]
    assert row["compilations"] == 2
    assert f"| {row['warm_seconds']:.3f} |" in (tmp_path / "lowering.md").read_text()


@pytest.mark.gpu
@pytest.mark.usefixtures("jax_triton")
def test_the_launch_benchmark_times_both_launchers(tmp_path):
    launch_cost.main(["--small", "--only=add one", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "launch_cost.json").read_text())["rows"]
    assert [list(row["microseconds"]) for row in rows] == [["native", "jax-triton"]] * 3


def test_the_memory_benchmark_sees_the_scores_that_xla_holds(tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        attention_memory.main(["--small", "--only=causal", f"--output={tmp_path}"])
    short, long = json.loads((tmp_path / "attention_memory.json").read_text())["rows"]
    assert long["arrays_mib"] == pytest.approx(10 * short["arrays_mib"], rel=0.01)
    assert long["scratch_mib"] > 30 * short["scratch_mib"]


def test_the_accuracy_benchmark_finds_the_error_of_bfloat16(tmp_path):
    attention_accuracy.main(["--small", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "attention_accuracy.json").read_text())["rows"]
    assert [1e-3 < row["dq"]["ours"] < 0.05 for row in rows] == [True, True]


def test_the_scaling_benchmark_times_both_lengths_whole_and_packed(tmp_path):
    scan_scaling.main(["--small", "--only=wide", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "scan_scaling.json").read_text())["rows"]
    assert [row["shape"].split(", ")[1] for row in rows] == ["t 8", "t 8", "t 80", "t 80"]
    assert all(list(row["ms"]) == ["whole", "packed"] for row in rows)


def test_the_steps_benchmark_times_each_step_beside_a_copy(tmp_path):
    scan_steps.main(["--small", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "scan_steps.json").read_text())["rows"]
    assert [list(row["us"]) for row in rows] == [["step", "copy"]] * 3


@pytest.mark.parametrize("kind", adapter_cases.KINDS)
def test_the_adapters_sweep_checks_and_times_each_way(kind, tmp_path):
    adapters.main(["--small", f"--only={kind}, ", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "adapters.json").read_text())["rows"]
    assert [row["pass"] for row in rows] == ["forward", "both"]
    assert {"default", "bare", *adapter_cases.KINDS[kind].plain} <= rows[1]["us"].keys()


@pytest.mark.parametrize(
    ("only", "ways"), [("batch 1,", 3), ("ragged", 3), ("pages of 16", 3), ("adapters", 5)], ids=str
)
def test_the_serving_benchmark_checks_and_times_each_way(only, ways, tmp_path):
    serving.main(["--small", f"--only={only}", f"--output={tmp_path}"])
    (row,) = json.loads((tmp_path / "serving.json").read_text())["rows"]
    assert len(row["us"]) == ways
    assert (
        f"| {row['best']} | {row['us'][row['best']]:.1f} |" in (tmp_path / "serving.md").read_text()
    )


@pytest.mark.parametrize("model", ["llama", "mamba"])
def test_each_way_to_train_a_model_has_the_same_gradient(model, tmp_path):
    models.main(["--small", f"--only={model}", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "models.json").read_text())["rows"]
    assert len({row["peak_mib"] for row in rows}) == 3
    assert all(0 < row["error"] < 0.03 for row in rows)


@pytest.mark.parametrize("errors", [(0.03, 0.01), (np.nan, 0.01), (0.01, 0.5), (0.01, np.nan)])
def test_a_wrong_model_is_not_timed(errors):
    with pytest.raises(RuntimeError, match="Mamba is wrong"):
        models.check_errors("Mamba", dict(zip(["ours", "peer"], errors, strict=True)))


def test_the_elementwise_benchmark_times_both_passes(tmp_path):
    elementwise.main(["--small", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "elementwise.json").read_text())["rows"]
    assert [row["pass"] for row in rows] == ["forward", "backward"] * 3


def test_the_benchmark_of_sharded_time_splits_it(tmp_path):
    sharded_time.main(["--small", "--only=convolution", f"--output={tmp_path}"])
    (row,) = json.loads((tmp_path / "sharded_time.json").read_text())["rows"]
    assert row["mib"][-1] < row["mib"][0] / 4


def test_a_candidate_changes_the_program_and_nothing_after_it():
    def program(**changes):
        stored = tune.exported(STEP_STUDY, True, "sm_90", changes)
        return jax.export.deserialize(stored).mlir_module()

    first, *changed, last = [program(**x) for x in [{}, {"block_p": 4}, {"num_warps": 8}, {}]]
    assert first == last
    assert len({first, *changed}) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("study", ["ssd_scan_backward_pairs", "causal_conv1d_forward"])
def test_the_tuning_script_times_a_candidate_beside_todays_tiles(study, tmp_path):
    tune.main(["--small", f"--only={study}", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "tuning.json").read_text())["rows"]
    assert sorted(row["changes"] == "none" for row in rows) == [False, True]
    assert all(row["ms"] > 0 for row in rows)


def test_the_tuning_script_ranks_what_fits_and_refuses_what_is_wrong(monkeypatch):
    study, times = studies.all_studies(True)[STEP_STUDY], {"none": 2.0, "slow": 3.0, "fast": 1.0}
    monkeypatch.setattr(tune, "device_milliseconds", lambda calls, *_, **__: times)

    def program(factor):
        export = jax.export.export(jax.jit(lambda arrays: arrays["x"] * factor))
        stored = factor and export(study.case.make_inputs()).serialize()
        return types.SimpleNamespace(result=lambda: stored)

    programs = dict.fromkeys(times, program(1)) | {"too large": program(None)}
    assert [row["changes"] for row in tune._ranked(study, programs)] == ["fast", "none", "slow"]
    with pytest.raises(RuntimeError, match="fast is wrong"):
        list(tune._ranked(study, programs | {"fast": program(2)}))


@pytest.mark.parametrize("wrong", [1.05, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    right = np.ones(4, np.float32)
    with pytest.raises(RuntimeError, match="ours is wrong"):
        measure.checked_error("ours", (right, right * wrong), (right, right))
