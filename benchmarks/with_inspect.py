"""Inspect's `eval_set`, with no display. The option "unbuffered" turns its crash buffer off."""

import os
from typing import Any

from workload import Workload, number_in

work = Workload()
case = work.case
# Inspect keeps its crash buffer in the user's folders, and reads these at import.
os.environ.update(XDG_DATA_HOME=f"{case.folder}/data", XDG_CACHE_HOME=f"{case.folder}/cache")

import anyio  # noqa: E402
import inspect_ai  # noqa: E402
from inspect_ai import dataset, model, scorer, solver  # noqa: E402
from inspect_ai import log as logs  # noqa: E402


@solver.solver
def recorded() -> Any:
    async def solve(state: Any, generate: Any) -> Any:
        if case.do == "begin" and work.calls >= case.examples * 9 // 10:
            raise RuntimeError("The last tenth is left for the resume.")
        if case.task_seconds:
            await anyio.sleep(case.task_seconds)
        text = work.answer({"id": state.sample_id, **state.metadata})
        state.output = model.ModelOutput.from_content("recorded", text)
        return state

    return solve


@scorer.scorer(metrics=[scorer.mean()])
def correct() -> Any:
    async def score(state: Any, target: Any) -> Any:
        return scorer.Score(value=int(number_in(state.output.completion) == target.text))

    return score


@inspect_ai.task
def gsm8k() -> Any:
    samples = [
        dataset.Sample(
            e["question"], target=e["target"], id=e["id"], metadata={"solution": e["solution"]}
        )
        for e in work.examples
    ]
    return inspect_ai.Task(samples, solver=recorded(), scorer=correct())


def evaluate() -> int | None:
    _, (log,) = inspect_ai.eval_set(
        gsm8k(),
        f"{case.folder}/logs",
        model="mockllm/model",
        max_samples=case.workers if case.workers > 1 else None,
        log_realtime=case.option != "unbuffered",
        retry_attempts=1,
        display="none",
        ctl_server=False,
    )
    if log.status != "success":
        return None
    return round(log.results.scores[0].metrics["mean"].value * log.results.completed_samples)


def audit() -> None:
    if evaluate() is None:
        raise SystemExit("The resume failed.")
    log = logs.read_eval_log(logs.list_eval_logs(f"{case.folder}/logs")[0])
    work.audit({sample.id: sample.output.completion for sample in log.samples})


begin = evaluate
work.measure(globals()[case.do])
