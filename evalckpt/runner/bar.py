"""The progress bar. It is imported only when one is drawn, since tqdm is slow to import."""

from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm
from tqdm.utils import disp_len

_WITHOUT_SPEED = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_WITHOUT_SPEED_OR_TOTAL = "{n_fmt}{unit} [{elapsed}{postfix}]"
_NO_WIDTH: dict[str, Any] = {"ncols": None}
_BAR_MAY_SHRINK_BY = 7  # With no width to fill, tqdm draws ten cells.


class Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar that drops whole figures to fit the terminal.

    tqdm itself cuts a long line anywhere, so that $12.50 could read as $1.
    """

    def __init__(self, total: int | None, initial: int, figures: Sequence[str] = ()) -> None:
        self.figures = figures  # When space is short, they are dropped from the end.
        super().__init__(
            total=total, initial=initial, unit=" examples", dynamic_ncols=True, smoothing=0.05
        )

    def _layouts(self) -> Iterator[dict[str, Any]]:
        """Yield the formats to try, from longest to shortest."""
        figures = self.figures
        yield {"postfix": ", ".join(figures)}
        short = _WITHOUT_SPEED if self.total else _WITHOUT_SPEED_OR_TOTAL
        for kept in range(len(figures), -1, -1):
            yield {"bar_format": short, "postfix": ", ".join(figures[:kept])}
        yield {"bar_format": "{n_fmt}/{total_fmt}" if self.total else "{n_fmt}"}

    def __str__(self) -> str:
        state: dict[str, Any] = dict(self.format_dict)
        for layout in self._layouts():
            whole = self.format_meter(**state | layout | _NO_WIDTH)
            has_bar = "%|" in whole[:5]
            width = disp_len(whole) - (_BAR_MAY_SHRINK_BY if has_bar else 0)
            if (state["ncols"] or 0) <= 0:  # The width is unknown.
                return whole
            if width <= state["ncols"]:
                return self.format_meter(**state | layout)
        return ""
