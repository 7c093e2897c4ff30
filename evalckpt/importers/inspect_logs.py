"""Imports Inspect's logs. A log is one JSON object, or a ZIP file with a member per sample."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from evalckpt.errors import BadInput
from evalckpt.extras import zstd
from evalckpt.fs import Storage
from evalckpt.importers import reading
from evalckpt.importers.logs import Log, Reported, Sample
from evalckpt.importers.reading import as_score, parsed, shaped
from evalckpt.records.schema import MAX_REPEATS, Error
from evalckpt.store.values import add_usage, as_usage
from evalckpt.store.write.adopter import INSPECT

_SAMPLE = re.compile(r"samples/.+_epoch_\d+(/sample)?\.json", re.DOTALL)
_ZSTANDARD = 93
Epoch = Annotated[int, Meta(ge=1, le=MAX_REPEATS)]


class _Dataset(Struct):
    sample_ids: list[int | str] | None = None


class _Options(Struct):
    epochs: Epoch | None = None


class _Spec(Struct):
    task: str
    model: str
    dataset: _Dataset = field(default_factory=_Dataset)
    config: _Options = field(default_factory=_Options)
    task_args: dict[str, Any] = {}
    model_generate_config: dict[str, Any] = {}


class _Figure(Struct):
    value: float | None = None


class _Figures(Struct):
    name: str
    scorer: str = ""
    reducer: str | None = None
    metrics: dict[str, _Figure] = {}


class _Results(Struct):
    scores: list[_Figures] = []


class _Header(Struct):
    eval: _Spec
    status: str = "started"
    results: _Results | None = None


class _Score(Struct):
    value: Any = None
    answer: str | None = None
    explanation: str | None = None


class _Failure(Struct):
    message: str = ""
    traceback: str = ""


class _Choice(Struct):
    stop_reason: str | None = None
    message: dict[str, Any] = {}


class _Completion(Struct):
    completion: str | None = None
    choices: list[_Choice] = []


class _Sample(Struct):
    id: int | str
    epoch: Epoch
    input: Any
    target: Any = None
    choices: Any = None
    metadata: Any = None
    messages: list[dict[str, Any]] = []
    output: _Completion = field(default_factory=_Completion)
    scores: dict[str, _Score] | None = None
    model_usage: dict[str, Any] = {}
    error: _Failure | None = None
    started_at: str | None = None
    total_time: float | None = None


def _unpacked(data: bytes, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Return a member's content, unpacking no more than the size that the archive declares."""
    if member.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        # `zipfile` unpacks these with no bound, whatever size the archive declares.
        raise zipfile.BadZipFile(
            f"{member.filename} is compressed in a way that Inspect never uses"
        )
    if member.compress_type != _ZSTANDARD:
        with archive.open(member) as file:
            return file.read(member.file_size)
    # `zipfile` either lacks Zstandard, or stops after a member's first frame.
    start = (
        member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
    )
    try:
        with zstd().ZstdFile(io.BytesIO(data[start : start + member.compress_size])) as frames:
            content: bytes = frames.read(member.file_size)
    except zstd().ZstdError as error:
        raise zipfile.BadZipFile(f"{member.filename}: {error}") from error
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} has a wrong checksum")
    return content


def _members(data: bytes, label: str) -> Iterator[tuple[str, Any]]:
    """Yield the log's header and then each sample, each with its label for error messages."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = {member.filename: member for member in archive.infolist()}  # The last one wins.
        header = members.get("header.json") or members.get("_journal/start.json")
        if header is None:
            raise zipfile.BadZipFile("it has neither header.json nor _journal/start.json")
        wanted = [header, *(one for name, one in members.items() if _SAMPLE.fullmatch(name))]
        if sum(member.file_size for member in wanted) > reading.MOST_BYTES:
            raise reading.too_large(label, reading.MOST_BYTES)
        if (
            largest := max(wanted, key=lambda one: one.file_size)
        ).file_size > reading.MOST_MEMBER_BYTES:
            raise reading.too_large(f"{largest.filename} in {label}", reading.MOST_MEMBER_BYTES)
        for member in wanted:
            place = f"{member.filename} in {label}"
            yield place, parsed(_unpacked(data, archive, member), place)
    except BadInput:
        raise
    except Exception as error:  # Each codec raises different errors.
        raise BadInput(f"{label} is not a sound log of Inspect ({error}). Get it again.") from error


def _with_attachments(value: Any, attachments: dict[str, Any], room: list[int]) -> Any:
    """Replace references to attachments by their text. `room[0]` is the size still allowed."""
    if isinstance(value, str) and value.startswith("attachment://"):
        text = attachments.get(value.removeprefix("attachment://"), value)
        room[0] -= len(str(text))
        return text if room[0] >= 0 else ""
    if isinstance(value, list):
        return [_with_attachments(item, attachments, room) for item in value]
    if isinstance(value, dict):
        return {
            name: _with_attachments(member, attachments, room) for name, member in value.items()
        }
    return value


def _without_ids(messages: Any) -> Any:
    """Remove the messages' ids, which are new in each run and would make equal examples differ."""
    if not isinstance(messages, list):
        return messages
    bookkeeping = ("id", "source")
    return [
        {n: v for n, v in one.items() if n not in bookkeeping} if isinstance(one, dict) else one
        for one in messages
    ]


def _completion(output: _Completion) -> str:
    if output.completion is not None or not output.choices:
        return output.completion or ""
    content = output.choices[0].message.get("content")  # Older logs have only the message.
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return "\n".join(
        str(part["text"]) for part in parts if isinstance(part, dict) and "text" in part
    )


def _add_scores(sample: Sample, given: _Sample, log: Log) -> None:
    for scorer, judgement in (given.scores or {}).items():
        value = judgement.value
        members = (
            {f"{scorer}.{n}": v for n, v in value.items()}
            if isinstance(value, dict)
            else {scorer: value}
        )
        for name, member in members.items():
            try:
                sample.scores[name] = as_score(member)
            except ValueError:
                sample.metadata.setdefault("scores", {})[name] = member
                log.unread[name] += 1
            read = [f"read {judgement.answer!r}"] if judgement.answer else []
            why = (
                [judgement.explanation]
                if judgement.explanation not in (None, "", judgement.answer)
                else []
            )
            if read or why:
                sample.explanations[name] = "\n".join(map(str, read + why))


def _sample(tree: Any, place: str, log: Log, room: list[int]) -> Sample:
    if isinstance(tree, dict) and isinstance(attachments := tree.get("attachments"), dict):
        used = {name: tree[name] for name in _Sample.__struct_fields__ if name in tree}
        try:
            tree = _with_attachments(used, attachments, room)
        except RecursionError:
            raise BadInput(f"{place} is nested too deep.") from None
        if room[0] < 0:
            raise reading.too_large(log.source, reading.MOST_BYTES)
    given = shaped(tree, _Sample, place)
    example = {"id": given.id, "input": _without_ids(given.input), "target": given.target}
    example |= {name: v for name in ("choices", "metadata") if (v := getattr(given, name))}
    sample = Sample(given.id, given.epoch - 1, example, _completion(given.output))
    sample.metadata["messages"] = _without_ids(given.messages)
    sample.cut_off = any(
        one.stop_reason in ("max_tokens", "model_length") for one in given.output.choices[:1]
    )
    for usage in given.model_usage.values():
        add_usage(sample.usage, as_usage(usage))
    if "total_cost" in sample.usage:
        sample.usage["usd"] = sample.usage.pop("total_cost")
    with suppress(ValueError, OverflowError, OSError):
        started = datetime.fromisoformat((given.started_at or "").replace("Z", "+00:00"))
        sample.started, sample.seconds = started.timestamp(), given.total_time or 0
    # A log that scores its failures has counted them in its figures.
    _add_scores(sample, given, log)
    if given.error and sample.scores:
        sample.metadata["error"] = given.error.traceback or given.error.message
    elif given.error:
        named = re.fullmatch(r"([\w.]+)\(['\"]?(.*?)['\"]?\)", given.error.message, re.DOTALL)
        kind, message = named.groups() if named else ("Error", given.error.message)
        sample.error = Error(kind, message, given.error.traceback)
    return sample


def _reported(results: _Results) -> Iterator[Reported]:
    for figures in results.scores:
        score = (
            figures.name
            if figures.scorer in ("", figures.name)
            else f"{figures.scorer}.{figures.name}"
        )
        reducer = f" ({figures.reducer})" if figures.reducer else ""
        for name, figure in figures.metrics.items():
            if figure.value is not None and not name.endswith("stderr"):
                yield Reported(f"{score}/{name}{reducer}", score, figure.value)


def read(folder: Storage, name: str) -> Log | None:
    """Read a log. Return None for a JSON file that is not a log of Inspect."""
    label, data = reading.label_of(folder, name), reading.read_bytes(folder, name)
    if name.endswith(".eval") or data.startswith(b"PK"):
        parts = _members(data, label)
    else:
        tree = parsed(data, label)
        if not (isinstance(tree, dict) and "eval" in tree):
            return None
        samples = shaped(tree.get("samples") or [], list[Any], label)
        parts = iter(
            [(label, tree), *((f"Sample {n} of {label}", s) for n, s in enumerate(samples, 1))]
        )
    place, tree = next(parts)
    header = shaped(tree, _Header, place)
    spec, room = header.eval, [reading.MOST_BYTES]
    log = Log(INSPECT, label, spec.model_generate_config | {"model": spec.model, "task": spec.task})
    log.config |= {"task_args": spec.task_args} if spec.task_args else {}
    log.keys, log.repeats = spec.dataset.sample_ids or [], spec.config.epochs or 1
    log.has_ended, log.reported = (
        header.status == "success",
        list(_reported(header.results or _Results())),
    )
    found = (_sample(tree, place, log, room) for place, tree in parts)
    log.samples = list({(sample.key, sample.repeat): sample for sample in found}.values())
    return log
