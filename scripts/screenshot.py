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
    return "Multiply the boxes by the pencils in each. " * random.randint(1, 9) + f"A: {total}"


def made_up_run(folder: Path) -> evalckpt.Run:
    numbers = Random(1)
    question = "A shop has {} boxes of {} pencils. How many pencils is that?"
    examples = [
        {"id": n, "question": question.format(a, b), "answer": str(a * b)}
        for n in range(400)
        for a, b in [(numbers.randint(3, 60), numbers.randint(11, 99))]
    ]
    scorers = {
        "correct": lambda example, output: output.endswith(f" {example['answer']}"),
        "words": lambda example, output: len(output.split()),
    }
    return evalckpt.evaluate(folder, examples, stand_in, scorers=scorers, key="id", workers=32)


if __name__ == "__main__":
    picture = Path("docs/report.png").absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        made_up_run(Path("runs/stand-in")).export("report.html")
        with opened(Path(scratch, "report.html"), 1180, 760) as page:
            page.screenshot(path=picture)
