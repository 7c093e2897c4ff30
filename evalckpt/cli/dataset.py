"""Reads the examples that the settings of `evalckpt run` describe."""

from dataclasses import replace
from functools import partial

from evalckpt.cli.settings import RunSettings
from evalckpt.datasets import DataFile, read_data_file
from evalckpt.datasets.shuffling import shuffle_all
from evalckpt.errors import BadInput
from evalckpt.fs import StorageOptions
from evalckpt.records.decoding import decode
from evalckpt.store.folder import is_run
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.text import tell


def _began_on_passages(path: str, options: StorageOptions) -> bool:
    """Tell whether the command has started this run before, and did not split its passages."""
    storage, revision = locate(path, options)
    headers = RunReader(storage, revision).headers() if is_run(storage) else []
    record = decode(headers[-1].launch) if headers else None
    settings = record.get("settings") if isinstance(record, dict) else None
    return isinstance(settings, dict) and not settings.get("split_questions")


def read_examples(
    path: str, settings: RunSettings, options: StorageOptions
) -> tuple[DataFile, RunSettings]:
    """Return the examples of the run at `path`, and the settings that give the same ones again."""
    read = partial(read_data_file, settings.data, settings.encoding, options, settings.columns)
    data = read(settings.split_questions is not False)
    if data.were_passages and settings.split_questions is None:
        if _began_on_passages(path, options):
            data = read(False)
            tell(
                f"This run was started with a row for each passage of {data.label}, and keeps "
                "those rows. For a row for each question, use --split-questions."
            )
        settings = settings.model_copy(update={"split_questions": data.were_passages})
    if not data.rows:
        raise BadInput(f"{data.label} has no rows. The run is untouched.")
    if settings.shuffle_options is not None:
        target, seed = str(settings.target), settings.shuffle_seed or 0
        rows = shuffle_all(data.rows, settings.shuffle_options, target, seed, data.place)
        data = replace(data, rows=rows)
    return data, settings
