import gzip
import io
import json
import shutil
import struct
import sys
import zipfile
import zlib
from random import Random

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.importers import reading
from tests.rigs import needs
from tests.rigs.evals import counts, snapshot

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FIELDS = ["--key", "id", "--output", "reply", "--score", "ok"]
TABLE = "id,question,answer,reply,ok\n1,one?,1,1,yes\n2,two?,2,3,FALSE\n3,three?,3,,\n"
SUMS = [{"id": n, "question": f"{n} + {n}", "answer": str(2 * n)} for n in range(1, 11)]


@pytest.fixture
def bring(path):
    def bring(source, *flags):
        assert main(["import", str(source), str(path), *flags]) == 0
        runs = evalckpt.find_runs(path)
        return runs if runs[1:] else runs[0]

    return bring


@pytest.fixture
def finish(path):
    def finish(rows, **keywords):
        calls = []

        def task(row):
            calls.append(row["question"])
            return row["answer"]

        keywords = {"scorers": {"same": lambda row, output: output == row["answer"]}} | keywords
        return evalckpt.evaluate(path, rows, task, version=1, **keywords), calls

    return finish


def sample(name):
    return needs.data(f"other-tools/{name}")


@pytest.mark.parametrize("name", ["complete.eval", "complete.json"])
def test_inspects_logs_give_the_figures_that_it_reported(bring, name):
    run = bring(sample(f"inspect/{name}"))
    score = run.summary()["match"]
    assert (score.mean, round(score.stderr, 4), counts(run)) == (0.85, 0.1067, (20, 19, 1, 0))
    assert run.config == {"model": "mockllm/model", "task": "sums"} and run.metrics == {}
    assert run.usage == {"input_tokens": 57, "output_tokens": 19, "total_tokens": 76}
    assert str(run[7].error) == "RuntimeError: made-up failure" and run.state == "complete"
    assert [message["content"] for message in run[1].metadata["messages"]] == ["1 + 1", "2"]


def test_the_harnesss_samples_give_the_figures_that_it_reported(bring):
    generated, chosen = bring(sample("lm-eval"))
    means = {n: round(s.mean, 4) for run in (generated, chosen) for n, s in run.summary().items()}
    assert means == {
        "exact_match,strict-match": 0.5,
        "exact_match,flexible-extract": 0.8333,
        "acc": 0,
        "acc_norm": 0.1667,
    }
    assert round(generated.summary()["exact_match,strict-match"].stderr, 4) == 0.2236
    assert (chosen.metrics["f1"].value, chosen.config["model"], generated[0].output) == (
        0,
        "made-up",
        "#### 2",
    )
    assert [round(chance, 2) for chance in chosen[0].output] == [-0.24, -0.97, -0.8]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("key", ["id", None, lambda row: f"sum {row['id']}"])
def test_a_killed_log_is_finished_without_paying_for_what_it_has(bring, finish, path, form, key):
    before = bring(sample("inspect/killed.eval"))
    assert counts(before) == (20, 9, 1, 10) and before.state == "interrupted"
    run, calls = finish(form(SUMS), key=key)
    assert (
        calls == ["7 + 7"] and run.summary()["match"].n == 9 and run.summary()["same"].mean == 0.9
    )
    assert (run.usage, run.config) == (before.usage, before.config)
    assert run.seconds == pytest.approx(before.seconds, abs=0.05)
    assert len(finish(form(SUMS), key=key, repeats=2)[1]) == 10
    assert counts(evalckpt.open_run(f"{path}@1")) == (20, 9, 1, 10)
    assert finish([SUMS[0] | {"more": "context"}], key=key)[1] == ["1 + 1"] or key is None


def test_an_edited_question_runs_again_and_an_edited_target_loses_only_its_score(bring, finish):
    bring(sample("inspect/complete.json"))
    rows = [SUMS[0] | {"question": "11 + 11"}, SUMS[1] | {"answer": "four"}, SUMS[2]]
    run, calls = finish(rows, key="id")
    assert calls == ["11 + 11"] and [list(r.scores) for r in run.values()] == [
        ["same"],
        ["same"],
        ["match", "same"],
    ]
    assert finish(rows, key="id", rerun=True, only=[3])[1] == ["3 + 3"]


def test_the_harnesss_documents_are_known_again_without_keys(bring, finish):
    (file,) = sample("lm-eval").glob("samples_sums_gen*")
    bring(file)
    documents = [json.loads(line)["doc"] for line in file.read_text().splitlines()[:6]]
    run, calls = finish([SUMS[8], *reversed(documents)])
    assert calls == ["9 + 9"] and run.summary()["exact_match,strict-match"].mean == 0.5


def test_other_questions_or_another_model_are_refused_and_nothing_changes(bring, finish, path):
    bring(sample("inspect/complete.eval"))
    before, others = snapshot(path), [row | {"question": "another?"} for row in SUMS]
    with pytest.raises(evalckpt.BadInput, match="None of the examples"):
        finish(others, key="id")
    with pytest.raises(evalckpt.ConfigMismatch, match="mockllm/model"):
        finish(SUMS, key="id", config={"model": "mine"})
    assert snapshot(path) == before
    assert len(finish(others, key="id", config={"model": "model"}, on_change="keep")[1]) == 1


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.csv.gz"])
def test_a_table_is_imported_compared_and_finished(bring, finish, tmp_path, path, name):
    (tmp_path / "t.csv").write_text(TABLE)
    rows = [
        row | {"ok": ok}
        for row, ok in zip(evalckpt.read_dataset(tmp_path / "t.csv"), [1, False, None], strict=True)
    ]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    run = bring(tmp_path / name, *FIELDS, "--config", "model=theirs")
    assert counts(run) == (3, 2, 0, 1) and run.summary()["ok"].mean == 0.5
    assert (
        run["2"].input == {"question": "two?", "answer": "2"}
        and evalckpt.compare(run, path).scores["ok"].n == 2
    )
    mine = [
        {"id": n, "question": row["question"], "answer": str(n)} for n, row in enumerate(rows, 1)
    ]
    with evalckpt.PerExampleCheckpointer(shutil.copytree(path, tmp_path / "copy")) as checkpointer:
        assert [key for key, _ in checkpointer.pending(mine, key="id")] == [3]
    for shard in (0, 1):
        run, calls = finish(mine, key="id", shard=(shard, 2))
        assert set(calls) <= {"three?"}
    assert (
        run.summary()["same"].yes == 2 and main(["merge", str(tmp_path / "merged"), str(path)]) == 0
    )
    assert list(evalckpt.open_run(tmp_path / "merged").results()) == list(run.results())


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (TABLE, [], "--key, --output and --score"),
        (TABLE, FIELDS[:2], "both --key and --output"),
        (TABLE, [*FIELDS, "--score", "right"], "There is no field 'right'"),
        (TABLE + "1,one?,1,1,no\n", FIELDS, "line 5 have the same key"),
        (TABLE + '4,four?,4,4,"0,5"\n', FIELDS, "line 5 has '0,5'"),
        (TABLE + "Total,,,,1\n", FIELDS, "line 5 has the key 'Total'"),
        ("id,reply,ok\n", FIELDS, "nothing to import"),
    ],
)
def test_a_slip_in_a_table_names_its_cause_and_writes_nothing(
    tmp_path, path, capsys, content, flags, message
):
    (tmp_path / "t.csv").write_text(content)
    assert main(["import", str(tmp_path / "t.csv"), str(path), *flags]) == 2
    assert message in capsys.readouterr().err and not path.exists()


HEADING = {"status": "success", "eval": {"task": "t", "model": "m"}}


def archive(members, declared=None):
    """A ZIP whose members are Zstandard in two frames, which no `zipfile` writes."""
    body, directory = b"", b""
    for name, value in members:
        data, name = (
            value if isinstance(value, bytes) else json.dumps(value).encode(),
            name.encode(),
        )
        packed = zstd.compress(data[:9]) + zstd.compress(data[9:])
        sizes = zlib.crc32(data), len(packed), declared or len(data), len(name), 0
        fields = struct.pack("<5H3I2H", 63, 0, 93, 0, 33, *sizes)
        directory += b"PK\1\2\x3f\0" + fields + struct.pack("<3H2I", 0, 0, 0, 0, len(body)) + name
        body += b"PK\3\4" + fields + name + packed
    end = struct.pack("<4H2IH", 0, 0, len(members), len(members), len(directory), len(body), 0)
    return body + directory + b"PK\5\6" + end


def test_frames_folders_repeated_names_attachments_and_all_kinds_of_score(bring, tmp_path):
    one = {"id": "a/b", "epoch": 1, "input": "attachment://h", "attachments": {"h": "long"}}
    scores = {"s": {"value": {"part": "P", "none": "N", "yes": "yes", "words": "so-so"}}}
    reported = {
        "name": "part",
        "scorer": "s",
        "reducer": "max",
        "metrics": {"accuracy": {"value": 1}},
    }
    members = [
        ("header.json", HEADING | {"results": {"scores": [reported]}}),
        *(
            (
                "samples/a/b_epoch_1/sample.json",
                one | {"output": {"completion": text}, "scores": scores},
            )
            for text in ("old", "new")
        ),
    ]
    (tmp_path / "log.eval").write_bytes(archive(members))
    run = bring(tmp_path / "log.eval")
    assert (run["a/b"].input["input"], run["a/b"].output) == ("long", "new")
    assert run["a/b"].scores == {"s.part": 0.5, "s.none": False, "s.yes": True}
    assert run.metrics["s.part/accuracy (max)"].value == 1


def test_what_unpacks_beyond_the_limit_is_refused(tmp_path, path, capsys, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 1 << 20)
    bomb = [("header.json", HEADING), ("samples/1_epoch_1.json", b" " * (2 << 20))]
    echo = {
        "id": 1,
        "epoch": 1,
        "input": ["attachment://h"] * 999,
        "attachments": {"h": "x" * 9999},
    }
    files = {
        "honest.eval": (archive(bomb), "limit of 1 MiB"),
        "lying.eval": (archive(bomb, declared=999), "wrong checksum"),
        "echo.eval": (archive([bomb[0], (bomb[1][0], echo)]), "limit of 1 MiB"),
        "t.csv.gz": (gzip.compress(bomb[1][1]), "limit of 1 MiB"),
    }
    for name, (data, message) in files.items():
        (tmp_path / name).write_bytes(data)
        assert main(["import", str(tmp_path / name), str(path), *FIELDS * ("csv" in name)]) == 2
        assert message in capsys.readouterr().err and not path.exists()


ODD = [
    None,
    -1,
    0,
    1e308,
    10**30,
    float("nan"),
    True,
    "",
    "\ud800",
    "../x",
    [],
    {},
    [[]],
    {"$": 1},
    999_999,
]


def mutated(tree, random):
    """With one value, somewhere, replaced or removed."""
    if not isinstance(tree, dict | list) or not tree or random.random() < 0.1:
        return random.choice(ODD)
    tree = tree.copy()
    name = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if random.random() < 0.1:
        del tree[name]
    else:
        tree[name] = mutated(tree[name], random)
    return tree


def garbled(data, random):
    start = random.randrange(len(data) + 1)
    return data[:start] + random.choice(
        [b"", random.randbytes(3) + data[start + 3 :], data[start + 9 :]]
    )


@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["json", "eval", "harness", "table"])
def test_any_garbled_log_gives_a_run_or_one_of_our_errors(tmp_path, kind, rounds, no_syncs):
    log = json.loads(sample("inspect/complete.json").read_text())
    log = {name: log[name] for name in ("status", "eval", "results")} | {
        "samples": [s | {"events": []} for s in log["samples"][5:8]]
    }
    results, _, samples = sorted(sample("lm-eval").iterdir())
    lines = list(map(json.loads, samples.read_text().splitlines()))
    rows = [{"id": n, "reply": "r", "ok": True, "question": "q"} for n in range(3)]
    statuses = set()

    def as_lines(rows):
        return "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()

    for seed in range(rounds):
        random, folder = Random(seed), tmp_path / str(seed)
        if kind == "harness":
            totals = json.dumps(mutated(json.loads(results.read_text()), random)).encode()
            files = {samples.name: as_lines(mutated(lines, random)), results.name: totals}
        elif kind == "eval":
            members = [
                (f"samples/{n}_epoch_1.json", mutated(s, random) if n else s)
                for n, s in enumerate(log["samples"][:2])
            ]
            files = {"log.eval": archive([("header.json", log), *members])}
        else:
            files = (
                {"log.json": json.dumps(mutated(log, random)).encode()}
                if kind == "json"
                else {"t.jsonl": as_lines(mutated(rows, random))}
            )
        folder.mkdir()
        for name, data in files.items():
            (folder / name).write_bytes(garbled(data, random) if seed % 3 == 0 else data)
        out = str(folder / "out")
        status = main(["import", str(folder / next(iter(files))), out, *FIELDS * (kind == "table")])
        statuses.add(status)
        if status == 0:
            run = evalckpt.open_run(out)
            assert repr(run) and not run.recovery.damaged and run.counts.done + run.counts.failed
        else:
            assert not (folder / "out").exists()
    assert statuses == {0, 2}


def test_an_ordinary_zip_is_read_too(bring, tmp_path):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("header.json", json.dumps(HEADING))
        choices = [
            {
                "message": {"content": [{"type": "text", "text": "said"}]},
                "stop_reason": "max_tokens",
            }
        ]
        file.writestr(
            "samples/1_epoch_1.json",
            json.dumps({"id": 1, "epoch": 1, "input": "q", "output": {"choices": choices}}),
        )
    (tmp_path / "old.eval").write_bytes(data.getvalue())
    run = bring(tmp_path / "old.eval")
    assert (run[1].output, run.cut_off) == ("said", 1)
