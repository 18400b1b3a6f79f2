import json

import pytest

import chart


def test_the_chart_shows_losses_and_takes_one_run_only(tmp_path, capsys):
    def write(name, rows, device="A"):
        run = {"environment": {"device": device}, "rows": rows}
        (tmp_path / f"{name}.json").write_text(json.dumps(run))

    peer = {"ms": 3, "name": "cuDNN"}
    write("results", [{"case": "wide", "pass": "both", "ours": {"ms": 4}, "peer": peer}])
    write("serving", [{"case": "pages", "best": "XLA", "us": {"ours": 2, "XLA": 3}}])
    ways = {"ours": 1, "fast": 2, "slow": 5}
    write("models", [{"case": "M", "way": k, "ms": x, "speed_up": x} for k, x in ways.items()])
    chart.main([f"--output={tmp_path}"])
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(x in drawn for x in ["wide, both (cuDNN)", "0.75x", "1.50x", "(fast)", "2.00x"])
    write("serving", [], "B")
    with pytest.raises(SystemExit, match="1"):
        chart.main([f"--output={tmp_path}"])
    assert "serving.json is from another device" in capsys.readouterr().err
