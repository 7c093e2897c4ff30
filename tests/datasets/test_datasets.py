import csv
import functools
import gzip
import http.server
import io
import json
import lzma
import pickle
import threading

import pandas
import pytest

import evalckpt
from evalckpt import read_dataset
from evalckpt.datasets import read_data_file
from evalckpt.errors import BadInput
from tests.rigs import needs

pytestmark = pytest.mark.filterwarnings("ignore:.*(as a title|Windows-1252)")

ROWS = [
    {"id": "007", "question": 'Café, "au lait"; or\ttea?', "answer": "NA"},
    {"id": "2", "question": "Two\nlines", "answer": "0,5"},
    {"id": "3", "question": " 1e3", "answer": ""},
]
FRAME = pandas.DataFrame(ROWS)


def table(**dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [ROWS[0], *map(dict.values, ROWS)]
    )
    return text.getvalue()


CSV = table()
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "clean.csv": CSV,
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "pipes.txt": table(delimiter="|"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "blank-rows.csv": "\n" + table(lineterminator="\n\n") + ",,\n \n",
    "title.csv": "My eval\n" + CSV,
    "padded-title.csv": "My eval,,\n,,\n" + CSV,
    "preamble.csv": "My eval, March\nby,someone\n\n" + table(delimiter=";"),
    "spaced-header.csv": CSV.replace("id,question,answer", " id , question ,answer "),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty-columns.csv": "".join(
        f"{line},,\n" for line in table(lineterminator="\r\n").split("\r\n")
    ),
    "no-last-newline.csv": CSV[:-1],
    "clean.jsonl": LINES,
    "blank-crlf.jsonl": LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "no-suffix": LINES,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "by-id.json": json.dumps({r["id"]: {k: r[k] for k in ("question", "answer")} for r in ROWS}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"{o}.json": FRAME.to_json(orient=o) for o in ("columns", "split", "index")},
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **keywords):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name, **keywords)

    return read


@pytest.mark.parametrize("name", TEXTS)
def test_every_spelling_in_every_encoding_gives_the_clean_rows(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252"):
        assert read(name, TEXTS[name].encode(encoding)) == ROWS
    assert read(f"{name}.gz", gzip.compress(TEXTS[name].encode())) == ROWS


def test_json_lines_keep_nan_null_and_their_line_numbers(tmp_path):
    (tmp_path / "a.jsonl").write_text('\ufeff{"a": NaN}\n\n \r\nnull\n{"a": 1}', "utf-8")
    file = read_data_file(tmp_path / "a.jsonl")
    assert (repr(file.rows), file.lines) == ("[{'a': nan}, None, {'a': 1}]", [1, 4, 5])


def test_parquet_is_read_without_pandas_index(read):
    assert read("a.parquet", FRAME.set_axis([5, 9, 1]).to_parquet()) == ROWS


def test_csv_spectrum_reads_as_its_json_says(read):
    files = sorted(needs.data("csv-spectrum").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        data = file.read_bytes()
        if "crlf" in file.name and b"\r" not in data:  # A checkout has taken their CRs away.
            data = data.replace(b"\n", b"\r\n")
        assert read(file.name, data) == json.loads(file.with_suffix(".json").read_bytes()), (
            file.name
        )


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("one.csv", 'q\na; b\n"c, d"\ne|f\n', [{"q": "a; b"}, {"q": "c, d"}, {"q": "e|f"}]),
        ("decimal.csv", "a;b\n1;0,5\n2;0,7\n", [{"a": "1", "b": "0,5"}, {"a": "2", "b": "0,7"}]),
        ("index.csv", ",q\n0,a\n1,b\n", [{"column 1": "0", "q": "a"}, {"column 1": "1", "q": "b"}]),
        ("typed.csv", 'a, b, c\n1,"x, y", 2\n', [{"a": "1", "b": "x, y", "c": "2"}]),
        ("bare.tsv", 'q\ta\n"Hi" he said\t1\n', [{"q": '"Hi" he said', "a": "1"}]),
        ("big.csv", f"a,b\n{'x' * 2**20},1\n", [{"a": "x" * 2**20, "b": "1"}]),
        (
            "odd.jsonl",
            '{"a": "x\u2028y", "b": 1208925819614629174706177}',
            [{"a": "x\u2028y", "b": 2**80 + 1}],
        ),
        ("single.jsonl", '{"turns": [{"a": 1}]}\n', [{"turns": [{"a": 1}]}]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_what_looks_like_something_else_is_kept_as_written(read, name, content, rows):
    assert read(name, content) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'a,b\n"1\n1",2\n3\n', "a.csv, line 4 has 1 cells"),
        ("a.csv", "a,b\n1,2\n3,4,5\n", "line 3 has 3 cells"),
        ("a.csv", "a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ("a.csv", 'a,b\n1,2\n3,"4\n5,6\n', "line 3 is not valid CSV"),
        ("a.csv", "a,a\n1,2\n", "two columns 'a'"),
        ("a.csv", "a,b\né,1\n".encode() + b"\xff,2\n", "line 3 is not utf-8"),
        ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "a.jsonl, line 2 is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2, "a": 3}\n', "line 3 .* twice"),
        ("a.json", '[\n{"a": 1},\n{"a": oops}\n]', "line 3 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deep"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "several lists"),
        ("a.jsonl.gz", gzip.compress(b"{}" * 99)[:-9], "damaged gzip"),
        ("a.parquet", "id\n1\n", "not a sound Parquet"),
        ("a.xlsx", b"PK\3\4", "Save its table as CSV"),
    ],
    ids=lambda value: "" if len(value) > 12 or isinstance(value, bytes) else None,
)
def test_a_broken_file_is_an_error_with_its_place(read, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(name, content)


def test_a_guess_is_announced_and_an_encoding_can_be_named(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        read("a.csv", "q\nдж\n".encode("cp1251"))
    assert read("a.csv", "q\nдж\n".encode("cp1251"), encoding="cp1251") == [{"q": "дж"}]
    with pytest.warns(UserWarning, match="took line 2 as the header"):
        read("a.csv", TEXTS["title.csv"])


def test_a_file_is_read_by_url(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert read_dataset(f"{url}/a.jsonl.gz?signature=a/b") == ROWS
        with pytest.raises(BadInput, match=r"no file http\S*/b.csv\. Check"):
            read_dataset(f"{url}/b.csv?signature=a/b")
        server.shutdown()


def test_a_frame_and_a_hugging_face_dataset_are_the_same_examples_row_by_row(path):
    import datasets

    calls = []
    for examples in (ROWS, FRAME, FRAME.set_index("id"), datasets.Dataset.from_list(ROWS)):
        run = evalckpt.evaluate(path, examples, lambda row: calls.append(row), key="id")
        assert list(run) == ["007", "2", "3"]
    assert calls == ROWS


HEADLESS = {
    "mgsm.tsv": [["How many, in all?", "18"], ['"Two" bolts', "2,125"], ["鸭子下几个蛋", "3"]],
    "mmlu.csv": [
        ["Which is green", "a", "b", "c", "d", "B"],
        ["A rose is", "w", "x", "y", "z", "A"],
    ],
    "labels.csv": [["good film", "yes"], ["dull", "no"], ["fine", "yes"]],
    "questions.txt": [["Why is the sky blue?"], ["Who wrote it?"]],
    "one-row.tsv": [["How many", "18"]],
}


@pytest.mark.parametrize("name", HEADLESS)
def test_a_first_row_that_is_an_example_is_never_taken_for_a_header(read, name):
    rows, separator = HEADLESS[name], "\t" if name.endswith("tsv") else ","
    text, names = (
        "".join(separator.join(row) + "\n" for row in rows),
        list("qrstuv"[: len(rows[0])]),
    )
    with pytest.raises(BadInput, match=r"line 1 looks like an example.*columns="):
        read(name, text)
    wanted = [dict(zip(names, row, strict=True)) for row in rows]
    assert read(name, text, columns=names) == wanted
    assert read(name, f"{separator.join(names)}\n{text}", columns=names) == wanted
    assert read(name, f"{separator.join(names)}\n{text}") == wanted
    with pytest.raises(BadInput, match=r"line 1 has \d cells?, but 7 columns were named"):
        read(name, text, columns=list("abcdefg"))


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n5,6\n7,8\n",
        "country,2020,2021\nPeru,5,6\n",
        "question,A,B,answer\nWhy?,yes,no,A\nHow?,so,A,B\n",
        "id,How would you rate the answer that you were given?\n1,good\n2,bad\n",
        "q,label\na,yes\nq,label\nb,yes\n",
    ],
)
def test_an_odd_header_is_still_a_header(read, text):
    assert ",".join(read("a.csv", text)[0]) == text.partition("\n")[0]


def test_squad_gives_a_row_for_each_question(read):
    asked = [
        {"id": "1", "question": "When?", "answers": [{"text": "1850", "answer_start": 3}]},
        {"id": "2", "question": "Who?", "answers": [], "is_impossible": True},
    ]
    articles = [{"title": "T", "paragraphs": [{"context": "In 1850.", "qas": asked}] * 2}]
    rows = read("dev.json", json.dumps({"version": "v2.0", "data": articles}))
    answers = {"text": ["1850"], "answer_start": [3]}
    assert rows[0] == {"title": "T", "context": "In 1850.", **asked[0], "answers": answers}
    assert [row["id"] for row in rows] == ["1", "2", "1", "2"]


def test_a_folder_gives_the_rows_of_all_its_files(tmp_path):
    for name in ("b/2.json", "a.jsonl", ".hidden/1.json", "README.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"q": 1}')
    assert read_dataset(tmp_path) == [{"q": 1, "file": "a.jsonl"}, {"q": 1, "file": "b/2.json"}]


@pytest.mark.parametrize(
    "text", ["½", "°", "Ã©", "a\xa0b", "∑∫√±≤ ~~^^ 😀", "জেনেট", "\x1b[0m\x01"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_looks_like_a_mess_is_kept_as_it_is(read, text, encoding):
    assert read("a.csv", f"q\nx{text}\n".encode(encoding)) == [{"q": f"x{text}"}]


LONG_NAME = "Later remarks (added by the item's author)"


@pytest.mark.parametrize(
    "rows",
    [
        [["id", LONG_NAME], ["a", "Nothing here needs a change"], ["b", "I made it harder"]],
        [["name", LONG_NAME], ["a", "Nothing needs a change."], ["b", "I made it much harder."]],
        [["minutes", LONG_NAME], ["30", "Nothing needs a change"], ["5", "I made it harder"]],
        [["Correct Answer", LONG_NAME], ["7", "Nothing here needs a change."]],
        [["Question", "Did you understand it?"], ["Why?", "Should I?"], ["How?", "Did you?"]],
    ],
)
def test_a_long_name_over_sentences_is_still_a_header(read, rows):
    text = "".join(",".join(row) + "\n" for row in rows)
    assert read("a.csv", text) == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.parametrize(
    "text",
    [
        "Name the capital of France in one word,Paris\nName the capital of Peru please,Lima\n",
        "Say what the French word chat means.,cat\nSay what il pleut means.,it is raining.\n",
        "A rose is a kind of,the id,B\nAn oak is a kind of,a tree that has many leaves,A\n",
    ],
    ids=range(3),
)
def test_a_long_first_example_is_still_refused(read, text):
    with pytest.raises(BadInput, match="looks like an example"):
        read("a.csv", text)


YAML_ROWS = "- id: 007\n  q: 'a: b'\n  a: no\n- {id: 2, q: 1.10, a: [1.5, '3', null, true]}\n"


@pytest.mark.parametrize(
    "text",
    [
        YAML_ROWS,
        f"# mine\nversion: 1\nexamples:\n{YAML_ROWS}",
        "---\nid: 007\nq: 'a: b'\na: no\n---\nid: 2\nq: 1.10\na: [1.5, '3', ~, true]\n---\n",
    ],
    ids=["list", "wrapped", "documents"],
)
def test_yaml_gives_its_rows_with_values_as_they_are_written(read, tmp_path, text):
    rows = [
        {"id": "007", "q": "a: b", "a": "no"},
        {"id": 2, "q": "1.10", "a": [1.5, "3", None, True]},
    ]
    assert read("a.yaml", text) == rows
    assert read_dataset(tmp_path) == [row | {"file": "a.yaml"} for row in rows]
    assert read("a.yml.gz", gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))) == rows
    assert read("b.jsonl", "{}") == [{}] and read_dataset(tmp_path) == [{"file": "b.jsonl"}]


@pytest.mark.parametrize("text", ['[{"a": "x"}]', '[{"a": x}]', '{"rows": [{a: x}]}'])
def test_yaml_may_look_like_json(read, text):
    assert read("a.yaml", text) == [{"a": "x"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "- a: 1\n- a: [2\n", "a.yaml, line 3 is not valid YAML"),
        ("a.yaml", "- a: 1\n  a: 2\n", "line 1 has a field whose name is repeated"),
        ("a.yaml", "- &x [1]\n- [*x, *x]\n", "line 1 is used again through an alias"),
        ("a.yaml", "question\nWhy?\n", "one value and no rows"),
        ("a.yaml", "- " * 2000, "nested too deep"),
        ("a.toml", "[[rows]]\nq = 'a'\n", "is not JSON Lines, JSON"),
        ("a.md", "Questions\nWhy\n", "is not JSON Lines"),
        ("a.xml", "<rows>\n<q>a</q>\n</rows>\n", "is not JSON Lines"),
        ("a.csv", "<!DOCTYPE html>\n<p>Sign in</p>\n", "is not JSON Lines"),
        ("no-suffix", "- q: a\n- q: b\n", "is not JSON Lines"),
        ("a.jsonl.xz", lzma.compress(b"{}"), "is not JSON Lines"),
        ("a.pkl", pickle.dumps(ROWS), "is not JSON Lines"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
    ids=lambda value: "" if len(value) > 12 or isinstance(value, bytes) else None,
)
def test_another_format_is_never_read_as_a_table_of_one_column(read, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(name, content)


def test_a_table_with_an_unknown_suffix_is_still_read(read):
    assert read("a.dat", CSV) == ROWS
    assert read("a.list", "prompt\nhello\n") == read("a.md", "hello\n", columns=["prompt"])
