"""Replay a model's recorded GSM8K solutions, and score them. Kill it and start it again.

FILE is example_model_solutions.jsonl, from github.com/openai/grade-school-math
(Cobbe et al., 2021).
"""

import argparse
import json
import threading
import time
from pathlib import Path
from typing import Any

import evalckpt

CALLS_LOCK = threading.Lock()

MODELS = ["175b_verification", "175b_finetuning", "6b_verification", "6b_finetuning"]


def final_answer(text: str) -> str:
    return text.rpartition("A:")[2].strip().replace(",", "")


def is_correct(example: dict[str, Any], output: str) -> bool:
    return final_answer(output) == final_answer(example["answer"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--run", help="a folder or URL (default: runs/gsm8k/MODEL)")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.02, help="how long a call takes")
    parser.add_argument("--calls", type=Path, help="a file that gets a line for each call")
    arguments = parser.parse_args()

    rows = [json.loads(line) for line in arguments.file.read_bytes().splitlines()]
    examples = [
        {"id": number, "question": row["question"], "answer": row["ground_truth"]}
        for number, row in enumerate(rows)
    ]
    recorded = {row["question"]: row[arguments.model]["solution"] for row in rows}

    def solve(example: dict[str, Any]) -> str:
        """Stands in for a call to the model."""
        if arguments.calls:
            with CALLS_LOCK, arguments.calls.open("a") as calls:
                calls.write(f"{evalckpt.current().key}\n")
        time.sleep(arguments.seconds)
        return recorded[example["question"]]

    run = evalckpt.evaluate(
        arguments.run or f"runs/gsm8k/{arguments.model}",
        examples,
        solve,
        scorers={"correct": is_correct},
        config={"model": arguments.model},
        key="id",
        inputs=["question"],
        workers=arguments.workers,
    )
    print(run)
    correct = run.filter(lambda result: result.scores.get("correct"))
    print(f"{arguments.model}: {len(correct):,} of {len(run):,} correct")


if __name__ == "__main__":
    main()
