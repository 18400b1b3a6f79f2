"""Reads launches and collectives out of programs, and runs scripts in fresh processes."""

import collections
import json
import math
import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax

import jax_fused
from jax_fused._runtime.targets import TARGETS

SUPPORT = pathlib.Path(__file__).parent
ROOT = SUPPORT.parents[1]
LIBRARY = "jax_fused/_runtime/libjax_fused_ffi.so"  # Inside a folder that `install` filled.
Launch = collections.namedtuple("Launch", ["call", "plan", "stages"])  # Triton's IR, by name.
AS_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
}
WITHOUT_GRAPH = {"xla_gpu_enable_command_buffer": ""}
WITH_XLAS_MATMULS = {"xla_gpu_enable_triton_gemm": True}  # XLA's default. Tests turn it off.
# A small program spends longer in LLVM than it runs.
UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute)(?:-start)?\("
)


def interpreted_launches(compiled):
    """The description of each launch: its kernel, grid, tiles and the shape of each buffer."""
    lines = re.findall(r'custom_call_target="jax_fused_interpret".*', compiled.as_text())
    return sorted(re.search(r'call = "(.*?)"', line)[1].replace("\\22", '"') for line in lines)


def moved_shapes(compiled):
    """The arrays that each kind of collective moves. XLA may put several in one instruction."""
    shapes = collections.defaultdict(list)
    for types, kind in _COLLECTIVE.findall(compiled.as_text()):
        kind = "all-reduce" if kind == "reduce-scatter" else kind
        shapes[kind] += map(json.loads, re.findall(r"\[[\d,]*\]", types))
    return dict(shapes)


def collectives(compiled):
    return {kind: len(shapes) for kind, shapes in moved_shapes(compiled).items()}


def elements_copied(compiled):
    """By collectives other than sums."""
    moved = moved_shapes(compiled)
    return sum(math.prod(shape) for kind in moved if kind != "all-reduce" for shape in moved[kind])


def lowered_for_cpu(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()


def lowered_for(target, function, *arguments, **named):
    with jax_fused.compile_for(target):
        traced = jax.jit(function).trace(*arguments, **named)
    return traced.lower(lowering_platforms=(TARGETS[target].platform,))


def launch_count(lowered_text):
    return lowered_text.count("@jax_fused_interpret")


def exported_text(function, *arguments, target="sm_90"):
    return jax_fused.export(jax.jit(function), target=target)(*arguments).mlir_module()


def install(folder, *edits):
    """A copy of the package. Each edit is (file, old text, new text)."""
    for source in jax_fused.__path__:  # An editable install keeps the handler apart.
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / "jax_fused", dirs_exist_ok=True, ignore=ignored)
    for file, old, new in edits:
        path = folder / "jax_fused" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return folder


def start_python(script, *arguments, cwd=None, **variables):
    """The script can import the test helpers, and a copy of jax_fused in `cwd` comes first."""
    prelude = f"""import os, sys
sys.path.append({str(SUPPORT)!r})
if os.path.isdir("jax_fused/_op"):
    sys.meta_path = [x for x in sys.meta_path if "ScikitBuild" not in type(x).__name__]
if True:"""
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(command, cwd=cwd or SUPPORT, env=env, stdout=subprocess.PIPE, text=True)


def outputs_of(*processes):
    try:
        outputs = [process.communicate(timeout=540)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def python(script, *arguments, **options):
    return outputs_of(start_python(script, *arguments, **options))[0]
