"""Usage: python -m scripts.screenshot. Draws docs/report.png from a made-up eval."""

import os
import tempfile
import time
from pathlib import Path
from random import Random

import evalckpt
from tests.rigs.browser import opened


def stand_in(example: dict[str, str]) -> str:
    random = Random(example["question"])
    time.sleep(random.lognormvariate(-3, 0.4))
    if random.random() < 0.01:
        raise ConnectionError("The server closed the connection.")
    total = int(example["answer"]) + 10 * (random.random() < 0.25)
    working = f"```\n{example['sum']}\n```"
    return f"Multiply the boxes by the pencils in each:\n\n{working}\n\nThe answer is **{total}**."


def made_up_run(folder: Path) -> evalckpt.Run:
    numbers = Random(1)
    question = "A shop has {} boxes of {} pencils. How many pencils is that?"
    examples = [
        {"id": n, "question": question.format(a, b), "sum": f"{a} * {b}", "answer": str(a * b)}
        for n in range(400)
        for a, b in [(numbers.randint(3, 60), numbers.randint(11, 99))]
    ]
    scorers = {"correct": evalckpt.Match("number", "answer")}
    return evalckpt.evaluate(folder, examples, stand_in, scorers=scorers, key="id", workers=32)


if __name__ == "__main__":
    picture = Path("docs/report.png").absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run = made_up_run(Path("runs/stand-in"))
        run.export("report.html")
        wrong = next(key for key in run if run[key].scores.get("correct") is False)
        with opened(
            Path(scratch, "report.html"), 1280, 720, address="#show=no:correct&key=" + str(wrong)
        ) as page:
            page.screenshot(path=picture)
