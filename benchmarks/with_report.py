"""A large report in Chromium: how long it takes to open, to filter and to search."""

import os
import sys
import time
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image
from workload import Example, Workload, is_correct

import evalckpt

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.rigs import browser

work = Workload()
case = work.case


def with_a_picture(example: Example) -> Any:
    """Noise, which no format can make smaller."""
    return Image.frombytes("RGB", (320, 240), Random(example["id"]).randbytes(320 * 240 * 3))


def export() -> None:
    has_pictures = case.option == "images"
    task = with_a_picture if has_pictures else work.task
    scorers = {
        "correct": (lambda example, _: example["id"][-1] < "5") if has_pictures else is_correct
    }
    run = evalckpt.evaluate(case.folder, work.examples, task, scorers=scorers, key="id", version=1)
    page_file, started = Path(case.folder, "report.html"), time.perf_counter()
    run.export(page_file)
    work.notes |= {
        "export": time.perf_counter() - started,
        "size": os.path.getsize(page_file) / 1e6,
    }
    with browser.opened(page_file) as page:
        work.notes["open"] = page.evaluate("performance.now()") / 1000
        for name, act in {
            "filter": lambda: browser.choose(page, show="correct: no"),
            "first search": lambda: browser.search(page, "eggs day"),
            "search": lambda: browser.search(page, "miles hour"),
        }.items():
            started = time.perf_counter()
            act()
            work.notes[name] = time.perf_counter() - started


work.measure(export)
