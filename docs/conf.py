"""Sphinx's settings, for `make docs`."""

project = html_title = "torchgmm"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 3  # so that links to headings work here as they do on GitHub
smartquotes_action = "D"  # dashes only: quotes are code, and D' is a transpose

default_role = "literal"  # docstrings put code in single backticks
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes and choices, which say more
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module, BaseEstimator, tuple",
    # The library's own plumbing.
    "exclude-members": "of, from_fit, pack, unpack, keep, transform, working_parameters, working_background, "
    "blocks, class_joint, loss, winner, extra_repr",
}
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path, html_css_files = ["static"], ["wrap.css"]
html_show_copyright = html_copy_source = False
copybutton_prompt_text, copybutton_prompt_is_regexp = r">>> |\.\.\. |\$ ", True


def skip_foreign(app, what, name, member, skip, options):
    """What a class inherits from scikit-learn is in scikit-learn's manual."""
    return str(getattr(member, "__module__", "")).startswith("sklearn") or None


def keep_colons(app, what, name, member, options, lines):
    """Napoleon takes all before a colon in a property's first line for its type, so that line is an empty comment."""
    if what in ("property", "attribute"):
        lines[:0] = ["..", ""]


def setup(app):
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-docstring", keep_colons, priority=0)
