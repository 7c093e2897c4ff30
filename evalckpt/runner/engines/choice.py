"""Which engine a run's arguments call for."""

from typing import TYPE_CHECKING, Any

from evalckpt.runner.arguments import Arguments
from evalckpt.runner.engines.base import Engine
from evalckpt.runner.engines.batching import Batching
from evalckpt.runner.engines.calling_thread import CallingThread
from evalckpt.runner.engines.event_loop import EventLoop, is_async
from evalckpt.runner.engines.threads import Threads
from evalckpt.runner.job.lists import Lists
from evalckpt.runner.job.perform import Performer
from evalckpt.runner.job.tries import Tries
from evalckpt.runner.stop import Stop
from evalckpt.store.write.recorder import Recorder

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def _class_for(arguments: Arguments, has_loop: bool) -> type[Engine]:
    if arguments.executor is not None:  # These import cloudpickle and multiprocessing.
        from concurrent.futures import ProcessPoolExecutor

        from evalckpt.runner.engines.executor import OnExecutor
        from evalckpt.runner.engines.process_pool import ProcessPool

        return ProcessPool if isinstance(arguments.executor, ProcessPoolExecutor) else OnExecutor
    if is_async(arguments.task):
        return EventLoop
    return CallingThread if (arguments.workers or 1) == 1 and not has_loop else Threads


def engine_for(
    arguments: Arguments,
    recorder: Recorder,
    performer: Performer,
    tries: Tries,
    stop: Stop,
    loop: "AbstractEventLoop | None",
) -> Engine:
    kind, rest = _class_for(arguments, loop is not None), (recorder, arguments, stop, loop)
    if arguments.batch_size is None:
        return kind(performer.perform, *rest)
    lists: Any = Lists(recorder, tries, performer.task, stop, arguments.max_errors is not None)
    calls, scoring = kind(lists.perform, *rest), Threads(performer.perform, *rest)
    scoring.workers = calls.workers
    return Batching(calls, scoring, arguments.batch_size)
