"""Configures Sphinx, which `make docs` runs."""

import re

project = "jax_fused"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_typehints = "none"
myst_heading_anchors = 3
napoleon_use_ivar = True


def _mark_indented_blocks(app, what, name, obj, options, lines: list[str]) -> None:
    """In a docstring, a block of four spaces after an empty line is a formula or a drawing."""
    text = re.sub(r"(?m)^(\S.*)\n\n(?= {4})", r"\1\n\n::\n\n", "\n".join(lines))
    lines[:] = text.split("\n")


def setup(app) -> None:
    app.connect("autodoc-process-docstring", _mark_indented_blocks, priority=0)  # Before napoleon.
