"""The figures as the tables and the chart of docs/performance.md."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

NAMES = {"evalckpt": "evalckpt", "sqlite": "SQLite", "langfun": "langfun", "inspect": "Inspect"}
Row = list[str]


class Tables:
    def __init__(self, samples: dict[str, list[dict[str, Any]]]) -> None:
        self._samples = samples

    def of(self, name: str, figure: str = "seconds") -> float:
        return median(sample[figure] for sample in self._samples[name])

    def rate(self, name: str) -> float:
        return self.of(name, "examples") / self.of(name)

    def span(self, name: str, figure: str) -> str:
        values = sorted({sample[figure] for sample in self._samples[name]})
        return f"{values[0]} to {values[-1]}" if values[1:] else str(values[0])

    def spread(self, name: str, figure: str = "seconds") -> str:
        values = [sample[figure] for sample in self._samples[name]]
        span = f" ({min(values):.2f} to {max(values):.2f})" if values[1:] else ""
        return f"{median(values):.2f}{span}"

    def writing(self) -> Iterator[Row]:
        def times(ours: str, *others: str) -> float:
            return self.rate(ours) / max(map(self.rate, others))

        yield ["evalckpt's rate", "against", "is"]
        peer = times("1 KB evalckpt", "1 KB langfun", "1 KB inspect")
        yield ["`evaluate`, 1 KB outputs", "the faster peer", f"{peer:.0f} times"]
        yield ["", "the write floor", f"1/{1 / times('1 KB evalckpt', '1 KB floor'):.1f}"]
        large = times("100 KB evalckpt", "100 KB sqlite")
        yield ["`evaluate`, 100 KB outputs", "SQLite", f"{large:.1f} times"]
        saving = times("save evalckpt", "save sqlite")
        yield ["`save` from 64 threads", "SQLite", f"{saving:.1f} times"]
        peer = times("resume evalckpt", "resume langfun", "resume inspect")
        yield ["resuming at 90%", "the faster peer", f"{peer:.0f} times"]

    def added(self) -> Iterator[Row]:
        def share(kind: str, variant: str) -> str:
            return f"{self.of(f'{kind} {variant}') / self.of(f'{kind} bare') - 1:.1%}"

        yield ["time added to a 50 ms task", "on this disk", "if each sync takes 10 ms more"]
        for kind, label in [("threads", "64 threads"), ("coroutines", "256 async calls")]:
            yield [label, share(kind, "evalckpt"), share(kind, "slow sync")]
        yield ["8 calls on a local Dask cluster", share("dask", "evaluate"), ""]

    def releases(self) -> Iterator[Row]:
        def each(case: str, figure: str) -> list[float]:
            """Millionths of the figure for each example: in the first release, and in this one."""
            names = f"{case} first", f"{case} this"
            return [1e6 * self.of(name, figure) / self.of(name, "examples") for name in names]

        yield ["for each example", "the first release", "this one", "ratio"]
        for label, case, figure, unit in [
            ("processor time, an instant task", "instant", "cpu", "µs"),
            ("processor time, a task with one step", "step", "cpu", "µs"),
            ("the writer's peak memory", "instant", "mb added", "bytes"),
        ]:
            first, this = each(case, figure)
            yield [label, f"{first:.0f} {unit}", f"{this:.0f} {unit}", f"{this / first:.2f}"]
        added = [self.of(f"paced {name}") / self.of("paced bare") - 1 for name in ("first", "this")]
        yield ["time added to a 50 ms task, 64 threads", *(f"{share:.1%}" for share in added), ""]

    def recording(self) -> Iterator[Row]:
        def each(name: str, figure: str) -> float:
            return 1e3 * self.of(f"sdk {name}", figure) / self.of(f"sdk {name}", "examples")

        yield ["for each call of openai's client", "processor ms", "against bare", "ms in all"]
        for label, name in [
            ("bare", "bare"),
            ("evalckpt with `record=False`", "unrecorded"),
            ("evalckpt, recording", "evaluate"),
            ("evalckpt, replaying in an update", "update"),
            ("vcrpy, recording", "vcr_record"),
            ("vcrpy, replaying", "vcr_replay"),
        ]:
            added = each(name, "cpu") / each("bare", "cpu") - 1
            against = "" if name == "bare" else f"{added:+.0%}"
            yield [label, f"{each(name, 'cpu'):.2f}", against, f"{each(name, 'seconds'):.2f}"]

    def reading(self) -> Iterator[Row]:
        yield ["", "seconds (fastest to slowest)", "times the floor", "MB"]
        for label, name, figure, memory in [
            ("the read floor, a million", "read floor", "seconds", "mb"),
            ("`open_run` and `summary()`", "read evalckpt", "seconds", "mb"),
            ("the same with no snapshot", "read log", "seconds", "mb"),
            ("one example by key, from the start of Python", "look up", "seconds", ""),
            ("resuming at 90%, until the first call", "resume large", "first call", "mb added"),
            ("finishing one of 100 shards", "shard large", "seconds", "mb added"),
            ("writing the first 90%", "write large", "seconds", "mb added"),
            ("the read floor, 100,000", "status floor", "seconds", "mb"),
            ("`status` of those, with 10 scorers", "status", "seconds", "mb"),
        ]:
            floor = self.of("status floor" if "status" in name else "read floor")
            size = f"{'+' * ('added' in memory)}{self.of(name, memory):.0f}" if memory else ""
            yield [label, self.spread(name, figure), f"{self.of(name, figure) / floor:.2f}", size]

    def exports(self) -> Iterator[Row]:
        yield ["200,000 results of 4 KB", "seconds", "times a bare script", "peak MB"]
        forms = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet", "pandas": "`to_pandas`"}
        for form, label in forms.items():
            name = f"export {form}"
            times = self.of(name) / self.of(f"{name} bare")
            yield [label, self.spread(name), f"{times:.1f}", f"{self.of(name, 'mb'):,.0f}"]

    def reports(self) -> Iterator[Row]:
        steps = ["export", "open", "filter", "first search", "search"]
        yield ["seconds to", "write", "open", "filter", "search once", "search again", "MB"]
        for name, label in {"text": "100,000 examples", "images": "1,000 images"}.items():
            seconds = [f"{self.of(f'report {name}', step):.2f}" for step in steps]
            yield [label, *seconds, f"{self.of(f'report {name}', 'size'):.0f}"]

    def viewer(self) -> Iterator[Row]:
        def cells(figure: str, digits: int = 2) -> list[str]:
            return [
                f"{self.of(name, figure):.{digits}f}" if figure in self._samples[name][0] else ""
                for name in ("viewer ended", "viewer live")
            ]

        yield ["seconds, with a million examples", "finished", "being written"]
        for figure, label in {
            "seconds": "from the command to the first page",
            "next": "the next page",
            "filter": "filtered by a score",
            "sort": "sorted by a score",
            "key": "opened by key",
            "redraw": "from one drawing to the next",
            "sample": "the sample order, the first time",
            "search": "a search, to its end",
        }.items():
            yield [label, *cells(figure)]
        yield ["the server's peak MB", *cells("mb", 0)]

    def rates(self) -> Iterator[Row]:
        yield [
            "examples a second (peak MB)",
            "1 KB outputs",
            "100 KB outputs",
            "resume",
            "64 threads",
        ]
        for who, name in {"floor": "floor", **NAMES}.items():
            cases = [f"{what} {who}" for what in ("1 KB", "100 KB", "resume", "save")]
            yield [name] + [
                f"{self.rate(c):,.0f} ({self.of(c, 'mb'):.0f})" if c in self._samples else ""
                for c in cases
            ]

    def others(self) -> Iterator[Row]:
        yield ["", "seconds (fastest to slowest)", "peak MB"]
        for name, label in {
            "start import": "`import evalckpt`",
            "start status": "`evalckpt status`, 1,000 examples",
            "start inspect": "`import inspect_ai`",
            "memory 1000": "slow storage, 1,000 outputs of 1 KB",
            "memory 100000": "slow storage, 1,000 outputs of 100 KB",
            "memory 1000000": "slow storage, 300 outputs of 1 MB",
        }.items():
            peak = f"{self.of(name, 'mb'):,.0f}" if "mb" in self._samples[name][0] else ""
            yield [label, self.spread(name), peak]

    def inspection(self) -> Iterator[Row]:
        def of(name: str) -> float:
            return self.of(f"inspect {name}")

        yield ["", "measured"]
        yield ["a project of 50 modules", f"{of('modules'):.3f} s"]
        once = f"{of('large_value'):.2f} s, against {of('one_pass'):.2f} s for one SHA-256 of it"
        yield ["a value of 1 GiB", once]
        for kind, label in [("threads", "64 threads"), ("coroutines", "256 async")]:
            added = [
                of(f"{kind} {how}") / of(f"{kind} bare") - 1 for how in ("followed", "version")
            ]
            figures = f"{added[0]:.1%}, against {added[1]:.1%} with `version=`"
            yield [f"time added to a 50 ms task that is followed, {label}", figures]
        yield [
            "`deepcopy` and `open` after `evaluate`, against before it",
            f"{of('afterwards'):.2f}x",
        ]

    def faults(self) -> Iterator[Row]:
        damage = ["one damaged byte: calls repeated", "wrong results", "failed resumes"]
        yield ["", "calls repeated after SIGKILL", *damage]
        for who, name in NAMES.items():
            figures = ("repeated", "again", "wrong", "fails")
            yield [name, *(self.span(f"faults {who}", figure) for figure in figures)]

    def bucket(self) -> Iterator[Row]:
        yield ["", "seconds", "requests", "for each 1,000 examples"]
        for name, label in {
            "s3 paced": "write 1,000: a 1 s task, 64 workers",
            "s3 write": "write 90,000 of 100,000: an instant task",
            "s3 resume": "resume and finish those 100,000",
        }.items():
            requests = self.of(name, "requests")
            each = 1000 * requests / self.of(name, "calls" if name != "s3 resume" else "examples")
            yield [label, f"{self.of(name):.1f}", f"{requests:.0f}", f"{each:.1f}"]

    def limits(self) -> Iterator[Row]:
        yield ["the server lets through at once", "failed", "refusals", "share of the allowed rate"]
        for burst in ("25", "5", "1"):
            name = f"limited {burst}"
            counted = (self.span(name, figure) for figure in ("failed", "refusals"))
            yield [burst, *counted, f"{self.of(name, 'share'):.0%}"]

    def stopping(self) -> Iterator[Row]:
        heading = ["calls", "gap in points", "median", "90th percentile", "saved", "undecided"]
        yield [*heading, "wrong winner", "extra, 1 worker", "extra, 16 workers"]
        for name in (name for name in self._samples if name.startswith("stopping ")):
            of = partial(self.of, name)
            yield [
                name.removeprefix("stopping "),
                f"{of('gap'):.1f}",
                f"{of('median'):,.0f} of {of('all'):,.0f}",
                f"{of('90th'):,.0f}",
                f"{1 - of('median') / of('all'):.1%}",
                f"{of('undecided'):.1%}",
                f"{of('wrong'):.2%}",
                *(f"{of(f'extra {n}'):.0f} ({of(f'most extra {n}'):.0f})" for n in (1, 16)),
            ]

    def markdown(self, table: str) -> str:
        heading, *rows = getattr(self, table)()
        lines = [heading, ["---"] * len(heading), *rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        names = {**NAMES, "floor": "floor (no sync, no score)"}
        order = sorted(names, key=lambda who: self.rate(f"1 KB {who}"))
        figure = Figure((7, 2.4), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            [names[who] for who in order],
            [self.rate(f"1 KB {who}") for who in order],
            color=["#2563eb" if who == "evalckpt" else "#9ca3af" for who in order],
            log=True,
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set(xlabel="examples a second, instant task (log scale)", xlim=(10, 1e6))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=130, metadata={"Software": None})
