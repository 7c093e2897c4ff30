"""Small files and templates that would take all the memory or time are refused."""

import gzip
import io
import json
import random
import tracemalloc
import zipfile

import jinja2.sandbox
import pyarrow
import pyarrow.parquet
import pytest

from evalckpt import BadInput, read_dataset
from evalckpt.cli.main import main
from evalckpt.formats import unpacking
from evalckpt.models import jinja_sandbox
from evalckpt.models.prompt_values import PromptValues
from evalckpt.models.prompts import JinjaPrompt

MEBIBYTE = gzip.compress(b"x" * 2**20)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(unpacking, "FREE_BYTES", 2**20)


def test_a_line_of_five_gigabytes_is_refused_without_holding_it(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(MEBIBYTE * 5000)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="256 MiB plus 200 times its size"):
            read_dataset(tmp_path / "a.jsonl.gz")
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.json.gz", "a.csv.gz", "a.tsv", "a.parquet.gz"])
def test_every_gzipped_format_has_the_limit_as_a_dataset_and_as_an_import(
    tmp_path, path, capsys, small_limit, name
):
    (tmp_path / name).write_bytes(MEBIBYTE * 5)
    with pytest.raises(BadInput, match="unpacks to more than the limit"):
        read_dataset(tmp_path / name)
    assert main(["import", str(tmp_path / name), str(path), "--key=a", "--output=b"]) == 2
    assert "unpacks to more than the limit" in capsys.readouterr().err


def test_the_files_of_a_folder_share_the_limit(tmp_path, small_limit):
    for number in range(4):
        (tmp_path / f"{number}.json.gz").write_bytes(gzip.compress(b'"%s"' % (b"x" * 2**19)))
    assert read_dataset(tmp_path / "0.json.gz")
    with pytest.raises(BadInput, match="unpacks to more than the limit"):
        read_dataset(tmp_path)


def repeated(times):
    return pyarrow.DictionaryArray.from_arrays([0] * times, ["x" * 100_000])


def in_one_row(array):
    return pyarrow.ListArray.from_arrays([0, len(array)], array)


DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: pyarrow.nulls(3_000_000, pyarrow.int8()), {}),
        (lambda: ["x" * 30_000_000], {}),
        (lambda: repeated(100_000), {}),
        (lambda: repeated(1000), {"store_schema": False}),
        (lambda: in_one_row(repeated(100_000)), {}),
        (lambda: in_one_row(repeated(1000)), {"store_schema": False}),
        (lambda: pyarrow.StructArray.from_arrays([repeated(100_000)], ["b"]), {}),
        (lambda: ["x" * 100_000] * 300, DELTA),
    ],
)
def test_a_parquet_file_is_measured_as_its_rows_will_be(tmp_path, small_limit, column, options):
    table = pyarrow.table({"a": column()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", **options)
    with pytest.raises(BadInput, match="unpacks to more than the limit"):
        read_dataset(tmp_path / "a.parquet")


def test_large_files_of_real_data_are_read(tmp_path, small_limit):
    numbers = random.Random(0)
    rows = [
        {"q": numbers.randbytes(40).hex(), "shots": ["the same example " * 40], "m": {"a.b": "c"}}
        for _ in range(5000)
    ]
    text = "\n".join(map(json.dumps, rows)).encode()
    assert len(text) > 3 * unpacking.FREE_BYTES
    (tmp_path / "a.jsonl").write_bytes(text)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.jsonl.gz", "a.parquet"):
        assert read_dataset(tmp_path / name) == rows


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_log_whose_compression_cannot_be_bounded_is_refused(tmp_path, path, capsys, method):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        archive.writestr("header.json", "{}")
    (tmp_path / "a.eval").write_bytes(data.getvalue())
    assert main(["import", str(tmp_path / "a.eval"), str(path)]) == 2
    assert "a way that Inspect never uses" in capsys.readouterr().err


def nested(body, condition=""):
    inner = f"{{% for b in range(99999) {condition} %}}{body}{{% endfor %}}"
    return f"{{% for a in range(99999) %}}{inner}{{% endfor %}}"


def grown(start, expression):
    loop = f"{{% for _ in range(99) %}}{{% set n.v = {expression} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{{{{ n.v }}}}"


TOO_MUCH = {
    "1,000,000 iterations": [nested("x"), nested(""), nested("", "if false")],
    "50,000,000 characters": [
        nested("x" * 1000),
        "{% set all %}{% for a in range(99999) %}" + "x" * 1000 + "{% endfor %}{% endset %}",
        "{{ 'x' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ ['x' * 10**6] * 10**6 }}",
        grown("'x'", "n.v ~ n.v"),
        grown("'x'", "n.v + n.v"),
        grown("'x'", "[n.v, n.v]"),
        grown("'xx'", "n.v.replace('x', n.v)"),
        grown("'xx'", "n.v | replace('x', n.v)"),
        grown("'xxx'", "n.v.join(n.v)"),
        "{{ 'x' | center(99999999999) }}",
        "{{ 'x'.zfill(99999999999) }}",
        "{{ '%99999999999d' % 1 }}",
        "{{ '%*d' | format(99999999999, 1) }}",
        "{{ '{:>99999999999}'.format(1) }}",
        "{{ [1] | batch(99999999999, 0) | list }}",
        "{{ range(99999) | map('string') | join('x' * 99999) }}",
        "{{ lipsum(99999999) }}",
    ],
    "100,000 bits": [
        "{{ 9 ** (9 ** 99) }}",
        grown("3", "n.v * n.v"),
        "{{ 1 | round(-99999999999) }}",
    ],
    "recursion": [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
    ],
}


@pytest.mark.parametrize(
    ("limit", "template"),
    [(limit, template) for limit, templates in TOO_MUCH.items() for template in templates],
    ids=lambda text: text[:50],
)
def test_a_template_that_asks_for_too_much_is_stopped_at_a_named_limit(
    limit, template, monkeypatch
):
    monkeypatch.setattr(jinja_sandbox, "MAX_SECONDS", 600)
    with pytest.raises(BadInput, match=f"The template was stopped.*{limit}"):
        JinjaPrompt(template).fill({}, PromptValues())


def test_a_template_whose_calls_double_at_each_level_is_stopped(monkeypatch):
    monkeypatch.setattr(jinja_sandbox, "MAX_SECONDS", 0.05)
    macro = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
    with pytest.raises(BadInput, match="processor time"):
        JinjaPrompt(macro + "{{ f(60) }}").fill({}, PromptValues())


@pytest.mark.parametrize(
    "template",
    [
        "{% for d in docs %}{{ loop.index }}/{{ loop.length }} {{ d }}{{ loop.last }}{% endfor %}",
        "{% for k, v in {'a': 1}.items() if v %}{{ k ~ v ~ none ~ [1] }}{% else %}no{% endfor %}",
        "{% for a in [] %}{% else %}empty{% endfor %}{% for c in 'ab' %}{{ c }}{% endfor %}",
        "{% for a in [[1, [2]]] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
        "{{ '-' * 80 }}{{ 2 ** 10 }}{{ 2 ** -1 }}{{ 1.5 * 2 }}{{ 7 % 4 }}{{ [1] + [2] }}",
        "{{ '%5.2f at 12:30' % 1 }}{{ '{:>4}'.format(10**12) }}{{ '%d' | format(10**12) }}",
        "{{ docs | map('upper') | join(', ') | indent(2) | replace('A', 'b') | truncate(99) }}",
        "{{ ', '.join(docs) }}{{ docs | tojson }}{{ docs | length }}{{ 2.55 | round(1) }}",
        "{% macro m(a) %}<{{ caller() }}{{ a }}>{% endmacro %}{% call m(1) %}x{% endcall %}",
        "{% filter upper %}a{% endfilter %}{{ missing | default('d') }}{{ ('<' | e) ~ '<' }}",
        "{% autoescape true %}{{ (docs[0] | safe) ~ '<' }}{{ '<' ~ 1 }}{% endautoescape %}",
    ],
)
def test_a_large_ordinary_template_gives_what_jinja_gives(template):
    example = {"docs": [f"a document, {'word ' * 200}{number}" for number in range(5000)]}
    plain = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    is_same = JinjaPrompt(template).fill(example, PromptValues()) == plain.from_string(
        template
    ).render(example)
    assert is_same
