"""What a dry run says of the task and the scorers: what is followed, and what is not."""

from collections.abc import Iterator, Mapping

from evalckpt.inspection.makeup import CODE, VERSION, Makeup
from evalckpt.runner.job.files import owner_of
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief, keyword

_MOST_LINES = 60  # in each list


def _section(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield f"  {title}:"
        yield from (f"    {brief(line, 200)}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"    and {len(lines) - _MOST_LINES:,} more"


def _most_exact(labels: list[str]) -> list[str]:
    """Without a container or an object whose members are listed."""
    names = {label: label.partition(" in ")[0] for label in labels}
    holders = {name[:n] for name in names.values() for n, char in enumerate(name) if char in ".["}
    return [label for label, name in names.items() if name not in holders]


def describe_all(makeups: Mapping[str, Makeup], recorder: Recorder) -> Iterator[str]:
    for name, makeup in makeups.items():
        yield f"The scorer {name!r}" if name else "The task"
        own = {CODE: "its own code", VERSION: "its version, which stands in for all else"}
        labels = [own.get(label, label) for label in makeup.labels.values() or [VERSION]]
        labels += recorder.user_files.owned_by(owner_of(recorder, name))
        labels += [
            f"{recorder.user_files.checker.project.name_of(path)} (watched)"
            for path in makeup.watch
        ]
        labels += [
            f"the version of {library} (a change gives a note)" for library in makeup.libraries
        ]
        yield from _section("followed", _most_exact([n for n in labels if n not in makeup.unseen]))
        yield from _section("passed over", [f"{n}: {why}" for n, why in makeup.passed_over.items()])
        yield from _section(
            "cannot be seen", [f"{own.get(n, n)}: {why}" for n, why in makeup.unseen.items()]
        )
    if any(makeup.follows_files for makeup in makeups.values()):
        yield (
            "Other files are followed once a call has read them. Those that native code or another "
            f"process reads cannot be seen: name them in {keyword('watch')}."
        )
