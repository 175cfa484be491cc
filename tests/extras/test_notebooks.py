"""Each notebook runs in a real kernel, and is committed with its pictures."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    return sum("image/png" in data or "<img" in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    if "gtrxl.skills(" in path.read_text():  # it trains for longer than it compiles
        monkeypatch.delenv("XLA_FLAGS")
    notebook = nbformat.read(path, as_version=4)
    committed = pictures(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) == committed > 0
