"""`tune`, with the interpreter's kernels and a clock that the test sets."""

import concurrent.futures
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import accuracy
import jax_fused
from accuracy import assert_close
from catalog import with_gradients
from jax_fused._gemm import choice
from jax_fused._op import dispatch, lowering
from jax_fused._ops.scan.conv import configs
from jax_fused._runtime import releases, tuning
from jax_fused._runtime.settings import current_settings, use_tuning_file
from jax_fused._tune import timing
from meshes import AUTO, EXPLICIT, make_mesh, placed
from programs import interpreted_launches, python

ARRAYS = accuracy.conv_inputs(2, 40, 6, 4)
TARGET = dispatch._INTERPRETED_TARGET


def conv(**arrays):
    return jax_fused.causal_conv1d(**arrays, implementation="interpret")


def configs_of(compiled):
    launches = map(json.loads, interpreted_launches(compiled))
    return {x["kernel"].partition(":")[2]: x["config"] for x in launches}


def block_t(function=conv, arrays=ARRAYS):
    return configs_of(jax.jit(function).lower(**arrays).compile())[configs.FORWARD.name]["block_t"]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    before, path = current_settings().tuning_file, tmp_path / "team" / "tuning.json"
    monkeypatch.setenv("JAX_FUSED_TUNING_FILE", str(path))
    use_tuning_file(None)
    yield path
    use_tuning_file(before)


@pytest.fixture
def clock(monkeypatch, on_the_cpu):
    """Sets the time of a program, from its kernels' configs. At first, short tiles are fastest."""

    def set_to(time_of):
        def times(programs, *_, **__):
            return {name: time_of(configs_of(x)) for name, x in programs.items()}

        monkeypatch.setattr(timing, "device_milliseconds", times)

    set_to(lambda found: sum(x["block_t"] + x["num_warps"] for x in found.values()))
    return set_to


def test_the_fastest_config_is_stored_and_used_for_that_call_alone(clock, file, capsys):
    jitted = jax.jit(conv)
    before = jitted(**ARRAYS)
    (report,) = jax_fused.tune(jitted, **ARRAYS)
    assert report["changes"] == {configs.FORWARD.name: {"block_t": 8, "num_warps": 2}}
    assert (report["default_ms"], report["tuned_ms"], report["rejected"]) == (66, 10, [])
    assert "(4 of 4)" in capsys.readouterr().err
    assert report["call"] in file.read_text()
    assert [block_t(jitted), block_t(arrays=accuracy.conv_inputs(2, 41, 6, 4))] == [8, 64]
    with configs.FORWARD.override(num_warps=1):
        assert block_t() == 64
    assert_close(jitted(**ARRAYS), before)


def test_each_kernel_of_a_training_step_is_tuned_once_for_all_layers(clock):
    def model(x, **weights):
        return conv(x=conv(x=x, **weights), **weights)

    reports = jax_fused.tune(jax.jit(with_gradients(model)), accuracy.conv_inputs(1, 9, 2, 2))
    changed = [configs.FORWARD, configs.BACKWARD_WEIGHTS, configs.BACKWARD_INPUTS]
    assert sorted(x for report in reports for x in report["changes"]) == sorted(
        kernel.name for kernel in changed
    )


def test_a_gain_within_the_noise_changes_nothing(clock):
    clock(lambda found: 100 + found[configs.FORWARD.name]["block_t"] / 64)
    assert jax_fused.tune(conv, **ARRAYS)[0]["changes"] == {}


def test_a_config_that_is_wrong_or_does_not_build_is_rejected(clock, monkeypatch):
    from jax_fused._kernel import interpreter

    def wrong_in_one_entry(call, *inputs, interpret=interpreter.interpret):
        results = interpret(call, *inputs)
        results[0].flat[7] += {8: np.nan, 4: 0.1}.get(call.config.block_t, 0)
        return results

    monkeypatch.setattr(interpreter, "interpret", wrong_in_one_entry)
    candidates = [{"block_t": x} for x in (3, 4, 8, 16)]
    monkeypatch.setattr(
        configs, "FORWARD", dataclasses.replace(configs.FORWARD, candidates=candidates)
    )
    (report,) = jax_fused.tune(conv, **ARRAYS)
    assert report["changes"] == {configs.FORWARD.name: {"block_t": 16}}
    reasons = [re.search("cannot be built|other numbers for y", x)[0] for x in report["rejected"]]
    assert reasons == ["cannot be built", "other numbers for y", "other numbers for y"]


def test_attentions_residuals_do_not_reject_another_tile(clock, monkeypatch):
    from jax_fused._ops.attention import configs as attention

    kernel = dataclasses.replace(attention.FORWARD, candidates=[{"block_q": 32, "block_kv": 16}])
    monkeypatch.setattr(attention, "FORWARD", kernel)
    clock(lambda found: found[kernel.name]["block_kv"])

    def attend(arrays):
        return jax_fused.dot_product_attention(**arrays, implementation="interpret")

    arrays = accuracy.attention_inputs(1, 40, 40, 1, 1, 8, "bfloat16")
    (report,) = jax_fused.tune(jax.jit(lambda x: jax.vjp(attend, x)), arrays)
    assert "out_low" in report["call"]
    assert (list(report["changes"]), report["rejected"]) == ([kernel.name], [])


@pytest.mark.parametrize("is_guessed_slow", [False, True])
def test_it_settles_a_kernel_against_xla(clock, monkeypatch, is_guessed_slow):
    def by_default(*arguments, choose=lowering.choose):
        return dataclasses.replace(choose(*arguments), may_use_xla=True)

    monkeypatch.setattr(lowering, "choose", by_default)
    monkeypatch.setattr(choice, "_against_matmul", lambda *_: "a guess" * is_guessed_slow)
    clock(lambda found: 1 if bool(found) == is_guessed_slow else 2)
    arrays = accuracy.lora_inputs((66 + is_guessed_slow,), 8, 8, 2)

    def lora(**arrays):
        return jax_fused.lora_matmul(**arrays, implementation="interpret")

    def runs_a_kernel():
        return bool(configs_of(jax.jit(lora).lower(**arrays).compile()))

    assert runs_a_kernel() != is_guessed_slow
    (report,) = jax_fused.tune(lora, **arrays)
    assert report["changes"] == {"matmul by a kernel": {"runs": is_guessed_slow}}
    assert runs_a_kernel() == is_guessed_slow


def test_shards_are_tuned_under_explicit_axes_and_serve_under_auto_axes(clock):
    explicit, auto = (make_mesh((2, 1), x) for x in (EXPLICIT, AUTO))
    specs = dict.fromkeys(["x", "initial_state"], P("data"))
    with jax.set_mesh(explicit):
        (report,) = jax_fused.tune(jax.jit(conv), **placed(ARRAYS, explicit, specs))
    assert "x: float32[1, 40, 6]" in report["call"]
    assert block_t(arrays=placed(ARRAYS, auto, specs)) == 8
    with pytest.raises(NotImplementedError, match=r"tune cannot follow .* under Auto"):
        jax_fused.tune(jax.jit(conv), **placed(ARRAYS, auto, specs))


def test_a_function_without_a_kernel_is_refused(file):
    with pytest.raises(ValueError, match="f ran no kernel that can be tuned"):
        jax_fused.tune(lambda: jax_fused.causal_conv1d(**ARRAYS, implementation="xla"))
    assert not file.exists()


def test_another_device_or_release_does_not_use_it(clock, file):
    jax_fused.tune(conv, **ARRAYS)
    text = file.read_text()
    file.write_text(text.replace("interpreter", "NVIDIA H200"))
    use_tuning_file(tuning.TuningFile.read())
    assert block_t() == 64
    file.write_text(text.replace(f"Triton {releases.triton_version()}", "Triton 1.0"))
    use_tuning_file(tuning.TuningFile.read())
    with pytest.warns(RuntimeWarning, match="tuned with another release"):
        assert block_t() == 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_writers_keep_each_others_entries_and_the_files_mode(file, encoding):
    first = tuning.store(TARGET, {"first": {"kernel": {"block": 1}}})
    file.write_text(first.data.decode(), encoding, newline="\r\n")
    file.chmod(0o660)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: tuning.store(TARGET, {f"{i}": {"k": {"b": i}}}), range(12)))
    read = tuning.TuningFile.read()
    assert read.changes(TARGET, "first") == {"kernel": {"block": 1}}
    assert [read.changes(TARGET, f"{i}")["k"]["b"] for i in range(12)] == list(range(12))
    assert file.stat().st_mode & 0o777 == 0o660


@pytest.mark.parametrize("text", ['{"a": {', "<<<<<<< ours", "[]", '{"a": 1}'])
def test_a_damaged_file_is_named_and_left_alone(clock, file, text):
    file.parent.mkdir()
    file.write_text(text)
    with pytest.raises(ValueError, match=r"tuning.json is damaged"):
        jax_fused.tune(conv, **ARRAYS)
    use_tuning_file(tuning.TuningFile.read())
    with pytest.raises(ValueError, match=r"tuning.json is damaged"):
        block_t()
    assert file.read_text() == text


@pytest.mark.integration
def test_a_later_process_uses_the_file(clock):
    jax_fused.tune(conv, **ARRAYS)
    script = """
        import accuracy, jax, jax_fused, programs
        conv = jax.jit(lambda x: jax_fused.causal_conv1d(**x, implementation="interpret"))
        compiled = conv.lower(accuracy.conv_inputs(2, 40, 6, 4)).compile()
        print(programs.interpreted_launches(compiled))"""
    assert '"block_t": 8,' in python(script, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("way", ["interpret", pytest.param(None, marks=pytest.mark.gpu)])
def test_it_runs_with_the_real_clock(way):
    arrays = jax.tree.map(jnp.asarray, accuracy.conv_inputs(1, 2, 2, 2))
    (report,) = jax_fused.tune(jax_fused.causal_conv1d, **arrays, implementation=way)
    assert (0 < report["tuned_ms"] <= report["default_ms"], report["rejected"]) == (True, [])
