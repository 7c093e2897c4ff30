"""`ModelRequest`: what the requests of a `Chat` and recorded requests have in common."""

import json
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from evalckpt.calls.adapter import Adapter
from evalckpt.calls.attempt_steps import AttemptSteps
from evalckpt.calls.call import Call
from evalckpt.calls.scope import salted
from evalckpt.calls.usage import Charge
from evalckpt.records.conversation import Conversation, Message
from evalckpt.records.encoding import Packed, pack_json
from evalckpt.records.request_differences import Parts, request_parts
from evalckpt.records.schema import Usage
from evalckpt.records.secrets import without_credentials

# Set while a request is being sent. One client may pass it on to another, which must ignore it.
IS_SENDING = ContextVar("evalckpt_is_sending", default=False)


class ModelRequest(Adapter):
    """A request that is known by its whole body, and is stored with its messages."""

    is_request = True

    def join_attempt(
        self,
        steps: AttemptSteps,
        messages: list[Message],
        hashes: Sequence[str],
        settings: dict[str, Any],
    ) -> None:
        """`hashes` tell the messages apart, and `settings` is the rest of the body."""
        self.steps = steps
        self.function = steps.scope.salted("request")
        self.messages, self._hashes = messages, hashes
        self._settings_text = json.dumps(settings)
        self.settings = without_credentials(settings, self._settings_text)
        stored = steps.adapter_state.setdefault("requests", (Conversation(), Conversation()))
        self._earlier_messages, self._earlier_settings = stored

    def charge(self, call: Call, usage: Usage) -> Charge:
        """Count a reply as soon as it comes. It is paid for even if it turns out to be unusable."""
        charge = Charge((*call.outer, call), dict(usage), dict(usage))
        charge.recorded = dict(usage) if self.is_recorded else None
        self.steps.context._charges.append(charge)
        return charge

    def parts(self) -> Parts:
        return request_parts(self.model, self.settings, self.messages)

    def function_under(self, salt: str) -> str:
        return salted(salt, "request")

    def pack_request(self) -> tuple[Packed, Packed]:
        messages = self._earlier_messages.pieces(self.messages, self._hashes)
        settings = self._earlier_settings.pieces([self.settings], [self._settings_text])
        return pack_json(messages, "the messages"), pack_json(settings, "the settings")

    def share_messages(self, call: Call) -> None:
        """Let later requests cite this one's messages and settings, now that it is saved."""
        self._earlier_messages.add(call.id, self._hashes)
        self._earlier_settings.add(call.id, [self._settings_text])
