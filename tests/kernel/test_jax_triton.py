"""The second launcher gets the same plan as our handler, and computes the same bits."""

import functools

import jax
import numpy as np
import pytest

import accuracy
import jax_fused
from accuracy import assert_close
from catalog import (
    ATTENTION,
    CONV,
    CONV_STEP,
    EXPERTS,
    IN_POOLS,
    LORA,
    LOSS,
    MLA_IN_FP8,
    MODS,
    OPS,
    PAGED,
    SCAN,
    SERVING,
    SSD,
    for_each,
    with_gradients,
)
from jax_fused._kernel.compiler import compile_specialization
from jax_fused._kernel.specialization import specialize
from jax_fused._runtime.plan import Pointer, Scalar
from jax_fused._runtime.releases import jax_triton_takes_gluon
from jax_fused._runtime.settings import override_settings
from jax_fused._runtime.targets import TARGETS
from pretended_gpus import record_jax_triton
from programs import LIBRARY, install, lowered_for, python
from transformed import stacked

pytestmark = pytest.mark.usefixtures("jax_triton")

MANY_TILES = {
    ATTENTION: functools.partial(accuracy.attention_inputs, 3, 1100, 1100, 8, 2, 128),
    LORA: functools.partial(accuracy.lora_inputs, (4100,), 520, 2056, 16),
    SCAN: functools.partial(accuracy.scan_inputs, 4, 300, 520, 16, None),
    SSD: functools.partial(accuracy.ssd_inputs, 4, 300, 6, 64, 128, None),
    CONV: functools.partial(accuracy.conv_inputs, 4, 300, 520, 4),
}


def two_of(op, dtype):
    return stacked(op.inputs(dtype), list(op.dimensions), copies=2)


def same_kernels():
    return override_settings(portable_only=not jax_triton_takes_gluon())


def as_jaxlib_takes_it(parameter):
    if isinstance(parameter, Pointer | Scalar):
        return getattr(parameter, "bits", "pointer")
    return {"shape": list(parameter.sizes[::-1]), "swizzle": parameter.swizzle}


@pytest.mark.targets
@for_each([ATTENTION, LORA, CONV_STEP, PAGED, MLA_IN_FP8])
def test_jaxlib_is_handed_our_plan(op, kernels_planned, monkeypatch):
    theirs = record_jax_triton(functools.partial(monkeypatch.setattr, raising=False))
    for launcher in ("native", "jax-triton"):
        with same_kernels(), jax_fused.use_launcher(launcher):
            lowered_for("sm_90", jax.vmap(op.using("triton")), **two_of(op, "bfloat16"))
    assert len(theirs) == op.forward_launches
    (call, plan, _), launch = kernels_planned[-1], theirs[-1]
    assert (launch.name, launch.warps * 32) == (plan.kernel_name, plan.threads)
    assert launch.grid == [plan.programs, 1, 1]
    parameters = [
        {"shape": list(x["shape"]), "swizzle": x["swizzle"]} if isinstance(x, dict) else x
        for x in launch.parameters
    ]
    # It gets no run-time numbers, and jaxlib adds the two scratch pointers by itself.
    of_arrays = plan.parameters[: -2 - len(specialize(call)[1])]
    assert sorted(parameters, key=repr) == sorted(map(as_jaxlib_takes_it, of_arrays), key=repr)


def test_it_compiles_a_hopper_kernel_as_we_would(kernels_planned, monkeypatch):
    """Left to itself, it would add conversions for the ids that overflow shared memory."""
    if not jax_triton_takes_gluon():
        pytest.skip("this jax-triton runs the portable kernels only")
    theirs = record_jax_triton(functools.partial(monkeypatch.setattr, raising=False))
    attend = functools.partial(ATTENTION.using("triton"), segment_ids=accuracy.document_ids(9, 247))
    for launcher in ("native", "jax-triton"):
        with jax_fused.use_launcher(launcher):
            arrays = accuracy.attention_inputs(1, 256, 256, 1, 1, 128, "float16")
            lowered_for("sm_90", with_gradients(attend), arrays)
    assert len(theirs) == 2
    for ours, launch in zip(kernels_planned, theirs, strict=True):
        fixed = specialize(ours.call, for_jax_triton=True)[0]
        ptx = compile_specialization(fixed, TARGETS["sm_90"]).stages["ptx"]
        assert launch.code.partition(".target")[2] == ptx.partition(".target")[2] != ""


@pytest.mark.targets
def test_outputs_get_their_first_contents(monkeypatch):
    """The pool must stay but for its live slots, and y's padding is never written."""
    record_jax_triton(functools.partial(monkeypatch.setattr, raising=False))
    from jax_triton import triton_lib

    calls, call = [], triton_lib.triton_call
    monkeypatch.setattr(triton_lib, "triton_call", lambda *x, **y: calls.append(y) or call(*x, **y))
    op = next(op for op in IN_POOLS if op.name == SCAN.name)
    with jax_fused.use_launcher("jax-triton"):
        lowered_for("sm_90", op.using("triton"), **op.inputs("bfloat16"))
    (options,) = calls
    started = [*options["input_output_aliases"].values(), *options.get("zeroed_outputs", ())]
    assert sorted(started) == [0, 1]


def test_export_is_refused():
    with jax_fused.use_launcher("jax-triton"), pytest.raises(ValueError, match="native handler"):
        jax_fused.export(jax.jit(LORA.function), target="sm_90")(**LORA.inputs("float32"))


@pytest.mark.gpu
@pytest.mark.each_value
@for_each([*OPS, *IN_POOLS, *SERVING, *EXPERTS, LOSS, MODS])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("poisons", [False, True], ids=["plain", "poisoned"])
def test_both_launchers_agree_to_a_rounding(op, dtype, poisons):
    """With constant sizes, the compiler may fuse other products and sums."""
    arrays, results = jax.device_put(MANY_TILES.get(op, op.inputs)(dtype)), {}
    launches = set()
    options = {"deterministic_backward": True} if op.name == "attention" else {}
    run = functools.partial(op.using("triton"), **options)

    def function(arrays):
        return with_gradients(run)(arrays), run(**arrays) if op.name == PAGED.name else ()

    # Ours runs second, so that it cannot leave right answers in memory that XLA uses again.
    for launcher, target in [("jax-triton", "triton_kernel_call"), ("native", "jax_fused_launch")]:
        with same_kernels(), override_settings(launcher=launcher, poison_outputs=poisons):
            compiled = jax.jit(function).lower(arrays).compile()
        launches.add(compiled.as_text().count(f'target="{target}'))
        results[launcher] = compiled(arrays)
    assert min(launches) == max(launches) >= op.launches(on_hopper=False) - op.merged_launches
    assert_close(results["jax-triton"], results["native"], 2**-7 if dtype == "bfloat16" else 1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.gpu
@for_each([ATTENTION, LORA, CONV_STEP])
def test_vmap_and_shard_map(op):
    arrays, mesh = two_of(op, "float16"), jax.make_mesh((1,), ("data",))
    function = jax.vmap(with_gradients(op.using("triton")))
    specs = dict.fromkeys(["in_specs", "out_specs"], jax.P())
    with jax_fused.use_launcher("jax-triton"):
        actual = jax.jit(jax.shard_map(function, mesh=mesh, **specs))(arrays)
    assert_close(actual, jax.jit(jax.vmap(with_gradients(op.oracle)))(arrays), 1e-2)


@pytest.mark.gpu
def test_zeroed_outputs_and_arrays_that_are_not_floats():
    mask, ids = accuracy.normal(0, (1100,)) > -1, accuracy.document_ids(500, 600).repeat(3, 0)
    dropout = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
    arrays = MANY_TILES[ATTENTION]("float16")
    attend = jax_fused.dot_product_attention
    for run in (
        with_gradients(functools.partial(attend, segment_ids=ids)),
        lambda arrays: attend(**arrays, mask=mask, **dropout),
    ):
        with jax_fused.use_launcher("jax-triton"):
            actual = jax.jit(run)(arrays)
        assert_close(actual, jax.jit(run)(arrays), 1e-2)


@pytest.mark.gpu
def test_an_install_without_the_library_runs_kernels(tmp_path):
    (install(tmp_path) / LIBRARY).unlink()
    script = """
        import accuracy, catalog, pytest
        with pytest.warns(RuntimeWarning, match="through jax-triton.*was not built"):
            for op in (catalog.LORA, catalog.CONV):
                accuracy.assert_accurate(op.using("triton"), op.oracle, op.inputs("bfloat16"))
        print("accurate")"""
    assert python(script, cwd=tmp_path) == "accurate\n"
