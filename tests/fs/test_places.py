"""On any mount and at any URL, a result is acknowledged only where it is really stored."""

import asyncio
import errno
import itertools
import os
import threading
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import evalckpt
from evalckpt.cli.main import main
from evalckpt.errors import StorageError
from evalckpt.fs import disk, open_storage, remote
from evalckpt.fs.storage import without_password
from evalckpt.log import writer
from tests.rigs.evals import Eval, outputs, rows
from tests.rigs.mount import Mount
from tests.rigs.readings import check_snapshot


def large(n):
    return f"{n} " * 10_000 * (n % 2)


@pytest.mark.parametrize("kind", ["fuse.gcsfuse", "fuse", "fuse.drive", "fuse.unheard-of"])
def test_on_a_mount_a_saved_result_can_be_read_at_once(tmp_path, monkeypatch, kind):
    path = Mount(tmp_path, monkeypatch, kind).folder / "deep/run"
    (tmp_path / "link").symlink_to(path.parents[1])
    for start, way in enumerate([path, tmp_path / "link/deep/run", f"file://{path}"]):
        with evalckpt.PerExampleCheckpointer(way) as checkpointer:
            for key in (2 * start, 2 * start + 1):
                checkpointer.save(key, large(key))
                assert evalckpt.open_run(path)[key].output == large(key)
    assert outputs(evalckpt.open_run(path)) == {n: large(n) for n in range(6)}
    check_snapshot(path)


@pytest.mark.parametrize("kind", ["ext4", "nfs4", "fuseblk", "fuse.juicefs", "fuse.sshfs"])
def test_a_mount_that_is_like_a_disk_is_appended_to(tmp_path, monkeypatch, kind):
    assert open_storage(Mount(tmp_path, monkeypatch, kind).folder / "run").can_append


def test_a_folder_beside_a_mount_is_not_on_it(tmp_path, monkeypatch):
    assert open_storage(f"{Mount(tmp_path, monkeypatch).folder}s/run").can_append


@pytest.mark.parametrize("keeps_half", [False, True])
def test_whichever_close_fails_nothing_acknowledged_is_lost(tmp_path, monkeypatch, keeps_half):
    monkeypatch.setattr(writer.SeriesWriter, "gather_seconds", 0)
    mount = Mount(tmp_path, monkeypatch)
    for closes in itertools.count():
        path, saved = mount.folder / str(closes), {}
        mount.closes_left, mount.keeps_half = closes, keeps_half

        def evaluate(path=path, saved=saved):
            def task(key):
                assert key not in saved, "an acknowledged output was paid for again"
                return large(key)

            keywords = {"on_result": lambda result: saved.update({result.key: result.output})}
            return evalckpt.evaluate(path, range(3), task, key=int, version=1, **keywords)

        try:
            evaluate()
            break
        except StorageError as error:
            assert "Input/output error" in str(error) and "gs://BUCKET" in str(error)
        if saved:
            assert outputs(evalckpt.open_run(path)).items() >= saved.items()
        mount.closes_left = None
        with monkeypatch.context() as patch:
            patch.setattr(disk, "remove", os.unlink)
            assert outputs(evaluate()) == {n: large(n) for n in range(3)}
    assert closes > 6 and len(saved) == 3


def test_the_commands_work_on_a_mount(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Mount(tmp_path, monkeypatch).folder)
    for index in range(2):
        Eval(f"part-{index}")(rows(9), shard=(index, 2))
    for command in [
        "merge all part-0 part-1",
        "export all t.csv",
        "export all t.csv",
        "verify all",
    ]:
        assert main(command.split()) == 0
    assert len(evalckpt.read_dataset("t.csv")) == 9
    assert main(["export", "part-0", "t.csv"]) == 2
    assert "not permitted" in capsys.readouterr().err and len(evalckpt.read_dataset("t.csv")) == 9


@pytest.mark.parametrize("closes", range(3))
def test_a_close_that_fails_on_any_disk_is_an_error(path, monkeypatch, closes):
    count = itertools.count()

    def close(descriptor):
        os.close(descriptor)
        if next(count) == closes:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(disk, "close", close)
    with pytest.raises(StorageError, match=r"Cannot close .*quota"):
        evalckpt.evaluate(path, [1], str)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_url_behind_a_cache_reaches_the_bucket(bucket, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    url = bucket.url()
    attempt = Eval(f"{cache}::{url}")
    for limit in (2, 3):
        attempt(rows(3), limit=limit, storage_options={url.split(":")[0]: bucket.options or {}})
    assert attempt.calls == ["é2?"] and not any(tmp_path.iterdir())
    assert evalckpt.open_run(url, storage_options=bucket.options).counts.done == 3


def test_a_run_in_an_archive_can_be_read_and_not_written(attempt, tmp_path):
    attempt(rows(3), limit=2)
    with zipfile.ZipFile(tmp_path / "runs.zip", "w") as archive:
        for file in attempt.path.rglob("*"):
            archive.write(file, file.relative_to(tmp_path))
    attempt.path = f"zip://run::file://{tmp_path}/runs.zip"
    assert evalckpt.open_run(attempt.path).counts.done == 2
    with pytest.raises(StorageError, match="an archive is stored only when it is closed"):
        attempt(rows(3))
    assert attempt.calls == []


@pytest.fixture
def sftp_port():
    import asyncssh

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("me", "made-up")

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        options = {"server_host_keys": [key], "server_factory": Server, "sftp_factory": True}
        return await asyncssh.listen("127.0.0.1", 0, **options)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield server.get_port()
    loop.call_soon_threadsafe(server.close)


def test_a_run_is_written_and_resumed_over_sftp(sftp_port, path):
    url = f"sftp://me:made-up@127.0.0.1:{sftp_port}{path}"
    options = {"storage_options": {"look_for_keys": False, "allow_agent": False}}
    for limit in (5, 10, 20):
        run = evalckpt.evaluate(url, range(20), large, key=int, limit=limit, workers=4, **options)
    assert run.recovery.restored == 10 and run.path == url.replace(":made-up", "")
    wanted = {n: large(n) for n in range(20)}
    assert outputs(evalckpt.open_run(url, **options)) == outputs(evalckpt.open_run(path)) == wanted
    with pytest.raises(evalckpt.BadInput, match="Authentication failed") as refused:
        evalckpt.open_run(url.replace("made-up", "wrong-one"), **options)
    assert "wrong-one" not in str(refused.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfs://container@account.dfs.example.net/run", None),
        ("simplecache::abfss://container@account/run@2", None),
        ("sftp://me:se@cret@host/run", "sftp://me@host/run"),
        ("https://token@host/data.csv", "https://host/data.csv"),
        ("s3://key:secret@bucket/run", "s3://bucket/run"),
    ],
)
def test_a_url_is_shown_with_its_container_and_without_its_password(url, shown):
    assert without_password(url) == (shown or url)


def with_member(name, status):
    error = RuntimeError("no")
    setattr(error, name, status)
    return error


@pytest.mark.parametrize(
    ("error", "is_final"),
    [
        (OSError("Forbidden: b/runs/o"), True),  # gcsfs
        (with_member("code", 401), True),  # gcsfs too
        (with_member("status_code", 403), True),  # Azure
        (with_member("status", 403), True),  # aiohttp
        (with_member("status", 503), False),
    ],
)
def test_a_refusal_stops_the_run_at_once_and_an_outage_is_waited_for(monkeypatch, error, is_final):
    tries = []

    class Refusing(MemoryFileSystem):
        protocol = "refusing"

        def pipe_file(self, path, *args, **kwargs):
            if "/log/" in path:
                tries.append(path)
                raise error
            return super().pipe_file(path, *args, **kwargs)

    monkeypatch.setattr(remote, "OUTAGE_SECONDS", 0.5)
    fsspec.register_implementation("refusing", Refusing, clobber=True)
    attempt = Eval(f"refusing://{os.urandom(4).hex()}")
    with pytest.raises(StorageError, match="credentials"):
        attempt(rows(2))
    assert attempt.calls == [] and (len(tries) == 1) == is_final
