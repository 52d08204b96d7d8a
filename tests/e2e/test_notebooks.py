"""Every notebook runs from top to bottom, away from the checkout, and is committed with its outputs."""

import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

each_notebook = pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)


@pytest.mark.slow
@each_notebook
def test_it_runs(path, tmp_path):
    client = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": str(tmp_path)}})
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable  # not whichever Python the user has registered with Jupyter
    cells = [cell for cell in client.execute(cleanup_kc=True).cells if cell.cell_type == "code"]
    assert cells
    assert all(cell.execution_count for cell in cells)


@each_notebook
def test_it_is_committed_with_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.output_type == "error"]
