"""Reports the errors of submitting and collecting batches, and decides when they stop the run."""

from collections import defaultdict
from collections.abc import Callable

from evalckpt.calls.errors import Advised
from evalckpt.errors import RunStopped, StorageError
from evalckpt.limits.stop import Stop
from evalckpt.store.values import describe
from evalckpt.store.write.recorder import Recorder
from evalckpt.text import brief

MOST_FAILURES = 6  # in a row: of submitting, of polling one batch, or batches with no answer


class BatchErrors:
    """Counts failures by topic, such as "submit" or a batch's name, and reports each topic once."""

    def __init__(self, recorder: Recorder, stop: Stop, say: Callable[[str], None]) -> None:
        self.failures: dict[str, int] = defaultdict(int)  # in a row, by topic
        self.will_retry = False  # whether a submission or a poll is worth repeating after a pause
        self._recorder, self._stop, self._say = recorder, stop, say
        self._reported: set[str] = set()

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            self._say(text)

    def handle(self, topic: str, text: str, error: Exception, is_poll: bool = False) -> None:
        """Report an error, and stop the run if it is permanent or keeps coming.

        A poll whose error is worth a retry is retried for ever, as a laptop may be offline.
        """
        if isinstance(error, RunStopped | StorageError):
            self._stop.request(error)
            return
        text = f"{text}: {brief(str(describe(error, self._recorder.secrets)), 600)}"
        if not (is_poll and isinstance(error, Advised)):
            self.failures[topic] += 1
            self.will_retry = True
        is_permanent = isinstance(error, Advised) and not error.retry
        if is_permanent or self.failures[topic] >= MOST_FAILURES:
            advice = "Nothing will be submitted twice. Fix the cause and run again."
            self._stop.request(RunStopped(f"{text}\n{advice}"))
        else:
            self.say_once(topic, text)
