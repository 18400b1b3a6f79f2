"""The check before a binary's first use, on a device that is declared unproven."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import accuracy
import jax_fused
from accuracy import assert_close
from catalog import (
    ATTENTION,
    CONV,
    DELTA,
    EVERY_OP,
    IN_POOLS,
    LORA,
    RAGGED,
    SCAN,
    SSD,
    for_each,
    with_gradients,
)
from jax_fused._op import dispatch, first_use, lowering
from jax_fused._op.example import Example
from jax_fused._ops.attention.configs import BACKWARD_QUERY
from jax_fused._ops.scan.conv import configs
from jax_fused._runtime import releases
from jax_fused._runtime.settings import Backend, Settings, override_settings
from jax_fused._runtime.targets import TARGETS
from meshes import AUTO, EXPLICIT, make_mesh, placed
from programs import lowered_for, python

WAYS = ["interpret", pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """The name of each op that is checked from now on. Verdicts go into an empty cache."""
    verdict, names = first_use._verdict, []
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_key", functools.partial(key_in, tmp_path, first_use._key))
    monkeypatch.setattr(
        first_use, "_verdict", lambda x, *y: names.append(x.op.definition.name) or verdict(x, *y)
    )
    releases.warn_once.cache_clear()
    jax.clear_caches()
    with override_settings(checks_first_use=True):
        yield names
    jax.clear_caches()


def key_in(folder, key, *arguments):
    return f"{folder}{key(*arguments)}"


@contextlib.contextmanager
def planted(kernel, source):
    right = kernel.source
    object.__setattr__(kernel, "source", f"wrong_kernels:{source}")
    try:
        yield
    finally:
        object.__setattr__(kernel, "source", right)


@pytest.fixture(params=WAYS)
def default(request, monkeypatch):
    """Has `implementation=None` take kernels, on a CPU too."""

    def choose(name, asked, *others):
        backend = dispatch.choose(
            name, dataclasses.replace(asked, implementation="interpret"), *others
        )
        return dataclasses.replace(backend, may_use_xla=asked.implementation is None)

    if request.param == "interpret":
        request.getfixturevalue("on_the_cpu")
        monkeypatch.setattr(lowering, "choose", choose)


def test_only_a_local_device_that_no_test_has_run_on_is_checked():
    def is_checked(name, kind="a card", **settings):
        target = dataclasses.replace(TARGETS[name], device_kind=kind)
        return Backend(target, Settings(**settings)).checks_first_use

    assert [name for name in TARGETS if not is_checked(name)] == ["sm_90"]
    assert not is_checked("gfx942", None)
    assert not is_checked("gfx942", checks_first_use=False)
    assert is_checked("sm_90", checks_first_use=True)


@pytest.mark.integration
@for_each(EVERY_OP)
@pytest.mark.parametrize("implementation", WAYS)
def test_right_kernels_pass(checked, op, implementation):
    jax.jit(with_gradients(op.using(implementation))).lower(op.inputs("bfloat16"))
    assert set(first_use._verdicts.values()) == {"passed"}


@for_each([RAGGED, *IN_POOLS])
def test_an_example_for_a_gpu_keeps_a_packed_batch_one_row(op, calls_lowered, monkeypatch):
    """Only a GPU's examples may grow."""
    examples = []

    def gate(op, backend, arrays):
        example = first_use.Example.of(op, arrays)
        examples.append(example.smallest(backend, example.binaries(backend)))
        return True

    monkeypatch.setattr(first_use, "may_run", gate)
    monkeypatch.setattr(Backend, "checks_first_use", True)
    lowered_for("sm_80", with_gradients(op.using("triton")), op.inputs("bfloat16"))
    assert examples
    for example in examples:
        jax.eval_shape(example.function(None), example.types)


@pytest.mark.parametrize("options", [{"local_window_size": 0}, {"scale": 300.0}, {"scale": 1e-9}])
def test_right_kernels_pass_where_gradients_vanish(checked, options):
    attend = functools.partial(ATTENTION.using("interpret"), **options)
    jax.jit(with_gradients(attend)).lower(accuracy.attention_inputs(1, 20, 20, 1, 1, 8, "float16"))
    assert list(first_use._verdicts.values()) == ["passed"] * 2


def test_a_wrong_kernel_gives_way_to_xla_or_raises(checked, default):
    arrays = CONV.inputs("float32")
    with planted(configs.FORWARD, "convolution_that_drops_a_token"):
        with pytest.warns(RuntimeWarning, match="gave other numbers than the reference for y"):
            actual = jax.jit(CONV.function)(**arrays)
        with pytest.raises(RuntimeError, match=r"fused_causal_conv1d \(.*drops_a_token\) gave"):
            jax.jit(CONV.using("triton"))(**arrays)
    assert_close(actual, CONV.using("xla")(**arrays), 1e-5)
    assert checked == ["fused_causal_conv1d"]


def test_a_wrong_backward_kernel_leaves_the_forward_one(checked, default):
    arrays, function = ATTENTION.inputs("float16"), jax.jit(with_gradients(ATTENTION.function))
    with (
        planted(BACKWARD_QUERY, "query_gradient_that_is_never_stored"),
        override_settings(portable_only=True),
        pytest.warns(RuntimeWarning, match="fused_attention_backward .* for d_query"),
    ):
        lowered = function.lower(arrays)
    assert len(re.findall("@jax_fused_(launch|interpret)", lowered.as_text())) == 1
    actual = lowered.compile()(arrays)
    assert_close(actual, with_gradients(ATTENTION.using("xla"))(arrays), 5e-3)


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
@pytest.mark.parametrize("default", ["interpret"], indirect=True)
def test_a_shard_is_checked_on_one_device(checked, default, axis_type):
    arrays, mesh = CONV.inputs("float32"), make_mesh((2, 2), axis_type)
    sharded = placed(arrays, mesh, dict.fromkeys(arrays, P()) | {"x": P("data")})
    with (
        planted(configs.FORWARD, "convolution_that_drops_a_token"),
        jax.set_mesh(mesh),
        pytest.warns(RuntimeWarning, match="gave other numbers"),
    ):
        actual = jax.jit(CONV.function)(**sharded)
    assert_close(actual, CONV.using("xla")(**arrays), 1e-5)


def test_other_sizes_and_later_processes_reuse_the_verdict(checked, default):
    for batch, length in [(2, 70), (3, 100), (1, 90)]:
        jax.jit(CONV.function).lower(**accuracy.conv_inputs(batch, length, 6, 4))
        first_use._verdicts.clear()
    assert len(checked) == 1 + bool(releases.compiler_variables()) * 2


def test_a_check_that_cannot_run_is_no_verdict(checked, default, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    with monkeypatch.context() as patch:
        patch.setattr(first_use, "_wrong_results", full)
        with pytest.raises(RuntimeError, match="could not be checked"):
            jax.jit(CONV.using("triton")).lower(**CONV.inputs("float32"))
    jax.jit(CONV.using("triton")).lower(**CONV.inputs("float32"))
    assert list(first_use._verdicts.values()) == ["passed"]


@pytest.mark.integration
@pytest.mark.parametrize("implementation", WAYS)
def test_of_several_processes_one_checks(tmp_path, implementation):
    script = f"""
        from catalog import CONV
        from jax_fused._op import first_use
        verdict = first_use._verdict
        first_use._verdict = lambda *x: print("checked") or verdict(*x)
        CONV.using({implementation!r})(**CONV.inputs("float32"))"""
    variables = {"TRITON_CACHE_DIR": tmp_path, "JAX_FUSED_CHECK_FIRST_USE": "1"}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        outputs = list(threads.map(lambda _: python(script, **variables), range(3)))
    assert "".join(outputs).count("checked") == (3 if releases.compiler_variables() else 1)


def like(op, **sizes):
    """An entry's inputs, with other sizes for some dimensions."""
    return {
        name: jax.ShapeDtypeStruct(list(map(sizes.get, op.dimensions[name], x.shape)), x.dtype)
        for name, x in op.inputs("bfloat16").items()
    }


@pytest.fixture
def examples(monkeypatch, calls_lowered):
    """For each op that is lowered: its small example, and the binaries that this would miss."""
    found = []

    def may_run(op, backend, arrays):
        real = Example.of(op, arrays)
        wanted = real.binaries(backend)
        small = first_use.outside_any_trace(lambda: real.smallest(backend, wanted))
        found.append((small, wanted - first_use.outside_any_trace(lambda: small.binaries(backend))))
        return True

    monkeypatch.setattr(first_use, "may_run", may_run)
    monkeypatch.setattr(Backend, "checks_first_use", True)
    return found


@for_each([ATTENTION, LORA, SCAN, SSD, CONV, DELTA])
@pytest.mark.parametrize("length", [20_000, 2**15])
def test_the_example_is_small_and_runs_the_same_binaries(examples, op, length):
    arrays = like(op, b=64, t=length, s=length)
    lowered_for("gfx942", with_gradients(op.using("triton")), arrays)
    assert len(examples) >= 2
    for small, missed in examples:
        assert not missed
        assert max(np.prod(x.shape[:2]) for x in small.types.values()) <= 2 * 8320


def test_a_poor_witness_gives_way_to_a_typical_call(examples):
    attend = functools.partial(ATTENTION.using("triton"), scale=1e-9, query_offset=-500)
    lowered_for("gfx942", attend, **like(ATTENTION, b=1, t=20, s=3))
    lowered_for("gfx942", functools.partial(LORA.using("triton"), scale=0.0), **like(LORA, t=30))
    (attention, missed), (lora, also_missed) = examples
    assert not missed | also_missed
    assert [attention.types[x].shape[:2] for x in ("query", "key")] == [(2, 276), (2, 259)]
    assert (
        min(attention.op.options.scale, attention.op.options.highest, lora.op.options.scale) > 0.1
    )
    assert lora.types["x"].shape[1] > 256


@for_each([ATTENTION, SCAN, SSD, CONV, DELTA])
def test_one_device_stands_in_for_sharded_time(examples, op):
    mesh, arrays = make_mesh((2, 2), EXPLICIT), like(op, t=600, s=600)
    specs = {k: P(*("model" if x in "ts" else None for x in op.dimensions[k])) for k in arrays}
    arrays = {k: x.update(sharding=jax.NamedSharding(mesh, specs[k])) for k, x in arrays.items()}
    with jax.set_mesh(mesh):
        lowered_for("gfx942", with_gradients(op.using("triton")), arrays)
    assert [missed for _, missed in examples] == [frozenset()] * 2


@pytest.mark.parametrize("default", ["interpret"], indirect=True)
def test_a_ring_passes(checked, default):
    mesh, arrays = (
        make_mesh((2, 2), EXPLICIT),
        accuracy.attention_inputs(1, 48, 48, 2, 1, 8, "float16"),
    )
    attend = functools.partial(jax_fused.dot_product_attention, is_causal=True)
    with jax.set_mesh(mesh):
        sharded = placed(arrays, mesh, dict.fromkeys(arrays, P(None, "model")))
        jax.jit(with_gradients(attend)).lower(sharded)
    assert list(first_use._verdicts.values()) == ["passed"] * 2
