"""The entry points: `evaluate` and `aevaluate`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from evalckpt.analysis.run import Run
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.records.schema import Key
from evalckpt.runner.arguments import Arguments, ScoreFunction, Task
from evalckpt.runner.engines.lanes import LoopLane
from evalckpt.runner.evaluation import Evaluation
from evalckpt.store.examples import KeyOption, Shard
from evalckpt.store.read.identity import OnChange
from evalckpt.store.read.result import Result

if TYPE_CHECKING:
    from concurrent.futures import Executor


def evaluate(
    path: PathLike,
    examples: Iterable[Any],
    task: Task,
    *,
    scorers: Mapping[str, ScoreFunction] | None = None,
    config: Any = None,
    key: KeyOption = None,
    inputs: Iterable[str] | None = None,
    version: str | int | None = None,
    workers: int | None = None,
    repeats: int = 1,
    limit: int | None = None,
    only: Iterable[Key] | None = None,
    shard: Shard | None = None,
    rerun: bool = False,
    rescore: bool = False,
    dry_run: bool = False,
    retry_errors: bool = True,
    retries: int = 0,
    timeout: float | None = None,
    max_errors: int | None = None,
    on_change: OnChange = "refuse",
    executor: "Executor | None" = None,
    custom: Any = None,
    progress: bool | None = None,
    on_result: Callable[[Result], object] | None = None,
    storage_options: StorageOptions = None,
) -> Run:
    """Run `task` on each example, saving each output and score as it finishes.

    Call it again with the same `path` to resume: only what is left is run.

    Args:
        path: A folder, or any fsspec URL.
        examples: Any iterable, a pandas DataFrame or a Hugging Face `Dataset`.
        task: `task(example) -> output`, plain or async.
        scorers: `{name: scorer(example, output)}`. None keeps the run's earlier scores.
        config: All that the outputs depend on: model, prompt, temperature.
        key: A field or a function that names each example. By default, its content does.
        inputs: The only fields that the task is given. An edit to another only scores again.
        version: Stands in for the task's code and values, which are then not compared.
        workers: Calls in flight: 1, or with an executor as many as it has workers.
        repeats: Samples for each example.
        limit: Work on the first n examples only.
        only: Work on these keys only, or on the results of a filtered `Run`.
        shard: Work on part `(index, count)` only.
        rerun: Make the selected examples' outputs again.
        rescore: Make their scores again.
        dry_run: Print what would be reused and run. Call nothing and write nothing.
        retry_errors: Whether examples that failed in an earlier call are tried again.
        retries: Further tries after a failure, with back-off.
        timeout: Seconds for each try.
        max_errors: Failures at which to stop. By default, 20 at the start or 100 in a row.
        on_change: If the config or the task has changed: "refuse", "keep" or "restart".
        executor: A `concurrent.futures.Executor` to call the task on.
        custom: Notes and tags, which are stored and decide nothing.
        progress: True for a bar, False for silence. By default, a bar if someone is watching.
        on_result: Called with each new `Result` once it is durable.
        storage_options: Passed to fsspec, for a URL.
    """
    return start(path, examples, Arguments(task, dict(locals())))


def start(path: PathLike, examples: Iterable[Any], options: Arguments, launch: Any = None) -> Run:
    """`launch` is what `evalckpt resume` needs to start the run again."""
    attempt = Evaluation(path, examples, options, launch)
    with attempt.signals.handled():
        run = attempt.run()
        if attempt.stop.interrupted and attempt.stop.cause:  # while the run was being closed
            raise attempt.stop.cause
    return run


async def aevaluate(path: PathLike, examples: Iterable[Any], task: Task, **keywords: Any) -> Run:
    """`evaluate`, awaited, with the same keywords.

    Async tasks and scorers run on the caller's event loop. Cancelling it is like Ctrl-C: calls
    in flight get a short grace, and are saved.
    """
    import asyncio

    inspect.signature(evaluate).bind(path, examples, task, **keywords)
    attempt = Evaluation(path, examples, Arguments(task, keywords))

    def run() -> Run | BaseException:
        try:
            return attempt.run(loop)
        except BaseException as error:  # An interrupt must reach the caller, not the loop.
            return error

    loop = asyncio.get_running_loop()
    with attempt.signals.handled():
        running = asyncio.ensure_future(LoopLane(None).block(run))
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError as error:
                attempt.stop.interrupt(error)
        outcome = (attempt.stop.interrupted and attempt.stop.cause) or running.result()
        if isinstance(outcome, BaseException):
            raise outcome
    return outcome
