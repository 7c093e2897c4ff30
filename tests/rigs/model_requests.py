"""The same conversation, prompt and text to embed as each API takes it: a path and a body."""

from tests.rigs.model_replies import ARGUMENTS

IMAGE = "data:image/png;base64,AAAA"
_SYSTEM, _ARGUMENTS, _PAGE = "Be careful.", '{"query": "x"}', '{"page": 1}'

_CALL = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": _ARGUMENTS}}
_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE}}
_CHAT = {
    "messages": [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": [{"type": "text", "text": "q?"}, _IMAGE]},
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": _PAGE},
    ]
}
_PARTS = [{"type": "input_text", "text": "q?"}, {"type": "input_image", "image_url": IMAGE}]
_RESPONSES = {
    "instructions": _SYSTEM,
    "input": [
        {"role": "user", "content": _PARTS},
        {"type": "function_call", "call_id": "c1", "name": "search", "arguments": _ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": _PAGE},
    ],
}
_SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_USE = {"type": "tool_use", "id": "c1", "name": "search", "input": ARGUMENTS}
_RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": _PAGE}
_ANTHROPIC = {
    "system": [{"type": "text", "text": _SYSTEM}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "q?"}, _SOURCE]},
        {"role": "assistant", "content": [_USE]},
        {"role": "user", "content": [_RESULT]},
    ],
}
_IN_CLOUD = _ANTHROPIC | {"anthropic_version": "1"}
_INLINE = {"inline_data": {"mime_type": "image/png", "data": "AAAA"}}
_GEMINI = {
    "systemInstruction": {"parts": [{"text": _SYSTEM}]},
    "contents": [
        {"role": "user", "parts": [{"text": "q?"}, _INLINE]},
        {"role": "model", "parts": [{"functionCall": {"name": "search", "args": ARGUMENTS}}]},
        {"parts": [{"functionResponse": {"name": "search", "response": {"page": 1}}}]},
    ],
}
_FUNCTION = {"function": {"name": "search", "arguments": ARGUMENTS}}
_OLLAMA = {
    "messages": [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": "q?", "images": ["AAAA"]},
        {"role": "assistant", "tool_calls": [_FUNCTION]},
        {"role": "tool", "content": _PAGE},
    ]
}
_BYTES = {"image": {"format": "png", "source": {"bytes": "AAAA"}}}
_TOOL_USE = {"toolUse": {"toolUseId": "c1", "name": "search", "input": ARGUMENTS}}
_TOOL_RESULT = {"toolResult": {"toolUseId": "c1", "content": [{"json": {"page": 1}}]}}
_CONVERSE = {
    "system": [{"text": _SYSTEM}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": "q?"}, _BYTES]},
        {"role": "assistant", "content": [_TOOL_USE]},
        {"role": "user", "content": [_TOOL_RESULT]},
    ],
}

_WHOLE, _STREAM = {"model": "m", "stream": False}, {"model": "m", "stream": True}
_WITH_USAGE = _STREAM | {"stream_options": {"include_usage": True}}
CHATS = {
    "chat": ("/v1/chat/completions", _CHAT | _WHOLE),
    "chat, streamed": ("/v1/chat/completions", _CHAT | _WITH_USAGE),
    "two choices, streamed": ("/v1/chat/completions", _CHAT | _WITH_USAGE | {"n": 2}),
    "azure": ("/openai/deployments/m/chat/completions?api-version=1", _CHAT),
    "groq, streamed": ("/openai/v1/chat/completions", _CHAT | _STREAM),
    "responses": ("/v1/responses", _RESPONSES | _WHOLE),
    "responses, streamed": ("/v1/responses", _RESPONSES | _STREAM),
    "anthropic": ("/v1/messages?beta=true", _ANTHROPIC | _WHOLE),
    "anthropic, streamed": ("/v1/messages", _ANTHROPIC | _STREAM),
    "anthropic on Vertex": ("/v1/publishers/anthropic/models/m:rawPredict", _IN_CLOUD),
    "anthropic on Bedrock": ("/model/m/invoke", _IN_CLOUD),
    "anthropic on Bedrock, streamed": ("/model/m/invoke-with-response-stream", _IN_CLOUD),
    "gemini": ("/v1beta/models/m:generateContent", _GEMINI),
    "gemini, streamed": ("/v1beta/models/m:streamGenerateContent?alt=sse", _GEMINI),
    "gemini, as an array": ("/v1beta/models/m:streamGenerateContent", _GEMINI),
    "ollama": ("/api/chat", _OLLAMA | _WHOLE),
    "ollama, streamed": ("/api/chat", _OLLAMA | {"model": "m"}),
    "converse": ("/model/m/converse", _CONVERSE),
    "converse, streamed": ("/model/m/converse-stream", _CONVERSE),
}
PROMPTS = {
    "completions": ("/v1/completions", {"prompt": "q?"} | _WHOLE),
    "completions, streamed": ("/v1/completions", {"prompt": ["q?"]} | _WITH_USAGE),
    "ollama generate": ("/api/generate", {"prompt": "q?"} | _WHOLE),
    "ollama generate, streamed": ("/api/generate", {"prompt": "q?", "model": "m"}),
}
EMBEDDINGS = {
    "embeddings": ("/v1/embeddings", {"model": "m", "input": ["q?"]}),
    "ollama embeddings": ("/api/embed", {"model": "m", "input": "q?"}),
    "gemini embeddings": (
        "/v1beta/models/m:batchEmbedContents",
        {"requests": [{"content": {"parts": [{"text": "q?"}]}}]},
    ),
}
