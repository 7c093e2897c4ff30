"""The served source's answers, for runs that are large, at work, labelled or in a bucket."""

import gc
import io
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor

import pytest
from PIL import Image

import evalckpt
from evalckpt.store.index.index import Index
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.sampling import sample_rank
from evalckpt.viewer.queries import RunQueries, figures, follower, pictures

TURNS = threading.Barrier(2)
SCORERS = {"even": lambda example, output: output % 2 == 0}


def examples(size):
    return [{"id": n, "kind": "late" if n >= 1100 else "early"} for n in range(size)]


def evaluate(path, size, task=lambda example: example["id"], **keywords):
    keywords = {"scorers": SCORERS, "key": "id", "version": 1} | keywords
    return evalckpt.evaluate(path, examples(size), task, **keywords)


def queries_of(path, options=None):
    return RunQueries(RunReader(*locate(path, options)))


def settled(queries, **state):
    """The page, once all that it waits for has been read."""
    queries.page(state)
    while queries.is_busy:
        time.sleep(0.005)
        queries.refresh()
    return queries.page(state)


def keys(queries, **state):
    return [row["key"] for row in settled(queries, **state)["rows"]]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has more examples than a reader loads one by one, and a tenth of them are pending."""

    def task(example):
        if example["id"] % 3 == 1:
            raise (KeyError if example["id"] % 2 else ValueError)(f"odd one {example['id']}")
        return example["id"]

    path = tmp_path_factory.mktemp("large") / "run"
    evaluate(path, 4000, task, max_errors=4000, limit=3600)
    return path


def test_no_answer_loads_every_record(large, monkeypatch):
    monkeypatch.setattr("evalckpt.store.read.live._MOST_LOADED", 100)
    monkeypatch.setattr(Index, "load_all", lambda _: pytest.fail("Every record was loaded."))
    queries = queries_of(large)
    assert keys(queries, show="failed", page="2")[0] == "151"
    assert keys(queries, show="yes:even", sort="down:key")[:2] == ["3596", "3594"]
    assert keys(queries, q="3001 ODD") == ["3001"]
    assert settled(queries, q="late", show="pending")["total"] == 400
    opened = settled(queries, key="3999")["opened"]
    assert (opened["place"], opened["previous"], opened["next"]) == (3999, "3998", None)
    assert [row[:2] for row in settled(queries, by="kind")["breakdown"][1:]] == [
        ["early", "1,100"],
        ["late", "2,900"],
    ]
    assert "600 x KeyError, such as key 1:" in queries.heading()
    assert "Still " not in queries.heading()


def test_an_answer_says_so_while_it_is_incomplete(large, monkeypatch):
    monkeypatch.setattr(follower, "_SCAN_SECONDS", 0)
    monkeypatch.setattr(follower.Follower, "_start_background_work", lambda _: None)
    queries = queries_of(large)
    assert "the kinds of error: 1,200 of its 4,000 examples to go" in queries.heading()
    for state in ({"q": "odd"}, {"sort": "sample", "review": "even"}):
        page = queries.page(state)
        assert (page["rows"], page["opened"]) == ([], None)
        assert "4,000 of its 4,000 examples to go" in page["progress"]
        assert queries.is_busy and queries.refresh()
    assert queries.page({"show": "failed"})["progress"] == ""


def test_a_followed_run_gives_the_answers_of_one_that_is_opened_afresh(path):
    states = [{}, {"q": "7"}, {"sort": "sample"}, {"sort": "down:even"}, {"show": "failed"}]

    def answers(queries):
        return [settled(queries, **one) for one in states], queries.describe(), queries.heading()

    def fails(example):
        return example["id"] if example["id"] % 7 else 1 / 0

    evaluate(path, 40, fails, limit=10, max_errors=99)
    queries = queries_of(path)
    for change in (
        lambda: evaluate(path, 40, fails, max_errors=99),
        lambda: evaluate(path, 60),
        lambda: evalckpt.label(path, "even", {2: False}, notes={2: "7 is odd"}),
        lambda: evalckpt.evaluate(path, examples(30)[::-1], fails, key="id", version=1, scorers={}),
        lambda: evaluate(path, 20, lambda _: 77, version=2, on_change="update"),
    ):
        answers(queries)
        assert not queries.refresh()
        change()
        assert queries.refresh()
        assert answers(queries) == answers(queries_of(path))


class Elsewhere(Executor):
    """Its thread is taken for a worker in another process, which saves its steps in the inbox."""

    def submit(self, *call):
        pool = ThreadPoolExecutor(1)
        future = pool.submit(*call)
        pool.shutdown(wait=False)
        return future


def two_steps(example):
    for word in ("first", "second" * 20_000) if example["id"] == 1 else ():
        evalckpt.step("think", str.upper, word)
        TURNS.wait(30)
        TURNS.wait(30)
    return 0


@pytest.mark.parametrize("executor", [None, Elsewhere()], ids=["log", "inbox"])
def test_an_example_in_progress_is_found_and_each_of_its_steps_is_a_change(path, executor):
    keywords = {"executor": executor, "workers": 1}
    thread = threading.Thread(target=evaluate, args=(path, 2, two_steps), kwargs=keywords)
    thread.start()
    TURNS.wait(30)
    assert any(path.glob("inbox/*")) == bool(executor)
    queries = queries_of(path)
    assert {"name": "in-progress", "count": 1}.items() <= queries.describe()["filters"][2].items()
    assert keys(queries, show="in-progress") == keys(queries, q="first") == ["1"]
    assert keys(queries, q="second") == [] and not queries.refresh()
    TURNS.wait(30)
    TURNS.wait(30)
    assert queries.refresh() and keys(queries, q="second") == ["1"]
    TURNS.wait(30)
    thread.join()
    assert queries.refresh() and keys(queries, show="in-progress") == []


def test_what_was_computed_for_an_earlier_moment_is_freed_at_once(path):
    evaluate(path, 8, limit=4)
    queries = queries_of(path)
    for state in ({"show": "pending"}, {"show": "no:even", "q": "1", "sort": "sample"}):
        queries.page(state), queries.heading(), queries.describe()
    earlier = [weakref.ref(one) for one in (queries._view, queries._view.result_table)]
    gc.disable()
    try:
        evaluate(path, 8)
        assert queries.refresh() and [one() for one in earlier] == [None, None]
    finally:
        gc.enable()


def test_a_review_opens_the_first_output_in_the_sample_order_that_has_no_label(path):
    evaluate(path, 12, lambda example: 6 // (example["id"] - 3), limit=8, max_errors=9)
    queries, order = queries_of(path), sorted({*range(8)} - {3}, key=sample_rank)
    assert keys(queries, sort="sample") == list(map(str, order))
    for place, key in enumerate(order):
        opened = settled(queries, sort="sample", review="even")["opened"]
        assert (opened["key"], opened["place"]) == (str(key), place)
        evalckpt.label(path, "even", {key: True})
        assert queries.refresh()
    assert settled(queries, sort="sample", review="even")["opened"] is None
    assert settled(queries, sort="sample", review="other")["opened"]["key"] == str(order[0])
    assert len(keys(queries, show="labelled")) == 7
    assert keys(queries, show="overruled") == ["1", "5", "7"]


def test_metrics_and_revisions_of_a_large_run_come_from_the_background(path, monkeypatch):
    metrics = {"size": len}
    evaluate(path, 8, metrics=metrics)
    evaluate(path, 8, lambda _: 2, version=2, on_change="update", metrics=metrics)
    evalckpt.label(path, "even", {1: True})
    evaluate(path, 8, lambda _: 2, version=2, metrics=metrics)
    whole = queries_of(path).heading()
    monkeypatch.setattr(figures, "_FEW_ROWS", 0)
    queries = queries_of(path)
    assert "Still computing the metrics" in queries.heading()
    assert "have changed since" not in queries.heading()
    settled(queries)
    assert queries.heading() == whole and "Revisions" in whole and "size (metric)" in whole


def test_an_earlier_revision_stays_as_it_was(path):
    evaluate(path, 4)
    queries = queries_of(f"{path}@1")
    evaluate(path, 6, lambda _: 2, version=2, on_change="update")
    queries.refresh()
    assert keys(queries, show="yes:even") == ["0", "2"] and "@1: 4 of 4" in queries.heading()
    assert settled(queries_of(f"{path}@2"), show="yes:even")["total"] == 6


def test_an_image_is_served_even_after_it_has_left_memory(path, monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_BYTES", 0)
    evalckpt.evaluate(path, [3, 4, 5], lambda n: Image.new("RGB", (n, n)))
    queries = queries_of(path)
    names = [row["example"]["sides"][0][0]["output"]["image"] for row in queries.page({})["rows"]]
    assert [Image.open(io.BytesIO(queries.picture(str(n)))).width for n in names] == [3, 4, 5]
    assert queries.picture("0") is queries.picture("../evalckpt.json") is None


def test_examples_may_have_different_numbers_of_repeats(path):
    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        for key, repeat in [("a", 0), ("b", 0), ("b", 1), ("b", 2), ("c", 0)]:
            checkpointer.save(key, f"out{repeat}", repeat=repeat, scores={"ok": repeat != 1})
    queries = queries_of(path)
    rows = queries.page({})["rows"]
    assert Counter(row["key"] for row in rows for _ in row["example"]["sides"][0])["b"] == 3
    assert keys(queries, show="no:ok") == keys(queries, q="out2") == ["b"]
    assert keys(queries, sort="down:ok") == ["a", "c", "b"]


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_a_run_in_a_bucket_is_followed(bucket):
    url, options = bucket.url(), bucket.options
    evaluate(url, 6, limit=3, storage_options=options)
    queries = queries_of(url, options)
    assert keys(queries, show="yes:even") == ["0", "2"]
    evaluate(url, 6, storage_options=options)
    assert queries.refresh() and keys(queries, show="yes:even", q="4") == ["4"]
