"""The notebooks run, and are committed with outputs that are small and tell nothing of a machine."""

import json
import re

import nbformat
import pytest

from notebook_runs import NOTEBOOKS, executed

EACH_NOTEBOOK = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def kinds_of_output(notebook):
    """Printed text is left out, since a warning of some library may add to it."""
    return [
        {output.output_type for output in cell.get("outputs", [])} - {"stream"} for cell in notebook.cells
    ]


@EACH_NOTEBOOK
def test_a_notebook_runs_and_gives_the_kinds_of_output_that_it_shows(path):
    notebook = executed(path)
    outputs = outputs_of(notebook)
    assert any('class="shardpipes' in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not any("Traceback" in output.get("text", "") for output in outputs)
    assert kinds_of_output(notebook) == kinds_of_output(nbformat.read(path, 4)), "run `make notebooks`"


@EACH_NOTEBOOK
def test_the_saved_outputs_are_small_and_have_no_paths(path):
    text = re.sub(r"base64,[\w+/=]+", "", json.dumps(outputs_of(nbformat.read(path, 4))))
    assert not re.findall(
        r"(?<![\w.])/(?:tmp|home|root|Users|var|work|usr|private)/\S*|site-packages|tmp\w{8}", text
    )
    assert path.stat().st_size < 400_000
