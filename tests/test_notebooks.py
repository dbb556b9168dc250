import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tssl.video.synthetic import write_motion_clips, write_recordings


def has_a_plot(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return any("image/png" in output.get("data", ()) for output in outputs)


def test_the_notebooks_run(encoder):
    """They share a kernel, whose start is slow, but no variable. On one core, `ablate` starts no other."""
    notebooks = [
        nbformat.read(path, 4) for path in sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
    ]
    # These videos are shorter than the ones that the notebooks would generate.
    write_motion_clips(Path("tssl-notebooks/synthetic"), 3, frames=32, size=48)
    write_recordings(Path("tssl-notebooks/recordings"), 2, events=6)
    start = "import os; os.process_cpu_count = lambda: 1"
    cells = [nbformat.v4.new_code_cell(start)]
    for notebook in notebooks:
        assert not re.search(
            r"(from|import) tssl\.|\._[a-z]", "".join(cell.source for cell in notebook.cells)
        )
        assert has_a_plot(notebook)
        for cell in notebook.cells:
            cell.get("outputs", []).clear()
        (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
        settings.source += (
            f"\nTOKENS = {{'encoder': {encoder!r}, 'precision': 'fp32'}}\nSTEPS, SEEDS, PER_CLASS = 2, 1, 3"
        )
        cells += nbformat.v4.new_code_cell("%reset -f"), *notebook.cells
    joined = nbformat.v4.new_notebook()
    joined.cells = cells
    NotebookClient(joined, timeout=300).execute()
    assert list(map(has_a_plot, notebooks)) == [True] * 4
