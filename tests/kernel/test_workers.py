"""A program's kernels compile in other processes, ahead of its lowering."""

import jax
import pytest
from jax.sharding import PartitionSpec as P

from catalog import ATTENTION, CONV, SCAN, with_gradients
from jax_fused._kernel import binaries, planning, workers
from jax_fused._kernel.specialization import specialize
from jax_fused._op import lookahead
from jax_fused._runtime.releases import compiler_variables
from meshes import EXPLICIT, make_mesh, placed
from programs import lowered_for, python


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_first_miss_starts_just_the_kernels_that_the_program_needs(
    calls_lowered, monkeypatch, is_sharded
):
    def program(attention, scan, conv):
        mapped = jax.vmap(lambda x: CONV.function(**conv | {"x": x}))(conv["x"][None])
        return with_gradients(ATTENTION.function)(attention), SCAN.function(**scan), mapped

    def missing(call, *_, **__):
        binaries.on_miss.get()()
        calls_lowered.append(call)

    started, arrays = [], [op.inputs("bfloat16") for op in (ATTENTION, SCAN, CONV)]
    monkeypatch.setattr(workers, "COUNT", 1)
    monkeypatch.setattr(workers, "compile_ahead", lambda calls, _: started.append(calls))
    monkeypatch.setattr(planning, "plan_launch", missing)
    monkeypatch.setattr(lookahead, "_noted", [])
    mesh = make_mesh((2, 2), EXPLICIT) if is_sharded else None
    if is_sharded:
        arrays[0] = placed(arrays[0], mesh, dict.fromkeys(arrays[0], P("data", None, "model")))
    with jax.set_mesh(mesh):
        lowered_for("sm_90", program, *arrays)
    (ahead,) = started
    assert len(calls_lowered) == 4
    assert {specialize(x)[0] for x in ahead} == {specialize(x)[0] for x in calls_lowered}


_LOWER = """
    import jax_fused
    from catalog import CONV, CONV_STEP
    from jax_fused._kernel import compiler, workers
    from programs import lowered_for
    own, compile_now = [], compiler.compile_specialization

    def after_the_workers(specialization, target):
        own.append([worker.wait() == 0 for worker in workers._running])
        return compile_now(specialization, target)

    compiler.compile_specialization = after_the_workers
    if sys.argv[1] == "broken":
        sys.executable = "/bin/false"
    ops = CONV, CONV_STEP
    both = lambda *arrays: [op.function(**x) for op, x in zip(ops, arrays)]
    lowered_for("sm_80", both, *(op.inputs("float32") for op in ops))
    print(own)"""


@pytest.mark.targets
@pytest.mark.parametrize(
    ("count", "state", "compiled_here"),
    [(4, "sound", [[True]]), (0, "sound", [[], []]), (1, "broken", [[False], [False]])],
)
def test_what_no_worker_has_compiled_is_compiled_here(
    tmp_path, monkeypatch, count, state, compiled_here
):
    for name, _ in compiler_variables():
        monkeypatch.delenv(name)
    variables = {"TRITON_CACHE_DIR": tmp_path, "JAX_FUSED_COMPILE_WORKERS": count}
    assert python(_LOWER, state, **variables).strip() == str(compiled_here)
