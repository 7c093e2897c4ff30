"""Imports a plain table of results, in any format that a dataset may have."""

from collections import Counter
from typing import Any, NamedTuple

from evalckpt.datasets import DataFile, parse_data_file
from evalckpt.datasets.cells import is_gap
from evalckpt.datasets.fields import resolve
from evalckpt.errors import BadInput
from evalckpt.formats.unpacking import Allowance
from evalckpt.fs import Storage
from evalckpt.importers import reading
from evalckpt.importers.logs import Log, Sample
from evalckpt.records.schema import Error, Key, ScoreValue
from evalckpt.store.examples import as_key

_SUMMARY_KEYS = ("total", "totals", "grand total", "mean", "average", "overall")


class Layout(NamedTuple):
    """Names the columns that hold results. All other columns make up the example."""

    key: str
    output: str
    scores: list[str]
    error: str | None = None
    repeat: str | None = None
    encoding: str | None = None


def _spelled(file: DataFile, name: str | None, flag: str) -> str | None:
    try:
        return name and resolve(name, file.fields)
    except BadInput as error:
        raise BadInput(f"{file.label} lacks what {flag} names. {error}") from None


def _score(value: Any, name: str, place: str) -> ScoreValue:
    try:
        return reading.as_score(value)
    except ValueError:
        raise BadInput(
            f"{place} has {value!r:.60} for the score {name!r}. A score is a number with a decimal "
            "point, true or false, yes or no, or empty. Mend the row."
        ) from None


def read(folder: Storage, name: str, layout: Layout) -> Log:
    label = reading.label_of(folder, name)
    data, allowance = reading.read_bytes(folder, name), Allowance(reading.MOST_BYTES)
    file = parse_data_file(label, data, layout.encoding, None, allowance, split_questions=False)
    log = Log("a table", label, {})
    if not file.rows:
        return log
    (key_field,) = file.require([layout.key], "--key")
    output, error = (
        _spelled(file, layout.output, "--output"),
        _spelled(file, layout.error, "--error"),
    )
    repeat = layout.repeat and file.require([layout.repeat], "--repeat")[0]
    scores = {score: _spelled(file, score, "--score") for score in layout.scores}
    taken = {key_field, output, error, repeat, *scores.values()}
    if str(last := file.rows[-1][key_field]).strip(" :").lower() in _SUMMARY_KEYS:
        place = file.place(len(file.rows) - 1)
        raise BadInput(f"{place} has the key {last!r}, so it sums the others up. Remove the row.")
    first_rows: dict[tuple[Key, str], int] = {}
    repeats: Counter[Key] = Counter()
    for number, row in enumerate(file.rows):
        place = file.place(number)
        log.keys.append(key := as_key(row[key_field], f"The key of {place}"))
        if (first := first_rows.setdefault((key, repr(row.get(repeat))), number)) != number:
            raise BadInput(
                f"{file.place(first)} and {place} have the same key {key!r:.80}. If they are "
                "samples of one example, name the field that tells them apart with --repeat."
            )
        sample = Sample(
            key, repeats[key], {n: v for n, v in row.items() if n not in taken}, row.get(output)
        )
        repeats[key] += 1
        sample.scores = {name: _score(row.get(its), name, place) for name, its in scores.items()}
        if not is_gap(row.get(error)) and row[error]:
            sample.error = Error("Error", str(row[error]), "")
        # A row with neither an output nor a score was never run.
        is_blank = is_gap(sample.output) or sample.output == ""
        if sample.error or not is_blank or any(v is not None for v in sample.scores.values()):
            log.samples.append(sample)
        log.repeats = max(log.repeats, repeats[key])
    return log
