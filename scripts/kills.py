"""Usage: kills.py [KILLS] [SEED]. Kill an eval at random moments, and count what is lost.

An example is finished once its scorer has seen its output, or `on_result` has. The child notes
that, and each call, in files of its own, so evalckpt has no say in the count.
"""

import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from random import Random

import evalckpt

EXAMPLES = 1500
WORKERS = 8


def answer(number: int) -> str:
    return f"{number} " * (10_000 if number % 50 == 0 else 20)  # Some are blobs.


def child(folder: Path) -> None:
    noting = threading.Lock()  # On Windows, two appends at once can overwrite each other.

    def note(name: str, number: object) -> None:
        with noting, (folder / name).open("a") as file:
            file.write(f"{number}\n")

    def task(number: int) -> str:
        note("calls", number)
        time.sleep(Random(number).random() / 100)
        return answer(number)

    def scorer(number: int, output: str) -> bool:
        note("finished", number)
        return output == answer(number)

    print("imported", flush=True)
    evalckpt.evaluate(
        folder / "run",
        range(EXAMPLES),
        task,
        scorers={"correct": scorer},
        key=int,
        workers=WORKERS,
        progress=False,
        on_result=lambda result: note("finished", result.key),
    )


def noted(path: Path) -> list[int]:
    return list(map(int, path.read_text().split())) if path.exists() else []


def one_run(folder: Path, random: Random, kills_left: int) -> tuple[int, int, int]:
    """Resume until the run ends. Returns kills, examples lost, and the most calls repeated."""
    kills = lost = 0
    attempts: list[set[int]] = []  # the calls of each
    while True:
        called, finished = noted(folder / "calls"), set(noted(folder / "finished"))
        command, is_killed = [sys.executable, __file__, "--child", str(folder)], False
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
            try:
                process.wait(random.uniform(0, 0.3) if kills < kills_left else None)
            except subprocess.TimeoutExpired:
                process.kill()
                is_killed = True
        again = noted(folder / "calls")[len(called) :]
        lost += len(finished.intersection(again))
        attempts.append(set(again))
        if process.returncode == 0:
            break
        if not is_killed:
            sys.exit(f"A resume ended with status {process.returncode}.")
        kills += 1
    run = evalckpt.open_run(folder / "run")
    lost += sum(run[n].output != answer(n) or not run[n].scores["correct"] for n in range(EXAMPLES))
    repeated = [len(calls & set().union(*attempts[n + 1 :])) for n, calls in enumerate(attempts)]
    return kills, lost, max(repeated)


def main(wanted: int = 200, seed: int = 0) -> int:
    random = Random(seed)
    runs: list[tuple[int, int, int]] = []
    while (left := wanted - sum(kills for kills, _, _ in runs)) > 0:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(one_run(Path(folder), random, left))
    kills, lost, repeated = zip(*runs, strict=True)
    print(f"kills: {sum(kills)}, over {len(runs)} runs of {EXAMPLES:,} examples")
    print(f"most calls repeated because of one kill: {max(repeated)}, with {WORKERS} workers")
    print(f"finished examples lost: {sum(lost)}")
    return 1 if sum(lost) or max(repeated) > WORKERS else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(Path(sys.argv[2]))
    else:
        sys.exit(main(*map(int, sys.argv[1:])))
