"""Lists, for a dry run, which dependencies of the task and the scorers are followed."""

from collections.abc import Iterator, Mapping

from evalckpt.inspection.makeup import CODE, VERSION, Makeup
from evalckpt.runner.job.files import owner_of
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, keyword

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


def describe_all(makeups: Mapping[str, Makeup], recorder: Recorder) -> Iterator[str]:
    """Yield the lines to print. `makeups` is by scorer name, with "" for the task."""
    for name, makeup in makeups.items():
        yield f"The scorer {name!r}" if name else "The task"
        descriptions = {CODE: "its own code", VERSION: "its version, in place of everything else"}
        labels = [descriptions.get(label, label) for label in makeup.labels.values() or [VERSION]]
        labels += recorder.user_files.owned_by(owner_of(recorder, name))
        labels += [
            f"{recorder.user_files.checker.project.name_of(path)} (watched)"
            for path in makeup.watch
        ]
        labels += [
            f"the version of {library} (a change gives a note)" for library in makeup.libraries
        ]
        yield from _section(
            "followed", _most_specific([n for n in labels if n not in makeup.unseen])
        )
        yield from _section("passed over", [f"{n}: {why}" for n, why in makeup.passed_over.items()])
        yield from _section(
            "cannot be seen",
            [f"{descriptions.get(n, n)}: {why}" for n, why in makeup.unseen.items()],
        )
    if any(makeup.follows_files for makeup in makeups.values()):
        yield (
            "Other files are followed once a call has read them. Those that native code or another "
            f"process reads cannot be seen: name them in {keyword('watch')}."
        )
