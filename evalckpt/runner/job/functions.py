"""`step`: a call of a user's function as a step."""

import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from evalckpt.errors import BadInput
from evalckpt.records.encoding import digest, pack
from evalckpt.runner.job.calls import pause_for
from evalckpt.runner.job.context import Call
from evalckpt.runner.job.opens import unwatched
from evalckpt.runner.job.step_values import hash_arguments, pack_value, replayed_value
from evalckpt.runner.job.steps import Steps, active_steps

T = TypeVar("T")


def step(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` once: after a crash or an edit, its saved value is returned.

    Await it if the function is async. Outside a task or a scorer it only calls the function.
    """
    if not isinstance(name, str) or not callable(function):
        raise BadInput("step takes a name, a function, and then the function's arguments.")
    if (steps := active_steps()) is None:
        return function(*args, **kwargs)
    arguments = hash_arguments(name, args, kwargs)
    with unwatched():
        fingerprint = steps.shelf.fingerprint(function, [args, kwargs])
    call = steps.begin(name, arguments, fingerprint)
    if record := steps.replay(call):
        steps.context.metadata.update(steps.value_of(record.metadata) or {})
        value = replayed_value(name, record.output, steps.shelf.read_blob)
        return cast(T, _ready(value) if record.awaited else value)
    return cast(T, _Making(steps, call).begin(function, args, kwargs))


async def _ready(value: T) -> T:
    return value


class _Making:
    """A step that is not replayed. What it changes in the metadata is saved with it."""

    def __init__(self, steps: Steps, call: Call) -> None:
        self._steps = steps
        self._call = call
        self._before = self._metadata_hashes()

    def _metadata_hashes(self) -> dict[str, str]:
        metadata = self._steps.context.metadata
        return {name: digest(value, "", True) for name, value in list(metadata.items())}

    def begin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        steps, call = self._steps, self._call
        meter = steps.meter(call)
        if meter and not (meter.is_async or inspect.iscoroutinefunction(function)):
            for pause in steps.waits(call, is_async=False):
                time.sleep(pause)
        with steps.inside(call):
            returned = function(*args, **kwargs)
        if not inspect.isawaitable(returned):
            return self._finish(returned, awaited=False)
        if meter:
            meter.is_async = True
        return self._awaited(returned)

    async def _awaited(self, pending: Awaitable[Any]) -> Any:
        try:
            await pause_for(self._steps.waits(self._call, is_async=True))
        except BaseException:
            if inspect.iscoroutine(pending):
                pending.close()  # Otherwise Python warns that it was never awaited.
            raise
        with self._steps.inside(self._call):
            returned = await pending
        return self._finish(returned, awaited=True)

    def _finish(self, returned: Any, awaited: bool) -> Any:
        steps, call, context = self._steps, self._call, self._steps.context
        with steps.inside(call):  # A value that cannot be stored is an error of the step.
            packed, value = pack_value(call.name, context._unwrap(returned))
        changed = [n for n, h in self._metadata_hashes().items() if self._before.get(n) != h]
        metadata = pack({n: context.metadata[n] for n in changed} or None, "metadata", True)
        steps.save(call, packed, metadata, awaited=awaited)
        return value
