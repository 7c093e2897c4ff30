"""The entry points: `evaluate` and `aevaluate`."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec

from evalckpt.analysis.run import Run
from evalckpt.calls.context import ACTIVE
from evalckpt.runner.arguments import KEYWORDS, Arguments
from evalckpt.runner.engines.event_loop import on_a_thread
from evalckpt.runner.evaluation import Evaluation, Start

P = ParamSpec("P")


def publish_signature(function: Callable[..., Any], signature: inspect.Signature) -> None:
    """Show `signature` in `help` and `inspect.signature`, and document its keywords."""
    lines = [
        f"    {keyword.name}: {keyword.metadata['about']}"
        for keyword in KEYWORDS
        if keyword.name in signature.parameters
    ]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])
    function.__qualname__ = function.__name__
    vars(function)["__signature__"] = signature


def _entry_points(
    declaration: Callable[P, Arguments],
) -> tuple[Callable[P, Run], Callable[P, Coroutine[Any, Any, Run]]]:
    """Make `evaluate` and `aevaluate`. Type checkers give both the parameters of `declaration`."""

    def evaluate(*args: P.args, **kwargs: P.kwargs) -> Run:
        """Run `task` on each example, saving each output and score as it finishes.

        Call it again with the same `path` to resume: only what is left is run.

        Args:
            path: A folder, or any fsspec URL.
            examples: Any iterable, a pandas DataFrame or a Hugging Face `Dataset`.
            task: `task(example) -> output`, plain or async.
        """
        return Evaluation(Start(declaration(*args, **kwargs))).run()

    async def aevaluate(*args: P.args, **kwargs: P.kwargs) -> Run:
        """Do what `evaluate` does, without blocking the caller's event loop.

        Async tasks and scorers run on that loop. Cancelling the call is like pressing Ctrl-C:
        calls in flight get a few seconds to finish, and are saved.

        Args:
            path: A folder, or any fsspec URL.
            examples: Any iterable, a pandas DataFrame or a Hugging Face `Dataset`.
            task: `task(example) -> output`, plain or async.
        """
        return await _run_beside_the_loop(Evaluation(Start(declaration(*args, **kwargs))))

    signature = inspect.signature(declaration).replace(return_annotation=Run)
    publish_signature(evaluate, signature)
    publish_signature(aevaluate, signature)
    return evaluate, aevaluate


evaluate, aevaluate = _entry_points(Arguments)


async def _run_beside_the_loop(evaluation: Evaluation) -> Run:
    """Run the evaluation on a separate thread, and wait for it on the caller's event loop."""
    import asyncio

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
