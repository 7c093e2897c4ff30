"""The system calls that change a local disk. Tests replace these to inject faults."""

import os

from evalckpt.fs import system

write = os.write
close = os.close
make_folder = os.mkdir
sync = system.sync
sync_path = system.sync_path


def create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY, 0o666)


def rename(old: str, new: str) -> None:
    system.retry_while_in_use(os.replace, old, new)


def remove(path: str) -> None:
    system.retry_while_in_use(os.unlink, path)
