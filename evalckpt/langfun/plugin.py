"""The checkpointer plugin. Importing this module imports langfun."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import langfun as lf
import pyglove as pg
from langfun.core.eval.v2.checkpointing import Checkpointer

from evalckpt.analysis.run import open_run
from evalckpt.errors import NotARun
from evalckpt.importers.langfun_files import checkpoint_names, scores_in
from evalckpt.records.decoding import reopen
from evalckpt.records.encoding import digest, pack
from evalckpt.records.schema import Error
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.read.result import Result
from evalckpt.store.values import DescribedError, Output

FOLDER = "evalckpt"
_METADATA_KEY = "langfun"  # where a result's metadata keeps the other fields of langfun's example
_EXTRA_FIELDS = (
    "error",
    "metric_metadata",
    "start_time",
    "end_time",
    "usage_summary",
    "execution_status",
)


def _storable(value: Any) -> Any:
    """The value as it would be after being stored and read back."""
    return reopen(pack(value, "the example", lenient=True))


def _is_same(a: Any, b: Any) -> bool:
    return digest(_storable(a)) == digest(_storable(b))


def _example(result: Result) -> Any:
    metadata = result.metadata
    rest = {
        name: value for name, value in metadata.pop(_METADATA_KEY).items() if name in _EXTRA_FIELDS
    }
    output = pg.MISSING_VALUE if result.error else result.output
    return lf.eval.v2.Example(result.key, result.input, output, metadata=metadata, **rest)


class EvalckptCheckpointer(Checkpointer):  # type: ignore[misc]
    """Saves each evaluation through a `PerExampleCheckpointer`, in place of langfun's files."""

    enable_inprogress_file: bool = False

    def _on_bound(self) -> None:
        super()._on_bound()
        self._open: dict[str, PerExampleCheckpointer] = {}

    def on_experiment_start(self, runner: Any, experiment: Any) -> None:
        if experiment.is_leaf:
            path = runner.current_run.output_path_for(experiment, FOLDER)
            # The id holds the hash of the evaluation's definition.
            checkpointer = PerExampleCheckpointer(path, config={"evaluation": experiment.id})
            self._open[experiment.id] = checkpointer
            numbers, ids = itertools.count(1), range(1, experiment.num_examples + 1)
            inputs = (_storable(experiment.example_input_by_id(number)) for number in ids)
            # langfun identifies examples by position. Recording the inputs makes an edited example
            # run again.
            list(checkpointer.pending(inputs, key=lambda _: next(numbers)))
        super().on_experiment_start(runner, experiment)

    def _load_experiment(self, runner: Any, experiment: Any) -> None:
        checkpointer, run = self._open[experiment.id], runner.current_run
        loaded, wanted = experiment.state.ckpt_examples, run.examples_to_load(experiment)
        for number in wanted:
            with suppress(KeyError):
                if (result := checkpointer[number]).error or number in checkpointer:
                    loaded[number] = _example(result)
        for example in self._earlier_examples(run, experiment) if wanted - loaded.keys() else ():
            is_new = example.id in wanted and example.id not in loaded and not example.has_error
            if is_new and _is_same(example.input, experiment.example_input_by_id(example.id)):
                self._save_example(runner, experiment, example)
                loaded[example.id] = example
        for example in loaded.values():
            example.newly_processed = False

    def _earlier_examples(self, run: Any, experiment: Any) -> Iterator[Any]:
        """Yield a warm start's results, and those that langfun saved before it had this plugin."""
        own, warm = run.output_dir(experiment), run.input_dir(experiment)
        if warm != own:
            with suppress(NotARun):
                earlier = open_run(os.path.join(warm, FOLDER))
                yield from (_example(r) for r in earlier.values() if r.status == "done")
        for folder in filter(pg.io.path_exists, dict.fromkeys([own, warm])):
            found = {}
            for name in checkpoint_names(pg.io.listdir(folder)):
                # Read the files as langfun's own checkpointer would.
                try:
                    for example in lf.eval.v2.Example.iter_ckpts(os.path.join(folder, name)):
                        found[example.id] = example
                except Exception as error:
                    experiment.warning(f"Skipping the rest of {name}: {error}")
            yield from found.values()

    def _list_checkpoint_files(self, runner: Any, experiment: Any) -> list[str]:
        return []  # `_load_experiment` needs none.

    def _save_example(self, runner: Any, experiment: Any, example: Any) -> None:
        """Save and wait, since an example counts as complete only once it is durable."""
        error, spent = example.error, example.usage_summary
        usage = {}
        if spent and (total := spent.uncached.total):
            usage = {n: getattr(total, n) for n in ("prompt_tokens", "completion_tokens")}
        metadata = {
            **(example.metadata or {}),
            _METADATA_KEY: {n: getattr(example, n) for n in _EXTRA_FIELDS},
        }
        self._open[experiment.id].save(
            example.id,
            Output(None if error else example.output, usage=usage, metadata=metadata),
            scores=scores_in(example.metric_metadata),
            error=error and DescribedError(Error(error.tag, error.description, error.stacktrace)),
            started=example.start_time,
            seconds=max(0.0, (example.end_time or 0) - (example.start_time or 0)),
        )

    def on_experiment_complete(self, runner: Any, experiment: Any) -> None:
        if checkpointer := self._open.pop(experiment.id, None):
            checkpointer.close()

    def on_experiment_abort(self, runner: Any, experiment: Any, error: BaseException) -> None:
        if checkpointer := self._open.get(experiment.id):
            checkpointer.__exit__(type(error), error, None)

    def on_run_abort(self, runner: Any, root: Any, error: BaseException) -> None:
        for experiment in root.leaf_nodes:
            self.on_experiment_abort(runner, experiment, error)
