"""Users' ops get gradients, vmap and sharding from their axes."""

import functools
import inspect
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl
from jax.sharding import PartitionSpec as P

from accuracy import assert_accurate, assert_close, normal
from catalog import with_gradients
from jax_fused.extend import define_op, triton_call
from meshes import for_each_axis_type, make_mesh, placed
from programs import ROOT, collectives, exported_text, launch_count, lowered_for_cpu


@pytest.fixture(scope="module")
def rms_norm(tmp_path_factory):
    """The op of the docs' page, whose whole example runs as a script."""
    script = tmp_path_factory.mktemp("docs") / "example.py"
    page = (ROOT / "docs/extend.md").read_text("utf-8")
    script.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    return runpy.run_path(str(script))["rms_norm"]


def plain_rms_norm(x, gain, eps=1e-6):
    return (x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * gain).astype(x.dtype)


@pytest.mark.parametrize(("shape", "dtype"), [((20,), "float32"), ((2, 3, 20), "bfloat16")])
def test_the_docs_example_is_accurate(rms_norm, way, shape, dtype):
    arrays = {"x": normal(0, shape, dtype, 3), "gain": normal(1, 20)}
    assert_accurate(
        functools.partial(rms_norm, implementation=way), plain_rms_norm, arrays, eps=2.0
    )
    assert str(inspect.signature(rms_norm)) == "(x, gain, *, eps=1e-06, implementation=None)"


@pytest.mark.parametrize("gain_axis", [None, 0])
def test_vmap_is_one_launch(rms_norm, way, gain_axis):
    arrays = {
        "x": normal(0, (3, 2, 20)),
        "gain": normal(1, (20,) if gain_axis is None else (3, 20)),
    }

    def mapped(function, **options):
        function = jax.vmap(functools.partial(function, **options), (0, gain_axis))
        return with_gradients(lambda x, gain: function(x, gain))

    actual = jax.jit(mapped(rms_norm, implementation=way))(arrays)
    assert_close(actual, jax.jit(mapped(plain_rms_norm))(arrays))
    assert launch_count(lowered_for_cpu(mapped(rms_norm, implementation="interpret"), arrays)) == 1


@triton.jit
def _forward(x, d_w, k, n, scale, y, sign, squares):
    row, i, j = tl.program_id(0), tl.arange(0, 8), tl.arange(0, 8)
    own = tl.load(x + row * k + i, i < k, 0)
    w = tl.load(d_w + i[:, None] * n + j, (i[:, None] < k) & (j < n), 0)
    tl.store(y + row * n + j, scale * tl.sum((own * own)[:, None] * w, 0), j < n)
    tl.store(sign + row * k + i, own > 0, i < k)
    tl.store(squares + row * k + i, own * own, i < k)


def _reference(x, d_w, unused, *, scale=1.0):
    """It has a sum that shards share, integers on both sides, a residual, and an awkward name."""
    return scale * jnp.dot(x * x, d_w, precision="highest"), jnp.int32(x > 0), x * x


def _kernel(x, d_w, unused, *, scale):
    types = jax.eval_shape(_reference, x, d_w, unused)
    return triton_call(x, d_w, *d_w.shape, scale, kernel=_forward, out_shape=types, grid=len(x))


def _backward(x, d_w, unused, squares, d_y, *, scale):
    product = functools.partial(jnp.dot, precision="highest")
    return 2 * scale * x * product(d_y, d_w.T), scale * product(squares.T, d_y)


PARTS = {
    "reference": _reference,
    "kernel": _kernel,
    "backward": _backward,
    "residuals": 1,
    "axes": "mk, kn, m -> mn, mk, mk",
    "shardable": "mk",
    "summed": "k",
    "weights": ["d_w"],
}
ARRAYS = {"x": normal(0, (4, 6)), "d_w": normal(1, (6, 4))}
UNUSED = np.arange(4, dtype="int32")


def results_of(function, **options):
    def run(arrays):
        def loss(arrays):
            y, sign = function(**arrays, unused=UNUSED, scale=0.5, **options)[:2]
            return jnp.sin(y).sum() + (sign * arrays["x"]).sum(), (y, sign)

        return jax.grad(loss, has_aux=True)(arrays)

    return jax.jit(run)


@pytest.mark.parametrize(
    "changes", [{}, {"backward": None, "residuals": 0}], ids=["own", "derived"]
)
def test_gradients_pass_by_integers_and_residuals(way, changes):
    op = define_op("squares", **PARTS | changes)
    assert_close(results_of(op, implementation=way)(ARRAYS), results_of(_reference)(ARRAYS))
    assert len(op(**ARRAYS, unused=UNUSED, implementation=way)) == 2 + len(changes) // 2


def test_the_users_backward_is_the_one_that_runs():
    op = define_op("squares", **PARTS | {"backward": lambda x, d_w, *_, scale: (x, d_w)})
    assert_close(results_of(op, implementation="interpret")(ARRAYS)[0]["d_w"], ARRAYS["d_w"])


@for_each_axis_type
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("specs", "forward"),
    [
        ({"x": P("data")}, {}),
        ({"x": P("data", "model"), "d_w": P("model")}, {"all-reduce": 1}),
        ({"x": P("data"), "d_w": P("data")}, {"all-gather": 1}),
    ],
    ids=["data", "rows", "fsdp"],
)
def test_shards_add_their_sums_and_move_nothing_else(axis_type, specs, forward):
    op = define_op("squares", **PARTS)
    mesh, expected = make_mesh((2, 2), axis_type), results_of(_reference)(ARRAYS)
    with jax.set_mesh(mesh):
        arrays = placed(ARRAYS, mesh, specs)
        actual = results_of(op, implementation="interpret")(arrays)
        run = jax.jit(lambda arrays: op(**arrays, unused=UNUSED, implementation="interpret")[0])
        assert collectives(run.lower(arrays).compile()) == forward
    assert_close(actual, expected)


def test_on_a_cpu_the_default_is_the_reference_and_a_gpu_gets_the_kernel(rms_norm):
    arrays = normal(0, (3, 20)), normal(1, 20)
    assert "custom_call" not in lowered_for_cpu(rms_norm, *arrays)
    assert exported_text(rms_norm, *arrays).count("@jax_fused_launch") == 1
    assert rms_norm(arrays[0][:0], arrays[1], implementation="interpret").shape == (0, 20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[({"axes": x}, "must be like") for x in ("mk,kn,m", "mm,kn,m->mn", "M,k,m->m", "m...->m")],
        ({"axes": "mk,kn,m->...n"}, '"..." in a result, but in no operand'),
        ({"axes": "mk,kn->mn,mk,mk"}, "must name 2 arrays"),
        ({"reference": lambda *arrays: 0}, "must name 3 arrays"),
        ({"shardable": "z"}, "must name axes of the operands"),
        ({"shardable": "mkn"}, r"that a result lacks, which are \['k', 'n'\]"),
        ({"weights": "x"}, "must be a list of names"),
        ({"weights": ["w"]}, "must be a list of names"),
        ({"residuals": 3}, "must leave an output"),
        ({"backward": None}, "needs backward"),
        (
            {"axes": "mk,nk,m->mn,mk,mk"},
            r"d_w, whose axes are 'nk', has shape \(6, 4\).*\[any, 6\]",
        ),
        (
            {"axes": "mk,kn,m->mk,mk,mk", "summed": ""},
            r"reference of squares is wrong: result 0 has shape \(4, 4",
        ),
        ({"reference": lambda x, d_w, unused, *, scale: x}, "reference of squares must give 3"),
        ({"kernel": lambda x, *_, scale: (x, x, x)}, r"gives float32\[4, 6\] for result 0"),
        ({"backward": lambda x, *_, scale: (x, x)}, r"backward of squares gives float32\[4, 6\]"),
    ],
)
def test_a_mistake_in_a_definition_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        results_of(define_op("squares", **PARTS | changes), implementation="interpret")(ARRAYS)


def test_an_option_must_be_static(rms_norm):
    with pytest.raises(TypeError, match=r"eps=.* must be hashable. Under jit, make it static"):
        jax.jit(rms_norm)(np.ones(4), np.ones(4), eps=0.1)
