"""Builds the errors that refuse changed settings. Each says what differs and how to continue."""

from collections.abc import Container
from itertools import chain

from evalckpt.dependencies.fingerprints import SETTINGS
from evalckpt.errors import ConfigMismatch
from evalckpt.fs.system import quoted
from evalckpt.records.schema import FINGERPRINTS, Header, OutputEntry
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import differences, headers_of
from evalckpt.store.read.rules import Rules, identity_of
from evalckpt.store.settings.edit_checks import Finding
from evalckpt.text import count, keyword


def _could_replay(index: Index, new: Header, is_a_chat: bool) -> bool:
    """Whether an update could inherit any saved step.

    If the task itself is a `Chat`, any change to its settings changes every request.
    """
    sources = {
        old.identity
        for old in headers_of(index)
        if old.cache_salt == new.cache_salt
        and not (is_a_chat and SETTINGS in (old.task or ()) and old.config != new.config)
    }
    steps = chain(*index.all.steps.values(), *index.all.requests.values())
    return any(step.function and identity_of(step) in sources for step in steps)


def mismatch(
    index: Index,
    old: Header,
    new: Header,
    changes: dict[str, str],
    is_a_chat: bool,
    finding: Finding,
    incidental: Container[str],
) -> ConfigMismatch:
    """Build the refusal. It suggests `ignore` only if every changed label is in `incidental`."""
    rules = Rules(index, old)
    saved = sum(
        any(type(entry) is OutputEntry for entry in rules.history(slot))
        for slot in index.all.results
    )
    found = [*differences(old, new, changes), *finding.differences]
    could_replay = _could_replay(index, new, is_a_chat)
    if finding.examples and not (finding.differences or finding.doubt):
        found.append("No request differs in the examples checked, so an update may cost no call.")
    elif could_replay and not finding.differences:
        found.append("If the change alters no request, an update may cost no call.")
    lines = "".join(f"  {line}\n" for line in found)
    what = f"{count(saved, 'saved output')} {'is' if saved == 1 else 'are'}"
    update, restart, keep = (
        keyword("on_change", f'"{way}"', way) for way in ("update", "restart", "keep")
    )
    advice = "Use"
    if could_replay:
        advice = (
            f"Pass {update} to run the task again\nand pay only for the calls that differ. Or use"
        )
    message = (
        f"{index.storage.label} was made with different settings:\n{lines}"
        f"Its {what if saved else 'saved work is'} untouched. {advice} a new path, or pass\n"
        f"{restart} to start again or {keep} to reuse them."
    )
    can_ignore = all(label in incidental for label in changes) and not finding.differences
    is_comparable = old.fingerprints == FINGERPRINTS and old.config_hash == new.config_hash
    if changes and can_ignore and is_comparable:
        names = [label.partition(" in ")[0] for label in changes][:3]
        ignore = keyword("ignore", repr(names), " ".join(map(quoted, names)))
        message += f"\nTo pass over what never changes an output, name it: {ignore}."
    return ConfigMismatch(message)


def check_same_model(label: str, imported: Header, new: Header) -> None:
    """Raise if a task names another model than the imported run that it continues.

    The other tool's code cannot be compared with the task, so the model is the only check.
    """
    models = [header.config.get("model") for header in (imported, new)]
    # One tool says "openai/gpt-4o" where another says "gpt-4o".
    if all(models) and len({str(model).rpartition("/")[2] for model in models}) > 1:
        raise ConfigMismatch(
            f"{label} was imported from {imported.imported}, whose model was {models[0]!r:.80} and "
            f"not {models[1]!r:.80}. It is untouched. Use a new path, or, if those are one model, "
            f"pass {keyword('on_change', repr('keep'), 'keep')}."
        )
