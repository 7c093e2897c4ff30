"""Usage: python benchmarks/published_outputs.py FOLDER. Compares our verdicts with published ones.

The folder holds clones of any of these, or just their files of outputs: TIGER-AI-Lab/MMLU-Pro,
suzgunmirac/BIG-Bench-Hard, QwenLM/Qwen2.5-Math and huggingface/Math-Verify. The script prints the
table of docs/benchmarks.md, or with `--disagreements` each output on which the verdicts differ.
"""

import argparse
import ast
import json
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalckpt import BadInput, Match
from evalckpt.store.values import NoAnswer, ReadScore, Score


class Graded(NamedTuple):
    """A published output, with its authors' verdict."""

    method: str
    target: str
    output: str
    is_right: bool


Outputs = Iterator[tuple[str, Graded]]  # each with the name of its row in the table


def mmlu_pro(folder: Path) -> Outputs:
    """The verdict is the letter that the authors' script has stored as `pred`."""
    for path in sorted(folder.rglob("model_outputs_*.zip")):
        model = path.stem.removeprefix("model_outputs_").rpartition("_")[0]
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if n.endswith(".json") and "__MACOSX" not in n]
            rows = [row for name in names for row in json.loads(archive.read(name))]
        for row in filter(lambda row: isinstance(row, dict), rows):
            output = row.get("model_outputs") or row.get("generated_text") or ""
            graded = Graded("choice", row["answer"], output, row["pred"] == row["answer"])
            yield f"MMLU-Pro, {model}", graded


def big_bench_hard(folder: Path) -> Outputs:
    """Only each task's accuracy is published. The verdicts here are checked against it."""
    for metrics in sorted(folder.rglob("*_eval_metrics.jsonl")):
        path = metrics.with_name(metrics.name.replace("_eval_metrics.jsonl", ".json"))
        rows = json.loads(path.read_bytes())["outputs"]
        answers = [row["prediction"].rpartition("So the answer is")[2].strip() for row in rows]
        verdicts = [a.removesuffix(".") == r["target"] for a, r in zip(answers, rows, strict=True)]
        published = json.loads(metrics.read_bytes())["accuracy"]
        if abs(100 * sum(verdicts) / len(rows) - published) > 0.01:
            raise SystemExit(f"The verdicts of {path} do not give its published {published}%.")
        for row, verdict in zip(rows, verdicts, strict=True):
            graded = Graded("answer", row["target"], row["prediction"], verdict)
            yield f"BIG-Bench Hard, {path.parent.name}", graded


def qwen_math(folder: Path) -> Outputs:
    for path in sorted(folder.rglob("math_cot_*.jsonl")):
        for row in map(json.loads, path.read_bytes().splitlines()):
            for output, verdict in zip(row["code"], row["score"], strict=True):
                yield "Qwen2.5-Math, MATH", Graded("math", row["answer"], output, verdict)


def math_verify(folder: Path) -> Outputs:
    """Its graded outputs are the parameters of its tests, which are parsed and never run."""
    for name in "all", "boxed", "numina_cases", "open_thoughts", "yujianll":
        for path in sorted(folder.rglob(f"test_{name}.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                with suppress(ValueError, TypeError):
                    target, output, verdict = ast.literal_eval(node)
                    if isinstance(node, ast.Tuple) and {type(target), type(output)} == {str}:
                        yield "Math-Verify's tests", Graded("math", target, output, bool(verdict))


def score(graded: Graded) -> Score:
    try:
        return Match(graded.method, "target")._score({"target": graded.target}, graded.output)
    except BadInput as error:
        return Score(None, str(error))


def cause(ours: Score) -> str:
    """Say what kind of output it is on which the two verdicts differ."""
    if isinstance(ours, NoAnswer):
        return "no answer"
    if isinstance(ours, ReadScore) and ours.has_conflict:
        return "two answers"
    return "fallback" if isinstance(ours, ReadScore) and ours.is_fallback else "other"


def table_row(name: str, counts: Counter[str]) -> str:
    ours, published = (100 * counts[side] / counts["all"] for side in ("ours", "published"))
    causes = ("no answer", "two answers", "fallback", "other")
    parts = [f"{100 * counts[one] / counts['all']:+.1f}" for one in causes]
    cells = [name, f"{counts['all']:,}", f"{ours:.1f}", f"{published:.1f}", *parts]
    return "| " + " | ".join("" if cell in ("+0.0", "-0.0") else cell for cell in cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--disagreements", action="store_true")
    arguments = parser.parse_args()
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for source in mmlu_pro, big_bench_hard, qwen_math, math_verify:
        for name, graded in source(arguments.folder):
            ours = score(graded)
            rows[name].update(all=1, ours=int(bool(ours.value)), published=int(graded.is_right))
            rows[name][cause(ours)] += bool(ours.value) - graded.is_right
            if arguments.disagreements and bool(ours.value) != graded.is_right:
                print(json.dumps({"outputs": name, **graded._asdict(), "ours": ours.explanation}))
    if not rows:
        raise SystemExit(f"There are no published outputs under {arguments.folder}.\n{__doc__}")
    if not arguments.disagreements:
        print("| outputs | n | ours | published | no answer | two answers | fallback | other |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        print(*(table_row(name, counts) for name, counts in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
