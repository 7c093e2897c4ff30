"""Works out the revisions of a merged run from the revisions of the runs that are merged.

Revisions of different runs become one revision if they have the same settings. The runs may have
different ids for the same settings or scorer, for example if they ran on different Pythons, so
every id is translated on its way into the merged run.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from evalckpt.errors import BadInput, ConfigMismatch
from evalckpt.records.encoding import digest
from evalckpt.records.schema import IDENTITY_DIGITS, Dataset, Header
from evalckpt.store.examples import ExampleId
from evalckpt.store.merge.selection import NO_SETTINGS, Selection, may_replay_former_keys
from evalckpt.store.read.dataset import Columns, Known, RecordedDataset
from evalckpt.store.read.revisions import revisions_with_pruned, scorings_of
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View
from evalckpt.store.read.view_differences import changed_scorers, settings_differences


def check_same_settings(runs: Sequence[View]) -> None:
    for one, other in combinations(runs, 2):
        lines = settings_differences(one, other)
        lines += [f"scorer: {name} (changed)" for name in changed_scorers(one, other)]
        if lines:
            listed = "".join(f"  {line}\n" for line in lines)
            raise ConfigMismatch(
                f"{one.label} and {other.label} were made with different "
                f"settings:\n{listed}"
                "Resume them with the same settings first, or see how they differ with `compare`."
            )


def _another_id(taken: str) -> str:
    return digest([taken, "merged"])[:IDENTITY_DIGITS]


def time_of(header: Header) -> float:
    time = header.about.get("time")
    return time if isinstance(time, float) else 0.0


def _how_pruned(header: Header) -> tuple[bool, bool]:
    return header.is_pruned, header.config_hash == NO_SETTINGS


class Part:
    """One of the runs that are merged."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.index = view.rules.index
        # Each revision by its identity, in the order of the revisions' numbers.
        revisions = revisions_with_pruned(self.index)
        self.revisions = {one.header.identity: view.at(one) for one in revisions}
        self.revisions[view.header.identity] = view
        self.scorings = {
            one.header.identity: scorings_of(self.index, one) for one in view.revisions()
        }
        self._merged_ids: dict[str, str] = {}

    def rename(self, old: str, new: str) -> None:
        """Give an identity or a scorer its id in the merged run, unless it already has one."""
        self._merged_ids.setdefault(old, new)

    def merged_id(self, old: str) -> str:
        """Return the id that an identity or a scorer of this part has in the merged run."""
        if old in self._merged_ids:
            return self._merged_ids[old]
        # If this id has gone to something else in this part, the two must be kept apart.
        return _another_id(old) if old in self._merged_ids.values() else old

    def copied_starts(self) -> Iterator[Header]:
        """Yield the header of each of the part's starts, with the ids of the merged run."""
        calls = self.view.calls_by_payer()
        for payer, header in self.view.starts():
            own = calls.get(payer)
            yield replace(
                header,
                identity=self.merged_id(header.identity),
                accepts=self.merged_ids(header.accepts),
                replays=self.merged_ids(header.replays),
                adopts=self.merged_ids(header.adopts),
                scorers=self.merged_scorers(header),
                lock="all",
                payer=payer,
                calls=own and (own.paid, own.replayed, own.replayed_usage),
            )

    def merged_ids(self, ids: Sequence[str]) -> list[str]:
        return [self.merged_id(old) for old in ids]

    def merged_scorers(self, header: Header) -> dict[str, str]:
        return {name: self.merged_id(scorer) for name, scorer in header.scorers.items()}


class MergedRevision:
    """A revision of the merged run. `views` has that revision of each part that has had it."""

    def __init__(self, identity: str, parts: Sequence[Part], selection: Selection) -> None:
        self.identity = identity
        self._selection = selection
        self.views: dict[Part, View] = {}
        self._all_parts = parts

    def add(self, part: Part, view: View) -> None:
        # The first view gives the settings, so pruned views go last, as they may have none.
        views = [*self.views.items(), (part, view)]
        self.views = dict(sorted(views, key=lambda pair: _how_pruned(pair[1].header)))
        part.rename(view.header.identity, self.identity)

    def has_settings_of(self, other: View) -> bool:
        view = next(iter(self.views.values()))
        a, b = view.header, other.header
        if NO_SETTINGS in (a.config_hash, b.config_hash):
            return a.identity == b.identity
        # An import or a user's own loop has no task, so it would seem to match any task.
        is_same_kind = a.imported == b.imported and (a.task is None) == (b.task is None)
        return (a.identity == b.identity or is_same_kind) and not settings_differences(view, other)

    @cached_property
    def _scorer_owners(self) -> dict[str, Part]:
        """For each scorer's name, the first part that has a scorer of that name."""
        owners: dict[str, Part] = {}
        for part, view in self.views.items():
            for name in view.header.scorers:
                owners.setdefault(name, part)
        return owners

    def unify_scorers(self) -> None:
        """Give one id to the scorers that are the same in several parts."""
        for part, view in self.views.items():
            for name, scorer in view.header.scorers.items():
                owner = self._scorer_owners[name]
                model = self.views[owner]
                if name not in changed_scorers(model, view):
                    part.rename(scorer, owner.merged_id(model.header.scorers[name]))

    def _union(self, field: str) -> list[str]:
        """Join a list of identities that the parts' headers have under this field."""
        lists = (part.merged_ids(getattr(view.header, field)) for part, view in self.views.items())
        return list(dict.fromkeys(identity for some in lists for identity in some))

    @cached_property
    def _accepts(self) -> list[str]:
        """The identities whose outputs were kept, or none if the parts disagree about that."""
        accepted = self._union("accepts")
        for part in self._all_parts:
            has_had = set(part.merged_ids([*part.revisions, *part.index.identities_with_work()]))
            kept = part.merged_ids(self.views[part].header.accepts) if part in self.views else []
            if not has_had.intersection(accepted).issubset(kept):
                return []
        return accepted

    @cached_property
    def header(self) -> Header:
        headers = {part: view.header for part, view in self.views.items()}
        owners = self._scorer_owners.items()
        header = replace(
            next(iter(headers.values())),
            payer="",
            calls=None,
            identity=self.identity,
            accepts=self._accepts,
            replays=self._union("replays"),
            adopts=self._union("adopts"),
            scorers={name: part.merged_id(headers[part].scorers[name]) for name, part in owners},
            scorer_parts={
                name: headers[part].scorer_parts[name]
                for name, part in owners
                if name in headers[part].scorer_parts
            },
            lower_is_better=sorted({name for h in headers.values() for name in h.lower_is_better}),
            scales={n: headers[part].scales[n] for n, part in owners if n in headers[part].scales},
            baselines={
                n: headers[part].baselines[n] for n, part in owners if n in headers[part].baselines
            },
            judges={n: headers[part].judges[n] for n, part in owners if n in headers[part].judges},
            repeats=max(header.repeats or 0 for header in headers.values()) or None,
            lock="all",
        )
        return self._selection.header(header)

    def sources(self) -> dict[Part, Rules]:
        """For each part, the rules that select the records to copy under this identity.

        Kept outputs are normally copied with the revision that made them. If one part kept a
        revision's outputs and another did not, the merged header cannot accept that revision.
        The outputs that were kept are then copied under this identity too.
        """
        return {
            part: Rules(part.index, replace(view.header, accepts=[]))
            if self._accepts
            else view.rules
            for part, view in self.views.items()
        }

    @cached_property
    def _datasets(self) -> dict[Part, RecordedDataset]:
        return {
            part: RecordedDataset(part.index, view.last_writer)
            for part, view in self.views.items()
            if not view.header.is_pruned
        }

    @property
    def has_ended(self) -> bool:
        """Whether every part has seen the end of its dataset."""
        return all(dataset.ended for dataset in self._datasets.values())

    @cached_property
    def examples(self) -> Known:
        """Every example of any part. A part that has seen its whole dataset gives the order."""
        known: Known = {}
        for dataset in sorted(self._datasets.values(), key=lambda dataset: not dataset.ended):
            for example in dataset:
                if self._selection.has_key(example.key):
                    known.setdefault(example.key, example)
        return known

    def check_same_examples(self) -> None:
        for part, dataset in self._datasets.items():
            for example in dataset:
                if self.examples[example.key] != example:
                    raise BadInput(
                        f"The example {example.key!r:.80} is different in "
                        f"{part.view.storage.label} and in another of the runs. Resume them on "
                        "the same dataset first."
                    )

    def columns(self) -> Columns:
        """The fields that the parts have recorded with their datasets, in dataset order."""
        known: dict[ExampleId, dict[str, Any]] = {}
        for dataset in self._datasets.values():
            known |= dataset.fields(self.examples)
        rows = [known.get(example, {}) for example in self.examples.values()]
        names = dict.fromkeys(name for fields in rows for name in fields)
        return {name: [fields.get(name) for fields in rows] for name in names}

    @property
    def was_interrupted(self) -> bool:
        return any(view.state() == "interrupted" for view in self.views.values())


class EarlierScoring(MergedRevision):
    """A revision of the merged run, with one of its earlier sets of scorers."""

    def __init__(self, revision: MergedRevision) -> None:
        super().__init__(revision.identity, revision._all_parts, revision._selection)
        self._revision = revision
        self._accepts = revision._accepts

    @property
    def has_ended(self) -> bool:
        return super().has_ended and self._revision.has_ended


def _with_earlier_scorings(revision: MergedRevision) -> list[MergedRevision]:
    found: dict[frozenset[tuple[str, str]], MergedRevision] = {}
    for part, view in revision.views.items():
        for scoring in part.scorings.get(view.header.identity, ()):
            scorers = frozenset(part.merged_scorers(scoring.header).items())
            found.setdefault(scorers, EarlierScoring(revision)).views[part] = view.at(scoring)
    found.pop(frozenset(revision.header.scorers.items()), None)
    return [*found.values(), revision]


class MergePlan:
    """The revisions of the merged run in the order of their numbers, and the present one.

    `listed` has the revisions that were not pruned, each after its earlier scorings.
    """

    def __init__(self, runs: Sequence[View], selection: Selection) -> None:
        self.selection = selection
        # Sorted, so that the order in which the runs were given changes nothing.
        self.parts = [Part(view) for view in sorted(runs, key=lambda view: view.storage.address)]
        self.present = MergedRevision(self.parts[0].view.header.identity, self.parts, selection)
        self.revisions = [self.present]
        for part in self.parts:
            self.present.add(part, part.view)
        for part in self.parts:
            self._add_revisions(part)
        for revision in (self.present, *self.revisions):
            revision.unify_scorers()
        self.listed = [
            scoring
            for revision in self.revisions
            if not revision.header.is_pruned
            for scoring in _with_earlier_scorings(revision)
        ]

    def _add_revisions(self, part: Part) -> None:
        """Join each of a part's revisions to its match, or insert it where the part has it."""
        place = len(self.revisions)
        for view in reversed(part.revisions.values()):
            revision = self.present if view is part.view else self._match(part, view)
            if revision is None:
                identity = self._free_id(view.header.identity)
                revision = MergedRevision(identity, self.parts, self.selection)
                self.revisions.insert(place, revision)
            revision.add(part, view)
            place = min(place, self.revisions.index(revision))

    def _match(self, part: Part, view: View) -> MergedRevision | None:
        candidates = [revision for revision in self.revisions if part not in revision.views]
        candidates.sort(key=lambda revision: revision.identity != view.header.identity)
        return next((one for one in candidates if one.has_settings_of(view)), None)

    def history(self) -> list[Header]:
        """Return a copy of the header of each start of any part, revision by revision.

        Revisions and scorings are numbered by their first headers, so this list numbers them too.
        """
        starts: dict[str, list[Header]] = defaultdict(list)
        for part in self.parts:
            for header in part.copied_starts():
                starts[header.payer].append(header)
        # Several parts may have one start, if they were copied from one run.
        fullest = [
            max(copies, key=lambda header: (not header.is_pruned, (header.calls or (0, 0))[:2]))
            for copies in starts.values()
        ]
        if len(self.parts) > 1:
            fullest.sort(key=time_of)
        headers = []
        for revision in self.revisions:
            own = [
                replace(self.selection.header(header), payer=header.payer)
                for header in fullest
                if header.identity == revision.identity
            ]
            headers += own if own and not revision.header.is_pruned else [*own, revision.header]
        return headers

    def former_datasets(self) -> list[list[ExampleId]]:
        """Return the earlier datasets in which an unfinished update would look for replies."""
        found: dict[tuple[ExampleId, ...], None] = {}
        for part in (part for part in self.parts if may_replay_former_keys(part.view)):
            chunks, records = part.index.chunks, part.index.control_records(Dataset)
            for names in dict.fromkeys(tuple(record.chunks) for _, record in records):
                examples = (one for name in names if name in chunks for one in chunks.ids(name))
                kept = tuple(one for one in examples if self.selection.has_key(one.key))
                if any(one.key not in self.present.examples for one in kept):
                    found[kept] = None
        return list(map(list, found))

    def _free_id(self, identity: str) -> str:
        while any(revision.identity == identity for revision in self.revisions):
            identity = _another_id(identity)
        return identity

    def sources_without_header(self) -> dict[str, dict[Part, Rules]]:
        """Like `MergedRevision.sources`, by identity, for work whose headers are all damaged."""
        found: dict[str, dict[Part, Rules]] = {}
        for part in self.parts:
            for identity in sorted(part.index.identities_with_work() - part.revisions.keys()):
                header = replace(part.view.header, identity=identity, accepts=[])
                found.setdefault(part.merged_id(identity), {})[part] = Rules(part.index, header)
        return found
