"""64 workers against a server that allows 25 requests a second, and sends no headers."""

import json
import sys
import time
from pathlib import Path

import evalckpt

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.rigs.endpoint import Endpoint, Limited

ALLOWED = 25

case = json.loads(sys.argv[1])
with Endpoint() as endpoint:
    chat = evalckpt.Chat("m", base_url=endpoint.url)
    chat.complete("The first request imports the client.")
    endpoint.answer = server = Limited(ALLOWED, burst=int(case["option"]))
    prompts, began = list(map(str, range(case["examples"]))), time.perf_counter()
    run = evalckpt.evaluate(case["folder"], prompts, chat, workers=64, progress=False)
    seconds = time.perf_counter() - began
    endpoint.shutdown()
share = run.counts.done / seconds / ALLOWED
figures = {"failed": run.counts.failed, "refusals": server.refusals, "share": share}
print(json.dumps({"seconds": seconds, **figures}))
