"""vmap over any operands and axes, inside and outside grad."""

import math
import re

import jax
import pytest

from catalog import (
    DORA,
    EVERY_OP,
    LORA,
    LOSS,
    MOE,
    SCAN,
    SSD,
    TOYS,
    for_each,
    for_each_toy,
    with_gradients,
)
from programs import launch_count, lowered_for_cpu
from transformed import (
    assert_transforms_alike,
    assert_vmaps_alike,
    grad_of_vmap,
    mapped_axes,
    stacked,
    vmap_of_grad,
    vmapped,
)

for_each_subset = pytest.mark.parametrize("choice", ["all", "batched", "first", 1, 2])


@pytest.mark.each_value
@for_each_toy
@for_each_subset
@pytest.mark.parametrize("order", [grad_of_vmap, vmap_of_grad])
def test_vmap(op, kernel, choice, order):
    assert_vmaps_alike(op, kernel, choice, order)


@pytest.mark.parametrize(
    ("op", "mapped", "absent"),
    [(SCAN, ["x"], "initial_state"), (LORA, ["a", "b"], "bias")],
    ids=["default-state", "adapters"],
)
def test_vmap_with_an_operand_left_to_its_default(op, kernel, mapped, absent):
    def transformation(function, arrays):
        arrays = {
            name: x for name, x in (arrays | stacked(arrays, mapped)).items() if name != absent
        }
        return jax.jit(grad_of_vmap(function, dict.fromkeys(mapped, 0)))(arrays)

    assert_transforms_alike(transformation, op, kernel)


def elements(tensor_type):
    return math.prod(map(int, tensor_type.split("x")[:-1]))


@pytest.mark.each_value
@for_each(TOYS + EVERY_OP)
@for_each_subset
def test_vmap_adds_no_launch_and_copies_no_shared_operand(op, choice):
    arrays, axes = op.inputs("float32"), mapped_axes(op, choice)
    function = vmapped(lambda arrays: op.using("interpret")(**arrays), axes)

    stack = arrays | stacked(arrays, axes, 7)
    forward = lowered_for_cpu(lambda x: function(**x), stack)
    # A vmap that folds into the rows can spare a matmul the two kernels for few of them.
    assert 1 <= launch_count(forward) <= max(op.forward_launches, op.folded_launches)
    assert "stablehlo.while" not in forward or op is LOSS  # Its memory is one element's.
    broadcasts = re.findall(r"broadcast_in_dim.*tensor<(.*)>\) -> tensor<(.*)>", forward)
    grown = {(elements(before), elements(after)) for before, after in broadcasts}
    # XLA computes Mamba-2's decays for each element, from arrays of these sizes.
    copied = {arrays[name].size for name in ("dt", "A")} if op.name == SSD.name else set()
    if op.variant == "pool":  # Each element returns a pool of its own, and finds its live slots.
        copied |= {x.size for name, x in arrays.items() if "state" in name}
        copied |= {arrays["segment_ids"].size} if "segment_ids" in arrays else set()
    launched = arrays.keys() - ({"z"} if op is SSD else set())  # XLA applies its gate too.
    launched -= {"magnitude"} if op is DORA else set()  # And divides by its norms.
    launched -= {"expert_weights"} if op is MOE else set()  # Sorting makes arrays of that size.
    shared = {arrays[name].size for name in launched if name not in axes} - copied
    assert grown.isdisjoint((size, 7 * size) for size in shared)
    both = lowered_for_cpu(with_gradients(function), stack)
    spared = op.forward_launches - launch_count(forward)
    assert launch_count(both) == op.launches(on_hopper=False) - 2 * spared


@pytest.mark.parametrize("mapped", [["x"], ["a", "b"], ["x", "a", "b", "bias"]], ids="-".join)
def test_a_shared_matrix_gets_no_gradient_for_each_element(mapped):
    arrays = LORA.inputs("float32")
    function = grad_of_vmap(LORA.using("interpret"), dict.fromkeys(mapped, 0))
    text = lowered_for_cpu(function, arrays | stacked(arrays, mapped, 7))
    shapes = [sorted(map(int, x.split("x"))) for x in re.findall(r"<([\dx]+)xf32>", text)]
    assert sorted(arrays["w"].shape) in shapes
    assert sorted([7, *arrays["w"].shape]) not in shapes
