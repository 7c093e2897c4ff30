"""Chooses and builds the engine that a run's arguments call for."""

from typing import TYPE_CHECKING

from evalckpt.dependencies.fingerprints import Dependencies
from evalckpt.limits.stop import Stop
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.base import Engine
from evalckpt.runner.engines.batching import Batching, handing_back
from evalckpt.runner.engines.event_loop import EventLoop, is_async
from evalckpt.runner.engines.threads import CallingThread, Threads
from evalckpt.runner.job.attempts import Attempts
from evalckpt.runner.job.job_runner import JobRunner
from evalckpt.runner.job.lists import ListRunner
from evalckpt.runner.suite_context import SuiteContext
from evalckpt.store.checkpointer import PerExampleCheckpointer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def _class_for(arguments: Arguments, is_off_the_main_thread: bool) -> type[Engine]:
    if arguments.executor is not None:  # Imported late, as they load multiprocessing.
        from concurrent.futures import ProcessPoolExecutor

        from evalckpt.runner.engines.executor import OnExecutor
        from evalckpt.runner.engines.process_pool import ProcessPool

        return ProcessPool if isinstance(arguments.executor, ProcessPoolExecutor) else OnExecutor
    if is_async(arguments.task):
        return EventLoop
    return (
        CallingThread if (arguments.workers or 1) == 1 and not is_off_the_main_thread else Threads
    )


def engine_for(
    arguments: Arguments,
    inspected: Dependencies,
    checkpointer: PerExampleCheckpointer,
    jobs: JobRunner,
    attempts: Attempts,
    stop: Stop,
    loop: "AbstractEventLoop | None",
    suite: SuiteContext | None,
) -> Engine:
    """`suite` is given if other runs of a suite may work at the same time as this one."""
    recorder = checkpointer._recorder
    kind = _class_for(arguments, loop is not None or suite is not None)

    workers = suite.workers if suite else None
    if arguments.batch_size is None:
        run = jobs.within_limits(jobs.run, workers, is_list=False)
    else:
        lists = ListRunner(
            checkpointer, attempts, jobs.task, stop, arguments.max_errors is not None
        )
        run = handing_back(jobs.within_limits(lists.run, workers, is_list=True))
    engine = kind(run, recorder, arguments, inspected, stop, loop)
    if suite:
        size = max(suite.workers.size, engine.workers)
        suite.workers.size = suite.scoring_workers.size = size
    if arguments.batch_size is None:
        return engine
    score = jobs.within_limits(jobs.run, suite.scoring_workers if suite else None, is_list=False)
    scoring = Threads(score, recorder, arguments, inspected, stop, loop)
    scoring.workers = engine.workers
    return Batching(engine, scoring, arguments.batch_size)
