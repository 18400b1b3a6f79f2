"""Reads a text file, and draws training batches from its tokens."""

import codecs
import itertools
import pathlib
from collections.abc import Iterator

import numpy as np

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: pathlib.Path) -> str:
    """Takes UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every line end becomes \\n."""
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} text: see byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def project_docs() -> np.ndarray:
    """The bytes of this project's README and docs, as tokens."""
    root = pathlib.Path(__file__).resolve().parents[1]
    text = "".join(map(read_text, [root / "README.md", *sorted(root.glob("docs/*.md"))]))
    return np.frombuffer(text.encode(), np.uint8)


def batches(tokens: np.ndarray, batch: int, length: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Random windows [batch, length + 1], without end: the inputs, and one more target."""
    if len(tokens) <= length:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but a sequence needs {length + 1}. "
            "Use more text or shorter sequences."
        )
    windows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.int32), length + 1)
    generator = np.random.default_rng(seed)
    return (windows[generator.integers(len(windows), size=batch)] for _ in itertools.count())
