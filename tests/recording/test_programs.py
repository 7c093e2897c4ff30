"""Programs on real SDKs and frameworks are saved, priced and replayed with no change to them."""

import pytest

from tests.rigs.model_replies import INPUT_TOKENS
from tests.rigs.model_server import ModelServer
from tests.rigs.programs import PROGRAMS, Trial, preloaded_libraries

pytestmark = [pytest.mark.slow, pytest.mark.posix]

UPDATE = "--on-change", "update"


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
