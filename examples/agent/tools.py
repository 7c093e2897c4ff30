import json
from typing import Any

PRICES = {"pen": 2, "pad": 3, "ink": 7}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Put items into the basket, and get its total.",
            "parameters": {
                "type": "object",
                "properties": {"item": {"enum": list(PRICES)}, "count": {"type": "integer"}},
                "required": ["item", "count"],
            },
        },
    }
]


class Basket:
    """A tool with state. Each episode has its own."""

    def __init__(self) -> None:
        self.total = 0

    def answer(self, call: dict[str, Any]) -> dict[str, str]:
        try:
            arguments = json.loads(call["function"]["arguments"])
            self.total += PRICES[arguments["item"]] * int(arguments["count"])
            content = f"The total is {self.total}."
        except (ValueError, LookupError, TypeError):
            content = f"Give a count, and one of these items: {', '.join(PRICES)}."
        return {"role": "tool", "tool_call_id": call["id"], "content": content}
