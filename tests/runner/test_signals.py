"""Signal handlers while several runs overlap in one process."""

import asyncio
import itertools
import signal

import pytest

import evalckpt
from tests.rigs.processes import INTERRUPTED, finish, send

NUMBERS = signal.SIGINT, signal.SIGTERM


def handlers():
    return [signal.getsignal(number) for number in NUMBERS]


@pytest.fixture(autouse=True)
def original_handlers():
    before = handlers()
    yield
    for number, handler in zip(NUMBERS, before, strict=True):
        signal.signal(number, handler)


async def begin(path):
    """Begins a run, and returns the function that ends it."""
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def task(_):
        has_begun.set()
        await may_end.wait()

    running = asyncio.ensure_future(evalckpt.aevaluate(path, [0], task, key=int, version=1))
    await has_begun.wait()

    async def end():
        may_end.set()
        await running

    return end


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_handlers_are_put_back_whichever_run_ends_first(tmp_path, order):
    async def main():
        before = handlers()
        ends = [await begin(tmp_path / name) for name in "abc"]
        during = handlers()
        for number in order:
            assert handlers() == during != before
            await ends[number]()
        assert handlers() == before

    asyncio.run(main())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_handler_that_the_program_sets_meanwhile_stays(tmp_path, order):
    heard = []

    def first(*_):
        heard.append("first")

    def second(*_):
        heard.append("second")

    async def main():
        ends = [await begin(tmp_path / "a")]
        ours = signal.signal(signal.SIGTERM, second)
        ends.append(await begin(tmp_path / "b"))
        for number in order:
            await ends[number]()
        return ours

    signal.signal(signal.SIGTERM, first)
    ours = asyncio.run(main())
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, ours)  # as a program puts back what it found
    signal.raise_signal(signal.SIGTERM)
    assert heard == ["second", "first"]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, INTERRUPTED), (signal.SIGTERM, 128 + signal.SIGTERM)]
)
def test_one_signal_stops_all_runs_and_each_saves_its_call_in_flight(script, number, status):
    script.write("""
        import asyncio

        def task_after(earlier):
            async def task(example):
                note(example)
                while not os.path.exists("signalled") or earlier not in ended:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.3)
                ended.add(earlier + 1)
                return example
            return task

        async def main():
            await asyncio.gather(*(
                evalckpt.aevaluate(f"run{n}", [0, 1], task_after(n), key=int, version=1)
                for n in range(3)
            ))

        ended = {0}
        signal.signal(signal.SIGTERM, lambda *_: note("handled"))
        asyncio.run(main())
    """)
    child = script.start()
    script.wait_for_calls(child, 3)
    send(child, number)
    (script.folder / "signalled").touch()
    assert finish(child, status).stderr.count("Stopping:") == 1
    assert [evalckpt.open_run(script.folder / f"run{n}").counts.done for n in range(3)] == [1] * 3
    assert script.calls[3:] == (["handled"] if number == signal.SIGTERM else [])


def test_a_signal_stops_a_nested_run_and_the_run_around_it(tmp_path):
    before, calls = handlers(), []

    def inner(example):
        calls.append(example)
        signal.raise_signal(signal.SIGINT)
        return example

    def outer(_):
        try:
            evalckpt.evaluate(tmp_path / "inner", [0, 1], inner, key=int, version=1)
        except KeyboardInterrupt:
            return "caught"

    with pytest.raises(KeyboardInterrupt):
        evalckpt.evaluate(tmp_path / "outer", [0, 1], outer, key=int, version=1)
    assert calls == [0]
    assert evalckpt.open_run(tmp_path / "inner").counts.done == 1
    assert handlers() == before


@pytest.mark.posix
def test_a_forked_child_that_is_terminated_at_once_ends(script):
    script.write("""
        def task(example):
            if (child := os.fork()) == 0:
                time.sleep(5)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        run = evalckpt.evaluate("run", range(30), task, version=1)
        assert {result.output for result in run.results()} == {-signal.SIGTERM}
    """)
    script.run()
