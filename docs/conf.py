"""Sphinx's settings. `sphinx-build -W docs build/site` builds the manual as a site."""

import inspect
import re

from sphinx.application import Sphinx
from sphinx.util.inspect import signature, stringify_signature

import jax_gemm

project = "jax_gemm"
release = jax_gemm.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

# Headings get the anchors that GitHub gives them, so that a link works in both places.
myst_heading_anchors = 4

# Docstrings mark code with single backticks, and describe several arguments in one entry.
default_role = "code"
napoleon_use_param = False
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"


def _allow_plurals(
    app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]
) -> None:
    """Docstrings put an "s" right after code, where reStructuredText needs an escaped space."""
    lines[:] = [re.sub(r"(?<=\w)`s\b", r"`\\ s", line) for line in lines]


def _show_arguments_of_layers(
    app: Sphinx, kind: str, name: str, member: object, *_: object
) -> tuple[str, None] | None:
    """NNX's metaclass hides a layer's arguments, and initialisers print as their addresses."""
    if not (inspect.isclass(member) and name.startswith(("jax_gemm.nnx.", "jax_gemm.linen."))):
        return None
    arguments = signature(member.__init__, bound_method=True)
    text = stringify_signature(arguments, show_annotation=False)
    return re.sub(r"=(<[^,]*>|mappingproxy\(\{\}\))", "=...", text), None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _allow_plurals)
    app.connect("autodoc-process-signature", _show_arguments_of_layers)
