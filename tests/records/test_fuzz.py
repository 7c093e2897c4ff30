import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalckpt
from evalckpt.errors import Damaged
from evalckpt.log.lines import frame
from evalckpt.records.decoding import unpack
from evalckpt.records.encoding import digest, pack
from evalckpt.records.objects import FAMILIES
from evalckpt.records.tags import REBUILDERS
from tests.records.test_values import VALUES
from tests.rigs.needs import ROOT

TAGS = sorted({*REBUILDERS, *FAMILIES, "dict", "int", "float", "text", "bytes", "json", "new"})
JUNK = [None, True, -1, 0, 2**70, 1e308, "", "x", "1e999999", "O", "f8", [], {}, [[]], [2**40] * 2]

text = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from("$#v")
hashable = st.none() | st.booleans() | st.integers() | text | st.binary(max_size=5) | st.dates()
values = st.recursive(
    hashable | st.floats() | st.decimals(allow_nan=False) | st.datetimes() | st.timedeltas(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(hashable, inner),
    max_leaves=15,
)


@settings(max_examples=300)
@given(values)
def test_any_value_comes_back(value):
    packed = pack(value, "value")
    assert b"\n" not in packed.json and b'{"#":"' not in packed.json
    assert repr(unpack(packed.json, packed.blobs.get)) == repr(value)
    assert digest(unpack(packed.json, packed.blobs.get)) == digest(value)


def mutated(tree, random):
    if isinstance(tree, dict | list) and tree and random.random() < 0.85:
        place = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        copy = tree.copy()
        copy[place] = random.choice(TAGS) if place == "$" else mutated(tree[place], random)
        return copy
    return random.choice([*JUNK, {"$": random.choice(TAGS), "v": tree}])


def test_a_mangled_value_gives_a_result_or_one_of_our_errors():
    random = Random(0)
    trees = [json.loads(pack(value, "value").json) for value in VALUES]
    refused = 0
    for _ in range(10_000):
        try:
            unpack(json.dumps(mutated(random.choice(trees), random)).encode())
        except evalckpt.EvalckptError:
            refused += 1
    assert 1000 < refused < 9000


@pytest.mark.parametrize("depth", [400, 100_000])
def test_a_file_nested_beyond_the_limit_is_refused(depth):
    with pytest.raises(Damaged, match=r"nested|deep"):
        unpack(b"[" * depth + b'{"$":"tuple","v":[]}' + b"]" * depth)


def test_mangled_records_with_sound_checksums_give_a_run_or_one_of_our_errors(path, no_syncs):
    random = Random(0)
    logs = sorted((ROOT / "tests/golden/format-1/every-record/log").iterdir())
    records = [json.loads(line) for log in logs for line in log.read_bytes().splitlines()]
    records = [{k: v for k, v in record.items() if k not in "#n"} for record in records]
    (path / "log").mkdir(parents=True)
    opened = 0
    for _ in range(600):
        changed = [mutated(r, random) if random.random() < 0.1 else r for r in records]
        lines = [frame(n, json.dumps(r).encode()) for n, r in enumerate(changed)]
        (path / "log" / logs[0].name).write_bytes(b"".join(lines))
        try:
            run = evalckpt.open_run(path)
            opened += 1
            assert repr(run) and run.state
            for result in run.results():
                _ = result.input, result.started, result.metadata, result.explanations
            run.export(path / "out.jsonl")
        except evalckpt.EvalckptError:
            continue
    assert opened > 300
