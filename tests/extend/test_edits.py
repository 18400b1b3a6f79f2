"""An edited kernel never gets an old binary, though Triton's own key misses some edits."""

import linecache
import sys
import types

import numpy as np
import pytest

from jax_fused.extend import define_op, triton_call
from programs import exported_text

pytestmark = pytest.mark.oldest_triton

X = np.float32([3])
FIRST_CELL = """
import triton, triton.language as tl, settings
from jax_fused.extend import triton_call
SHIFT = tl.constexpr(0)
settings.GAIN = tl.constexpr(1)

@triton.jit
def helper(x):
    return x

@triton.jit
def kernel(x, out):
    tl.store(out, helper(tl.load(x)) * settings.GAIN + SHIFT)

def launch(x):
    return triton_call(x, kernel=kernel, out_shape=x, grid=1)
"""
# Each makes the result 6.
EDITS = {
    "kernel": "@triton.jit\ndef kernel(x, out):\n    tl.store(out, tl.load(x) * 2)",
    "helper": "@triton.jit\ndef helper(x):\n    return x + x",
    "constant": "SHIFT = tl.constexpr(3)",
    "imported constant": "settings.GAIN = tl.constexpr(2)",
}
for_each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


class Notebook(dict):
    def run(self, cell):
        """As in IPython, the source is only in `linecache`."""
        file = f"<cell {hash(cell)}>"
        linecache.cache[file] = (len(cell), None, f"{cell}\n".splitlines(keepends=True), file)
        exec(compile(cell, file, "exec"), self)


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    notebook = Notebook(__name__="__main__")
    notebook.run(FIRST_CELL)
    return notebook


@for_each_edit
def test_the_next_call_runs_the_edit(notebook, edit, way):
    op = define_op("edited", reference=lambda x: x, kernel=notebook["launch"], axes="i->i")

    def results():
        call = {"kernel": notebook["kernel"], "out_shape": X, "grid": 1, "implementation": way}
        return [triton_call(X, **call).item(), op(X, implementation=way).item()]

    assert results() == [3, 3]
    notebook.run(edit)
    assert results() == [6, 6]


@pytest.mark.targets
@for_each_edit
def test_the_next_export_has_another_binary(notebook, edit):
    def image():
        text = exported_text(lambda x: notebook["launch"](x), X)
        return text.partition("image = ")[2].partition(", plan = ")[0]

    before = image()
    assert image() == before != ""
    notebook.run(edit)
    assert image() != before


def test_closures_of_one_function_are_other_kernels(notebook, way):
    notebook.run("""
def adding(number):
    number = tl.constexpr(number)

    @triton.jit
    def kernel(x, out):
        tl.store(out, tl.load(x) + number)

    return kernel""")
    call = {"out_shape": X, "grid": 1, "implementation": way}
    assert [triton_call(X, kernel=notebook["adding"](i), **call) for i in (1, 2)] == [4, 5]
