import json

import numpy as np
import pytest

import launch_cost
import lowering
import measure
import run


def test_it_writes_json_and_markdown(tmp_path):
    run.main(["--small", "--only=lora", f"--output={tmp_path}"])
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


@pytest.mark.parametrize("wrong", [1.05, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    right = np.ones(4, np.float32)
    with pytest.raises(RuntimeError, match="ours is wrong"):
        measure.checked_error("ours", (right, right * wrong), (right, right))
