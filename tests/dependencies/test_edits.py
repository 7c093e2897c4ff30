"""A project is run, edited and run again, in real processes."""

import subprocess
import sys

import pytest

from tests.dependencies import everyday
from tests.dependencies.harmless import HARMLESS
from tests.dependencies.matter import AGENT, LAZY, MATTER, SAMPLER
from tests.rigs import needs
from tests.rigs.edits import Case, outcome

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", everyday.MATTER + MATTER, ids=lambda case: case.name)
def test_an_edit_that_matters_is_refused_or_worked_again(case):
    assert outcome(case, matters=True) == "ok"


@pytest.mark.parametrize("case", everyday.HARMLESS + HARMLESS, ids=lambda case: case.name)
def test_a_harmless_edit_costs_no_call(case):
    assert outcome(case, matters=False) == "ok"


@pytest.fixture(scope="module")
def newest_python():
    """A launch writes no bytecode, so each would otherwise compile the package again."""
    python = needs.newest_python()
    subprocess.run([*python, "-m", "compileall", "-q", needs.ROOT / "evalckpt"], check=True)
    return python


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("files", "edit"),
    [
        (SAMPLER, ("sampler/base.py", "kind", "curt")),
        (AGENT, ("tools.py", "Adds.", "Counts.")),
        (LAZY, ("pkg/style.py", "upper", "title")),
    ],
    ids=["super and private names", "an agent", "late imports"],
)
def test_another_python_is_no_change_and_hides_none(files, edit, order, newest_python):
    pythons = [(sys.executable,), newest_python][::order]
    assert outcome(Case("", files), False, pythons) == "ok"
    assert outcome(Case("", files, [edit]), True, pythons) == "ok"
