"""The example notebooks run in a real kernel, and show what their text says."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_notebook(name):
    """Return the data of each output, by MIME type."""
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    resources = {"metadata": {"path": EXAMPLES}}
    NotebookClient(notebook, resources=resources, startup_timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if "Warning" in output.get("text", "")]
    return [output.data for output in outputs if "data" in output]


def test_the_iris_tutorial():
    outputs = run_notebook("iris.ipynb")
    assert sum("image/png" in output for output in outputs) == 5
    tables = "".join(output.get("text/html", "") for output in outputs)
    assert all(text in tables for text in ("best", "of 38 right", "Error rate", "Distance"))


def test_the_intent_classifier():
    *_, refund, by_tenant, _, served = (
        output["text/plain"] for output in run_notebook("intents.ipynb")
    )
    assert refund.startswith("Predicted  refund")
    assert by_tenant == "{'bank': 'lost_card', 'shop': 'cancel_order'}"
    assert served == "['track_order', 'unknown']"
