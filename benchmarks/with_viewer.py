"""`evalckpt view` on a large run: how long the page waits for each answer from the real server.

The run must exist. With `live`, it must be unfinished, and is resumed meanwhile at about 200
examples a second.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

CASE = json.loads(sys.argv[1])
WRITER = Path(__file__).with_name("with_evalckpt.py")
PAGES = {
    "next": {"page": "2"},
    "filter": {"show": "no:correct"},
    "sort": {"sort": "down:correct"},
    "key": {"key": f"ex{CASE['examples'] * 7 // 10:07}"},
}
SCANS = {"sample": {"sort": "sample"}, "search": {"q": "zebra stripes"}}


def started(stack: ExitStack, *arguments: Any) -> Any:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def log_bytes() -> int:
    return sum(file.stat().st_size for file in Path(CASE["folder"], "log").iterdir())


def resume(stack: ExitStack) -> None:
    before, case = log_bytes(), CASE | {"do": "evaluate", "task_seconds": 0.005}
    writer = started(stack, WRITER, json.dumps(case))
    while log_bytes() < before + 100_000 and writer.poll() is None:
        time.sleep(0.1)


def measure(stack: ExitStack) -> dict[str, float]:
    def ask(action: str, **parameters: str) -> Any:
        with opener.open(f"{site}api/{action}?{token}&{urlencode(parameters)}") as answer:
            return json.load(answer)

    def draw(**state: str) -> Any:
        return ask("heading"), ask("describe"), ask("page", **state)

    def timed(name: str, job: Any, **state: str) -> None:
        began = time.perf_counter()
        job(**state)
        found[name] = time.perf_counter() - began

    def scan(**state: str) -> None:
        while ask("page", **state)["progress"]:
            time.sleep(0.4)

    def redraw() -> None:
        version = ask("version")
        while ask("version") == version:
            time.sleep(0.4)  # as often as the page asks
        draw()

    opener, began = build_opener(ProxyHandler({})), time.perf_counter()
    server = started(stack, "-m", "evalckpt", "view", CASE["folder"], "--no-browser")
    site, _, token = server.stdout.readline().strip().partition("?")
    draw()
    found = {"seconds": time.perf_counter() - began}
    for name, state in PAGES.items():
        time.sleep(0.5)  # so that a run at work has changed
        timed(name, lambda **state: ask("page", **state), **state)
    if CASE["do"] == "live":
        timed("redraw", redraw)
    for name, state in SCANS.items():
        timed(name, scan, **state)
    peak = Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    return found | {"mb": int(peak) * 1024 / 1e6}


with ExitStack() as processes:
    if CASE["do"] == "live":
        resume(processes)
    print(json.dumps(measure(processes)))
