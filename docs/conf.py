"""Sphinx's settings for the manual, which `make docs` builds. The site asks no other host for anything."""

from importlib.metadata import version as installed_version

project = "shardpipes"
release = installed_version(project)
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
exclude_patterns = ["**/.ipynb_checkpoints"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks are committed with their outputs

default_role = "code"  # docstrings put code between single backticks, as Markdown does
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
copybutton_prompt_text = "$ "
