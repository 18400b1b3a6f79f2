"""The figures that the README repeats, wins and losses alike."""

from collections.abc import Mapping

from harness.chart import best_peers
from harness.suite import Row

SUITES = {"models", "accuracy", "long-rows", "adapters"}
_TEXT = """\
Inputs are bfloat16, and "both" is forward plus backward. The
[benchmarks](docs/benchmarks.md) give the shapes and the method.

- A LoRA training step of four Llama-8B layers, the output layer and the loss runs at
  {llama:.2f}x plain JAX with cuDNN, in {memory:.0%} of its memory.
  Mamba-370M's runs at {mamba:.1f}x.
- Where keys and values have a mean, attention's dq in bfloat16 is
  [up to {ours:.0%} off, and cuDNN's {cudnn:.0%} or more](docs/benchmarks.md#attentions-accuracy).
  Very long rows pay for that, and train at down to {long_rows:.2f}x cuDNN's speed.
- On long sequences, attention's forward pass is
  [slower than FlashAttention-3's](docs/benchmarks.md#wide-heads-masks-and-mods). Dense decoding
  only ties cuDNN.
- Adapters [lose to XLA at some sizes](docs/benchmarks.md#adapters-over-sizes) that the chart does
  not show, down to {adapters:.2f}x."""


def text(rows: Mapping[str, list[Row]]) -> str:
    """From the rows of each of `SUITES`."""
    models = rows["models"]
    llama, mamba = best_peers(models)
    errors = [x["dq"] for x in rows["accuracy"]]
    ours = next(x for x in models if (x["case"], x["way"]) == (llama["case"], "ours"))
    return _TEXT.format(
        llama=llama["speed_up"],
        memory=ours["peak_mib"] / llama["peak_mib"],
        mamba=mamba["speed_up"],
        ours=max(x["ours"] for x in errors),
        cudnn=min(x["cuDNN"] for x in errors),
        long_rows=min(x["ms"]["peer"] / x["ms"]["ours"] for x in rows["long-rows"]),
        adapters=min(x["us"][x["best"]] / x["us"]["default"] for x in rows["adapters"]),
    )
