"""Tells whether a base weight is stored as [K, N], like GPT-2's Conv1D, or as [N, K].

PEFT sets `fan_in_fan_out` anew for each layer that it adapts, and saves only the last value. So the
config speaks for all layers only where their names show them to be of one class. It says nothing of
experts, which gpt-oss stores as [E, K, N] and most others as [E, N, K].
"""

import re
from collections.abc import Collection, Mapping

Shape = tuple[int, ...]

# In transformers, Conv1D has no other names. Some models give these to linear layers too.
_CONV1D_NAMES = ("c_attn", "c_fc", "c_proj", "q_attn")
_OF_LINEAR_LAYERS = (
    "this adapter may be for both Linear and Conv1D layers, and PEFT saves fan_in_fan_out for the "
    "last one only. Pass base_weight fan_in_fan_out=True for a Conv1D, or False for a Linear."
)
_OF_EXPERTS = (
    "PEFT does not save that of experts. Pass base_weight fan_in_fan_out=True for [E, K, N], as in "
    "gpt-oss, or False for [E, N, K], as in Qwen."
)


def transposed(shape: Shape) -> Shape:
    return shape[:-2] + shape[-2:][::-1]


def is_fan_in_fan_out(
    stored: Shape, name: str | None, shapes: Mapping[str, Shape], saved_flag: bool
) -> bool:
    """`shapes` has each layer's. Without a `name`, the weight may be any of theirs."""
    is_alike = len(stored) == 2 and _are_of_one_class(shapes, saved_flag)
    own = shapes.values() if name is None else [shapes[name]]
    fitting = {flag for flag in (False, True) if (stored if flag else transposed(stored)) in own}
    if is_alike and (name is None or len(fitting) == 2):
        return saved_flag
    if len(fitting) == 1:
        return fitting.pop()
    raise ValueError(
        f"The layout of {name or f'a weight of shape {stored}'} is not known: "
        + (_OF_EXPERTS if len(stored) == 3 else _OF_LINEAR_LAYERS)
        + (" If the weight is not square, its layer's name will do." if name is None else "")
    )


def _are_of_one_class(names: Collection[str], saved_flag: bool) -> bool:
    def stack_and_role(name: str) -> tuple[str, str | None]:
        stack, role = re.match(r"(.*?\.)\d+\.|", name), name.rpartition(".")[2]
        return (stack and stack[1]) or "", None if role in _CONV1D_NAMES else role

    kinds = set(map(stack_and_role, names))
    return len(kinds) == 1 or (not saved_flag and all(role for _, role in kinds))
