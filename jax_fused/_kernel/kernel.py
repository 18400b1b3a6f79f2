"""Declares a kernel: its device function, how its config is chosen, and how it uses its arrays."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from jax_fused._kernel.arguments import Box
from jax_fused._kernel.layouts import Multiples
from jax_fused._runtime.settings import Backend, current_settings, override_settings

Overrides = Mapping[str, Any]  # New values for some fields of a config.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Triton's compile options. A subclass adds tile sizes, which kernels read as constexprs."""

    num_warps: int = 4
    num_stages: int = 1
    maxnreg: int | None = None  # NVIDIA only. Without it, ptxas saves registers for occupancy.
    own_shared_bytes: int = 0  # After Triton's shared memory, for the kernel's inline assembly.


ConfigType = TypeVar("ConfigType", bound=Config)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Generic[ConfigType]):
    """All that is true of a kernel in every launch.

    Attributes:
      source: the device function, as "module:function". Only compiling it imports Triton.
      heuristic: `(backend, *problem)` to the default config. The op decides what a problem is.
      supports: `(backend, *problem)` to whether the kernel can run it.
      candidates: what a tuner may try in place of the heuristic's values.
      axes: which sizes are run-time numbers. It maps a pattern of layouts.py to the names of its
        arrays, with spaces between them. "grid" stands for the grid. Other sizes are constants.
      multiples: `(config, names of the arrays)` to the divisibility flags of those sizes.
      scalars: the config's fields that are run-time numbers.
      tma_boxes: `(config, **constants)` to the tile of each array that is a TMA descriptor.
      persistent: it gets at most one CTA for each SM, and loops over the grid itself.
      zeroed: outputs that start as 0.
      zeroed_after: an input that no other launch has. It saves a copy of a large zeroed output.
      in_place: maps outputs to inputs of their type, whose memory they may take. Every thread must
        have read an entry before any writes it.
      updated: those of these inputs that are only partly overwritten, and otherwise stay.
      only_kept: outputs that a loop over layers would stack and not use. barriers.py says why.
    """

    source: str
    heuristic: Callable[..., ConfigType]
    _: dataclasses.KW_ONLY
    supports: Callable[..., bool] = lambda *_: True
    candidates: Sequence[Overrides] = ()
    axes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    multiples: Callable[[Any, Collection[str]], Multiples] = lambda *_: {}
    scalars: Collection[str] = ()
    tma_boxes: Callable[..., Mapping[str, Box]] = lambda *_, **__: {}
    persistent: bool = False
    zeroed: Collection[str] = ()
    zeroed_after: str | None = None
    in_place: Mapping[str, str] = dataclasses.field(default_factory=dict)
    updated: Collection[str] = ()
    only_kept: Collection[str] = ()

    @property
    def name(self) -> str:
        return self.source.partition(":")[2]

    def pattern(self, array: str) -> str:
        return next((own for own, names in self.axes.items() if array in names.split()), "")

    def config(self, backend: Backend, *problem: Any) -> ConfigType:
        """The heuristic's choice, with any fields that `override` or `tune` has set."""
        fields = backend.changes_to(self.name, self.candidates)
        return dataclasses.replace(self.heuristic(backend, *problem), **fields)

    def override(self, **fields: Any) -> contextlib.AbstractContextManager[None]:
        """Sets fields of the config, for the calls that are traced inside the block."""
        added = tuple((self.name, field, value) for field, value in fields.items())
        return override_settings(config_overrides=current_settings().config_overrides + added)


def sweep(**choices: Sequence[Any]) -> list[Overrides]:
    """Candidates: every combination of these fields' values."""
    return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


def joined(*tables: Mapping[str, str]) -> dict[str, str]:
    """Of `Kernel.axes`. Where several name an array, the last decides."""
    patterns = {name: own for x in tables for own, names in x.items() for name in names.split()}
    return {
        pattern: " ".join(name for name, own in patterns.items() if own == pattern)
        for pattern in patterns.values()
    }
