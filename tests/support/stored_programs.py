"""Exports every op with its VJP into a folder, and uses the programs in another process.

python stored_programs.py write FOLDER
python stored_programs.py lower FOLDER   # Under a later JAX, say.
"""

import pathlib
import sys

import jax
from jax.sharding import AbstractMesh

import jax_fused
import meshes
from catalog import OPS, with_gradients
from programs import exported_text

MESHES = {"no-mesh": None, "1x1": (1, 1), "2x1": (2, 1)}


def input_types(op, shape):
    if shape is None:
        return op.inputs("float16")
    mesh = AbstractMesh(shape, meshes.AXES, (meshes.EXPLICIT,) * 2)
    return meshes.abstract_inputs(op, op.layouts[0], mesh)


def write(folder, target="sm_90"):
    for op in OPS:
        export = jax_fused.export(jax.jit(op.using("triton")), target=target)
        for name, shape in MESHES.items():
            data = export(**input_types(op, shape)).serialize(vjp_order=1)
            pathlib.Path(folder, f"{op.name}.{name}").write_bytes(data)


def read(folder, op, name):
    return jax.export.deserialize(bytearray(pathlib.Path(folder, f"{op.name}.{name}").read_bytes()))


def with_stored_vjp(program):
    """Under jit, jax.vjp refuses a mesh that names another kind of device than the export's did."""

    def both(arrays):
        out = program.call(**arrays)
        gradients = program.vjp().call(*jax.tree.leaves((arrays, out)))
        return out, jax.tree.unflatten(jax.tree.structure(arrays), gradients)

    return both


def lower(folder):
    for op in OPS:
        for name, shape in MESHES.items():
            text = exported_text(
                with_gradients(read(folder, op, name).call), input_types(op, shape)
            )
            assert text.count("@jax_fused_launch") >= op.launches(on_hopper=True)
    assert "triton" not in sys.modules
    print(f"The stored programs load under JAX {jax.__version__}.")


if __name__ == "__main__":
    {"write": write, "lower": lower}[sys.argv[1]](sys.argv[2])
