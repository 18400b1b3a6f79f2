"""What the grouped launches of one shard share, and the constants that their kernels read."""

import dataclasses
from typing import Any

import jax

from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import Problem, Size, problem_for, size_of
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped.groups import Groups
from jax_fused._ops.grouped.options import Gating
from jax_fused._runtime.settings import Backend


@dataclasses.dataclass(frozen=True)
class GroupedProblem(Problem):
    choices: int = 1  # The experts for each token.
    gathers: bool = False  # x has a row for each token.
    scatters: bool = False  # y goes back to the order of tokens and choices.
    gathered_side: int = -1  # The same for a weight's gradient: 0 is the left, and 1 the right.
    gating: Gating | None = None


@dataclasses.dataclass(frozen=True)
class Shard:
    backend: Backend
    options: Options
    groups: Groups

    @property
    def group_count(self) -> int:
        return len(self.groups.edges) - 1

    def transposed(self) -> "Shard":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, transposed=True))

    def size_of(self, x: jax.Array, weights: Arrays) -> Size:
        rows = len(x if self.groups.order is None else self.groups.order)
        return dataclasses.replace(size_of(self.options, weights | {"x": x}), rows=rows)

    def problem(self, x: jax.Array, base: Arrays | None = None, **fields: Any) -> GroupedProblem:
        shared = problem_for(self.backend, self.options, x.dtype, base)
        choices = 1 if self.groups.experts is None else self.groups.experts.shape[1]
        return GroupedProblem(**vars(shared) | fields, choices=choices)
