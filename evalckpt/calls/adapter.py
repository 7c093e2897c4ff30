"""`Adapter`: how each kind of call describes itself to `saved_call`."""

from typing import Any

from evalckpt.calls.call import Call
from evalckpt.calls.providers import Provider
from evalckpt.records.encoding import NOTHING, Packed
from evalckpt.records.request_differences import Parts


class Adapter:
    """Describes one call to `saved_call`, and converts its result to and from the stored form."""

    name: str
    arguments: str  # the hash of everything that is passed or sent
    function: str  # the fingerprint of the code that makes the call and reads its answer
    reader = ""  # names the set of files that the call depends on
    model = ""
    is_request = False  # False for a user's function
    is_recorded = False  # whether it is a request that the user's own client makes
    needs_batch = False
    is_cut_off = False  # whether a token limit has ended the reply. `pack` sets it.
    served = ""  # the model that the reply names. `pack` sets it.

    def make(self) -> Any:
        """Make a call that needs no batch. If this returns an awaitable, so does `saved_call`."""
        raise NotImplementedError

    def pack(self, returned: Any) -> tuple[Packed, Packed]:
        """Return the value and the metadata to save, given what `make` has returned."""
        raise NotImplementedError

    def result(self, call: Call, value: Packed, metadata: Packed, is_replay: bool) -> Any:
        """Return what the caller gets. It is built from the stored form, also the first time."""
        raise NotImplementedError

    def is_async(self) -> bool:
        """Whether `make` is known to return an awaitable, and to pay for nothing before that."""
        return False

    def pack_request(self) -> tuple[Packed, Packed] | None:
        """Return the messages and the settings that were sent, if it is a request to a model."""
        return None

    def parts(self) -> Parts | None:
        """Return the model, the settings and the messages, if it is a request that has those."""
        return None

    def function_under(self, salt: str) -> str:
        """Return the fingerprint that a request has under another scorer's cache salt."""
        return self.function

    def pack_reply(self) -> Packed:
        """Return the server's exact reply, if a replay needs more than the value."""
        return NOTHING

    @property
    def sender(self) -> str:
        """The fingerprint of the code that submits a request, but not of the answer's reader."""
        return self.function

    def for_batch(self) -> tuple[Provider, Any]:
        """Return the provider and the payload with which a request can go into a batch."""
        raise NotImplementedError
