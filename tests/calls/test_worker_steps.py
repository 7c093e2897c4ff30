"""Steps in other processes."""

import pytest

import evalckpt
from tests.runner.test_executors import CLUSTER

pytestmark = pytest.mark.slow

AGENT = """
    SUFFIX = ""

    def ask(n, turn):
        note(f"{n}/{turn}")
        for victims in ("all", "worker") if (n, turn) == (1, 2) else ():
            if os.path.exists(victims):
                os.rmdir(victims)
                os.killpg(0, 9) if victims == "all" else os.kill(os.getpid(), 9)
        return evalckpt.Output(os.urandom(10_000 * turn).hex(), usage={"calls": 1})

    def agent(n):
        return [evalckpt.step("ask", ask, n, turn)[:9] for turn in range(4)], SUFFIX

    if __name__ == "__main__":
        with dask() if sys.argv[1] == "dask" else pool("fork") as executor:
            evalckpt.evaluate(
                "run", range(3), agent, key=int, executor=executor, workers=1, on_change="update"
            )
"""
ALL = [f"{n}/{turn}" for n in range(3) for turn in range(4)]


@pytest.fixture
def agent(script):
    script.write(CLUSTER.split("    if __name__")[0] + AGENT)
    return script


def edit(script, old, new):
    file = script.folder / "main.py"
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("kind", ["pool", "dask"])
@pytest.mark.parametrize("victims", ["worker", "all"])
def test_a_killed_workers_steps_are_kept_and_serve_an_update(agent, kind, victims):
    (agent.folder / victims).mkdir()
    if victims == "all":
        agent.run(kind, status=-9, start_new_session=True)
    agent.run(kind)
    assert sorted(agent.calls) == sorted([*ALL, "1/2"])
    before = evalckpt.open_run(agent.folder / "run")
    assert before.usage == {"calls": 12} and before[1].usage == {"calls": 4}
    assert [step.output[:9] for step in before[1].steps] == before[1].output[0]
    assert list(agent.folder.glob("run/inbox/*")) == []

    edit(agent, 'SUFFIX = ""', 'SUFFIX = "!"')
    assert "12 calls replayed, 0 made." in agent.run(kind).stderr
    run = evalckpt.open_run(agent.folder / "run")
    assert run[1].output == (before[1].output[0], "!") and run.usage == {"calls": 12}
    edit(agent, "10_000 * turn", "9")
    assert "0 calls replayed, 12 made." in agent.run(kind).stderr


def test_steps_come_back_with_the_result_where_the_storage_is_out_of_reach(script):
    script.write("""
        import concurrent.futures, multiprocessing

        def agent(n, suffix=""):
            return evalckpt.step("ask", note, n), suffix

        def edited(n):
            return agent(n, "!")

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
                for task in (agent, edited):
                    run = evalckpt.evaluate(
                        "memory://run", range(3), task, key=int, executor=pool, on_change="update"
                    )
            assert run[2].output == (None, "!") and len(run[2].steps) == 1
    """)
    script.run()
    assert sorted(script.calls) == ["0", "1", "2"]
