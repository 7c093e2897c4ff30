"""Today's date in a prompt is no edit, wherever it is kept. A written date or order is one."""

import datetime as dt
import sys

import pytest

from tests.rigs.processes import finish
from tests.runner.test_record_check import FRAMEWORK

pytestmark = pytest.mark.slow

# Moves the clock of `datetime.date` by the days in a file, before anything else is imported.
CLOCK = """
import datetime
class date(datetime.date):
    @classmethod
    def today(cls):
        with open("days") as file:
            return super().today() + datetime.timedelta(days=int(file.read()))
datetime.date = date
"""
PROGRAM = """
import os, string, uuid
from datetime import date
from tiny_framework import Chain
# Written on {today}.
class Agent:
    def __init__(self, text):
        self.system = text
{prompt}
def task(n):
    note(n)
    return {output}
try:
    evalckpt.evaluate("run", [1, 2], task)
except evalckpt.ConfigMismatch as error:
    print(error)
"""
DATED = [
    'P = [{"role": "system", "content": f"Be brief. Today is {date.today()}."}]',
    'P = {"messages": [{"content": f"Be brief. It is {date.today():%A, %B %d, %Y}."}]}',
    'P = Agent("Be brief. It is " + date.today().strftime("%d/%m/%Y"))',
    'P = string.Template(f"Be brief, $name. Today is {date.today()}.")',
    'P = "Be brief."\nP += f" Today is {date.today():%A}."',
    "from datetime import timedelta\n"
    'P = [f"Be brief. {date.today() - timedelta(9)} to {date.today()}"]',
    'P = [f"Be brief. Session {uuid.uuid4()}.", os.path.abspath("notes")]',
]


@pytest.fixture
def start(script, endpoint):
    """Return a function that runs the program some days from now, and returns any refusal."""
    (installed := script.folder / "site-packages").mkdir()
    (installed / "tiny_framework.py").write_text(FRAMEWORK)
    (installed / "moved_clock.py").write_text(CLOCK)
    launcher = (
        "import runpy, sys; sys.path.append('site-packages'); import moved_clock; "
        "runpy.run_path('main.py', run_name='__main__')"
    )

    def run(prompt, days=0, output="len([P])"):
        (script.folder / "days").write_text(str(days))
        prompt = prompt.replace("URL", repr(endpoint.url))
        script.write(PROGRAM.format(today=dt.date.today(), prompt=prompt, output=output))
        return finish(script.spawn(sys.executable, "-c", launcher)).stdout

    return run


@pytest.mark.parametrize("prompt", DATED)
def test_a_dated_prompt_resumes_on_a_later_day_unless_its_words_are_edited(script, start, prompt):
    assert start(prompt) == start(prompt, days=1) == start(prompt, days=40) == ""
    assert script.calls == ["1", "2"]
    assert "task: P" in start(prompt.replace("brief", "thorough"), days=1)


def test_a_written_date_counts_beside_todays(start):
    prompt = 'P = [f"Today is {date.today()}. Use only what is known by 2023-01-01."]'
    assert start(prompt) == ""
    assert "task: P" in start(prompt.replace("2023-01-01", "2019-06-30"), days=1)


@pytest.mark.parametrize(
    "prompt",
    [
        "P = [f\"Today is {date.today()}. Use only what is known by {open('data').read()}.\"]",
        'sys.argv.append(open("data").read())\nP = f"{date.today()} {sys.argv[-1]}"',
    ],
)
def test_a_date_from_the_data_or_the_command_line_counts_beside_todays(script, start, prompt):
    (script.folder / "data").write_text("2023-01-01")
    assert start(prompt) == start(prompt, days=1) == ""
    (script.folder / "data").write_text("2019-06-30")
    assert "task: P" in start(prompt, days=1)


def test_a_written_date_counts_even_if_it_is_todays(start):
    prompt = 'P = ["Use only what is known by {}."]\nBEGAN = date.today()'
    assert start(prompt.format(dt.date.today())) == ""
    assert "task: P" in start(prompt.format(dt.date.today() + dt.timedelta(days=1)), days=1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Say A if true and B if false.", "Say B if true and A if false."),
        ("Use only what is known by 2023-01-01.", "Use only what is known by 2019-06-30."),
    ],
)
def test_a_written_order_or_date_inside_a_librarys_object_is_an_edit(start, before, after):
    prompt, output = 'P = Chain(URL, f"It is {{date.today()}}. {}", model="m")', "P.invoke('Hi')"
    assert start(prompt.format(before), 0, output) == ""
    assert start(prompt.format(before) + "  # A note.", 1, output) == ""
    assert after in start(prompt.format(after), 1, output)
