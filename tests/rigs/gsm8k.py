"""Recorded solutions of four models: GSM8K's own, or made-up ones in the same layout."""

import json
from random import Random

import evalckpt
from tests.rigs import needs

SIZE = 1319
PUBLISHED = {
    "175b_verification": 742,
    "6b_finetuning": 286,
    "6b_verification": 515,
    "175b_finetuning": 458,
}


def _last_number(text):
    return text.rpartition("A:")[2].strip().replace(",", "")


class Recordings:
    """`correct` says how many questions each model has right."""

    def __init__(self, file, correct):
        self.file, self.correct = file, correct
        self.rows = list(map(json.loads, file.read_bytes().splitlines()))

    def replay(self, path, *models):
        """With several models, each is one repeat."""
        rows = self.rows
        return evalckpt.evaluate(
            path,
            [
                {"id": n, "question": r["question"], "answer": r["ground_truth"]}
                for n, r in enumerate(rows)
            ],
            lambda example: rows[example["id"]][models[evalckpt.current().repeat]]["solution"],
            scorers={
                "correct": lambda example, output: (
                    _last_number(output) == _last_number(example["answer"])
                ),
                "length": lambda example, output: len(output),
            },
            config={"model": "+".join(models)},
            key="id",
            version=1,
            repeats=len(models),
        )


def published():
    return Recordings(needs.data("gsm8k/example_model_solutions.jsonl"), PUBLISHED)


def made_up(folder):
    random = Random(0)
    correct = dict(zip(PUBLISHED, (700, 300, 500, 400), strict=True))
    right = {model: set(random.sample(range(SIZE), count)) for model, count in correct.items()}
    lines = []
    for n in range(SIZE):
        row = {"question": f"Shop {n} sells {n} pears a day. And in two days?"}
        row["ground_truth"] = f"A: {2 * n:,}"
        for model in correct:
            hit = n in right[model]
            thoughts = "Let me see. " * round(random.lognormvariate(3, 0.5))
            row[model] = {"solution": f"{thoughts}\nA: {2 * n + (not hit)}", "is_correct": hit}
        lines.append(json.dumps(row) + "\n")
    (folder / "solutions.jsonl").write_text("".join(lines))
    return Recordings(folder / "solutions.jsonl", correct)
