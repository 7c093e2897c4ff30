"""Reading a stream, however it is cut into chunks, cut short or spoilt. The fuzzing is seeded."""

import json
import random
from itertools import accumulate, pairwise

import pytest

from evalckpt.recording.recorded_request import RecordedRequest
from evalckpt.recording.replies import ReplyReader
from tests.rigs.model_replies import AMAZON, SSE, Answer, amazon_frame, reply_to
from tests.rigs.model_requests import CHATS, PROMPTS

ANSWER = Answer("Caf\xe9 \u2028 data: [DONE]\n\n{}", "Let me see.", "search")
REQUESTS = CHATS | PROMPTS
STREAMS = [name for name in REQUESTS if "streamed" in name or "array" in name]


class Stream:
    def __init__(self, name):
        end, body = REQUESTS[name]
        self._request = RecordedRequest.recognise(end, json.dumps(body))
        self.content_type, self.chunks = reply_to(end, body, ANSWER)
        self.data = b"".join(self.chunks)

    def reader(self, chunks):
        reader = ReplyReader(self._request.api, self.content_type, True, self._request.answers)
        for chunk in chunks:
            reader.feed(chunk)
        return reader

    def saved(self, *chunks):
        """The reply that would be saved, or None."""
        reply, error = self.reader(chunks).finish()
        return None if error else reply


@pytest.fixture(params=STREAMS)
def stream(request):
    return Stream(request.param)


def in_chunks(data, chance):
    cuts = sorted(chance.choices(range(len(data)), k=chance.choice([1, 5, 50])))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def test_any_chunks_give_the_same_reply(stream):
    expected, chance = stream.saved(stream.data), random.Random(0)
    assert expected.message["content"] == ANSWER.text
    assert stream.saved(*(bytes([byte]) for byte in stream.data)) == expected
    for _ in range(50):
        assert stream.saved(*in_chunks(stream.data, chance)) == expected


def test_a_stream_that_is_cut_anywhere_is_broken_off_or_has_its_whole_answer(stream):
    expected, chance = stream.saved(stream.data), random.Random(0)
    ends = {end - back for end in accumulate(map(len, stream.chunks)) for back in range(4)}
    for end in ends | {0, *chance.sample(range(len(stream.data)), 100)}:
        reply, error = stream.reader([stream.data[:end]]).finish()
        if reply and not error:
            assert reply._replace(usage=expected.usage) == expected, end
        else:  # Until its first event is whole, it may be anything.
            assert error or 0 < end < len(stream.chunks[0]), end


def test_a_stream_with_two_choices_is_not_saved_with_only_one():
    stream = Stream("two choices, streamed")
    first_ending = stream.chunks[len(stream.chunks) // 2 - 2]
    assert b"finish_reason" in first_ending
    assert not stream.reader([first_ending] * 2).has_all_answers
    assert stream.saved(*stream.chunks[:-3]) is None
    assert stream.saved(*stream.chunks[:-2])


def test_a_spoilt_stream_raises_nothing_and_garbage_is_no_reply(stream):
    chance = random.Random(0)
    words = [b"null", b"[", b"]", b"{}", b'"', b"\n", b"\n\n", b"data:", b"\xff", b"1e999", b"\0"]
    for _ in range(150):
        data = bytearray(stream.data)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            data[at : at + chance.choice([0, 1, 10])] = chance.choice(words)
        assert stream.saved(*in_chunks(bytes(data), chance)) == stream.saved(bytes(data))
        assert stream.saved(chance.randbytes(40), *chance.choices(words, k=9)) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"}\n\n", b"}\n"),
        lambda data: data.replace(b"\ndata: ", b"\n: still here\n\ndata:"),
        lambda data: data.replace(b'"choices":', b'\ndata: "choices":'),
        lambda data: b"\xef\xbb\xbf" + data.rstrip(),
    ],
    ids=["CRLF", "no blank lines", "comments", "several lines", "BOM and no last line end"],
)
def test_each_way_of_writing_server_sent_events_gives_the_same_reply(change):
    stream = Stream("chat, streamed")
    assert stream.saved(change(stream.data)) == stream.saved(stream.data)


@pytest.mark.parametrize("name", ["chat, streamed", "responses, streamed", "anthropic, streamed"])
def test_the_end_is_known_as_soon_as_its_line_is_whole(name):
    stream = Stream(name)
    assert stream.content_type == SSE
    assert stream.reader([stream.data[:-1]]).has_ended


@pytest.mark.parametrize("name", ["converse, streamed", "anthropic on Bedrock, streamed"])
def test_an_exception_in_amazons_stream_is_an_error_with_its_status(name):
    stream = Stream(name)
    assert stream.content_type == AMAZON
    frame = amazon_frame("throttlingException", {"message": "Slow down."}, "exception")
    assert stream.reader([*stream.chunks[:2], frame]).finish()[1].status == 429
