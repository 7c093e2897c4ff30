"""Saves the replies of a batch that has ended as steps, and counts their cost."""

import time

from msgspec.structs import asdict

from evalckpt.calls.cache import pending_step
from evalckpt.calls.errors import Advised
from evalckpt.calls.providers import Answer, BatchStatus, Provider, Refusal
from evalckpt.errors import Unstorable
from evalckpt.limits.limiter import Limits
from evalckpt.limits.reservations import CostEstimator, Kind
from evalckpt.records.encoding import Packed, pack
from evalckpt.records.schema import Attempt, BatchRecord, RequestEntry, StepRecord, Usage
from evalckpt.store.read.costs import batch_of
from evalckpt.store.values import add_usage, is_cut_off
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import encodable


class ReplySaver:
    """Saves one batch's replies, whether or not a job is waiting for them."""

    def __init__(
        self, recorder: Recorder, limits: Limits, provider: Provider, batch: BatchRecord
    ) -> None:
        self._recorder, self._limits = recorder, limits
        self._provider, self._batch = provider, batch
        self._costs: list[tuple[Usage, bool]] = []  # of each saved reply, and whether it answered

    def save_all(self, status: BatchStatus) -> tuple[dict[str, Refusal | None], Usage]:
        """Save the replies durably.

        Return the refusal for each request id, with None for an answer, and the total cost.
        """
        refusals: dict[str, Refusal | None] = {}
        spent: Usage = {}
        for id_, reply in status.replies or ():
            if batch_of(id_) != self._batch.name:  # Ignoring it would mean paying for it all again.
                raise Advised(f"{id_!r:.60} is none of its request ids.", retry=False)
            if id_ not in refusals and (request := self._recorder.batches.request(id_)):
                refusals[id_] = self._save_reply(request, reply)
                add_usage(spent, reply.usage)
        self._recorder.sync()
        return refusals, spent

    def _save_reply(self, request: RequestEntry, reply: Answer | Refusal) -> Refusal | None:
        """Save an answer for the example and settings that asked for it, or a refusal's cost."""
        if self._recorder.has_step(request):  # An earlier start died while it was collecting.
            return None
        if isinstance(reply, Answer):
            if request.call == request.id:  # A prune dropped this request, so save only its cost.
                reply = Answer(None, {}, reply.usage)
            try:
                self._save_answer(request, reply)
            except Unstorable as error:
                reply = Refusal(error, reply.usage)
        refusal = reply if isinstance(reply, Refusal) else None
        if refusal and refusal.usage:
            attempt = Attempt(request.identity, request.key, request.hash, request.repeat)
            attempt.spent, attempt.keep_steps = refusal.usage, True
            attempt.scorer_name, attempt.model = request.scorer_name, request.model
            self._recorder.batches.charge(attempt)
        self._costs.append((reply.usage or {}, refusal is None))
        return refusal

    def count_costs(self) -> None:
        """Count against the budget what has been saved since this was last called."""
        costs, self._costs = self._costs, []
        for usage, is_answer in costs:
            unreserved = self._limits.for_batch(CostEstimator(Kind.BATCH, self._provider.model), 1)
            self._limits.settle(unreserved, usage, has_finished=is_answer)

    def _save_answer(self, request: RequestEntry, answer: Answer) -> None:
        record = StepRecord(**asdict(self._recorder.rules.read(request.position)), batched=True)
        record.function = self._provider.step_fingerprint(record.function)
        record.usage = record.spent = answer.usage or None
        record.seconds = round(max(time.time() - self._batch.time, 0), 3)
        record.served = encodable(str(answer.details.get("model") or "")) if record.model else ""
        record.cut_off = is_cut_off(answer.details)
        value = pack(answer.value, "The batch's output")
        step = pending_step(record, value, pack(answer.details or None, "metadata", lenient=True))
        self._recorder.store_blobs(Packed(b"", step.blobs))
        self._recorder.record_step(record)
