"""Shard processes on one run, whether that is a folder or a bucket."""

from collections import Counter

import evalckpt
from tests.rigs.evals import outputs, records
from tests.rigs.processes import finish, lines_of, wait_until

SHARD = """
    path, index, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    def task(n):
        note(n)
        time.sleep(0.1)
        while os.path.exists(f"hold-{index}") and os.path.exists(f"saved-{index}"):
            time.sleep(0.01)
        return n * n
    evalckpt.evaluate(
        path, range(400), task, key=int, version=1, workers=2, shard=(index, count),
        on_result=lambda result: note(result.key, f"saved-{index}"),
    )
"""


def kill_two_of_four_and_resume_as_three(script, path, **options):
    script.write(SHARD)
    for index in (1, 3):
        (script.folder / f"hold-{index}").touch()
    children = [script.start(path, index, 4, **options) for index in range(4)]
    for index in (1, 3):
        wait_until((script.folder / f"saved-{index}").exists)
        script.kill_at(children[index], 0)
        (script.folder / f"hold-{index}").unlink()
    finish(children[0]), finish(children[2])
    acknowledged = [key for file in script.folder.glob("saved-*") for key in lines_of(file)]
    assert 150 < len(acknowledged) < 400
    for child in [script.start(path, index, 3, **options) for index in range(3)]:
        finish(child)
    calls = Counter(script.calls)
    not_once = {key: calls[key] for key in acknowledged if calls[key] != 1}
    assert not not_once, f"acknowledged, and not called exactly once: {not_once}"


def has_one_result_for_each_example(folder):
    assert outputs(evalckpt.open_run(folder)) == {n: n * n for n in range(400)}
    assert sorted(record["key"] for record in records(folder, "output")) == list(range(400))
