"""A judge for the loopback endpoint. It likes an output better the more often that says "good"."""

import re

from tests.rigs.endpoint import reply


def outputs_in(prompt):
    return [text for _, text in re.findall(r"<(output-[\w-]+)>\n(.*?)\n</\1>", prompt, re.S)]


def label_in(prompt):
    """What the prompt asks the verdict's line to begin with."""
    return prompt.splitlines()[-1].partition(":")[0]


def verdict_on(prompt):
    first, *other = (text.count("good") for text in outputs_in(prompt))
    if other:
        verdict = "tie" if first == other[0] else "A" if first > other[0] else "B"
    else:
        verdict = ("yes" if first else "no") if prompt.endswith("<yes or no>") else 1 + first
    return f"I have counted.\n{label_in(prompt)}: {verdict}"


def judging(body):
    return reply(verdict_on(body["messages"][-1]["content"]))
