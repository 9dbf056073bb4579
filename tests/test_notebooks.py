import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_something(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "outputs hold paths: clear them"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any('class="shardpipes' in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not any("Traceback" in output.get("text", "") for output in outputs)
