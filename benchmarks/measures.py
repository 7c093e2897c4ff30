"""What is measured. Each section runs every contender once, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

from workload import DATA

HERE = Path(__file__).parent
PEERS = ("langfun", "inspect")
FIRST_RELEASE = "7f12228"
Figures = Iterator[tuple[str, dict[str, Any]]]


def _warm(place: Path) -> None:
    """Read what is there. A virtual machine may drop older files from its cache, and keep newer."""
    for path in filter(Path.is_file, [place, *place.rglob("*")]):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


class Bench:
    def __init__(self, scratch: Path, peers: str, scale: float) -> None:
        self.scratch = scratch
        self._peers = peers
        self.scale = scale

    def python(self, who: str) -> str:
        return self._peers if who in PEERS else sys.executable

    def check_out(self, commit: str) -> Path:
        """Return a folder that holds the package as it was at a commit."""
        command = ["git", "archive", commit, "evalckpt"]
        archive = subprocess.run(command, cwd=HERE.parent, check=True, stdout=subprocess.PIPE)
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(self.scratch / commit, filter="data")
        return self.scratch / commit

    def run(
        self,
        who: str,
        do: str,
        examples: int,
        folder: str = "",
        source: Path = HERE.parent,
        **case: Any,
    ) -> dict[str, Any]:
        """Run one case in a new process, which imports evalckpt from the folder `source`.

        With no `folder`, one is made for this process alone. A failure gives no `seconds`.
        """
        examples = examples and max(20, round(examples * self.scale))
        place = folder if "://" in folder else str(self.scratch / (folder or "once"))
        case |= {"do": do, "examples": examples, "folder": place}
        if who == "inspect":
            case.setdefault("option", "unbuffered")
        os.sync()  # So that no contender pays for the writes of the one before.
        _warm(Path(place))
        done = subprocess.run(
            [self.python(who), HERE / f"with_{who}.py", json.dumps(case)],
            capture_output=True,
            text=True,
            env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": str(source)},
        )
        self.remove("once")
        if done.returncode and not (case.get("stop_at") or do == "audit"):
            sys.exit(f"{who} failed at {case}:\n{done.stderr}")
        found = {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
        return found | {"examples": examples}

    def remove(self, pattern: str = "*") -> None:
        for path in self.scratch.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def throughput(bench: Bench) -> Figures:
    for label, size, many, few in [("1 KB", 0, 100_000, 1000), ("100 KB", 100_000, 2000, 200)]:
        yield f"{label} floor", bench.run("nothing", "append", many, output_bytes=size)
        yield f"{label} evalckpt", bench.run("evalckpt", "evaluate", many, output_bytes=size)
        yield f"{label} sqlite", bench.run("sqlite", "evaluate", few * 10, output_bytes=size)
        for peer in PEERS:
            yield f"{label} {peer}", bench.run(peer, "evaluate", few, output_bytes=size)


def releases(bench: Bench) -> Figures:
    """What an example costs, side by side with the first release."""
    paced = {"examples": 200 * 64, "workers": 64, "task_seconds": 0.05}
    yield "paced bare", bench.run("nothing", "threads", **paced)
    for release, source in {"first": bench.check_out(FIRST_RELEASE), "this": HERE.parent}.items():
        yield f"instant {release}", bench.run("evalckpt", "evaluate", 200_000, source=source)
        yield f"step {release}", bench.run("evalckpt", "evaluate_step", 100_000, source=source)
        yield f"paced {release}", bench.run("evalckpt", "evaluate", source=source, **paced)


def resuming(bench: Bench) -> Figures:
    for who, examples in [("evalckpt", 100_000), *((peer, 1000) for peer in PEERS)]:
        bench.run(who, "begin", examples, who)
        yield f"resume {who}", bench.run(who, "evaluate", examples, who)


def slow_tasks(bench: Bench) -> Figures:
    for bare, ours, workers in [("threads", "evaluate", 64), ("coroutines", "evaluate_async", 256)]:
        case = {"examples": 200 * workers, "workers": workers, "task_seconds": 0.05}
        yield f"{bare} bare", bench.run("nothing", bare, **case)
        yield f"{bare} evalckpt", bench.run("evalckpt", ours, **case)
        yield f"{bare} slow sync", bench.run("evalckpt", ours, sync_seconds=0.01, **case)


def inspecting(bench: Bench) -> Figures:
    for what in ("modules", "large_value", "one_pass", "afterwards"):
        yield f"inspect {what}", bench.run("inspection", what, 0)
    for bare, ours, workers in [("threads", "evaluate", 64), ("coroutines", "evaluate_async", 256)]:
        case = {"examples": 100 * workers, "workers": workers, "task_seconds": 0.05}
        yield f"inspect {bare} bare", bench.run("nothing", bare, **case)
        yield f"inspect {bare} version", bench.run("evalckpt", ours, **case)
        yield f"inspect {bare} followed", bench.run("evalckpt", ours, option="followed", **case)


def saving(bench: Bench) -> Figures:
    yield "save evalckpt", bench.run("evalckpt", "save", 100_000, workers=64)
    yield "save sqlite", bench.run("sqlite", "evaluate", 20_000, workers=64)


def _whole_process(*command: Any) -> dict[str, float]:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return {"seconds": time.perf_counter() - started}


def scaling(bench: Bench) -> Figures:
    large = bench.scratch / "large"
    yield "write large", bench.run("evalckpt", "begin", 1_000_000, "large")
    shutil.copytree(large, bench.scratch / "sharded")
    yield "shard large", bench.run("evalckpt", "shard", 1_000_000, "sharded", option="7")
    bench.remove("sharded")
    yield "resume large", bench.run("evalckpt", "resume", 1_000_000, "large")
    bench.run("nothing", "append", 1_000_000, "floor")
    yield "read floor", bench.run("nothing", "read", 0, "floor")
    yield "read evalckpt", bench.run("evalckpt", "summarise", 0, "large")
    look_up = "import evalckpt, sys; print(evalckpt.open_run(sys.argv[1])['ex0000017'].output)"
    yield "look up", _whole_process(sys.executable, "-c", look_up, large)
    (large / "snapshot").unlink()
    yield "read log", bench.run("evalckpt", "summarise", 0, "large")


def many_scorers(bench: Bench) -> Figures:
    bench.run("evalckpt", "score_ten_times", 100_000, "run")
    yield "status", bench.run("evalckpt", "status", 0, "run")
    bench.run("nothing", "append", 100_000, "floor")
    yield "status floor", bench.run("nothing", "read", 0, "floor")


def dask(bench: Bench) -> Figures:
    for what in ("bare", "evaluate"):
        yield f"dask {what}", bench.run("dask", what, 1000, workers=8)


def reports(bench: Bench) -> Figures:
    yield "report text", bench.run("report", "export", 100_000)
    yield "report images", bench.run("report", "export", 1000, option="images")


def viewer(bench: Bench) -> Figures:
    bench.run("evalckpt", "begin", 1_000_000, "viewed")
    yield "viewer live", bench.run("viewer", "live", 1_000_000, "viewed")
    bench.run("evalckpt", "evaluate", 1_000_000, "viewed")
    yield "viewer ended", bench.run("viewer", "ended", 1_000_000, "viewed")


def memory(bench: Bench) -> Figures:
    for size, examples in [(1000, 1000), (100_000, 1000), (1_000_000, 300)]:
        case = {"workers": 8, "output_bytes": size, "sync_seconds": 0.05}
        yield f"memory {size}", bench.run("evalckpt", "evaluate", examples, **case)


def starting(bench: Bench) -> Figures:
    bench.run("evalckpt", "evaluate", 1000, "small")
    for name, command in {
        "inspect": [bench.python("inspect"), "-c", "import inspect_ai"],
        "import": [sys.executable, "-c", "import evalckpt"],
        "status": [sys.executable, "-m", "evalckpt", "status", bench.scratch / "small"],
    }.items():
        yield f"start {name}", _whole_process(*command)


def _damage_one_answer(folder: Path, number: int) -> None:
    """Flip a bit in a saved output. Inspect compresses, so there it is in the sample's bytes."""
    row = json.loads(DATA.read_bytes().splitlines()[number])
    text = row["175b_verification"]["solution"].partition("\n")[0][-30:].encode()
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        data = bytearray(file.read_bytes())
        position = data.rfind(text)
        if file.suffix == ".eval":
            samples = [i for i in zipfile.ZipFile(file).infolist() if "samples/" in i.filename]
            position = samples[number].header_offset + samples[number].compress_size // 2
        if position >= 0:
            data[position + 5] ^= 1
            file.write_bytes(data)
            return
    sys.exit(f"No saved answer was found in {folder}.")


def faults(bench: Bench) -> Figures:
    for who in ("evalckpt", "sqlite", *PEERS):
        case = {"workers": 8, "task_seconds": 0.05, "option": "buffered"}
        total = bench.run(who, "begin", 200, f"hit-{who}")["examples"]
        bench.run(who, "evaluate", 200, who, stop_at=total // 2, **case)
        before = len((bench.scratch / f"{who}.calls").read_text().split())
        after = bench.run(who, "evaluate", 200, who, **case)["calls"]
        _damage_one_answer(bench.scratch / f"hit-{who}", 3)
        audit = bench.run(who, "audit", 200, f"hit-{who}")
        harm = {"fails": int("calls" not in audit), "wrong": audit.get("wrong", 0)}
        harm["again"] = audit["calls"] - total // 10 if "calls" in audit else 0
        yield f"faults {who}", {"repeated": before + after - total, **harm}


def exporting(bench: Bench) -> Figures:
    bench.run("evalckpt", "evaluate", 200_000, "run", output_bytes=3000)
    bench.run("nothing", "append", 200_000, "floor", output_bytes=3000)
    for form in ("csv", "jsonl", "parquet", "pandas"):
        ours = "to_pandas" if form == "pandas" else "export"
        yield f"export {form}", bench.run("evalckpt", ours, 0, "run", option=form)
        yield f"export {form} bare", bench.run("bare_export", "export", 0, "floor", option=form)
        bench.remove("*.*")


def bucket(bench: Bench) -> Figures:
    sys.path.insert(0, str(HERE.parent))
    from tests.rigs.s3 import Server

    with Server(bench.scratch / "s3") as server:
        option = json.dumps(server.options)
        bench.run("evalckpt", "evaluate", 100, server.url(), option=option)  # The first is slow.
        paced = {"workers": 64, "task_seconds": 1, "option": option}
        yield "s3 paced", bench.run("evalckpt", "evaluate", 1000, server.url(), **paced)
        url = server.url()
        yield "s3 write", bench.run("evalckpt", "begin", 100_000, url, option=option)
        yield "s3 resume", bench.run("evalckpt", "evaluate", 100_000, url, option=option)


def limited(bench: Bench) -> Figures:
    for burst in ("25", "5", "1"):
        yield f"limited {burst}", bench.run("limits", "evaluate", 500, option=burst)


def recording(bench: Bench) -> Figures:
    for what in ("bare", "evaluate", "update"):
        yield f"sdk {what}", bench.run("sdk", what, 10_000, "" if what == "bare" else "recorded")
    yield "sdk unrecorded", bench.run("sdk", "evaluate", 10_000, option="unrecorded")
    for what in ("vcr_record", "vcr_replay"):
        yield f"sdk {what}", bench.run("sdk", what, 100, "cassette")


def stopping(bench: Bench) -> Figures:
    """These are counts and not times, so they need no process of their own."""
    sys.path.insert(0, str(HERE.parent))
    from stopping import figures

    yield from figures(bench.scratch, bench.scale)


SECTIONS = [
    *(throughput, releases, resuming, slow_tasks, inspecting, saving, scaling),
    *(many_scorers, dask, reports, memory, starting, faults, exporting, bucket, limited),
    *(recording, stopping, viewer),
]
