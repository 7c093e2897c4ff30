"""An agent with tools, and a judge. Kill it, edit it and run it again: only new calls cost money.

Try an edit to `parse`, `LAST_TURN` or `MODEL` in agent.py, or to `THRESHOLD` in judge.py. It needs
an OpenAI-compatible server at $OPENAI_BASE_URL; scripts/serve-model starts a small one.
"""

from agent import solve
from judge import is_right

import evalckpt

EXAMPLES = [
    {"id": "pens", "question": "What do 3 pens cost?", "answer": "6"},
    {"id": "ink", "question": "What do 2 bottles of ink cost?", "answer": "14"},
    {"id": "desk", "question": "What do a pad and a pen cost together?", "answer": "5"},
    {"id": "pads", "question": "What do 4 pads cost?", "answer": "12"},
]

run = evalckpt.evaluate(
    "runs/agent",
    EXAMPLES,
    solve,
    scorers={"right": is_right},
    key="id",
    inputs=["question"],
    retries=4,
    on_change="update",
)
print(run)
print("To read an episode: evalckpt show runs/agent pens")
