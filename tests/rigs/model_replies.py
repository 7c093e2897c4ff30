"""What each provider's API would send for an answer, whole or as the chunks of a stream."""

import base64
import json
import struct
import uuid
import zlib
from typing import NamedTuple

# The cached tokens are among the input, and the thinking is among the output.
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS, THINKING_TOKENS = 100, 40, 20, 5
ARGUMENTS = {"query": "x"}
SSE, AMAZON = "text/event-stream", "application/vnd.amazon.eventstream"


class Answer(NamedTuple):
    text: str
    thought: str = ""
    tool: str = ""  # the name of the tool that it calls after its text
    is_cut_off: bool = False

    def reason(self, stop, tool, length):
        return length if self.is_cut_off else tool if self.tool else stop


class Body(NamedTuple):
    content_type: str
    chunks: list[bytes]


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def new_id():
    return f"id_{uuid.uuid4().hex}"


def as_json(value):
    return json.dumps(value, ensure_ascii=False).encode()


def whole(value):
    return Body("application/json", [as_json(value)])


def sse(events, end=b"\n"):
    def chunk(event):
        name = b"event: " + event["type"].encode() + end if "type" in event else b""
        return (
            name + b"data: " + (event.encode() if event == "[DONE]" else as_json(event)) + end * 2
        )

    return Body(SSE, list(map(chunk, events)))


def amazon_frame(kind, value, message_type="event"):
    named = {":message-type": message_type, f":{message_type}-type": kind}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(text)) + text.encode()
        for name, text in (named | {":content-type": "application/json"}).items()
    )
    frame = struct.pack(">II", 16 + len(headers) + len(as_json(value)), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + as_json(value)
    return frame + struct.pack(">I", zlib.crc32(frame))


def _openai(request, kind, choice, pieces, reason):
    head = {"id": new_id(), "object": kind, "created": 1, "model": request.get("model", "gpt-4o")}
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": THINKING_TOKENS},
    }
    indices = range(request.get("n") or 1)
    if not request.get("stream"):
        choices = [choice | {"index": n, "finish_reason": reason} for n in indices]
        return whole(head | {"choices": choices, "usage": usage})
    head["object"] = kind.replace("chat.completion", "chat.completion.chunk")
    pieces[-1]["finish_reason"] = reason
    events = [head | {"choices": [piece | {"index": n}]} for n in indices for piece in pieces]
    if "stream_options" in request:
        events.append(head | {"choices": [], "usage": usage})
    elif request.get("is_for_groq"):
        events[-1]["x_groq"] = {"id": "r", "usage": usage}
    return sse([*events, "[DONE]"])


def chat(request, answer):
    message = {"role": "assistant", "content": answer.text}
    deltas = [{"role": "assistant", "content": ""}]
    if answer.thought:
        message["reasoning_content"] = answer.thought
        deltas += [{"reasoning_content": half} for half in halves(answer.thought)]
    deltas += [{"content": half} for half in halves(answer.text)]
    if answer.tool:
        call, arguments = {"id": new_id(), "type": "function"}, json.dumps(ARGUMENTS)
        message["tool_calls"] = [call | {"function": {"name": answer.tool, "arguments": arguments}}]
        parts = [call | {"function": {"name": answer.tool, "arguments": ""}}]
        parts += [{"function": {"arguments": half}} for half in halves(arguments)]
        deltas += [{"tool_calls": [part | {"index": 0}]} for part in parts]
    pieces = [{"delta": delta} for delta in [*deltas, {}]]
    reason = answer.reason("stop", "tool_calls", "length")
    return _openai(request, "chat.completion", {"message": message}, pieces, reason)


def groq(request, answer):
    return chat(request | {"is_for_groq": True}, answer)


def completions(request, answer):
    pieces = [{"text": text} for text in [*halves(answer.text), ""]]
    reason = answer.reason("stop", "stop", "length")
    return _openai(request, "text_completion", {"text": answer.text}, pieces, reason)


def responses(request, answer):
    part = {"type": "output_text", "text": answer.text, "annotations": []}
    message = {"type": "message", "id": new_id(), "role": "assistant", "status": "completed"}
    output = [message | {"content": [part]}]
    if answer.thought:
        summary = [{"type": "summary_text", "text": answer.thought}]
        output.insert(0, {"type": "reasoning", "id": new_id(), "summary": summary})
    if answer.tool:
        call = {"type": "function_call", "id": new_id(), "call_id": new_id(), "name": answer.tool}
        output.append(call | {"arguments": json.dumps(ARGUMENTS)})
    head = {"id": new_id(), "object": "response", "created_at": 1, "model": request["model"]}
    reply = head | {
        "status": answer.reason("completed", "completed", "incomplete"),
        "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
        "output": output,
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": THINKING_TOKENS},
        },
    }
    if not request.get("stream"):
        return whole(reply)
    events = [("created", {"response": head | {"status": "in_progress", "output": []}})]
    for index, item in enumerate(output):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append(("output_item.added", at | {"item": item | {"content": []}}))
        if item["type"] == "message":
            events.append(("content_part.added", at | {"part": part | {"text": ""}}))
            events += [
                ("output_text.delta", at | {"delta": half, "logprobs": []})
                for half in halves(answer.text)
            ]
        events.append(("output_item.done", at | {"item": item}))
    events.append((reply["status"], {"response": reply}))
    return sse(
        {"type": f"response.{kind}", "sequence_number": number} | event
        for number, (kind, event) in enumerate(events)
    )


def _anthropic(request, answer):
    """Return the whole message, and the events of its stream."""
    blocks = [({"type": "text", "text": answer.text}, "text", "text", answer.text)]
    if answer.thought:
        block = {"type": "thinking", "thinking": answer.thought, "signature": "s"}
        blocks.insert(0, (block, "thinking", "thinking", answer.thought))
    if answer.tool:
        block = {"type": "tool_use", "id": new_id(), "name": answer.tool, "input": ARGUMENTS}
        blocks.append((block, "input_json", "partial_json", json.dumps(ARGUMENTS)))
    usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    head = {"id": new_id(), "type": "message", "role": "assistant"}
    head["model"] = request.get("model", "claude-haiku-4-5")
    ending = {"stop_reason": answer.reason("end_turn", "tool_use", "max_tokens")}
    start = head | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, (block, kind, name, text) in enumerate(blocks):
        empty = block | ({name: ""} if name in block else {"input": {}})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        for half in halves(text):
            delta = {"type": f"{kind}_delta", name: half}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    written = {"output_tokens": OUTPUT_TOKENS}
    events.append({"type": "message_delta", "delta": ending, "usage": written})
    message = head | ending | {"content": [b[0] for b in blocks], "usage": usage | written}
    return message, [*events, {"type": "message_stop"}]


def messages(request, answer):
    message, events = _anthropic(request, answer)
    return sse(events) if request.get("stream") else whole(message)


def invoke_stream(request, answer):
    encoded = (base64.b64encode(as_json(e)).decode() for e in _anthropic(request, answer)[1])
    return Body(AMAZON, [amazon_frame("chunk", {"bytes": text}) for text in encoded])


def _gemini(answer, split):
    """Return the replies that together hold the answer. Gemini gives a tool call no id."""
    parts = [{"text": text, "thought": True} for text in split(answer.thought) if text]
    parts += [{"text": text} for text in split(answer.text)]
    parts += [{"functionCall": {"name": answer.tool, "args": ARGUMENTS}}] * bool(answer.tool)
    replies = [
        {
            "candidates": [{"content": {"role": "model", "parts": some}}],
            "usageMetadata": {"promptTokenCount": INPUT_TOKENS},
            "modelVersion": "gemini-2.5-flash",
        }
        for some in ([[part] for part in parts] if split is halves else [parts])
    ]
    replies[-1]["candidates"][0]["finishReason"] = answer.reason("STOP", "STOP", "MAX_TOKENS")
    replies[-1]["usageMetadata"] |= {
        "cachedContentTokenCount": CACHED_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS - THINKING_TOKENS,
        "thoughtsTokenCount": THINKING_TOKENS,
        "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    return replies


def gemini(request, answer):
    return whole(_gemini(answer, lambda text: [text])[0])


def gemini_stream(request, answer):
    return sse(_gemini(answer, halves), b"\r\n")


def gemini_array(request, answer):
    first, *rest = (json.dumps(reply, indent=2).encode() for reply in _gemini(answer, halves))
    return Body("application/json", [b"[" + first, *(b",\r\n" + one for one in rest), b"]"])


def _ollama(request, answer, written):
    head = {"model": request["model"], "done": False}
    ending = {"done": True, "done_reason": answer.reason("stop", "stop", "length")}
    ending |= {"prompt_eval_count": INPUT_TOKENS, "eval_count": OUTPUT_TOKENS}
    calls = [{"function": {"name": answer.tool, "arguments": ARGUMENTS}}] if answer.tool else None
    if request.get("stream") is False:
        return whole(head | written(answer.text, answer.thought, calls) | ending)
    lines = [written("", half, None) for half in halves(answer.thought)]
    lines += [written(half, "", None) for half in halves(answer.text)]
    lines.append(written("", "", calls) | ending)
    return Body("application/x-ndjson", [as_json(head | line) + b"\n" for line in lines])


def ollama_chat(request, answer):
    def written(text, thought, calls):
        message = {"role": "assistant", "content": text, "thinking": thought, "tool_calls": calls}
        return {"message": message}

    return _ollama(request, answer, written)


def ollama_generate(request, answer):
    return _ollama(
        request, answer, lambda text, thought, _: {"response": text, "thinking": thought}
    )


def _converse_ending(answer):
    usage = {
        "inputTokens": INPUT_TOKENS - CACHED_TOKENS,
        "cacheReadInputTokens": CACHED_TOKENS,
        "outputTokens": OUTPUT_TOKENS,
        "totalTokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    stop = {"stopReason": answer.reason("end_turn", "tool_use", "max_tokens")}
    return stop, {"usage": usage, "metrics": {"latencyMs": 1}}


def converse(request, answer):
    thought = {"reasoningContent": {"reasoningText": {"text": answer.thought}}}
    use = {"toolUse": {"toolUseId": new_id(), "name": answer.tool, "input": ARGUMENTS}}
    content = [thought] * bool(answer.thought) + [{"text": answer.text}] + [use] * bool(answer.tool)
    stop, metadata = _converse_ending(answer)
    return whole(
        {"output": {"message": {"role": "assistant", "content": content}}} | stop | metadata
    )


def converse_stream(request, answer):
    def deltas(index, text, delta):
        at = {"contentBlockIndex": index}
        changes = [("contentBlockDelta", at | {"delta": delta(half)}) for half in halves(text)]
        return changes + [("contentBlockStop", at)] * bool(text)

    events = [("messageStart", {"role": "assistant"})]
    events += deltas(0, answer.thought, lambda half: {"reasoningContent": {"text": half}})
    events += deltas(1, answer.text, lambda half: {"text": half})
    if answer.tool:
        start = {"toolUse": {"toolUseId": new_id(), "name": answer.tool}}
        events.append(("contentBlockStart", {"contentBlockIndex": 2, "start": start}))
        events += deltas(2, json.dumps(ARGUMENTS), lambda half: {"toolUse": {"input": half}})
    events += zip(("messageStop", "metadata"), _converse_ending(answer), strict=True)
    return Body(AMAZON, [amazon_frame(*event) for event in events])


def _vector():
    return [uuid.uuid4().int % 10**9 / 10**9, 0.5]


def embeddings(request, answer):
    data = [{"object": "embedding", "index": 0, "embedding": _vector()}]
    usage = {"prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS}
    return whole({"object": "list", "model": request["model"], "data": data, "usage": usage})


def gemini_embeddings(request, answer):
    usage = {"promptTokenCount": INPUT_TOKENS}
    return whole({"embeddings": [{"values": _vector()}], "usageMetadata": usage})


def ollama_embeddings(request, answer):
    reply = {"model": request["model"], "embeddings": [_vector()]}
    return whole(reply | {"prompt_eval_count": INPUT_TOKENS})


# The first that is part of a request's path and query answers it.
ROUTES = {
    "/openai/v1/chat/completions": groq,
    "/chat/completions": chat,
    "/completions": completions,
    "/responses": responses,
    "/embeddings": embeddings,
    "/messages": messages,
    "awPredict": messages,
    "/invoke-with-response-stream": invoke_stream,
    "/invoke": messages,
    ":generateContent": gemini,
    ":streamGenerateContent?alt=sse": gemini_stream,
    ":streamGenerateContent": gemini_array,
    ":batchEmbedContents": gemini_embeddings,
    "/api/chat": ollama_chat,
    "/api/generate": ollama_generate,
    "/api/embed": ollama_embeddings,
    "/converse-stream": converse_stream,
    "/converse": converse,
}


def reply_to(path, request, answer):
    return next(route for part, route in ROUTES.items() if part in path)(request, answer)
