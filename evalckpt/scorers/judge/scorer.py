"""The `Judge` scorer: its settings, its calls, and the score that follows from the replies."""

import inspect
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextvars import copy_context
from copy import copy
from functools import cached_property
from typing import Any

from evalckpt.analysis.run import Run
from evalckpt.analysis.wins import LOSS, TIE, WIN
from evalckpt.calls.context import current, outside_attempt
from evalckpt.calls.owners import active_steps
from evalckpt.calls.step import step
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.dependencies.subjects import as_names
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.fs import PathLike, StorageOptions, open_storage
from evalckpt.limits.limiter import Halted
from evalckpt.models.batch import Batch
from evalckpt.models.chat import Chat
from evalckpt.models.prompt_values import PromptValues
from evalckpt.records.encoding import digest
from evalckpt.runner.until import as_range
from evalckpt.scorers.judge.baseline import BaselineOutputs, NoBaseline
from evalckpt.scorers.judge.prompt import JudgePrompt, code_for
from evalckpt.scorers.judge.replies import Reply, as_reply, read_verdicts
from evalckpt.scorers.judge.verdicts import A_OR_B, YES_OR_NO, VerdictReader, marks
from evalckpt.store.examples import ExampleId
from evalckpt.store.values import ComparedScore, OrderDecided, Score, is_cut_off

_VERSION = 2  # Raise this when the prompt or any reading changes, so that runs are scored again.

# A generator that yields each call's result and receives it back awaited, so that one body serves
# plain and async judges.
_Judging = Generator[Any, Any, Score]


def _comparison(verdicts: list[str], replies: list[Reply], against: str) -> Score:
    """Score a pair, given the verdicts with this run's output first and with it second."""
    outcomes = {{"A": WIN, "B": LOSS}.get(verdicts[0], TIE)}
    outcomes.add({"B": WIN, "A": LOSS}.get(verdicts[1], TIE))
    reasons = "With this output as A:\n{}\n\nWith this output as B:\n{}".format(
        *(reply.text.strip() for reply in replies)
    )
    if len(outcomes) > 1:
        why = f"A tie, since the verdict changed with the order.\n\n{reasons}"
        return OrderDecided(TIE, why, against=against)
    return ComparedScore(outcomes.pop(), reasons, against=against)


def _drive(judging: _Judging) -> Any:
    """Return the score, or an awaitable for it as soon as a call has returned an awaitable."""
    returned = None
    try:
        while not inspect.isawaitable(returned := judging.send(returned)):
            pass
    except StopIteration as end:
        return end.value
    return _drive_async(judging, returned)


async def _drive_async(judging: _Judging, returned: Any) -> Any:
    try:
        while True:
            returned = judging.send(await returned if inspect.isawaitable(returned) else returned)
    except StopIteration as end:
        return end.value


class Judge(Declared):
    """A scorer that asks a model whether an output meets a rubric.

    The judge's reasons are the score's explanation. A reply with no certain verdict is an error.

    Args:
        chat: A `Chat`, a `Batch`, or any plain or async function from a prompt to a text.
        rubric: What to judge. It may name the example's fields, as a `Chat`'s prompt does.
        scale: The lowest and the highest mark. Without it, the score is yes or no.
        against: A `Run`, or the path of a run or a revision. The judge then compares the two runs'
            outputs in both orders, and the score is 1 for a win, 0.5 for a tie and 0 for a loss.
        fields: The fields that the judge sees. By default, the question and any reference.
        jinja: Whether the rubric is a Jinja template.
    """

    _has_prompts = True
    _baseline_hash = ""

    def __init__(
        self,
        chat: Callable[[Any], Any],
        rubric: str,
        *,
        scale: tuple[float, float] | None = None,
        against: Run | PathLike | None = None,
        fields: Iterable[str] | None = None,
        jinja: bool = False,
    ) -> None:
        if not callable(chat):
            raise BadInput(
                'A judge is a Chat, such as Chat("my-model"), or a function from a prompt to a '
                f"text, not {chat!r:.60}."
            )
        if not (isinstance(rubric, str) and rubric.strip()):
            raise BadInput(
                f"The rubric must be a text that says what to judge, not {rubric!r:.60}."
            )
        if scale is not None and against is not None:
            raise BadInput("A judge either gives a mark or compares with a baseline. Choose one.")
        if not (against is None or isinstance(against, Run | str | os.PathLike)):
            raise BadInput(f"The judge's baseline must be a Run or a path, not {against!r:.60}.")
        scale = None if scale is None else as_range("The judge's scale", scale)
        names = None if fields is None else as_names("fields", fields)
        self._chat, self._against, rubric = chat, against, rubric.strip()
        self._settings = {"rubric": rubric, "jinja": jinja, "scale": scale, "fields": names}
        self._prompt = JudgePrompt(rubric, jinja, names, scale)
        self._answers = A_OR_B if against is not None else marks(*scale) if scale else YES_OR_NO
        self._scale = scale if against is None else (LOSS, WIN)
        self._uses_batches = isinstance(chat, Declared) and chat._uses_batches

    @cached_property
    def _baseline(self) -> BaselineOutputs | None:
        return None if self._against is None else outside_attempt(BaselineOutputs, self._against)

    def settings(self) -> dict[str, Any]:
        # When the baseline changes, every output is scored again. That is free wherever the pair
        # is the same, since equal requests are replayed.
        baseline = self._baseline and self._baseline.hash
        shown = [sorted(self._prompt.inputs), self._prompt.target]
        own = {**self._settings, "shown": shown, "baseline": baseline, "version": _VERSION}
        return {**own, "chat": self._chat.settings()} if type(self._chat) is Chat else own

    def _functions(self) -> dict[str, Any]:
        return {} if type(self._chat) is Chat else {"chat": self._chat}

    def _for_start(
        self,
        path: PathLike,
        inputs: list[str] | None,
        storage_options: StorageOptions,
        will_call: bool,
    ) -> "Judge":
        if will_call and isinstance(self._chat, Chat):
            require("openai", "A judge that is a Chat")
        judge = copy(self)
        judge._prompt = copy(self._prompt)
        if self._settings["fields"] is None:
            judge._prompt.inputs = inputs or ()
        if self._against is not None:
            judge._baseline = baseline = BaselineOutputs(self._against, storage_options)
            judge._baseline_label, judge._baseline_hash = baseline.label, baseline.hash
            if baseline.unpinned_address == open_storage(path, storage_options).address:
                raise BadInput(
                    f"The judge's baseline {baseline.label} is this run itself. Name one of its "
                    f"revisions, such as {baseline.label}@1. `evalckpt status` lists them."
                )
        return judge

    def _check_dataset(self, examples: Iterable[ExampleId]) -> None:
        if self._baseline:
            self._baseline.check_shares_any(examples)

    def _check(self, example: Any) -> str:
        self._prompt.check(example)
        return ""

    def _call(self, content: Any) -> Any:
        if isinstance(chat := self._chat, Chat):
            return chat._answer([{"role": "user", "content": content}])
        return chat(content) if isinstance(chat, Batch) else step("judge", chat, content)

    def _ask(self, contents: Sequence[Any]) -> Generator[Any, Any, list[Reply]]:
        steps, replies, halt = active_steps(), [], None
        calls = steps.calls if steps else []
        for content in contents:
            first = len(calls)
            if steps:
                steps.summary.cut_off = False
                steps.context.metadata.pop("finish_reason", None)
            try:
                # In a context of its own, a call that waits for a batch does not halt the next
                # call. So both orders go into one batch.
                returned = yield copy_context().run(self._call, content)
            except Halted as error:
                if not self._uses_batches:
                    raise
                halt = error
                continue
            was_cut_off = steps and (steps.summary.cut_off or is_cut_off(steps.context.metadata))
            replies.append(as_reply(returned, bool(was_cut_off), calls[first:]))
        if halt:
            raise halt
        return replies

    def _other_output(self, baseline: BaselineOutputs, example: Any) -> Any:
        context = current()
        if context._job:
            return baseline.output_for(context._job.id, context.repeat)
        # There is no job when a saved score is being checked, so hash the example here.
        whole = digest(example, lenient=True)
        return baseline.output_for(ExampleId(context.key, whole, whole), context.repeat)

    def _judge(self, example: Any, output: Any) -> _Judging:
        outputs, against = [output], ""
        if self._baseline:
            try:
                outputs.append(self._other_output(self._baseline, example))
            except NoBaseline as why:
                return Score(None, str(why))
            if digest(outputs[0], lenient=True) == (against := digest(outputs[1], lenient=True)):
                return ComparedScore(
                    TIE, "A tie, since the outputs are identical.", against=against
                )
        values, code = PromptValues(), code_for(outputs)
        texts = ["" if one is None else values.text(one) for one in outputs]
        reader = VerdictReader(self._answers, texts, code)
        orders = [texts, texts[::-1]] if self._baseline else [texts]
        replies = yield from self._ask(
            [self._prompt.content(example, one, values, code, reader.needs_code) for one in orders]
        )
        verdicts = read_verdicts(reader, replies)
        if self._baseline:
            return _comparison(verdicts, replies, against)
        return Score(verdicts[0], replies[0].text.strip())

    def __call__(self, example: Any, output: Any) -> Any:
        """Return the `Score`, or an awaitable for it if the judge is an async function."""
        return _drive(self._judge(example, output))
