"""Programs on real SDKs and frameworks are saved, priced, replayed and checked, as they are."""

import pytest

from tests.rigs.model_replies import INPUT_TOKENS
from tests.rigs.model_server import ModelServer
from tests.rigs.programs import PROGRAMS, Trial, preloaded_libraries

pytestmark = [pytest.mark.slow, pytest.mark.posix]

UPDATE = "--on-change", "update"
# In these programs, a library's object holds the model and the prompt.
FRAMEWORKS = [
    "a LangChain chain",
    "a LangGraph agent",
    "a pydantic-ai agent",
    "a pydantic-ai agent on Gemini",
    "an agent of OpenAI's Agents SDK",
    "DSPy",
]
# Each is tried on the programs that have its text.
EDITS = [("0.25", "0.75"), ("Search the web", "Search books"), ("page one", "page two")]
HARMLESS = [("import argparse", "# A note.\nimport argparse"), ("retries=1", "retries=5")]


@pytest.fixture(scope="module")
def preloaded(tmp_path_factory):
    with preloaded_libraries(tmp_path_factory.mktemp("libraries")) as preloaded:
        yield preloaded


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_mended_parser_is_free_and_a_new_prompt_is_paid_for(name, tmp_path, preloaded):
    with ModelServer() as server:
        trial = Trial(PROGRAMS[name], tmp_path, server, preloaded)
        first = trial.first
        assert first["usage"]["prompt_tokens"] == INPUT_TOKENS * first["paid"] > 0
        assert first["usage"]["usd"] > 0
        assert len(first["turns"]) == first["paid"] / 4
        assert "q1?" in first["turns"][0]
        assert ("page one" in first["turns"][-1]) == ("page one" in trial.source)

        mended = trial.again((").strip()", ").strip().upper()"), *UPDATE)
        assert (mended["paid"], mended["usage"]) == (0, first["usage"]), mended["stderr"]
        assert mended["outputs"] == [output.upper() for output in first["outputs"]]

        assert trial.again(("Be careful", "Be quick"), *UPDATE)["paid"] == first["paid"]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_edit_inside_a_framework_is_refused_and_a_harmless_one_is_not(name, tmp_path, preloaded):
    with ModelServer() as server:
        trial = Trial(PROGRAMS[name], tmp_path, server, preloaded)
        unedited = trial.again()
        assert (unedited["outputs"], unedited["called"]) == (trial.first["outputs"], False)
        refusal = trial.again(("", ""), "--model", "gpt-4o-mini")
        assert "model: " in refusal["refused"]
        for edit in (edit for edit in EDITS if edit[0] in trial.source):
            assert "refused" in trial.again(edit), edit
        for edit in (edit for edit in HARMLESS if edit[0] in trial.source):
            resumed = trial.again(edit)
            assert resumed.get("outputs") == trial.first["outputs"], resumed
            assert "cannot tell" not in resumed["stderr"]
        assert len(server.requests) == trial.first["paid"]
