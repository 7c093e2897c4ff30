"""A renamed file or test must not drop out of an environment, or into one, unnoticed."""

import re

from tests.rigs import selection
from tests.rigs.needs import ROOT

FILES = list(ROOT.glob("tests/**/test_*.py"))


def test_the_selection_names_files_that_exist():
    named = selection.FILES_THE_SAME_EVERYWHERE | selection.FILES_FOR_WINDOWS
    named.update(selection.PARTS_FOR_WINDOWS, selection.FILES_THAT_NEED_DEV)
    assert named - {file.name for file in FILES} == set()


def test_the_selection_names_tests_that_exist():
    source = "".join(file.read_text("utf-8") for file in FILES)
    named = {*selection.TESTS_THE_SAME_EVERYWHERE, *selection.ONE_CASE_FOR_WINDOWS}
    named.update(*selection.PARTS_FOR_WINDOWS.values())
    assert named - set(re.findall(r"^def (test_\w+)", source, re.M)) == set()
