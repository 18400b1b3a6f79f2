"""A compiled kernel, with all that its launches need to know of it."""

import dataclasses
import json
from typing import Any

from jax_fused._runtime.releases import Release


@dataclasses.dataclass(frozen=True)
class Binary:
    name: str
    toolchain: Release
    warps: int
    warp_size: int
    shared_bytes: int
    scratch_bytes: int  # Of global memory, for each CTA.
    cluster: int
    is_cooperative: bool
    uses_pdl: bool
    descriptors: tuple[tuple[int, tuple[int, ...]], ...]  # The swizzle and box of each.
    image: bytes = dataclasses.field(repr=False)
    # Triton's IR by name, if this process compiled it.
    stages: Any = dataclasses.field(default=None, repr=False, compare=False)

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the image."""
        facts = {name: x for name, x in vars(self).items() if name not in ("image", "stages")}
        return b"\n".join([json.dumps(facts).encode(), self.image])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        line, _, image = data.partition(b"\n")
        return cls(**{name: _tupled(x) for name, x in json.loads(line).items()}, image=image)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
