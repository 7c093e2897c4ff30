"""The bar on real terminals of every width."""

import os
import re
import sys
import unicodedata

import pytest

from evalckpt.runner.bar import Bar

pytestmark = pytest.mark.posix
FIGURES = ["1,203 failed", "$12.50 and more", "correct 0.5625", "正确答案 0.7500"]


@pytest.fixture
def drawn(monkeypatch):
    import fcntl
    import struct
    import termios

    def drawn(width, total):
        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, width, 0, 0))
        with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stderr)
            with Bar(total, 742, FIGURES):
                line = os.read(screen, 4096).decode().strip("\r")
        os.close(screen)
        return line

    return drawn


@pytest.mark.parametrize("total", [1319, None])
def test_a_figure_is_shown_whole_or_not_at_all(drawn, total):
    counts = []
    for width in range(10, 150):
        line = drawn(width, total)
        assert sum(1 + (unicodedata.east_asian_width(c) in "FW") for c in line) <= width
        assert re.search(r"742/1319\b" if total else r"742\b", line)
        shown = [figure for figure in FIGURES if figure in line]
        assert shown == FIGURES[: len(shown)]
        assert line.endswith(", ".join(shown) + "]") or "[" not in line
        counts.append(len(shown))
    assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3, 4}


def test_the_speed_goes_before_any_figure_does(drawn):
    assert "examples/s" in drawn(140, 1319)
    line = drawn(80, 1319)
    assert "examples/s" not in line and "$12.50 and more, correct 0.5625]" in line


def test_a_terminal_that_gives_no_width_gets_everything(drawn):
    assert ", ".join(FIGURES) in drawn(0, 1319)
