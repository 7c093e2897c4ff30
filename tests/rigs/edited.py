"""Code that is edited between runs in one process."""

import builtins
import itertools
import re
import textwrap
from contextlib import suppress

import evalckpt


class Edited:
    """In its source, `pay(x)` is a call that never gives the same answer twice.

    It is a builtin, and so out of the sight of inspection, as a server is.
    """

    def __init__(self, path, monkeypatch):
        self.path, self.source = path, ""
        self.url = None  # where the run is, if not at `path`
        self.paid, self.interrupts = [], set()
        self._numbers, self._files = itertools.count(1), itertools.count()
        monkeypatch.setattr(builtins, "pay", self._pay, raising=False)
        monkeypatch.chdir(path.parent)

    def write(self, source):
        self.source = "import evalckpt\nfrom evalckpt import step\n" + textwrap.dedent(source)
        return self

    def edit(self, old, new):
        assert old in self.source
        self.source = self.source.replace(old, new)
        return self

    def set(self, **values):
        for name, value in values.items():
            self.source, found = re.subn(f"(?m)^{name} = .*", f"{name} = {value!r}", self.source)
            assert found
        return self

    def _pay(self, what):
        if what in self.interrupts:
            self.interrupts.remove(what)
            raise KeyboardInterrupt
        self.paid.append(what)
        with suppress(evalckpt.BadInput):  # A batch is submitted outside any try.
            evalckpt.current().add_usage(calls=1)
        return next(self._numbers)

    def run(self, examples=(0,), **keywords):
        """Its `task`, scored by its `judge` if it has one. `paid` is then this run's calls."""
        file = self.path.with_name(f"code{next(self._files)}.py")
        file.write_text(self.source)
        names = {"__name__": "edited"}
        exec(compile(self.source, str(file), "exec"), names)
        self.paid = []
        scorers = {"judge": names["judge"]} if "judge" in names else None
        keywords = {"on_change": "update", "key": int, "scorers": scorers, **keywords}
        return evalckpt.evaluate(self.url or self.path, examples, names["task"], **keywords)

    def pays(self, examples=(0,), **keywords):
        run = self.run(examples, **keywords)
        assert not run.errors(), run
        return self.paid

    def interrupted(self, at, examples=(0,), **keywords):
        self.interrupts.add(at)
        try:
            self.run(examples, **keywords)
        except KeyboardInterrupt:
            return self.paid
        raise AssertionError(f"{at} was never asked for")
