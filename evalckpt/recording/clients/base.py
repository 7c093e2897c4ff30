"""What every adapter has in common: wrapping one method, and driving an `Exchange` around it."""

import functools
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from evalckpt.calls.owners import request_owner, steps_for_request
from evalckpt.recording.exchange import Exchange
from evalckpt.recording.model_request import IS_SENDING
from evalckpt.recording.patches import Patches
from evalckpt.recording.recorded_request import RecordedRequest, SavedReply

# What an adapter raises when its library has changed. A failure of the network is none of these.
_UNSUPPORTED_VERSION_ERRORS = (AttributeError, TypeError, KeyError)


class Client(ABC):
    """The adapter for the method through which a library sends every request.

    `request` is whatever `describe` has picked out of that method's arguments.
    """

    target: str  # the class and the method, such as "Client.send"
    is_async = False

    def __init__(self, module: str) -> None:
        self.module = module
        self.library: Any = None  # that module, once it has been imported
        self._is_supported = True

    @abstractmethod
    def describe(self, *args: Any, **kwargs: Any) -> tuple[Any, str, str, Any]:
        """Return the request, its HTTP method, its URL and its body. `args` begins with `self`."""

    @abstractmethod
    def replay(self, request: Any, saved: SavedReply) -> Any:
        """Return a response of the library's own class."""

    @abstractmethod
    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        """Return the status, and the headers as a true mapping that takes lower-case names."""

    @abstractmethod
    def read(self, request: Any, response: Any) -> Any:
        """Return the whole body, and a response that can still be read. It may be async."""

    @abstractmethod
    def stream(self, request: Any, response: Any, exchange: Exchange) -> Any:
        """Return a response whose body passes through the exchange as it is read."""

    def refusal(self, error: BaseException) -> tuple[int, Mapping[str, str]] | None:
        """Return the status and the headers, if the method has raised for an HTTP error."""
        return None

    def patch(self, library: ModuleType, patches: Patches) -> bool:
        """Wrap the method, and return whether the library has it."""
        class_name, name = self.target.split(".")
        owner = getattr(library, class_name, None)
        original = inspect.getattr_static(owner, name, None)
        if not (isinstance(owner, type) and hasattr(original, "__get__")):
            return False
        self.library, self._is_supported = library, True
        wrapper = self._async_wrapper(original) if self.is_async else self._wrapper(original)
        patches.replace(owner, name, functools.wraps(getattr(owner, name))(wrapper))
        return True

    def _wrapper(self, original: Any) -> Callable[..., Any]:
        def send(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            method = original.__get__(instance, type(instance))
            request, exchange, response = self._begin(instance, args, kwargs)
            if exchange is None:
                return method(*args, **kwargs) if response is None else response
            with _Sending(self, exchange) as sending:
                for pause in exchange.pauses(is_async=False):
                    time.sleep(pause)
                response = method(*args, **kwargs)
                sending.has_response = True
                if exchange.receive_head(*self.head(response)):
                    return self.stream(request, response, exchange)
                body, response = self.read(request, response)
                exchange.receive_body(body)
            return response

        return send

    def _async_wrapper(self, original: Any) -> Callable[..., Any]:
        async def send(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            import asyncio

            method = original.__get__(instance, type(instance))
            request, exchange, response = self._begin(instance, args, kwargs)
            if exchange is None:
                return await method(*args, **kwargs) if response is None else response
            with _Sending(self, exchange) as sending:
                for pause in exchange.pauses(is_async=True):
                    await asyncio.sleep(pause)
                response = await method(*args, **kwargs)
                sending.has_response = True
                if exchange.receive_head(*self.head(response)):
                    return self.stream(request, response, exchange)
                body, response = await self.read(request, response)
                exchange.receive_body(body)
            return response

        return send

    def _begin(self, instance: Any, args: Any, kwargs: Any) -> tuple[Any, Exchange | None, Any]:
        """Return the request, its exchange and its replayed response.

        At most one of the last two is set. With neither, the request is to be sent unrecorded.
        """
        owner = request_owner()
        if owner is None or IS_SENDING.get() or not owner._scope.options.record:
            return None, None, None
        try:
            request, method, url, data = self.describe(instance, *args, **kwargs)
            found = RecordedRequest.recognise(url, data) if method.upper() == "POST" else None
        except _UNSUPPORTED_VERSION_ERRORS:
            self.turn_off()
            return None, None, None
        if found is None or not (self._is_supported or owner._scope.options.offline):
            return None, None, None
        exchange = Exchange(steps_for_request(owner), found)
        if exchange.saved is None:
            return request, exchange, None
        try:
            return request, None, self.replay(request, exchange.saved)
        except _UNSUPPORTED_VERSION_ERRORS:
            self.turn_off()
            return request, exchange if owner._scope.options.offline else None, None

    def turn_off(self) -> None:
        self._is_supported = False
        if owner := request_owner():
            owner._scope.log.note(unsupported_note(self))


class _Sending:
    """Ends the exchange at an error. If the adapter is at fault, the response passes as it is."""

    has_response = False

    def __init__(self, client: Client, exchange: Exchange) -> None:
        self._client, self._exchange = client, exchange

    def __enter__(self) -> "_Sending":
        self._token = IS_SENDING.set(True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        IS_SENDING.reset(self._token)
        if error is None:
            return False
        if self.has_response and isinstance(error, _UNSUPPORTED_VERSION_ERRORS):
            self._exchange.close()
            self._client.turn_off()
            return True
        if refusal := self._client.refusal(error):
            self._exchange.receive_head(*refusal)
            self._exchange.receive_body(b"")
        self._exchange.fail(error)
        return False


def drop_coding(headers: Any) -> None:
    """Make a live response's headers fit its body, which is passed on decoded."""
    if headers.pop("content-encoding", None):
        headers.pop("content-length", None)


def unsupported_note(client: Client) -> str:
    library = client.module.partition(".")[0]
    return (
        f"This version of {library} is not as evalckpt expects, so its requests are not recorded, "
        "priced or limited. Try upgrading evalckpt."
    )
