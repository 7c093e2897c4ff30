import json
import random
import re
from statistics import fmean, mode

import pytest
from sklearn.metrics import cohen_kappa_score

import evalckpt
from evalckpt.analysis.correction import cohens_kappa, corrected_mean, is_random_sample
from evalckpt.cli.main import main
from evalckpt.store.sampling import sample_rank
from tests.rigs.needs import data

pytestmark = pytest.mark.usefixtures("no_syncs")


def truth(n):
    return n % 2 == 0


def lenient(n, output):
    return truth(n) or n % 5 == 0


def strict(n, output):
    return truth(n) or n % 25 == 0


def run_of(path, size=200, scorer=lenient, task=str, **keywords):
    keywords = {"key": int, "scorers": {"good": scorer}, "progress": False, **keywords}
    return evalckpt.evaluate(path, list(range(size)), task, **keywords)


def labelled(run, keys, value_of=truth, score="good"):
    evalckpt.label(run, score, {key: value_of(key) for key in keys})
    return run.agreement(score)


def order(size=200):
    return sorted(range(size), key=sample_rank)


@pytest.fixture(scope="module")
def pandalm():
    """The people's majority and the model's verdict for each pair. 0 is a tie."""
    people = json.loads(data("pandalm/testset-v1.json").read_text("utf-8"))
    model = json.loads(data("pandalm/gpt-3.5-turbo-testset-v1.json").read_text("utf-8"))
    return [
        (mode(a[f"annotator{n}"] for n in "123"), {"1": 1, "2": 2}.get(str(b["gpt_result"]), 0))
        for a, b in zip(people, model, strict=True)
    ]


def coverage(pairs, size, span=(0, 1)):
    rng, (people, judge) = random.Random(size), map(fmean, zip(*pairs, strict=True))
    found = [corrected_mean(rng.sample(pairs, size), judge, len(pairs), span) for _ in range(300)]
    assert all(span[0] <= one.low <= one.mean <= one.high <= span[1] for one in found)
    return fmean(one.low <= people <= one.high for one in found)


def test_kappa_is_that_of_scikit_learn_or_none_where_undefined():
    rng = random.Random(0)
    for values in ([0, 1], [1, 2, 3, 4, 5]):
        pairs = [(a, rng.choice([a, *values])) for a in rng.choices(values, k=40)]
        assert cohens_kappa(pairs) == pytest.approx(cohen_kappa_score(*zip(*pairs, strict=True)))
    assert cohens_kappa([]) is cohens_kappa([(True, 1.0)] * 3) is None
    assert cohens_kappa([(1, 1), (0, 1)]) == 0


@pytest.mark.parametrize("size", [20, 50, 200])
def test_the_interval_covers_what_pandalms_people_scored(pandalm, size):
    assert coverage([(people == 1, judge == 1) for people, judge in pandalm], size) >= 0.93
    assert coverage(pandalm, size, (0, 2)) >= 0.93


@pytest.mark.parametrize("size", [20, 50, 200])
@pytest.mark.parametrize(("yes", "wrong"), [(500, 30), (900, 15), (1000, 110)])
def test_the_interval_covers_with_a_judge_that_nearly_always_agrees_or_never_varies(
    size, yes, wrong
):
    assert coverage([(wrong <= n < yes, n < yes) for n in range(1000)], size) >= 0.93


def test_the_estimate_is_that_of_the_formula_and_follows_the_scale():
    pairs = [(1, 1)] * 8 + [(0, 1)] * 2 + [(0, 0)] * 10  # The judge's weight is 0.8.
    shares = corrected_mean(pairs, 0.6, 1000)
    assert shares.mean == pytest.approx(0.4 + 0.8 * (0.6 - 0.5))
    marks = corrected_mean([(1 + 9 * y, 1 + 9 * f) for y, f in pairs], 6.4, 1000, (1, 10))
    assert (marks.low, marks.high) == pytest.approx((1 + 9 * shares.low, 1 + 9 * shares.high))


def test_the_start_of_the_order_is_a_random_sample_unless_picks_may_have_covered_it():
    assert is_random_sample(10, 10, 1000) and is_random_sample(999, 999, 1000)
    assert not is_random_sample(9, 9, 1000) and not is_random_sample(25, 900, 1000)


def test_pandalm_has_its_published_figures_and_random_samples_correct_its_judge(path, pandalm):
    scorers = {"better": lambda row, _: row[1], "first": lambda row, _: row[1] == 1}
    rows = [[n, judge] for n, (_, judge) in enumerate(pandalm)]
    run = evalckpt.evaluate(path, rows, str, scorers=scorers, key=lambda row: row[0])
    widths = []
    for size in (20, 50, 200, 999):
        found = labelled(run, run.sample(size), lambda n: pandalm[n][0] == 1, "first").corrected
        assert found.n == size and found.low < 422 / 999 < found.high
        widths.append(found.high - found.low)
    assert widths == sorted(widths, reverse=True) and found.mean == 422 / 999
    found = labelled(run, range(999), lambda n: pandalm[n][0], "better")
    assert (found.n, found.share, round(found.kappa, 3)) == (999, 710 / 999, 0.496)
    assert len(found.disagreements) == 289


def test_picked_labels_give_the_agreement_but_no_estimate(path):
    run = run_of(path)
    assert (run.agreement().n, run.agreement().share, run.agreement().kappa) == (0, None, None)
    found = labelled(run, range(40))
    assert (found.n, found.share, found.disagreements) == (40, 0.9, [5, 15, 25, 35])
    assert found.corrected is None and "from the start of the sample order" in str(found)
    assert found == evalckpt.open_run(path).agreement()
    assert run.filter(lambda result: result.labels).agreement().corrected is None
    with pytest.raises(evalckpt.BadInput, match="Its scores: good"):
        run.agreement("god")


def test_picked_extras_leave_the_estimate_as_it_was_and_a_skip_ends_the_part(path):
    run, keys = run_of(path), order()
    before = labelled(run, keys[:30]).corrected
    pairs = [(truth(n), lenient(n, "")) for n in keys[:30]]
    assert before == corrected_mean(pairs, 0.6, 200)
    after = labelled(run, [n for n in keys[31:] if lenient(n, "") != truth(n)])
    assert after.corrected == before and f": {keys[30]}," in str(after)
    assert labelled(run, keys[3:4], lambda n: None).corrected is None


def test_a_sample_is_in_sample_order_and_has_only_examples_with_an_output(path):
    run = run_of(path, limit=100, repeats=2)
    expected = [n for n in order() if n < 100][:5]
    assert list(run.sample(5)) == expected and run.sample(5).counts.done == 10
    assert list(run.filter(lambda r: r.key == 3).sample(9)) == [3]
    with pytest.raises(evalckpt.BadInput, match="whole number"):
        run.sample(0)


@pytest.mark.parametrize("part", [{"limit": 100}, {"only": list(range(1, 80, 2))}])
def test_a_run_that_has_finished_only_chosen_examples_has_no_estimate(path, part):
    run = run_of(path, **part)
    for size in (20, 200):
        found = labelled(run, run.sample(size))
        assert found.corrected is None and "Finish the run" in str(found)


def test_a_stream_that_was_cut_short_has_no_estimate(path):
    run = evalckpt.evaluate(path, iter(range(40)), str, key=int, limit=20)
    found = labelled(run, run.sample(15))
    assert found.corrected is None and "not read its dataset to the end" in str(found)


def test_a_run_that_was_reviewed_at_work_says_which_examples_to_label_next(path):
    run = run_of(path, limit=100)
    labelled(run, run.sample(20))
    run = run_of(path)
    missing = [n for n in order()[:10] if n >= 100]
    assert f"label {len(missing)} more examples: {missing[0]}, {missing[1]}" in str(run.agreement())
    assert labelled(run, missing).corrected.n >= 10


@pytest.mark.parametrize(("size", "picks"), [(13, order(13)[:10]), (5, [0]), (200, range(150))])
def test_the_text_says_exactly_how_many_more_labels_an_estimate_needs(path, size, picks):
    run = run_of(path, size)
    needed = int(re.search(r"label (\d+) more", str(labelled(run, picks)))[1])
    rest = [n for n in order(size) if n not in picks]
    assert labelled(run, rest[: needed - 1]).corrected is None
    assert labelled(run, rest[:needed]).corrected


@pytest.mark.parametrize("skipped", [3, 30])
def test_the_summary_names_an_example_that_a_review_has_skipped(path, skipped):
    run, keys = run_of(path), order()[:50]
    labelled(run, set(keys) - {keys[skipped]})
    assert f"label 1 more example: {keys[skipped]}." in str(run)
    assert labelled(run, [keys[skipped]]).corrected.n == 50 and "more example" not in str(run)


def test_only_a_selection_by_a_field_of_the_input_has_an_estimate(path):
    rows = [{"n": n, "is_low": n < 100, "source": "web"} for n in range(200)]
    scorers = {"good": lambda row, output: lenient(row["n"], output)}
    run = evalckpt.evaluate(path, rows, str, key="n", scorers=scorers)
    wrong = labelled(run, run.sample(60)).disagreements
    for selective in (
        lambda r: r.scores["good"],
        lambda r: r.labels,
        lambda r: r.key not in wrong,
        lambda r: r.input["is_low"] and r.scores["good"],
    ):
        found = run.filter(selective).agreement()
        assert found.corrected is None and "on the unfiltered run" in str(found)
    found = run.filter(lambda r: r.input["is_low"]).agreement()
    assert found.corrected.n == sum(n < 100 for n in order()[:60])
    assert "for this selection is" in str(found)


@pytest.mark.parametrize("score", ["good", "style"])
def test_labels_of_outputs_that_have_all_changed_are_said_not_to_count(path, score):
    labelled(run_of(path, 20), range(20), score=score)
    run = run_of(path, 20, task=hex, on_change="update")
    assert run.agreement().score == score and run.agreement(score).n == 0
    assert "has 20 labels, but none counts any longer" in str(run.agreement())


def test_labels_on_a_sample_stay_a_random_sample_when_the_run_is_finished(path):
    run = run_of(path, sample=30)
    assert labelled(run, order()[:30]).corrected.mean == fmean(map(truth, order()[:30]))
    finished = run_of(path).agreement()
    assert finished.corrected.n == 30 and "for the whole run is" in str(finished)


def test_labels_that_survive_an_update_are_no_random_sample(path):
    run, changed = run_of(path), order()[25]
    labelled(run, run.sample(50))
    run = run_of(path, task=lambda n: "new" if n == changed else str(n), on_change="update")
    assert run.agreement().corrected is None and "no longer count" in str(run.agreement())
    assert labelled(run, [changed]).corrected.n == 50


def test_give_ups_count_as_no_and_labels_stand_in_where_the_scorer_failed(path):
    def task(n):
        if n >= 100:
            raise evalckpt.GiveUp("too hard")
        return str(n)

    run = run_of(path, task=task, scorer=lambda n, _: 1 // (n % 4) >= 0)
    found = labelled(run, run.sample(40), lambda n: True)
    assert found.n == sum(n % 4 > 0 for n in run.sample(40)) < found.corrected.n == 40
    assert found.corrected.mean == 0.5 and "for the whole run is" in str(found)


def test_an_example_is_one_observation_and_picked_repeats_do_not_count(path):
    run, keys = run_of(path, repeats=3), order()[:30]
    evalckpt.label(run, "good", {(n, 0): truth(n) for n in keys})
    expected = corrected_mean([(truth(n), lenient(n, "")) for n in keys], 0.6, 200)
    assert run.agreement().corrected == expected
    evalckpt.label(run, "good", {(n, r): False for n in keys[:9] for r in (1, 2)})
    assert run.agreement().corrected == expected and run.agreement().n == 48
    evalckpt.label(run, "good", {(n, r): False for n in keys for r in (1, 2)})
    assert run.agreement().corrected.n == 30 and run.agreement().corrected.mean < 0.25


def test_a_score_that_no_scorer_gives_has_an_estimate_but_no_agreement(path):
    run = run_of(path)
    found = labelled(run, run.sample(20), lambda n: 1 + n % 5, "style")
    assert (found.n, found.share, found.kappa) == (0, None, None) and run.agreement() == found
    assert found.corrected.mean == pytest.approx(fmean(1 + n % 5 for n in order()[:20]))


def test_summaries_say_how_each_edit_to_the_scorer_moved_the_agreement(path, capsys):
    labelled(run_of(path), range(50))
    assert "agreement" not in str(run_of(path))
    moved = "from 45 (90.0%, kappa 0.80) to 49 (98.0%, kappa 0.96) of the same 50 labels"
    assert f"@1.1, agreement rose: {moved}" in str(run_of(path, scorer=strict))
    assert "@1.2, agreement fell: from 49" in str(run_of(path))
    capsys.readouterr()
    run_of(path, scorer=strict, progress=None)
    assert moved in capsys.readouterr().err
    run_of(path)
    main(["status", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["agreement"]["good"]["share"] == 0.9
