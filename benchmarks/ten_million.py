"""Usage: python benchmarks/ten_million.py FOLDER. The figures of docs/scale.md, measured once.

It takes about a quarter of an hour, and needs 16 GB of memory and 15 GB in the folder.
"""

import sys
import tempfile
from pathlib import Path

from measures import Bench

EXAMPLES = 10_000_000

with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
    bench = Bench(Path(scratch), sys.executable, scale=1)
    for do, examples in [("begin", EXAMPLES), ("shard", EXAMPLES), ("resume", EXAMPLES)]:
        print(do, bench.run("evalckpt", do, examples, "run", option="7"), flush=True)
    print("summarise", bench.run("evalckpt", "summarise", 0, "run"))
    for part in ("log", "copies", "snapshot"):
        place = Path(scratch, "run", part)
        size = sum(file.stat().st_size for file in (place, *place.glob("*")))
        print(part, f"{size / 1e9:.2f} GB")
