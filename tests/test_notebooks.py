import nbclient
import nbformat
import pytest

from tests.rigs import needs
from tests.rigs.needs import ROOT

pytestmark = pytest.mark.slow


def text_of(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "".join(o.get("text") or "".join(map(str, o["data"].items())) for o in outputs)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wrap-and-resume", ["Interrupted after", "200 calls in all", "201 calls", "200/200"]),
        ("analyse-and-compare", ["image/png", "pass@2", "paired t", "<table>"]),
        ("leaderboard", ["Interrupted", "5,276 calls", "56.3% (742 of 1,319)", "image/png"]),
        (
            "prompt-work",
            [
                "Reused 20 calls from runs/smoke",
                "+ Think step by step.",
                "runs/sums@4.2",
                "image/png",
                "2 of 4 revisions",
                "paid for 362 calls. Fresh runs would have paid for 740.",
            ],
        ),
    ],
)
def test_a_notebook_is_saved_with_its_outputs_and_runs_in_a_real_kernel(
    tmp_path, monkeypatch, name, expected
):
    if name == "leaderboard":
        monkeypatch.setenv("SOLUTIONS", str(needs.data("gsm8k/example_model_solutions.jsonl")))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    saved = text_of(notebook)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    for words in expected:
        assert words in saved and words in text_of(notebook)
