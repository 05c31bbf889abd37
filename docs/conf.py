"""Build the manual with `sphinx-build docs site`."""

import inspect
import re
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature

from fysolve.oracles.base import Polytope

project = "fysolve"
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme = "furo"
html_title = "fysolve"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
numpydoc_show_class_members = False


def format_constructor(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, signature: str, annotation: str
) -> tuple[str, None] | None:
    """Show the parameters of a polytope's `__init__`. Its `__new__` takes any arguments."""
    if kind != "class" or not issubclass(value, Polytope):
        return None
    parameters = list(inspect.signature(value.__init__).parameters.values())[1:]
    return stringify_signature(inspect.Signature(parameters), show_annotation=False), None


def quote_shapes(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    """Render "of shape (B, *shape)" as a literal, since reStructuredText reads * as emphasis."""
    pattern = re.compile(r"(?<=of shape )\([^()`]*\*[^()`]*\)")
    lines[:] = [pattern.sub(r"``\g<0>``", line) for line in lines]


def setup(app: Sphinx) -> None:
    # A lower priority runs before numpydoc's handlers, which have the default of 500.
    app.connect("autodoc-process-signature", format_constructor, priority=400)
    app.connect("autodoc-process-docstring", quote_shapes, priority=400)
