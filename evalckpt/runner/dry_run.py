"""What a dry run prints: what the task and the scorers depend on, and what the rest will cost."""

from collections.abc import Iterator, Mapping

from evalckpt.dependencies.fingerprints import CODE, VERSION, Dependencies
from evalckpt.limits.budget import Budget
from evalckpt.limits.rate import REQUESTS
from evalckpt.records.schema import Usage
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.files.tracker import owner_of
from evalckpt.runner.plan.planner import Planner
from evalckpt.store.read.costs import sample_costs
from evalckpt.store.values import add_usage
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import amount, brief, count, duration, keyword, task_or_scorer

_MAX_LINES = 60  # in each list


def _section(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield f"  {title}:"
        yield from (f"    {brief(line, 200)}" for line in lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        yield f"    and {len(lines) - _MAX_LINES:,} more"


def _most_specific(labels: list[str]) -> list[str]:
    """Drop the label of a container or object if some of its members are listed."""
    names = {label: label.partition(" in ")[0] for label in labels}
    holders = {name[:n] for name in names.values() for n, char in enumerate(name) if char in ".["}
    return [label for label, name in names.items() if name not in holders]


def describe_all(all_dependencies: Mapping[str, Dependencies], recorder: Recorder) -> Iterator[str]:
    """Yield the lines to print. `all_dependencies` is by scorer name, with "" for the task."""
    for name, dependencies in all_dependencies.items():
        yield f"The {task_or_scorer(name)}"
        descriptions = {CODE: "its own code", VERSION: "its version, in place of everything else"}
        labels = [
            descriptions.get(label, label) for label in dependencies.labels.values() or [VERSION]
        ]
        labels += recorder.user_files.owned_by(owner_of(recorder, name))
        labels += [
            f"{recorder.user_files.checker.project.name_of(path)} (watched)"
            for path in dependencies.watch
        ]
        labels += [
            f"the version of {library} (a change gives a note)"
            for library in dependencies.libraries
        ]
        yield from _section(
            "followed", _most_specific([n for n in labels if n not in dependencies.unfollowed])
        )
        yield from _section(
            "passed over", [f"{n}: {why}" for n, why in dependencies.excluded.items()]
        )
        yield from _section(
            "cannot be seen",
            [f"{descriptions.get(n, n)}: {why}" for n, why in dependencies.unfollowed.items()],
        )
    if any(dependencies.follows_files for dependencies in all_dependencies.values()):
        yield (
            "Other files are followed once a call has read them. Those that native code or another "
            f"process reads cannot be seen: name them in {keyword('watch')}."
        )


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
