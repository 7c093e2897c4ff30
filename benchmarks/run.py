"""Measure evalckpt, its peers and the floors, in turn and repeatedly. `make bench` runs this."""

import argparse
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measures import SECTIONS, Bench
from tables import Tables
from workload import DATA

ROOT = Path(__file__).parents[1]
# The sections that each table is made from.
NEEDS = {
    "writing": "throughput resuming saving",
    "rates": "throughput resuming saving",
    "releases": "releases",
    "added": "slow_tasks dask",
    "reading": "scaling many_scorers",
    "exports": "exporting",
    "reports": "reports",
    "viewer": "viewer",
    "others": "memory starting",
    "inspection": "inspecting",
    "faults": "faults",
    "bucket": "bucket",
    "limits": "limited",
    "recording": "recording",
    "stopping": "stopping",
}


def main() -> None:
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--peers", default=str(ROOT / ".venv-peers/bin/python"))
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 6 GB free")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if not DATA.exists():
        parser.error(f"{DATA} is missing. It comes from github.com/openai/grade-school-math.")
    if "bucket" in arguments.only and not (
        shutil.which("weed") or (ROOT / ".tools/bin/weed").exists()
    ):
        parser.error("SeaweedFS's `weed` is not on the PATH: run scripts/install-tools.")

    samples = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        bench = Bench(Path(scratch), arguments.peers, arguments.scale)
        for _ in range(arguments.repeats):
            for section in arguments.only:
                for name, sample in sections[section](bench):
                    print(name, sample, file=sys.stderr, flush=True)
                    samples[name].append(sample)
                bench.remove()

    tables, page = Tables(dict(samples)), ROOT / "docs/performance.md"
    for name, needed in NEEDS.items():
        if set(needed.split()) <= set(arguments.only):
            print(table := tables.markdown(name))
            if arguments.write:
                place = rf"(?<=<!-- {name} -->\n\n)(\|.*\n)+"
                page.write_text(re.sub(place, table, page.read_text()))
    if arguments.write and "throughput" in arguments.only:
        tables.draw(page.with_suffix(".png"))


if __name__ == "__main__":
    main()
