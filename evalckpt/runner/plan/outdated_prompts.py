"""Finds saved work whose prompt a `Chat` would now fill differently, under the same settings.

Earlier releases sent an image as text, and showed a null among the options. Also, a relative
path leads to another image if the dataset is read from another folder. Both affect only some
examples, so only those examples are set back to pending.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.dependencies.file_hashes import is_foreign
from evalckpt.dependencies.fingerprints import Declared, Dependencies
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.records.decoding import restore
from evalckpt.records.schema import OutputEntry, ResultEntry, ScoreEntry
from evalckpt.store.examples import ExampleId, in_shard, slot_of
from evalckpt.store.rows import DatasetPass
from evalckpt.store.write.recorder import Recorder
from evalckpt.store.write.reruns import Target
from evalckpt.text import count


def check_images(task: Any, rows: Iterable[tuple[ExampleId, Any]]) -> None:
    """If the task is a `Chat`, refuse an example whose image is missing or is no image."""
    for example, row in rows if Declared.has_prompts(task) else ():
        try:
            task._check_images(row)
        except BadInput as error:
            raise BadInput(f"The example {example.key!r:.60} cannot be sent. {error}") from None


def _chats_of(code: Dependencies) -> list[Declared]:
    return [one for one in (code.function, *code.declared) if Declared.has_prompts(one)]


class OutdatedPrompts:
    """Discards the outputs and scores whose prompts are out of date.

    `code` has each scorer's dependencies by its name, and the task's under "".
    """

    def __init__(self, recorder: Recorder, code: Mapping[str, Dependencies]) -> None:
        self._recorder, self._rules = recorder, recorder.rules
        has_earlier_work = bool(self._rules.earlier_writers)
        self._chats = {name: _chats_of(one) for name, one in code.items() if has_earlier_work}
        task = code[""]
        self._function = task.function
        has_images = Declared.has_prompts(task.function) and recorder.user_files.has_example_files
        self._image_task = task.function if has_images and task.follows_files else None

    def discard(self, rows: DatasetPass) -> None:
        if not (self._image_task or any(self._chats.values())):
            return
        outputs: list[Target] = []
        scores: list[Target] = []
        for example, row in rows.rows() if rows.is_sequence else self._saved_rows():
            for entry in self._outputs(example):
                if self._has_outdated_output(entry, row):
                    check_images(self._function, [(example, row)])  # before anything is discarded
                    outputs.append((example.key, entry.repeat))
                elif self._has_outdated_score(entry, example, row):
                    scores.append((example.key, entry.repeat))
        for targets, verb in ((outputs, "made"), (scores, "scored")):
            if targets:
                self._recorder.begin_rerun(targets, scores_only=targets is scores)
                self._recorder.notes.append(
                    f"{count(len(targets), 'saved output')} will be {verb} again, since the prompt "
                    "now has other images or options. Earlier releases sent an image as text, and "
                    "showed a null as an option."
                )

    def _outputs(self, example: ExampleId) -> Iterator[ResultEntry]:
        if in_shard(example.key, self._recorder.shard):
            for repeat in range(self._rules.header.repeats or 1):
                entry = self._rules.entry(slot_of(example.key, repeat), example.hash)
                if type(entry) is OutputEntry:
                    yield entry

    def _saved_rows(self) -> Iterator[tuple[ExampleId, Any]]:
        """Yield the examples as the run has stored them, since a stream cannot be read ahead."""
        rules = self._rules
        for example in list(self._recorder.known.values()):
            if entry := next(self._outputs(example), None):
                with suppress(EvalckptError):
                    stored = rules.input_json(
                        entry, example.whole, rules.read(entry.position).input
                    )
                    yield example, restore(stored, rules.read_blob, "The example")

    def _had_other_prompt(self, name: str, entry: ResultEntry | ScoreEntry, row: Any) -> bool:
        chats = self._chats.get(name)
        if not (chats and self._rules.is_earlier_work(entry)):
            return False
        return any(chat._prompt_differs_from_format2(row) for chat in chats)

    def _has_outdated_output(self, entry: ResultEntry, row: Any) -> bool:
        if self._had_other_prompt("", entry, row):
            return True
        if not (self._image_task and entry.files):
            return False
        checker = self._recorder.user_files.checker
        paths = {checker.project.name_of(path): path for path in self._image_task._files_for(row)}
        return not entry.files.keys() <= paths.keys() and any(
            checker.at(path, is_raw=True).hash not in entry.files.values()
            for name, path in paths.items()
            if name not in entry.files and not is_foreign(path, checker.project)
        )

    def _has_outdated_score(self, entry: ResultEntry, example: ExampleId, row: Any) -> bool:
        scores = self._rules.score_entries(entry, example.whole) if self._chats else {}
        return any(self._had_other_prompt(n, score, row) for n, score in scores.items())
