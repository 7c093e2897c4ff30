import json
import shutil

import pytest

import tests.records.test_values  # noqa: F401  (the classes of the stored values)
from evalckpt.records.schema import FORMAT, KINDS
from tests.golden import make
from tests.rigs.evals import records
from tests.rigs.needs import ROOT

GOLDEN = ROOT / "tests/golden"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", ["every-record", "every-value", "merged"])
def test_a_run_of_each_format_opens_whole(version, name):
    folder = GOLDEN / f"format-{version}" / name
    expected = folder.with_suffix(".expected").read_text().splitlines()
    assert make.contents(folder) == list(map(json.loads, expected))


def test_the_golden_run_holds_every_kind_of_record():
    assert {r["kind"] for r in records(GOLDEN / f"format-{FORMAT}/every-record")} == KINDS


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_resumes_with_the_same_fingerprints(path, capsys, version):
    shutil.copytree(GOLDEN / f"format-{version}/every-record", path)
    module = make.load_task()
    run = make.evaluate(path, module, make.examples("B"))
    assert module.CALLS == ["fails", "fails", "interrupted", "interrupted"]
    assert "saved outputs to score (judge on 2)" in capsys.readouterr().err
    assert run.counts.done == 10
