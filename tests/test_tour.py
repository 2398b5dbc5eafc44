from pathlib import Path

import nbformat
from nbclient import NotebookClient

from explorer.widget.base import MIME_TYPE

TOUR = Path(__file__).parents[1] / "notebooks" / "tour.ipynb"


def test_the_tour_is_committed_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(TOUR, 4).cells)


def test_the_tour_runs_and_shows_what_it_says(tmp_path):
    tour = NotebookClient(nbformat.read(TOUR, 4), resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in tour.cells for output in cell.get("outputs", ())]
    views = [output.data for output in outputs if MIME_TYPE in output.get("data", ())]

    kinds = [view[MIME_TYPE]["header"]["kind"] for view in views]
    assert kinds == ["trace", "trace", "trace", "comparison", "model", "trace"]
    assert "detach" in views[2]["text/plain"]
    assert [output.ename for output in outputs if output.output_type == "error"] == ["RuntimeError"]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
