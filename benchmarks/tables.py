"""The figures as the tables and the chart of docs/performance.md."""

from collections.abc import Iterator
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

    def targets(self) -> Iterator[Row]:
        of, rate = self.of, self.rate

        def row(measure: str, value: float, form: str, least: float = 0, most: float = 0) -> Row:
            target = f"at least {form.format(least)}" if least else f"at most {form.format(most)}"
            met = value >= least if least else value <= most
            return [measure, form.format(value), target, "met" if met else "**missed**"]

        def against_peers(what: str) -> float:
            return rate(f"{what} evalckpt") / max(rate(f"{what} langfun"), rate(f"{what} inspect"))

        yield ["measure", "result", "target", ""]
        yield row("`evaluate`, against the faster peer", against_peers("1 KB"), "{:.0f}x", 200)
        share = rate("1 KB evalckpt") / rate("1 KB floor")
        yield row("`evaluate`, against the floor", share, "{:.3f}", 0.1)
        for kind, label, most in [
            ("threads", "64 threads", 0.05),
            ("coroutines", "256 async", 0.1),
        ]:
            for variant, disk in [("evalckpt", ""), ("slow sync", ", 10 ms syncs")]:
                added = of(f"{kind} {variant}") / of(f"{kind} bare") - 1
                yield row(f"time added to a 50 ms task, {label}{disk}", added, "{:.1%}", most=most)
        saving = rate("save evalckpt") / rate("save sqlite")
        yield row("`save` from 64 threads, against SQLite", saving, "{:.1f}x", 2.5)
        yield row(
            "resuming at 90%, against the faster peer", against_peers("resume"), "{:.0f}x", 200
        )
        reading = of("read evalckpt") / of("read floor")
        yield row(
            "opening and summarising 1,000,000, against the floor", reading, "{:.2f}x", most=3
        )
        yield row("its peak memory", of("read evalckpt", "mb"), "{:.0f} MB", most=600)
        for what, label in [("write", "writing"), ("resume", "resuming")]:
            growth = of(f"{what} large") / of(f"{what} small")
            yield row(f"{label} 1,000,000, against 100,000", growth, "{:.1f}x", most=12)
        for what, label, most in [
            ("import", "`import evalckpt`", 0.2),
            ("status", "`status`", 1 / 3),
        ]:
            share = of(f"start {what}") / of("start inspect")
            yield row(f"{label}, against importing Inspect", share, "{:.2f}", most=most)
        peak = max(of(f"export {suffix}", "mb") for suffix in ("jsonl", "csv", "parquet"))
        yield row("peak memory of any export of 200,000 x 4 KB", peak, "{:.0f} MB", most=500)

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

    def times(self) -> Iterator[Row]:
        yield ["", "seconds", "fastest to slowest", "peak MB"]
        for name, label in {
            "write small": "write 90,000 of 100,000",
            "write large": "write 900,000 of 1,000,000",
            "resume small": "resume and finish 100,000",
            "resume large": "resume and finish 1,000,000",
            "read evalckpt": "`open_run` and `summary()`, 1,000,000",
            "read floor": "the read floor, 1,000,000",
            "memory 1000": "slow storage, 1,000 outputs of 1 KB",
            "memory 100000": "slow storage, 1,000 outputs of 100 KB",
            "memory 1000000": "slow storage, 300 outputs of 1 MB",
            "export jsonl": "export 200,000 x 4 KB to JSON Lines",
            "export csv": "the same to CSV",
            "export parquet": "the same to Parquet",
            "start import": "`import evalckpt`",
            "start status": "`evalckpt status`, 1,000 examples",
            "start inspect": "`import inspect_ai`",
        }.items():
            seconds = [sample["seconds"] for sample in self._samples[name]]
            peak = f"{self.of(name, 'mb'):,.0f}" if "mb" in self._samples[name][0] else ""
            yield [label, f"{self.of(name):.2f}", f"{min(seconds):.2f} to {max(seconds):.2f}", peak]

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
