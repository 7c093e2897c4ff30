"""The entry points: `evaluate` and `aevaluate`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

from evalckpt.analysis.run import Run
from evalckpt.fs import PathLike
from evalckpt.runner.arguments import KEYWORDS, Arguments, Task
from evalckpt.runner.engines.event_loop import on_a_thread
from evalckpt.runner.evaluation import Evaluation, Start
from evalckpt.runner.job.context import ACTIVE

P = ParamSpec("P")


def _taking(declaration: Callable[P, Arguments]) -> Callable[P, Run]:
    """`evaluate` has the signature of `Arguments`, for type checkers and for `help`."""

    def evaluate(*args: P.args, **kwargs: P.kwargs) -> Run:
        """Run `task` on each example, saving each output and score as it finishes.

        Call it again with the same `path` to resume: only what is left is run.

        Args:
            path: A folder, or any fsspec URL.
            examples: Any iterable, a pandas DataFrame or a Hugging Face `Dataset`.
            task: `task(example) -> output`, plain or async.
        """
        return Evaluation(Start(declaration(*args, **kwargs))).run()

    lines = [f"    {keyword.name}: {keyword.metadata['about']}" for keyword in KEYWORDS]
    evaluate.__doc__ = "\n".join([inspect.getdoc(evaluate) or "", *lines])
    evaluate.__qualname__ = "evaluate"
    vars(evaluate)["__signature__"] = inspect.signature(declaration).replace(return_annotation=Run)
    return evaluate


evaluate = _taking(Arguments)


async def aevaluate(path: PathLike, examples: Iterable[Any], task: Task, **keywords: Any) -> Run:
    """`evaluate`, awaited, with the same keywords.

    Async tasks and scorers run on the caller's event loop. Cancelling it is like Ctrl-C: calls
    in flight get a short grace, and are saved.
    """
    import asyncio

    evaluation = Evaluation(Start(Arguments(path, examples, task, **keywords)))

    def run() -> Run | BaseException:
        try:
            return evaluation.run_with(loop)
        except BaseException as error:  # An interrupt must reach the caller, not the loop.
            return error

    loop = asyncio.get_running_loop()
    with evaluation.signals.handled():
        running = asyncio.ensure_future(on_a_thread(run))
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError as error:
                evaluation.stop.interrupt(error)
        outcome = (evaluation.stop.interrupted and evaluation.stop.cause) or running.result()
    if isinstance(outcome, BaseException):
        # An interrupt that leaves an asyncio task ends the loop, which the other runs need to
        # finish their calls. A run inside another run's task cannot wait for that run.
        while evaluation.signals.others_are_stopping and ACTIVE.get(None) is None:
            await asyncio.sleep(0.01)
        raise outcome
    return outcome
