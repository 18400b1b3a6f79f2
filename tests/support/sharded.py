"""Checks one layout of an op on a mesh: its numbers, its launches and its collectives."""

import contextlib
import functools

import jax

import meshes
from accuracy import assert_close
from catalog import DORA, LORA, LORA_GELU, expected_from, with_gradients
from meshes import AUTO, EXPLICIT, make_mesh, on, placed
from programs import collectives, elements_copied, interpreted_launches, moved_shapes


@functools.cache
def launches_for_one_shard(op, layout, mesh_shape):
    arrays = meshes.one_shard(op, layout, mesh_shape)

    def launches(op, arrays):
        function = jax.jit(with_gradients(op.using("interpret")))
        return interpreted_launches(function.lower(arrays).compile())

    if op in (LORA_GELU, DORA) and "k" in layout.split:  # Their epilogue waits for the sum.
        norms = [launch for launch in launches(op, arrays) if "dora_norm" in launch]
        return sorted(norms + launches(LORA, {name: arrays[name] for name in "xwab"}))
    return launches(op, arrays)


def check_layout(op, layout, axis_types, is_set):
    mesh, function = make_mesh(layout.mesh, *axis_types), op.using("interpret")
    specs = meshes.input_specs(op, layout)
    arrays = placed(op.inputs("float32"), mesh, specs)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        forward = jax.jit(lambda x: function(**x)).lower(arrays).compile()
        # As in training, each gradient must end where its input is.
        like_inputs = (None, on(mesh, specs))
        both = jax.jit(with_gradients(function), out_shardings=like_inputs).lower(arrays).compile()
        actual = both(arrays)
    assert_close(actual, expected_from(op))
    for out, spec in zip(
        *map(jax.tree.leaves, (actual[0], meshes.output_specs(op, layout))), strict=True
    ):
        assert out.sharding.is_equivalent_to(on(mesh, spec), out.ndim)
    assert interpreted_launches(both) == launches_for_one_shard(op, layout, layout.mesh)
    assert len(interpreted_launches(both)) == op.launches(on_hopper=False) - op.merged_launches
    if not layout.stored or axis_types == (EXPLICIT,):
        assert collectives(forward) == layout.forward
        again = moved_shapes(forward).get("all-gather", [])
        moved = moved_shapes(both)
        moved["all-gather"] = [x for x in moved.get("all-gather", []) if x not in again]
        if layout.stored:  # XLA may compute a gradient's shard on another device, and send it.
            moved.pop("collective-permute", None)
        assert {kind: len(shapes) for kind, shapes in moved.items() if shapes} == layout.both
    elif axis_types == (AUTO,):  # XLA chooses when to gather, as it does for plain JAX.
        plain = jax.jit(with_gradients(op.oracle), out_shardings=like_inputs).lower(arrays)
        assert elements_copied(both) <= elements_copied(plain.compile())
