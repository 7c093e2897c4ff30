"""A folder at an fsspec URL, treated as an object store: whole objects, no appends."""

import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, BinaryIO, TypeVar

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from evalckpt.errors import BadInput, StorageError
from evalckpt.extras import missing
from evalckpt.fs.mounts import open_folder
from evalckpt.fs.storage import Listing, Storage, without_password

T = TypeVar("T")

OUTAGE_SECONDS = 60.0  # how long to keep retrying a store that has answered before
_REQUEST_SECONDS = 20.0  # plus a second for each 100 kB sent
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_PACKAGES |= {"abfs": "adlfs", "http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}
_PACKAGES |= {"abfss": "adlfs", "sftp": "paramiko", "ssh": "paramiko"}


def open_url(url: str, options: Mapping[str, Any]) -> Storage:
    label = without_password(url)
    protocol = url.partition("://")[0].rpartition("::")[2]
    try:
        fs, root = url_to_fs(url, **{**options, "skip_instance_cache": True})
    except ImportError as error:
        if protocol not in _PACKAGES:
            raise BadInput(f"Cannot open {label}: {error}") from error
        raise missing(_PACKAGES[protocol], f"A {protocol}:// URL") from error
    except Exception as error:  # Some stores connect here, and each raises its own errors.
        raise BadInput(f"Cannot open {label}: {error}. Check the URL and its options.") from error
    # A cache of files or of listings would hide what other writers add.
    while isinstance(fs, CachingFileSystem):
        fs = fs.fs
    if isinstance(fs, LocalFileSystem):
        return open_folder(root)
    if hasattr(fs.dircache, "use_listings_cache"):
        fs.dircache.use_listings_cache = False
    return RemoteStorage(fs, root.rstrip("/"), label.rstrip("/"))


def _is_access_denied(error: Exception) -> bool:
    """Whether the store answered 401 or 403, which retrying cannot fix."""
    statuses = [getattr(error, name, None) for name in ("status", "status_code")]
    statuses.append(vars(error).get("code"))
    says_forbidden = str(error).startswith("Forbidden")  # gcsfs raises a plain OSError.
    return (
        isinstance(error, PermissionError) or says_forbidden or 401 in statuses or 403 in statuses
    )


class RemoteStorage(Storage):
    """A folder in an fsspec file system. Requests are retried through a short outage."""

    def __init__(self, fs: Any, root: str, label: str, request_lock: Any = None) -> None:
        self._fs = fs
        self._root = root
        self.label = self.address = label
        self._has_answered = self._has_bucket = False
        # On a bucket store, makedirs would create a mistyped bucket.
        self._needs_folders = not fs.async_impl
        # A client with one connection, such as SFTP's, mixes up the requests of several threads.
        self._request_lock = request_lock or (nullcontext() if fs.async_impl else threading.Lock())

    def child(self, name: str) -> Storage:
        return RemoteStorage(self._fs, self._path(name), f"{self.label}/{name}", self._request_lock)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _request(self, action: str, name: str, send: Callable[[], T]) -> T:
        """Send a request, retrying for up to `OUTAGE_SECONDS`. All our requests are idempotent."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        pause = 0.1
        while True:
            try:
                with self._request_lock:
                    answer = send()
            except Exception as error:  # Many stores' errors are not `OSError`s.
                if isinstance(error, FileNotFoundError) and action != "write":
                    self._has_answered = True
                    raise
                final = isinstance(error, FileNotFoundError) or _is_access_denied(error)
                if final or not self._has_answered or time.monotonic() + pause > deadline:
                    raise StorageError(
                        f"Cannot {action} {self.label}/{name}: {type(error).__name__}: {error}. "
                        "Check the address, the bucket and the credentials, then run again; "
                        "what was saved is kept."
                    ) from error
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(pause * 2, 2.0)
            else:
                self._has_answered = True
                return answer

    def list(self, folder: str = "") -> Listing:
        path = self._path(folder)
        found = Listing({}, [])
        try:
            entries = self._request("list", folder, lambda: self._fs.ls(path, detail=True))
        except FileNotFoundError:
            return found
        for entry in entries:
            full = entry["name"].rstrip("/")
            if full.strip("/") == path.strip("/"):
                continue
            if entry["type"] == "directory":
                found.folders.append(full.rpartition("/")[2])
            else:
                found.files[full.rpartition("/")[2]] = entry["size"]
        return found

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        span = {} if size is None and not start else {"start": start, "end": size and start + size}
        return bytes(
            self._request("read", name, lambda: self._fs.cat_file(self._path(name), **span))
        )

    def _require_bucket(self) -> None:
        """Check that the bucket exists, since some servers create a mistyped one on a write."""
        if self._needs_folders or self._has_bucket:
            return
        bucket = self._root.partition("/")[0]
        try:
            self._fs.info(bucket)
        except FileNotFoundError:
            raise StorageError(
                f"There is no bucket {bucket!r}. Check the URL, or make it."
            ) from None
        except Exception:  # Credentials may cover only a prefix. The write will show any problem.
            pass
        self._has_bucket = True

    def _upload(self, name: str, size: int, send: Callable[..., object]) -> None:
        if isinstance(self._fs, AbstractArchiveFileSystem):
            raise StorageError(
                f"Cannot write {self.label}: an archive is stored only when it is closed. "
                "Use a folder or a bucket, and pack it afterwards."
            )
        path = self._path(name)
        self._require_bucket()
        # A PUT can hang past the client's own read timeout.
        timeout = {"timeout": _REQUEST_SECONDS + size / 1e5} if self._fs.async_impl else {}

        def upload() -> None:
            if self._needs_folders:
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            send(path, **timeout)

        self._request("write", name, upload)

    def put(self, name: str, data: bytes) -> None:
        self._upload(
            name, len(data), lambda path, **timeout: self._fs.pipe_file(path, data, **timeout)
        )

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        # An object opened for writing is published even if the block raises, so spool first.
        with tempfile.TemporaryDirectory() as folder:
            with open(spool := os.path.join(folder, "spool"), "wb") as file:
                yield file
            size = os.path.getsize(spool)
            self._upload(name, size, lambda path, **kw: self._fs.put_file(spool, path, **kw))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request("remove", name, lambda: self._fs.rm_file(self._path(name)))

    def settle(self, *names: str) -> None:
        """Nothing to do: an object is durable as soon as it is listed."""
