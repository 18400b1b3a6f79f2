"""What a user's kernel receives, and what comes back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl
from jax.sharding import PartitionSpec as P

import user_kernels as kernels
from accuracy import assert_close, assert_same_bits, normal
from jax_fused.extend import triton_call
from meshes import AUTO, EXPLICIT, make_mesh, placed
from programs import launch_count, lowered_for_cpu
from user_kernels import call_axpy

pytestmark = pytest.mark.oldest_triton

X, Y = normal(0, 37), normal(1, 37)


def typed(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
def test_it_runs_with_and_without_jit(way, dtype):
    x, y = (np.round(9 * v).astype(dtype) for v in (X, Y))
    run = functools.partial(call_axpy, a=2, implementation=way)
    assert_same_bits([run(x, y), jax.jit(run)(x, y)], [(2 * x + y).astype(dtype)] * 2)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(x, "int64") for x in (1, -3, 32, 2**31, -(2**40))],
        (2**63 + 1, "uint64"),
        (True, "bool"),
        (np.int8(-5), "int64"),
        (np.float32(0.1), "float64"),
        (np.float16(0.1), "float64"),
        (1e-60, "float64"),
        (0.5, "float64"),
    ],
)
def test_a_scalar_arrives_whole(way, value, dtype):
    with jax.enable_x64():
        call = {"kernel": kernels.store_scalar, "out_shape": typed((), dtype), "grid": ()}
        assert triton_call(value, **call, implementation=way).item() == value


def test_equal_scalars_of_other_bits_are_other_calls(way):
    call = {"kernel": kernels.store_scalar, "out_shape": typed(()), "grid": 1}
    signs = [np.signbit(triton_call(x, **call, implementation=way)) for x in (0.0, -0.0)]
    assert signs == [False, True]


def test_an_annotation_gives_a_scalars_type(way):
    @triton.jit
    def kernel(n: tl.int64, out):
        tl.store(out, (n << 32) >> 33)

    out = triton_call(6, kernel=kernel, out_shape=typed((), "int32"), grid=1, implementation=way)
    assert out == 3
    with pytest.raises(ValueError, match=r"n=0.5 does not fit in int64"):
        triton_call(0.5, kernel=kernel, out_shape=out, grid=1)


@pytest.mark.parametrize("last", [None, Y[8:16]], ids=["none", "array"])
def test_tuples_functions_and_dtypes_are_arguments(way, last):
    x, y = X[:8], Y[:8]
    out = triton_call(
        others=(y, 3, last),
        pair=kernels.Scaled(x, 0.5),
        kernel=kernels.combine,
        out_type={"sum": x},
        grid=1,
        activation=kernels.squared,
        dtype=tl.float16,
        implementation=way,
    )
    expected = (x / 2 + 3 * y + (0 if last is None else last)) ** 2
    assert_close(out, {"sum": expected}, 1e-3)
    assert_same_bits(out["sum"], out["sum"].astype("float16").astype("float32"))


def test_an_early_return_a_loop_and_a_tensors_methods(way):
    @triton.jit
    def kernel(x, out):
        row = tl.program_id(0)
        if row >= 8:
            return
        total = tl.load(x + tl.arange(0, 8)).max()
        for i in range(row):
            total += tl.load(x + i)
        tl.store(out + row, total)

    x = X[:8]
    out = triton_call(x, kernel=kernel, out_shape=x, grid=20, implementation=way)
    assert_close(out, x.max() + x.cumsum() - x)


def expected_coordinates(first, grid):
    ids = np.moveaxis(np.indices(grid), 0, -1)
    return np.int32(np.concatenate([np.full((*grid, 1), first), ids, ids * 0 + grid], -1))


def coordinates(first, grid, **options):
    out = typed((*grid, 7), "int32")
    return triton_call(first, kernel=kernels.coordinates, out_shape=out, grid=grid, **options)


@pytest.mark.parametrize("most_along_z", [65535, 5])
def test_a_grid_of_three_axes_looks_the_same_under_vmap(way, most_along_z, monkeypatch):
    monkeypatch.setattr("jax_fused._extend.entry.MOST_ALONG_YZ", most_along_z)
    jax.clear_caches()
    run = functools.partial(coordinates, grid=(2, 3, 2), implementation=way)
    expected = np.stack([expected_coordinates(x, (2, 3, 2)) for x in (7, 8, 9)])
    assert_same_bits(run(jnp.int32(7)), expected[0])
    assert_same_bits(jax.vmap(run)(np.int32([7, 8, 9])), expected)


@pytest.mark.gpu
def test_vmap_may_have_more_elements_than_z_allows():
    x = normal(0, (70000, 3))
    assert_close(jax.vmap(call_axpy, (0, None))(x, Y[:3]), 2 * x + Y[:3])


def test_nested_vmaps_are_one_launch_with_shared_operands(way):
    def pairwise(way):
        inner = jax.vmap(functools.partial(call_axpy, implementation=way), (None, 1))
        return jax.vmap(jax.vmap(inner, (0, None)), (0, 0))

    x, y = normal(0, (2, 3, 37)), normal(1, (2, 37, 4))
    assert_close(pairwise(way)(x, y), 2 * x[:, :, None] + y.mT[:, None])
    assert launch_count(lowered_for_cpu(pairwise("interpret"), x, y)) == 1


ROWS = np.arange(15, dtype="float32").reshape(3, 5)
FIRST = np.float32([10, 20, 30, 40, 50])


@triton.jit
def _add_with_its_own_output(n, first, x, total):
    kernels.add_to(n, total, x)


def _by_ref(first, x, **options):
    total = jax.new_ref(jnp.asarray(first))
    assert triton_call(5, total, x, kernel=kernels.add_to, out_type=(), grid=3, **options) == ()
    return total[...]


def _as_in_jax_triton_0_4(first, x, **options):
    call = {"kernel": kernels.add_to, "input_output_aliases": {1: 0}}
    return triton_call(5, first, x, **call, out_type=first, grid=3, **options)


def _as_in_jax_triton_0_3(first, x, **options):
    call = {"kernel": _add_with_its_own_output, "input_output_aliases": {0: 0}}
    return triton_call(5, first, x, **call, out_shape=first, grid=3, **options)


@pytest.mark.parametrize("update", [_by_ref, _as_in_jax_triton_0_4, _as_in_jax_triton_0_3])
def test_an_array_is_updated_in_place_and_the_callers_is_kept(way, update):
    run, first = functools.partial(update, implementation=way), jnp.asarray(FIRST)
    assert_same_bits([run(first, ROWS), jax.jit(run)(first, ROWS)], [FIRST + ROWS.sum(0)] * 2)
    assert_same_bits(first, FIRST)


def test_under_vmap_each_element_updates_its_own_copy(way):
    run, x = functools.partial(_as_in_jax_triton_0_4, implementation=way), np.stack([ROWS, -ROWS])
    assert_same_bits(jax.vmap(run, (None, 0))(FIRST, x), FIRST + x.sum(1))


@pytest.mark.parametrize("zeroed", [[0], lambda named: [0] * (named["n"] == 5)])
def test_an_output_starts_as_zeros_in_each_step_of_a_scan(way, zeroed):
    options = {"zeroed_outputs": zeroed, "implementation": way}

    def both(x):
        alone = triton_call(n=5, x=x, kernel=kernels.add_to, out_shape=FIRST, grid=3, **options)
        return alone, _as_in_jax_triton_0_4(x[0], x, **options)

    x = np.stack([ROWS, -ROWS, 2 * ROWS])
    assert_same_bits(jax.lax.map(both, x), (x.sum(1), x.sum(1)))


def test_an_empty_grid_launches_nothing(way):
    assert call_axpy(X[:0], Y[:0], implementation=way).shape == (0,)
    run = jax.vmap(functools.partial(call_axpy, implementation=way))
    assert run(np.zeros((0, 4), "float32"), np.zeros((0, 4), "float32")).shape == (0, 4)
    call = {"kernel": kernels.add_to, "input_output_aliases": {1: 0}, "implementation": way}
    assert_same_bits(triton_call(5, FIRST, ROWS[:0], **call, out_type=FIRST, grid=0), FIRST)
    assert_same_bits(triton_call(0, FIRST, ROWS[:0], **call, out_type=FIRST, grid=1), FIRST)


def test_device_scratch_serves_each_program_of_each_element(way):
    a, b = normal(0, (2, 100, 64), "float16"), normal(1, (64, 64), "float16")
    run = jax.vmap(functools.partial(kernels.call_matmul, implementation=way), (0, None))
    assert_close(run(a, b), a.astype("float32") @ b.astype("float32"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": kernels.gluon_axpy},
        {"num_ctas": 2, "BLOCK": 256},
        {"launch_pdl": True},
        {"launch_cooperative_grid": True, "BLOCK": 256},
    ],
    ids=["gluon", "cluster", "pdl", "cooperative"],
)
def test_gluon_and_each_launch_attribute(options):
    x, y = normal(0, (3, 1001)), normal(1, (3, 1001))
    assert_close(jax.vmap(functools.partial(call_axpy, **options))(x, y), 2 * x + y)


def test_heuristics_and_an_autotuner_with_one_fitting_config(way):
    @triton.autotune([triton.Config({"SIZE": n}, num_warps=2) for n in (1, 2)], key=[])
    @triton.heuristics({"LENGTH": lambda named: named["x"].shape[0] * named["SIZE"]})
    @triton.jit
    def kernel(x, out, SIZE: tl.constexpr, LENGTH: tl.constexpr):
        tl.store(out, LENGTH)

    call = {"kernel": kernel, "out_shape": typed(()), "grid": 1, "implementation": way}
    assert triton_call(X, SIZE=2, **call) == 74
    with pytest.raises(NotImplementedError, match="autotune is not supported with 2 fitting"):
        triton_call(X, **call)


@pytest.mark.usefixtures("on_the_cpu")
def test_it_sees_shards_in_shard_map_and_else_whole_arrays():
    run = functools.partial(call_axpy, implementation="interpret")
    arrays = {"x": X[:36], "y": Y[:36]}
    expected = 2 * arrays["x"] + arrays["y"]
    mesh = make_mesh((2, 2), AUTO)
    assert_close(jax.jit(run)(**placed(arrays, mesh, {"x": P("data")})), expected)

    mesh = make_mesh((2, 2), EXPLICIT)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(run)(**placed(arrays, mesh, {})), expected)
        x, y = placed(arrays | {"y": Y[:18]}, mesh, {"x": P("data")}).values()
        actual = jax.jit(jax.shard_map(run, out_specs=P("data")))(x, y)
        assert_close(actual, 2 * arrays["x"] + np.tile(Y[:18], 2))
        with pytest.raises(ValueError, match="inside shard_map, or give it a rule"):
            run(x, x)


def test_the_interpreter_finds_stray_writes():
    call = {"kernel": kernels.axpy, "grid": 1, "implementation": "interpret"}
    with pytest.raises(Exception, match=r"axpy wrote outside its float32\[8\]"):
        triton_call(X, Y, 9, 1.0, out_shape=X[:8], **call).block_until_ready()
    with pytest.raises(Exception, match="axpy wrote to an input"):
        triton_call(X, n=9, a=1.0, out=Y, out_shape=X, **call).block_until_ready()
    assert np.isnan(triton_call(X, Y, 9, 1.0, out_shape=X, **call)).sum() == 37 - 9


class TensorDescriptor:
    pass


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": print}, TypeError, "must be a triton.jit or gluon.jit function"),
        ({"kernel": kernels.gluon_axpy}, NotImplementedError, "Gluon kernel, which Triton cannot"),
        ({"kernel": kernels.combine}, TypeError, "combine needs a value for activation, dtype"),
        ({"BLOK": 8}, TypeError, "BLOK: no parameter of axpy, no Triton option"),
        ({"BLOK": 8, "rows": 3, "grid": lambda x: x["rows"]}, TypeError, "^BLOK: no parameter"),
        ({"BLOCK": X}, TypeError, "BLOCK is a constexpr, but got an array"),
        ({"out_type": X}, TypeError, "one of out_shape and out_type"),
        ({"out_shape": [X, X]}, TypeError, r"no argument for \['out'\], but there are 2 outputs"),
        ({"out_shape": (37,)}, TypeError, "output 0 is 37. It needs a shape and a dtype"),
        ({"out_shape": typed((1,), "int64")}, TypeError, "needs jax_enable_x64"),
        ({"x": X.astype("complex64")}, TypeError, "x has dtype complex64, which Triton lacks"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": TensorDescriptor()}, NotImplementedError, "x is a host TensorDescriptor"),
        ({"n": 2**64}, ValueError, "does not fit in uint64"),
        *[({"grid": x}, ValueError, "up to three static sizes") for x in (-1, 1.5, (1,) * 4)],
        ({"input_output_aliases": {5: 0}}, ValueError, "must pair arrays with outputs"),
        ({"input_output_aliases": {0: 0}, "x": X[:3]}, ValueError, "cannot be aliased to output"),
        ({"zeroed_outputs": [1]}, ValueError, "but there are 1 outputs"),
        ({"backend_options": {"warps": 2}}, TypeError, "has warps, which Triton lacks"),
        ({"backend_options": {"num_warps": 2}, "num_warps": 2}, TypeError, "num_warps is both"),
        ({"has_side_effect": True}, NotImplementedError, "has_side_effect is not supported"),
        ({"compute_capability": 90}, NotImplementedError, "compute_capability is not supported"),
        ({"serialized_metadata": b"x"}, NotImplementedError, "serialized_metadata is not"),
        ({"implementation": "xla"}, ValueError, "define_op gives it one"),
        ({"implementation": "cuda"}, ValueError, "is not known"),
        ({"implementation": None}, RuntimeError, 'axpy cannot run.*implementation="interpret"'),
    ],
)
@pytest.mark.usefixtures("on_the_cpu")
def test_what_cannot_be_honoured_is_named(changes, error, message):
    call = {"x": X, "y": Y, "n": 37, "a": 1.0, "kernel": kernels.axpy, "out_shape": X, "grid": 3}
    with pytest.raises(error, match=message):
        triton_call(**call | {"implementation": "interpret"} | changes)


def test_a_derivative_names_the_fix_unless_it_is_stopped():
    run = functools.partial(call_axpy, y=Y, implementation="interpret")
    with pytest.raises(NotImplementedError, match=r"no derivative. Use define_op"):
        jax.grad(lambda x: run(x).sum())(X)
    assert_close(jax.grad(lambda x: (run(jax.lax.stop_gradient(x)) * x).sum())(X), 2 * X + Y)


def test_debug_nans_stops_at_a_kernels_nan():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"nan.* fused_triton_call"):
        call_axpy(X, Y, np.nan, implementation="interpret")
