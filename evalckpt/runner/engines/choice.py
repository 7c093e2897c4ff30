"""Which engine a run's arguments call for."""

from typing import TYPE_CHECKING, Any

from evalckpt.runner.arguments import Arguments
from evalckpt.runner.commons import Commons
from evalckpt.runner.engines.base import Engine
from evalckpt.runner.engines.batching import Batching
from evalckpt.runner.engines.calling_thread import CallingThread
from evalckpt.runner.engines.event_loop import EventLoop, is_async
from evalckpt.runner.engines.threads import Threads
from evalckpt.runner.job.lists import Lists
from evalckpt.runner.job.perform import Performer
from evalckpt.runner.job.seats import Seats
from evalckpt.runner.job.tries import Tries
from evalckpt.runner.stop import Stop
from evalckpt.store.write.recorder import Recorder

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def _class_for(arguments: Arguments, is_off_the_main_thread: bool) -> type[Engine]:
    if arguments.executor is not None:  # These import cloudpickle and multiprocessing.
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
    recorder: Recorder,
    performer: Performer,
    tries: Tries,
    stop: Stop,
    loop: "AbstractEventLoop | None",
    commons: Commons | None,
) -> Engine:
    """With `commons`, other runs are at work beside this one."""
    kind = _class_for(arguments, loop is not None or commons is not None)

    def make(
        kind: type[Engine], perform: Any, seats: Seats | None, like: Engine | None = None
    ) -> Engine:
        engine = kind(seats.around(perform) if seats else perform, recorder, arguments, stop, loop)
        engine.workers = (like or engine).workers
        if seats:
            seats.size = max(seats.size, engine.workers)
        return engine

    seats, scoring_seats = (commons.seats, commons.scoring_seats) if commons else (None, None)
    if arguments.batch_size is None:
        return make(kind, performer.perform, seats)
    lists = Lists(recorder, tries, performer.task, stop, arguments.max_errors is not None)
    calls = make(kind, lists.perform, seats)
    return Batching(
        calls, make(Threads, performer.perform, scoring_seats, calls), arguments.batch_size
    )
