"""Sphinx settings."""

from hetdex_cnn import __version__

project, release = "hetdex_cnn", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_param = False  # so that parameters that share a description stay on one line
autodoc_preserve_defaults = True
