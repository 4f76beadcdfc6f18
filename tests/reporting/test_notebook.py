from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).resolve().parents[2] / "workflows" / "cohort.ipynb"


def test_the_notebook_runs_on_a_cluster_with_a_dashboard_and_named_tasks(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    probe = (
        "from urllib.request import urlopen\n"
        "assert client.dashboard_link.startswith('http://127.0.0.1:')\n"
        "assert urlopen(client.dashboard_link).status == 200"
    )
    notebook.cells.insert(-1, nbformat.v4.new_code_cell(probe))
    NotebookClient(
        notebook, timeout=300, kernel_name="python3", resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    html, text = (
        " ".join(output.get(kind, "") for output in outputs) for kind in ("text/html", "text/plain")
    )
    assert "/status" in html and "distglm.Fit" in html
    assert "robust-fit" in text
    assert sum("image/png" in output for output in outputs) == 3
    assert len(list(tmp_path.rglob("report.html"))) == 1
