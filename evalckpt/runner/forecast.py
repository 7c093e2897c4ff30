"""Estimating the cost and the time of the rest of a run from its finished results."""

from collections.abc import Iterator

from evalckpt.records.schema import Usage
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.job.budget import Budget
from evalckpt.runner.job.pace import REQUESTS
from evalckpt.runner.plan.planner import Planner
from evalckpt.store.read.costs import sample_costs
from evalckpt.store.values import add_usage
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import amount, brief, count, duration


def forecast(recorder: Recorder, planner: Planner, arguments: Arguments) -> Iterator[str]:
    """Yield the sentences of the estimate that a dry run prints."""
    calls = planner.calls_left()
    if not any(calls.values()):
        return
    costs = sample_costs(recorder.rules)
    if not costs.size:
        yield "Nothing has finished yet to judge its cost by. Try a few examples first, with limit."
        return
    total: Usage = {}
    for name, number in calls.items():
        add_usage(total, {what: n * number for what, n in costs.usage.get(name, {}).items()})
    seconds = costs.seconds * calls[""] / (arguments.workers or 1)
    rate, shards = arguments.rate or {}, arguments.shard[1] if arguments.shard else 1
    needed = total | {REQUESTS: costs.requests * calls[""] / (arguments.batch_size or 1)}
    seconds = max([seconds, *(needed.get(n, 0) * 60 * shards / most for n, most in rate.items())])
    parts = [amount(n if n < 1000 else round(n), what) for what, n in total.items() if n]
    parts += [f"{duration(seconds)} of task calls"] if calls[""] else []
    most = "at most about" if recorder.rules.header.replays else "about"
    if parts:
        sample = count(costs.size, "finished result")
        yield f"Judging by {sample}, the rest takes {most} {', '.join(parts)}."
    if unknown := [name for name, number in calls.items() if number and name not in costs.usage]:
        yield f"That leaves out scorers that have not run yet: {brief(', '.join(unknown), 200)}."
    if models := recorder.spending.unpriced_models():
        yield f"The price of {brief(', '.join(models), 200)} is unknown, and so left out."
    budget = Budget(arguments.budget or {}, arguments.shard)
    budget.add_spent(recorder.spent_by_shard())
    for name in budget.caps:
        if total.get(name, 0) > (left := budget.left(name)):
            yield f"The budget has only {amount(left, name)} left, so the run will stop early."
