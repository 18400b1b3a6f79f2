"""The shapes of the main benchmark."""

from collections.abc import Iterator

from harness.case import Case, in_float16
from ops.adapter_cases import adapter_case
from ops.attention_cases import attention_case
from ops.scan_cases import convolution_case, scans, small_scans, ssd_case
from ops.serving_cases import prefill_case


def full_size() -> Iterator[Case]:
    yield attention_case("full", (2, 8192, 8192, 16, 16, 128), is_causal=False)
    yield attention_case("causal", (2, 8192, 8192, 16, 16, 128))
    yield attention_case("llama", (4, 4096, 4096, 32, 8, 128))
    yield attention_case("short", (8, 2048, 2048, 32, 32, 64))
    yield attention_case("window", (2, 8192, 8192, 32, 8, 128), local_window_size=(1023, 0))
    yield attention_case("packed", (1, 8192, 8192, 32, 8, 128), is_packed=True)
    yield attention_case("odd length", (4, 4099, 4099, 32, 8, 128), trains=False)
    yield attention_case("groups of 3", (8, 2501, 2501, 24, 8, 64), trains=False)
    yield attention_case("groups of 7", (4, 3001, 3001, 28, 4, 128), trains=False)
    yield attention_case("head size 96", (4, 4096, 4096, 32, 32, 96), trains=False)
    yield attention_case("head size 256", (2, 4096, 4096, 16, 8, 256))
    yield prefill_case(4, 512, 4096)
    yield adapter_case("LoRA", 8192, 4096, 4096, 16)
    yield adapter_case("LoRA", 8192, 4096, 14336, 64)
    yield from scans()
    yield ssd_case(4, 4096, 64, 64, 128)
    yield in_float16(ssd_case(4, 4096, 64, 64, 128))
    yield convolution_case(8, 2048, 4096)


def small() -> Iterator[Case]:
    yield attention_case("causal", (1, 64, 64, 2, 1, 32))
    yield attention_case("packed", (1, 256, 256, 2, 1, 32), is_packed=True)
    yield prefill_case(2, 8, 32)
    yield adapter_case("LoRA", 128, 64, 64, 8)
    yield from small_scans()
    yield ssd_case(1, 128, 4, 8, 16)
    yield convolution_case(1, 32, 16)
