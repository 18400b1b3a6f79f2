"""The static options of a layer of experts."""

import dataclasses
from typing import Literal

from jax_fused._gemm.options import Options

Gating = Literal["silu", "gelu", "gpt_oss"]

GPT_OSS_LIMIT = 7.0
GPT_OSS_SLOPE = 1.702


@dataclasses.dataclass(frozen=True)
class LayerOptions(Options):
    gating: Gating = "silu"
    down_four_bit: str | None = None  # `four_bit` is that of gate and up.

    @property
    def of_down(self) -> "LayerOptions":
        return dataclasses.replace(self, four_bit=self.down_four_bit)
