"""`ModelRequest`: what the requests of a `Chat` and recorded requests have in common."""

from collections.abc import Sequence
from contextvars import ContextVar

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.call import Call
from evalckpt.calls.usage import Charge
from evalckpt.records.conversation import Conversation, Message
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.schema import Usage

# Set while a request is being sent. One client may pass it on to another, which must ignore it.
IS_SENDING = ContextVar("evalckpt_is_sending", default=False)


class ModelRequest(Adapter):
    """A request that is known by its whole body, and is stored with its messages."""

    is_request = True

    def join_attempt(
        self, steps: AttemptSteps, messages: list[Message], hashes: Sequence[str]
    ) -> None:
        self.steps = steps
        self.function = steps.scope.salted("request")
        self._messages, self._hashes = messages, hashes
        self._conversation: Conversation = steps.adapter_state.setdefault("chat", Conversation())

    def charge(self, call: Call, usage: Usage) -> Charge:
        """Count a reply as soon as it comes. It is paid for even if it turns out to be unusable."""
        charge = Charge((*call.outer, call), dict(usage), dict(usage))
        charge.recorded = dict(usage) if self.is_recorded else None
        self.steps.context._charges.append(charge)
        return charge

    def pack_request(self) -> Packed:
        return pack(self._conversation.pieces(self._messages, self._hashes), "the messages")

    def share_messages(self, call: Call) -> None:
        """Let later requests cite this one's messages, now that it is saved."""
        self._conversation.add(call.id, self._hashes)
