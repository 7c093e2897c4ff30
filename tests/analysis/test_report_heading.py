"""The words and the links above a report's list of examples."""

import re
from html import unescape

import evalckpt
from evalckpt.analysis.report import heading


def html_of(shown):
    return unescape(heading(shown._report()))


def links(html):
    return {words: address for address, words in re.findall(r'<a href="#(.*?)">(.*?)</a>', html)}


def make(path, repeats, yes_below=2, **settings):
    """Example 0 is "yes" in every repeat, 1 only in its first, and 9 fails."""

    def task(n):
        return n / (9 - n) and n + evalckpt.current().repeat

    scorers = {
        "flag": evalckpt.Scorer(lambda _, output: output < yes_below, **settings),
        "mark": lambda _, output: output * 1.5,
    }
    keywords = {"repeats": repeats, "metrics": {"size": len}, "max_errors": 99}
    return evalckpt.evaluate(path, range(10), task, scorers=scorers, **keywords)


def test_where_lower_is_better_the_link_leads_to_the_examples_with_a_yes(path):
    run = make(path, 3, lower_is_better=True)
    html = html_of(run)
    assert links(html) == {"see the 2 examples with a “yes”": "show=yes%3Aflag"}
    assert '"yes" at least once in 3: 22.2%, "yes" every time: 11.1%' in html
    assert "<p>lower is better</p>" in html
    assert '"yes" every time: 0.1111' in repr(run)
    assert not re.search("right every time|pass@", html + repr(run))


def test_where_higher_is_better_the_link_leads_to_the_examples_with_a_no(path):
    html = html_of(make(path, 3))
    assert links(html) == {"see the 8 examples with a “no”": "show=no%3Aflag"}
    assert "of the examples: pass@2 18.5%, pass@3 22.2%, right every time 11.1%" in html
    assert "lower is better" not in html


def test_with_repeats_each_count_says_whether_it_is_of_repeats_or_of_examples(tmp_path):
    a = make(tmp_path / "a", 3)
    html = html_of(a)
    for words in (
        "27 of 30 repeats done, 3 failed, 0 pending</h1>",
        "10 examples with 30 repeats in all.",
        "over 27 repeats, 95% interval",
        "the mean of 27 repeats",
        "repeats left out: 3 failed",
    ):
        assert words in html
    compared = html_of(evalckpt.compare(a, make(tmp_path / "b", 3, yes_below=3)))
    assert "on the 9 examples in both" in compared and "2 examples scored better" in links(compared)


def test_without_repeats_the_counts_are_of_examples(path):
    html = html_of(make(path, 1))
    assert "the mean of 9 examples" in html and "over 9 examples" in html
    assert "repeat" not in html.partition("Settings")[0].partition("</h1>")[2]
