"""Runs of the four recorded GSM8K models."""

import json

import evalckpt
from tests.rigs import needs

CORRECT = {
    "175b_verification": 742,
    "6b_finetuning": 286,
    "6b_verification": 515,
    "175b_finetuning": 458,
}


def recorded():
    lines = needs.data("gsm8k/example_model_solutions.jsonl").read_bytes().splitlines()
    return list(map(json.loads, lines))


def replay(path, *models):
    """With several models, each is one repeat."""
    rows = recorded()

    def last_number(text):
        return text.rpartition("A:")[2].strip().replace(",", "")

    return evalckpt.evaluate(
        path,
        [
            {"id": n, "question": r["question"], "answer": r["ground_truth"]}
            for n, r in enumerate(rows)
        ],
        lambda example: rows[example["id"]][models[evalckpt.current().repeat]]["solution"],
        scorers={
            "correct": lambda example, output: (
                last_number(output) == last_number(example["answer"])
            ),
            "length": lambda example, output: len(output),
        },
        config={"model": "+".join(models)},
        key="id",
        version=1,
        repeats=len(models),
    )
