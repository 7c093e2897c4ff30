"""The manual's code runs, and what it names exists."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest

import evalckpt
from evalckpt.log.lines import is_whole
from evalckpt.records import schema, secrets
from evalckpt.records.objects import FAMILIES
from evalckpt.records.tags import REBUILDERS
from tests.rigs.judge import judging
from tests.rigs.needs import ROOT
from tests.rigs.processes import finish

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    name: re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for name, page in PAGES.items()
}


def quoted(name):
    return set(
        re.findall(
            r"[\w.]+(?:-[a-z]+)?", " ".join(re.findall(r"`(.+?)`", PAGES[name].read_text("utf-8")))
        )
    )


@pytest.mark.parametrize("name", [name for name in PAGES if BLOCKS[name]])
@pytest.mark.slow
def test_a_pages_code_runs_from_top_to_bottom(script, endpoint, name):
    shell = "import subprocess; subprocess.run(['bash', '-euc', {!r}], check=True)\n"
    parts = [code if kind == "python" else shell.format(code) for kind, code in BLOCKS[name]]
    (script.folder / "page.py").write_text("\n".join(parts), encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"BASE_URL": endpoint.url, "PATH": path}
    usual = endpoint.answer
    endpoint.answer = lambda body: (judging if body["model"] == "my-judge" else usual)(body)
    printed = finish(script.spawn(sys.executable, "page.py", env=environment))
    assert "failed on key" not in printed.stderr and "Warning" not in printed.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        file = PAGES[name].parent / target
        assert file.exists()
        headings = file.read_text("utf-8").lower().replace(",", "") if anchor else ""
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in headings


def test_the_reference_has_every_public_name_keyword_and_credential():
    keywords = inspect.signature(evalckpt.evaluate).parameters
    assert {*evalckpt.__all__, *keywords, *secrets._NAMES, *secrets._ENDINGS} <= quoted("reference")


def test_the_format_has_every_kind_member_and_tag():
    kinds = [*schema.Indexed.__args__, *schema.Full.__args__]
    members = {name for kind in kinds for name in kind.__struct_encode_fields__}
    stored = members - {"position", "score_entries", "older"}
    tags = [tag for tag in REBUILDERS if not tag.startswith("type:")]  # Tests register some.
    assert {*schema.KINDS, *stored, *tags, *FAMILIES} <= quoted("format")


def test_the_format_has_a_sound_example_line_of_each_kind():
    lines = re.findall(rb"^```jsonl\n(.*)\n", PAGES["format"].read_bytes(), re.M)
    kinds = [type(schema.decode_entry(line)).__struct_config__.tag for line in lines]
    assert all(map(is_whole, lines)) and sorted(kinds) == sorted(schema.KINDS)


def test_the_format_has_a_sound_example_label_with_every_member():
    (line,) = re.findall(rb'^```json\n(.*"kind":"label".*)\n', PAGES["format"].read_bytes(), re.M)
    assert is_whole(line) and {*schema.decode_label(line).__struct_fields__} <= quoted("format")


def test_the_guarantees_name_tests_that_exist():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/*/test_*.py"))
    named = {name for name in quoted("guarantees") if name.lower().startswith("test")}
    assert len(named) > 10 and named <= set(re.findall(r"^(?:def )?(\w+)", source, re.M))
