"""The operands of the two scans and of their steps, and how arguments become them.

Factors: b batch, t time, g groups, e channels or heads of one group, p head size, n state size.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.groups import repeat_groups, shardable_groups, split_groups
from jax_fused._op.rule import DOCUMENT_IDS, Arrays, Operand, Span


@dataclasses.dataclass(frozen=True)
class Factors:
    x: str
    state: str
    A: str
    D: str

    @property
    def dt(self) -> str:
        return self.x.removesuffix("p")

    def operands(self, state_name: str) -> tuple[Operand, ...]:
        shared = self.dt.replace("e", "n")
        return (
            Operand("x", self.x),
            Operand("dt", self.dt, span=Span(0.01, 0.5)),
            Operand("z", self.x),
            Operand("B", shared),
            Operand("C", shared),
            Operand(state_name, self.state),
            Operand("segment_ids", "bt", span=DOCUMENT_IDS),
            Operand("A", self.A, is_weight=True, span=Span(-0.1, -0.001)),
            Operand("D", self.D, is_weight=True),
            Operand("dt_bias", "ge", is_weight=True, span=Span(0, 0.1)),
        )

    def for_one_step(self) -> "Factors":
        return dataclasses.replace(self, x=self.x.replace("t", ""))


SELECTIVE = Factors(x="btge", state="bgen", A="gen", D="ge")
SSD = Factors(x="btgep", state="bgepn", A="ge", D="gep")
SPLIT = "bge"


def grouped(factors: Factors, state_name: str, arrays: Arrays, narrow: Collection[str]) -> Arrays:
    """Splits channels or heads into groups, and widens all float arrays but the `narrow` ones."""
    x, axis = arrays["x"], factors.x.index("g")
    wide = wide_dtype(*(array.dtype for array in arrays.values()))
    has_groups = arrays["B"].ndim == axis + 2
    groups = shardable_groups(arrays["B"].shape[axis] if has_groups else 1, x, axis)

    def prepare(operand: Operand) -> jax.Array:
        array = arrays[operand.name]
        if operand.name == "segment_ids":
            return array
        if operand.name not in narrow:
            array = array.astype(wide)
        if operand.name in ("B", "C"):
            array = array if has_groups else jnp.expand_dims(array, axis)
            return repeat_groups(operand.name, array, x, axis, groups)
        if array.ndim < len(operand.factors) - 1:  # Mamba-2's D, with one number for each head.
            array = jnp.broadcast_to(array[:, None], (*array.shape, x.shape[-1]))
        return split_groups(array, operand.factors.index("g"), groups, is_weight=operand.is_weight)

    return arrays | {x.name: prepare(x) for x in factors.operands(state_name) if x.name in arrays}
