"""The arrays of one `triton_call`: its operands, its results, and which of them share memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._extend.call import Pointer, map_leaves
from jax_fused._kernel.arguments import TRITON_TYPES


def type_of(name: str, value: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise TypeError(f"{name} is {value!r}. It needs a shape and a dtype.")
    if str(value.dtype) not in TRITON_TYPES:
        raise TypeError(f"{name} has dtype {value.dtype}, which Triton lacks.")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise ValueError(f"{name} has the symbolic shape {value.shape}. Export each shape.")
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, which needs jax_enable_x64.")
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


class Slot:
    """An operand or a result, before it is known how many operands there are."""

    def __init__(self, index: int, is_result: bool) -> None:
        self.index, self.is_result = index, is_result


class Buffers:
    """Collects a call's arrays. All that the kernel may write are results."""

    def __init__(self, results: list[jax.ShapeDtypeStruct]) -> None:
        self.operands: list[jax.Array] = []
        self.results, self.outputs = results, len(results)
        self.aliases: dict[int, int] = {}
        self.refs: list[tuple[Any, int]] = []

    def placed(self, parameter: Any, argument: Any) -> Any:
        """With a slot in place of each array."""

        def place(value: Any) -> Any:
            if not isinstance(value, jax.Ref | jax.Array | np.ndarray):
                return value
            if parameter.is_constexpr:
                raise TypeError(f"{parameter.name} is a constexpr, but got an array or a tracer.")
            slot = Slot(len(self.operands), is_result=False)
            if any(value is ref for ref, _ in self.refs):
                raise ValueError(f"{parameter.name} is a Ref that the call has already.")
            self.operands.append(value[...] if isinstance(value, jax.Ref) else jnp.asarray(value))
            array_type = type_of(parameter.name, self.operands[-1])
            if isinstance(value, jax.Ref):
                self.aliases[slot.index] = len(self.results)
                self.refs.append((value, len(self.results)))
                self.results.append(array_type)
            return slot

        return map_leaves(place, argument)

    def outputs_for(
        self, kernel: str, names: list[str], inputs: list[Any], aliases: Mapping[int, int]
    ) -> dict[str, Slot]:
        """Gives the outputs to the parameters that have no argument."""
        own = list(range(self.outputs))
        if len(names) == self.outputs:
            inputs = [x for x in inputs if isinstance(x, Slot)]
        else:
            own = [i for i in own if i not in aliases.values()]
        if len(names) != len(own):
            raise TypeError(
                f"{kernel} has no argument for {names}, but there are {len(own)} outputs for them."
            )
        for source, result in aliases.items():
            slot = inputs[source] if source in range(len(inputs)) else None
            is_free = result in range(self.outputs) and result not in self.aliases.values()
            if not is_free or not isinstance(slot, Slot) or slot.index in self.aliases:
                raise ValueError(f"input_output_aliases={aliases} must pair arrays with outputs.")
            if self._type(slot) != self.results[result]:
                raise ValueError(
                    f"Input {source} is {self._type(slot)}, so it cannot be aliased to output "
                    f"{result}, which is {self.results[result]}."
                )
            self.aliases[slot.index] = result
        return {name: Slot(i, is_result=True) for name, i in zip(names, own, strict=True)}

    def zero(self, outputs: Sequence[int]) -> None:
        if not all(i in range(self.outputs) for i in outputs):
            raise ValueError(f"zeroed_outputs={outputs}, but there are {self.outputs} outputs.")
        sources = {result: operand for operand, result in self.aliases.items()}
        for result in set(outputs):
            operand = sources.get(result, len(self.operands))
            zeros = jnp.zeros(self.results[result].shape, self.results[result].dtype)
            self.operands[operand : operand + 1], self.aliases[operand] = [zeros], result

    def as_types(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a grid's function or a heuristic sees."""
        return {
            name: map_leaves(lambda x: self._type(x) if isinstance(x, Slot) else x, argument)
            for name, argument in arguments.items()
        }

    def pointer(self, slot: Slot) -> Pointer:
        result = slot.index if slot.is_result else self.aliases.get(slot.index)
        return Pointer(slot.index if result is None else len(self.operands) + result)

    def _type(self, slot: Slot) -> jax.ShapeDtypeStruct:
        return type_of("an array", (self.results if slot.is_result else self.operands)[slot.index])
