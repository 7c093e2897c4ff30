"""Which names let a value be passed over, and what edits to a client's plumbing cost."""

import importlib
import sys
from pathlib import Path

import pytest

from evalckpt import ConfigMismatch

# The ways in which a setting reaches a task.
FORMS = [
    "{name} = {value!r}\ndef task(n): return pay(n), bool({name})",
    "def task(n): return pay(n), len(dict({name}={value!r}))",
    "SETTINGS = {{'{name}': {value!r}}}\ndef task(n): return pay(n), len(SETTINGS)",
    "MANY = [{{'{name}': {value!r}}}]\ndef task(n): return pay(n), len(MANY)",
    "def ask(n, {name}={value!r}): return pay(n), bool({name})\ndef task(n): return ask(n)",
]
NUMBERS_THAT_COUNT = """MAX_TOKENS_PER_TURN TOKENS_PER_CHUNK MAX_CALLS_PER_EPISODE RETRY_TEMPERATURE
    EPISODE_TIME_LIMIT SANDBOX_TIMEOUT_S MAX_PARSE_RETRIES CANDIDATE_POOL_SIZE GROUP_ID MAX_NODES"""
NUMBERS_THAT_DO_NOT = """API_MAX_RETRY MAX_RETRIES API_MAX_ATTEMPTS TOKENS_PER_MINUTE RPM WORKERS
    REQUESTS_PER_SECOND TIMEOUT TIME_LIMIT REQUEST_TIMEOUT MAX_BACKOFF BACKOFF_CAP_SECONDS VERBOSITY
    RETRY_DELAY POLL_INTERVAL POOL_SIZE BATCH_SIZE NUM_NODES NODE_ID PORT AGENT_API_TIMEOUT"""
AZURE = "https://{}.test/openai/deployments/{}"
COUNT = [(name, 3, 4) for name in NUMBERS_THAT_COUNT.split()] + [
    ("verbosity", "low", "high"),
    ("endpoint", "llama-8b", "llama-70b"),
    ("base_url", AZURE.format("a", "small"), AZURE.format("a", "large")),
]
DO_NOT = [(name, 3, 4) for name in NUMBERS_THAT_DO_NOT.split()] + [
    ("endpoint", "gpu-01", "gpu-02"),
    ("endpoint", "node1:80", "node2:80"),
    ("base_url", AZURE.format("a", "small"), AZURE.format("b", "small")),
]


def each_form(edited, name, before, after):
    """Yields the project as it is after a run and the edit, for each form."""
    for number, form in enumerate(FORMS):
        edited.path = edited.path.with_name(f"run{number}")
        edited.write(form.format(name=name, value=before)).run()
        yield edited.write(form.format(name=name, value=after))


@pytest.mark.parametrize(("name", "before", "after"), COUNT)
def test_a_setting_that_only_sounds_operational_counts(edited, name, before, after):
    for project in each_form(edited, name, before, after):
        with pytest.raises(ConfigMismatch):
            project.run(on_change="refuse")


@pytest.mark.parametrize(("name", "before", "after"), DO_NOT)
def test_an_operational_setting_may_change(edited, name, before, after):
    for project in each_form(edited, name, before, after):
        assert project.pays(on_change="refuse") == []


def test_adding_a_setting_that_only_sounds_operational_counts(edited):
    edited.write("def ask(n, **more): return pay(n)\ndef task(n): return step('s', lambda: ask(n))")
    edited.run()
    assert edited.edit("ask(n))", "ask(n, tokens_per_turn=5))").pays() == [0]


@pytest.mark.parametrize(
    ("used", "calls"),
    [("TIME_LIMIT", ["judge"]), ("dict(timeout=3)", ["judge"]), ("API_TIMEOUT", [])],
)
def test_a_scorers_time_limit_counts_unless_it_is_a_connections(edited, used, calls):
    edited.write(f"""
        TIME_LIMIT = API_TIMEOUT = 3
        def limit(): return bool({used})
        def task(n): return pay(n), limit()
        def judge(n, output): return step("judge", lambda: pay("judge") and limit())
    """).run()
    assert edited.edit("3", "4").pays(on_change="refuse") == calls


@pytest.mark.parametrize(
    "use",
    [
        "ask(PROMPT, n)",
        "ask(prompt=PROMPT, n=n)",
        "ask(prompts.PROMPT, n)",
        "build(PROMPT)",
        "str(PROMPT)",
        "ask(TABLE['system'], n)",
        "first(TABLE)",
        "(lambda text: text)(PROMPT)",
        "step('ask', ask, PROMPT, n)",
    ],
)
def test_a_value_that_the_task_imports_from_a_loaded_module_counts(edited, monkeypatch, use):
    def load(prompt, title):
        Path("prompts.py").write_text(
            f"PROMPT = {prompt!r}\nTABLE = dict(system=PROMPT, title={title!r})\n"
            "def build(text): return text"
        )
        monkeypatch.delitem(sys.modules, "prompts", raising=False)
        monkeypatch.setitem(sys.modules, "prompts", importlib.import_module("prompts"))

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    edited.write(f"""
        def ask(prompt, n): return prompt
        def first(table): return table["system"]
        def task(n):
            import prompts
            from prompts import PROMPT, TABLE, build
            return pay({use})
    """)
    try:
        load("old", "Monday")
        assert edited.pays() == ["old"]
        load("old", "Saturday")
        assert edited.pays(on_change="refuse") == []
        load("newer", "Saturday")
        with pytest.raises(ConfigMismatch, match=r"prompts\."):
            edited.run(on_change="refuse")
        assert edited.pays() == ["newer"]
    finally:
        monkeypatch.undo()
        sys.modules.pop("prompts", None)


CLIENT = """
    import json, time
    from urllib.request import urlopen
    def complete(text, provider="local"):
        if provider == "other":
            return "other's answer"
        for attempt in range(3):
            pause = 2 ** attempt
            body = {{"model": "m", "messages": [{{"role": "user", "content": text}}]}}
            try:
                with urlopen("{url}/chat/completions", json.dumps(body).encode()) as r:
                    return json.load(r)["choices"][0]["message"]["content"]
            except OSError:
                time.sleep(pause)
    def task(n): return {call}
"""


@pytest.mark.parametrize("call", ["complete(str(n))", "step('ask', complete, str(n))"])
@pytest.mark.parametrize("edit", [("2 ** attempt", "min(2 ** attempt, 9)"), ("other's", "its")])
def test_an_edit_that_alters_no_request_costs_no_call_and_the_refusal_says_so(
    edited, endpoint, call, edit
):
    edited.write(CLIENT.format(url=endpoint.url, call=call)).run([0, 1])
    edited.edit(*edit)
    for is_dry in (True, False):
        with pytest.raises(ConfigMismatch, match="an update may cost no call") as raised:
            edited.run([0, 1], on_change="refuse", dry_run=is_dry)
        assert "ignore=" not in str(raised.value)
    assert edited.run([0, 1]).counts.done == 2 and len(endpoint.requests) == 2
