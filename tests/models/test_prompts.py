import json
import pickle
import shutil

import numpy
import pytest

import evalckpt
from evalckpt import BadInput, Chat
from evalckpt.cli.main import main
from tests.rigs import needs
from tests.rigs.endpoint import reply

ROW = {
    "q": "Why?",
    "answer": "secret",
    "n": 3,
    "a.b": "dotted",
    "choices": numpy.array(["red", "blue"]),
    "question": {"stem": "Which?", "options": [{"label": "1", "text": "up"}]},
    "arc": {"text": ["x", "y"], "label": ["A", "B"]},
}
AS_BEFORE = {
    '{q} as {"a":{"b": 1}} in \\boxed{}': 'Why? as {"a":{"b": 1}} in \\boxed{}',
    '{{"a": {n}}} {{n}}': '{"a": 3} {n}',
    '{{"a": {"b": {n}}}}': '{"a": {"b": 3}}',
    r"\boxed{{}} \frac{{1}}{{2}} \boxed{{{n}}}": r"\boxed{} \frac{1}{2} \boxed{3}",
    r"Q:\n{q}\t{n} file_{n} {a.b} \textbf{Q: {q}}": r"Q:\nWhy?\t3 file_3 dotted \textbf{Q: Why?}",
}
MENDED = {
    "{q} A. {choices[0]} {choices[-1]}": "Why? A. red blue",
    "{question.options[0].text} {question[stem]}": "up Which?",
    r"{q} Use \boxed{ANSWER}, as in \frac{1}{2}.": r"Why? Use \boxed{ANSWER}, as in \frac{1}{2}.",
    r"\sqrt[3]{n} \text{answer}": r"\sqrt[3]{n} \text{answer}",
    '{q} \\boxed{{}} {"a": {"b": 1}}': 'Why? \\boxed{} {"a": {"b": 1}}',
    "{choices:letters}": "A. red\nB. blue",
    "{arc:letters} {question.options:letters}": "A. x\nB. y A. up",
}
REFUSED_BEFORE = {"{question.stem}": "Which?", r"x^{2} a_{i} \d{3} {n}": r"x^{2} a_{i} \d{3} 3"}


def filled(template, **keywords):
    return Chat("m", template, **keywords).messages(ROW)[0]["content"]


@pytest.mark.parametrize(("template", "text"), (AS_BEFORE | MENDED | REFUSED_BEFORE).items())
def test_a_prompt_is_filled_and_its_identity_changes_only_if_that_has(template, text):
    assert filled(template) == text
    assert ("template" in Chat("m", template).settings()) == (template in MENDED)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{nothing}", r"double its braces: \{\{nothing\}\}"),
        ("{choises[0]}", "no field 'choises'"),
        ("{choices[2]}", "past the end of a list of 2"),
        ("{question.stme}", "no field 'stme'"),
        ("{q:letters}", "list of up to 26"),
    ],
)
def test_a_slip_is_an_error_that_says_what_to_write(template, cause):
    with pytest.raises(BadInput, match=cause):
        filled(template)


WITH_CODE = '{q} prints f"{x[0]}"'


def test_a_released_prompt_with_code_in_it_resumes_with_no_call(path, endpoint):
    shutil.copytree(needs.ROOT / "tests/golden/format-1/chat-with-code", path)
    rows = [{"id": n, "q": f"q{n}"} for n in range(3)]
    chat = Chat("m", WITH_CODE, base_url=endpoint.url)
    assert evalckpt.evaluate(path, rows[:2], chat, key="id").counts.done == 2
    assert endpoint.requests == []
    run = evalckpt.evaluate(path, iter(rows), chat, key="id")
    assert run[2].output == 'Q2 PRINTS F"{X[0]}"' and len(endpoint.requests) == 1


def test_a_released_prompt_whose_index_was_left_unfilled_is_refused(path, endpoint):
    shutil.copytree(needs.ROOT / "tests/golden/format-1/chat-with-index", path)
    rows = [{"id": n, "q": f"q{n}", "x": ["a"]} for n in range(2)]
    with pytest.raises(evalckpt.ConfigMismatch, match="template"):
        evalckpt.evaluate(path, rows, Chat("m", WITH_CODE, base_url=endpoint.url), key="id")


@pytest.mark.parametrize(("more", "end"), [({}, '"{X[0]}"'), ({"x": ["a"]}, '"A"')])
def test_the_fields_of_a_prompt_with_code_in_it_can_be_the_inputs(path, endpoint, more, end):
    chat = Chat("m", WITH_CODE, base_url=endpoint.url)
    run = evalckpt.evaluate(path, [{"id": 0, "q": "q", **more}], chat, key="id", inputs=chat.fields)
    assert run[0].output == f"Q PRINTS F{end}"


@pytest.mark.parametrize(
    "options",
    [
        ["x", None, "y", float("nan")],
        [{"label": "1", "text": "x"}, {"label": "2", "text": None}, {"label": "3", "text": "y"}],
        {"text": numpy.array(["x", None, "y"]), "label": ["1", "2", "3"]},
        {"C": "y", "B": None, "A": "x"},
        "['x', None, 'y']",
    ],
)
def test_options_are_lettered_by_their_place_and_nulls_are_left_out(options):
    for chat in (Chat("m", "{o:letters}"), Chat("m", "{{ o | letters }}", jinja=True)):
        assert chat.messages({"o": options})[0]["content"] == "A. x\nC. y"


GIF = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\0;"
RELEASED_ROWS = [
    {"id": 0, "q": "photo.png", "o": ["x", "y"]},
    {"id": 1, "q": "Which?", "o": {"text": ["x", "y"], "label": ["1", "2"]}},
    {"id": 2, "q": "Which?", "o": ["x", None, "y"]},
    {"id": 3, "q": GIF, "o": ["x", "y"]},
]


@pytest.mark.parametrize(("kind", "is_merged"), [(list, False), (iter, False), (list, True)])
def test_a_released_run_redoes_only_the_prompts_that_are_now_filled_otherwise(
    path, endpoint, kind, is_merged, capsys
):
    first = path.with_name("first") if is_merged else path
    shutil.copytree(needs.ROOT / "tests/golden/format-2/chat-with-nulls", first)
    assert not is_merged or main(["merge", str(path), str(first)]) == 0
    chat = Chat("m", "{q}\n{o:letters}", base_url=endpoint.url)

    def resume(**keywords):
        rows = kind(RELEASED_ROWS)
        return evalckpt.evaluate(path, rows, chat, key="id", repeats=2, **keywords)

    resume(dry_run=True)
    assert "4 saved outputs will be made again" in capsys.readouterr().out
    assert resume(limit=2).counts.done == 4 and not endpoint.requests
    assert resume().counts.done == resume().counts.done == 8
    assert main(["merge", f"{path}-again", str(path)]) == 0
    path = f"{path}-again"
    assert resume().counts.done == 8
    prompts = endpoint.prompts()
    assert prompts[:2] == ["Which?\nA. x\nC. y"] * 2
    assert [parts[0]["type"] for parts in prompts[2:]] == ["image_url"] * 2


def test_jinja_has_loops_and_is_sandboxed():
    template = "{% for c in choices %}\n{{ loop.index }} {{ c }}\n{% endfor %}\n"
    template += "{{ arc | letters }} {{ Q }}"
    assert filled(template, jinja=True) == "1 red\n2 blue\nA. x\nB. y Why?"
    assert pickle.loads(pickle.dumps(Chat("m", template, jinja=True))).fields == [
        "Q",
        "arc",
        "choices",
    ]
    for bad, cause in [
        ("{{ q.__class__.__mro__ }}", "unsafe"),
        ("{{ question.clear() }}", "unsafe"),
        ("{{ nothing }}", "'nothing' is undefined"),
        ("\n{% for %}", "Line 2"),
    ]:
        with pytest.raises(BadInput, match=cause):
            filled(bad, jinja=True)


@pytest.mark.slow
def test_prompt_files_are_read_again_at_a_resume(script, endpoint):
    folder = script.folder
    (folder / "d.jsonl").write_text('{"q": {"stem": "a"}, "other": 1}\n')
    (folder / "p.j2").write_bytes("\ufeffé {{ q.stem }}\r\nso?\r\n".encode())
    (folder / "s.j2").write_text("Be brief.\n")
    flags = ["--data", "d.jsonl", "--model", "m", "--base-url", endpoint.url]
    script.evalckpt("run", "run", *flags, "--prompt-file", "p.j2", "--system-file", "s.j2")
    assert [m["content"] for m in endpoint.taken()[0]["messages"]] == ["Be brief.", "é a\nso?"]
    (folder / "p.j2").write_text("é {{ q.stem }}\nso?")
    script.evalckpt("resume", folder / "run", cwd="/")
    (folder / "p.j2").write_text("{{ q.stme }}")
    assert "line 1 cannot fill the prompt" in script.evalckpt("resume", "run", status=2).stderr
    edited = script.evalckpt("resume", "run", "--prompt", "{{ q.stem }}!", status=2)
    assert "prompt: 'é" in edited.stderr and endpoint.requests == []


def problem(number, solution):
    row = {
        "problem": f"Find ${number}$.",
        "level": "Level 1",
        "type": "Algebra",
        "solution": solution,
    }
    return json.dumps(row, indent=4)


LAYOUTS = {
    "gsm8k": (
        {"test.jsonl": '{"question": "How many?", "answer": "<<2+1998=2000>>\\n#### 2,000"}\n'},
        "She has 2000.",
        (1, 1),
    ),
    "mmlu": (
        {
            "test/botany_test.csv": '"Of these,\nwhich?",0,1,2,None,B\nA rose is,a,b,c,d,A\n',
            "test/logic_test.csv": "If p then,p,q,r,s,B\n",
        },
        "Answer: B",
        (3, 2),
    ),
    "math": (
        {
            "test/algebra/1.json": problem(1, r"It is $\boxed{\frac{\sqrt{2}}{2}}$."),
            "test/algebra/2.json": problem(2, r"It is $\boxed 2$."),
            "test/geometry/1.json": problem(3, r"It is $\fbox{3}$."),
        },
        r"\boxed{\frac{1}{\sqrt2}}",
        (3, 1),
    ),
    "mgsm": (
        {"mgsm_zh.tsv": '他有几个苹果\uff1f\t18\n"甲, 乙"一共有多少\uff1f\t2,125\n'},
        "答案是2125。",
        (2, 1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_benchmarks_settings_take_its_files_as_they_are_published(script, endpoint, name):
    files, answer, (size, right) = LAYOUTS[name]
    for path, text in files.items():
        (script.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (script.folder / path).write_text(text, encoding="utf-8")
    endpoint.answer = lambda _: reply(answer)
    settings, data = needs.ROOT / f"examples/{name}.toml", next(iter(files)).partition("/")[0]
    done = script.evalckpt("run", "run", settings, "--data", data, "--base-url", endpoint.url)
    (score,) = evalckpt.open_run(script.folder / "run").summary().values()
    assert (score.n, score.mean * size) == (
        size,
        pytest.approx(right),
    ) and "Warn" not in done.stderr
