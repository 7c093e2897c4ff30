"""langfun's `lf.eval.v2` with its per-example checkpointer, and all that is optional turned off."""

import json
from pathlib import Path
from typing import Any

import langfun as lf
import pyglove as pg
from langfun.core.eval.v2.checkpointing import PerExampleCheckpointer
from workload import Example, Workload, is_correct

work = Workload()
case = work.case


@pg.functor()
def gsm8k() -> list[Example]:
    return work.examples


class Correct(lf.eval.v2.metrics.Match):
    def match(self, example_input: Any, output: str) -> bool:
        return is_correct(example_input, output)


class Recorded(lf.eval.v2.Evaluation):
    def process(self, example: Any) -> str:
        return work.task(example.input)


def evaluate(**keywords: Any) -> int:
    experiment = Recorded(inputs=gsm8k(), metrics=[Correct()], max_workers=case.workers)
    checkpointer = PerExampleCheckpointer(enable_inprogress_file=False, max_ckpt_loading_threads=1)
    experiment.run(
        case.folder,
        runner="sequential" if case.workers == 1 else "parallel",
        plugins=[checkpointer],
        use_cache="no",
        generate_example_html="no",
        progress_tracker=None,
        **keywords,
    )
    rate = experiment.metrics[0].matches
    return round(rate.total * float(rate))


def begin() -> int:
    return evaluate(example_ids=list(range(1, case.examples * 9 // 10 + 1)))


def audit() -> None:
    evaluate()
    saved = [json.loads(p.read_bytes()) for p in Path(case.folder).rglob("checkpoint_*.jsonl")]
    work.audit({record["input"]["id"]: record["output"] for record in saved})


work.measure(globals()[case.do])
