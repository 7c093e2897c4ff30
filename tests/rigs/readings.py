"""All that a reader finds in a run, to compare one way of reading it with another."""

from unittest import mock

import evalckpt
from evalckpt.store.index import index


def reading(path, **keywords):
    """Figures come first, since they are what a snapshot gives without reading any record."""
    run = evalckpt.open_run(path, **keywords)
    figures = [run.counts, run.summary(), run.recovery, run.usage_by, run.seconds, run.state]
    figures += [run.earlier_outputs, run.retried_outputs, run.cut_off, run.no_answers, run.metrics]
    figures += [run.fallbacks, run.conflicts, run.bad_targets]
    figures += [len(run), [(key, run[key].status, run[key].scores) for key in run]]
    figures += [{kind: [r.key for r in some] for kind, some in run.errors().items()}]
    rows = [_all_of(result) for result in run.results()]
    return repr(figures), rows, [revision.counts for revision in run.revisions]


def _all_of(result):
    try:
        values = result.input, result.output, result.metadata, result.explanations
        values += (result.raw_scores, result.labels, result.label_notes)
        return repr([result.key, result.repeat, result.scores, values, list(result.steps)])
    except evalckpt.Damaged as error:
        return str(error)


def from_the_log(path, **keywords):
    with mock.patch.object(index, "read_snapshot", return_value=None):
        return reading(path, **keywords)


def check_snapshot(path, **keywords):
    assert reading(path, **keywords) == from_the_log(path, **keywords), "the snapshot misleads"
