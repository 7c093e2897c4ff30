"""How the settings and the scorers of two views differ."""

from evalckpt.store.read.headers import is_same_scorer
from evalckpt.store.read.view import View, header_differences
from evalckpt.text import brief


def settings_differences(a: View, b: View) -> list[str]:
    """Describe how two runs differ in their config, their task and its files."""
    return header_differences(a.rules.index, a.header, b.rules.index, b.header)


def changed_scorers(a: View, b: View) -> list[str]:
    """Return the names of the scorers that both runs have, but in different versions."""

    def is_same(name: str) -> bool:
        if (
            a.storage.address == b.storage.address
            and a.header.scorers[name] == b.header.scorers[name]
        ):
            return True
        files_a, files_b = a.files(a.header.scorers[name]), b.files(b.header.scorers[name])
        has_same_files = all(
            files_b.get(file, hashes) == hashes for file, hashes in files_a.items()
        )
        return has_same_files and is_same_scorer(a.header, b.header, name)

    return [name for name in a.header.scorers if name in b.header.scorers and not is_same(name)]


def surely_changed_scorers(a: View, b: View) -> list[str]:
    """Like `changed_scorers`, but without the scorers whose fingerprints cannot be compared.

    If only one of two runs is from the first release, even an unchanged scorer looks changed.
    """
    return [
        name
        for name in changed_scorers(a, b)
        if a.storage.address == b.storage.address
        or (name in a.header.scorer_parts) == (name in b.header.scorer_parts)
    ]


def scorer_differences(a: View, b: View) -> list[str]:
    """Describe which scorers were changed, added and removed between two views."""
    old, new = a.header.scorers, b.header.scorers
    kinds = dict.fromkeys(changed_scorers(a, b), "changed")
    kinds |= {name: "added" for name in new if name not in old}
    kinds |= {name: "removed" for name in old if name not in new}
    return [f"scorer: {brief(name)} ({kind})" for name, kind in kinds.items()]
