"""`step`: saves a call of any function."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from evalckpt.errors import BadInput
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import NOTHING, Packed, digest, pack
from evalckpt.runner.job.context import Call
from evalckpt.runner.job.saved_call import Adapter, saved_call
from evalckpt.runner.job.step_values import hash_arguments, pack_value, replayed_value
from evalckpt.runner.job.steps import AttemptSteps, active_steps

T = TypeVar("T")


def step(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` and save its value, to return after a crash or an edit.

    Await it if the function is async. Outside a task or a scorer it only calls the function.
    """
    if not isinstance(name, str) or not callable(function):
        raise BadInput("step takes a name, a function, and then the function's arguments.")
    if (steps := active_steps()) is None:
        return function(*args, **kwargs)
    return cast(T, saved_call(steps, _FunctionCall(steps, name, function, args, kwargs)))


class _FunctionCall(Adapter):
    """What the function changes in `current().metadata` is saved and replayed with its value."""

    def __init__(
        self, steps: AttemptSteps, name: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.name = name
        self.arguments = hash_arguments(name, args, kwargs)
        fingerprint, self.reader = steps.scope.fingerprint(function, [args, kwargs])
        self.function = steps.scope.salted(fingerprint)
        self._context = steps.context
        self._function, self._args, self._kwargs = function, args, kwargs
        self._metadata_before: dict[str, str] = {}

    def _metadata_hashes(self) -> dict[str, str]:
        metadata = list(self._context.metadata.items())
        return {name: digest(value, "", lenient=True) for name, value in metadata}

    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._function)

    def make(self) -> Any:
        if self._context.metadata:
            self._metadata_before = self._metadata_hashes()
        return self._function(*self._args, **self._kwargs)

    def pack(self, returned: Any) -> tuple[Packed, Packed]:
        context = self._context
        value, self._value = pack_value(self.name, context._unwrap(returned))
        if not context.metadata:
            return value, NOTHING
        changed = {
            name: context.metadata[name]
            for name, content in self._metadata_hashes().items()
            if self._metadata_before.get(name) != content
        }
        return value, pack(changed, "metadata", lenient=True) if changed else NOTHING

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Any:
        if not is_replay:
            return self._value
        self._context.metadata.update(reopen(metadata) or {})
        return replayed_value(self.name, value)
