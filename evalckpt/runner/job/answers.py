"""A batch's reply to one request, saved as the step that the request would have been."""

import time
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import asdict

from evalckpt.errors import Unstorable
from evalckpt.records.encoding import pack
from evalckpt.records.schema import Attempt, BatchRecord, RequestHead, StepRecord
from evalckpt.runner.job.providers import Answer, Provider, Refusal
from evalckpt.store.values import is_cut_off
from evalckpt.store.write.recorder import Recorder


class Saved(NamedTuple):
    refusal: Refusal | None
    is_new: bool = True  # A start that died in the middle of collecting has saved some.


def save_answer(
    recorder: Recorder,
    request: RequestHead,
    reply: Answer | Refusal,
    provider: Provider,
    batch: BatchRecord,
) -> Saved:
    """It answers the example and the settings that it was asked for, whatever they are now."""
    if recorder.has_step(request):
        return Saved(None, is_new=False)
    if isinstance(reply, Answer):
        try:
            value = pack(reply.value, "The batch's output")
        except Unstorable as error:
            reply = Refusal(error, reply.usage)
    if isinstance(reply, Refusal):
        if reply.usage:
            attempt = Attempt(request.identity, request.key, request.hash, request.repeat)
            attempt.spent, attempt.keep_steps = reply.usage, True
            attempt.scorer_name, attempt.model = request.scorer_name, request.model
            recorder.batches.charge(attempt)
        return Saved(reply)
    details = pack(reply.details or None, "metadata", True)
    step = StepRecord(**asdict(recorder.rules.read(request.position)), batched=True)
    step.output, step.metadata = Raw(value.json), Raw(details.json)
    step.cut_off = is_cut_off(reply.details)
    step.usage = step.spent = reply.usage or None
    step.seconds = round(max(time.time() - batch.time, 0), 3)
    step.function = provider.function_of(step.function)
    step.blobs = [*(step.blobs or ()), *(recorder.store_blobs(value, details) or ())] or None
    recorder.record_step(step)
    return Saved(None)
