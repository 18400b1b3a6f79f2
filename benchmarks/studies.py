"""What tune.py times: for each kernel, the cases in which its `candidates` are tried."""

import contextlib
import dataclasses
from collections.abc import Iterator

from harness.case import Case
from jax_fused._gemm import configs as gemm
from jax_fused._kernel.kernel import Kernel, Overrides
from jax_fused._ops.attention import configs as attention
from jax_fused._ops.lora import configs as lora
from jax_fused._ops.multi_lora import configs as multi_lora
from jax_fused._ops.scan.conv import configs as conv
from jax_fused._ops.scan.selective import configs as selective
from jax_fused._ops.scan.ssd import configs as ssd
from jax_fused._ops.scan.step import configs as step
from jax_fused._runtime.settings import override_settings
from ops import scan_cases, serving_cases
from ops.adapter_cases import adapter_case
from ops.attention_cases import attention_case


@dataclasses.dataclass(frozen=True)
class Study:
    kernel: Kernel
    case: Case
    trained: tuple[str, ...] = ()  # The gradients that need the kernel. Times include forward.

    @property
    def name(self) -> str:
        return f"{self.kernel.name}: {self.case.name}, {self.case.shape}"

    @contextlib.contextmanager
    def changed(self, changes: Overrides) -> Iterator[None]:
        is_attention = self.kernel.name.startswith("attention")
        portable_only = is_attention and not self.kernel.name.endswith("sm90")
        with self.kernel.override(**changes), override_settings(portable_only=portable_only):
            yield


def _attention(small: bool) -> Iterator[Study]:
    length = 256 if small else 4096
    for head_size in (64, 128, 256):
        case = attention_case("causal", (2, length, length, 32, 8, head_size))
        yield from (Study(x, case) for x in (attention.FORWARD_SM90, attention.FORWARD))
        yield Study(attention.BACKWARD_QUERY, case, ("query",))
        yield Study(attention.BACKWARD_KEY_VALUE, case, ("key", "value"))
        if head_size <= 128:
            yield Study(attention.BACKWARD_SM90, case, case.trained)
    yield from (Study(attention.DECODE, case) for case in serving_cases.decoding(small))


def _scans(small: bool) -> Iterator[Study]:
    *mambas, mamba2 = scan_cases.small_scans() if small else scan_cases.scans()
    convolution = scan_cases.convolution_case(8, 32 if small else 2048, 4096)
    for case, forward, backward in [
        *((case, selective.FORWARD, [selective.BACKWARD]) for case in mambas),
        (mamba2, ssd.SCAN, [ssd.BACKWARD_PAIRS, ssd.BACKWARD_STATES]),
        (convolution, conv.FORWARD, [conv.BACKWARD_WEIGHTS, conv.BACKWARD_INPUTS]),
    ]:
        yield Study(forward, case)
        yield from (Study(kernel, case, case.trained) for kernel in backward)
    # The state is not donated here, so each time includes one copy of it.
    yield from (Study(step.STEP, x) for x in scan_cases.steps(small) if "conv" not in x.name)


def _adapters(small: bool) -> Iterator[Study]:
    rows, inputs = (128, 256) if small else (8192, 4096)
    for outputs, rank in [(4096, 16), (14336, 64)]:
        for kernel, kind, tokens in [
            (gemm.SM90, "LoRA", rows),
            (gemm.SPLIT_K, "LoRA on int8", 16),
            (gemm.PORTABLE, "LoRA on int8", rows),
            (lora.DROPOUT_MATMUL, "LoRA with dropout", rows),
            (lora.NORM, "DoRA", 16),
        ]:
            case = adapter_case(kind, tokens, inputs, outputs, rank)
            yield Study(kernel, case, case.trained if tokens == rows else ())
    few, *many = serving_cases.adapters(small)
    yield Study(multi_lora.REDUCE, few)
    for case in many:
        yield from (Study(x, case) for x in (multi_lora.SHRINK, multi_lora.EXPAND))
        yield Study(multi_lora.GRADIENT, case, case.trained)


def all_studies(small: bool) -> dict[str, Study]:
    return {x.name: x for x in (*_attention(small), *_scans(small), *_adapters(small))}
