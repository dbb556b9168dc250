import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)
def test_a_notebook_runs(path, encoder):
    notebook = nbformat.read(path, 4)
    assert not re.search(r"(from|import) tssl\.|\._[a-z]", "".join(cell.source for cell in notebook.cells))
    assert any(
        "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
    )
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    # With one core, an ablation starts no further processes.
    settings.source += "\nimport gc, os; gc.disable(); os.process_cpu_count = lambda: 1"
    settings.source += (
        f"\nTOKENS = {{'encoder': {encoder!r}, 'precision': 'fp32'}}\nSTEPS, SEEDS, PER_CLASS = 5, 1, 3"
    )
    NotebookClient(notebook, timeout=300).execute()
    assert any(
        "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
    )
