"""A run that a release wrote in format 2, when other values were taken for operational."""

import shutil

import pytest

from tests.rigs.needs import ROOT
from tests.rigs.processes import lines_of

pytestmark = pytest.mark.slow
GOLDEN = ROOT / "tests/golden"


class Project:
    def __init__(self, script):
        self.script = script
        shutil.copytree(GOLDEN / "limits", script.folder, dirs_exist_ok=True)
        shutil.copytree(GOLDEN / "format-2/limits-run", script.folder / "run")

    def edit(self, old, new):
        file = self.script.folder / ("prompts.py" if old == "Answer" else "main.py")
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def calls(self, on_change):
        (log := self.script.folder / "calls.log").write_text("")
        self.script.run(on_change)
        return len(lines_of(log))


@pytest.fixture
def project(script):
    return Project(script)


@pytest.mark.parametrize("is_resumed_first", [False, True])
def test_it_resumes_and_its_steps_are_inherited(project, is_resumed_first):
    assert not is_resumed_first or project.calls("refuse") == 0
    project.edit(".strip()", ".rstrip()")
    project.edit("+ 0", "+ 1")
    assert project.calls("update") == 0


@pytest.mark.parametrize(
    ("old", "new", "is_resumed_first"),
    [
        ("= 100", "= 200", False),
        ("Answer", "Solve it", False),
        ("= 100", "= 200", True),
        ("= 7", "= 8", True),
        (": 11", ": 12", True),
        ("=13", "=14", True),
    ],
)
def test_an_edit_to_what_now_counts_is_refused_and_replays_nothing(
    project, old, new, is_resumed_first
):
    assert not is_resumed_first or project.calls("refuse") == 0
    project.edit(old, new)
    assert "different settings" in project.script.run("refuse", status=1).stderr
    assert project.calls("update") >= 2


def test_its_number_of_retries_may_be_raised(project):
    project.edit("API_MAX_RETRY = 3", "API_MAX_RETRY = 4")
    assert project.calls("refuse") == 0


def test_its_scorers_time_limit_counts_after_a_resume(project):
    assert project.calls("refuse") == 0
    project.edit("TIME_LIMIT = 5", "TIME_LIMIT = 6")
    assert project.calls("refuse") == 2
