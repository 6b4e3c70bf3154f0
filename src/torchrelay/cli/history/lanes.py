"""The timeline in characters. Each activity has a lane, so none hides another and no colour is needed."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torchrelay.cli.history import figures
from torchrelay.cli.history.units import ticks
from torchrelay.explain.ledger import JobHistory

_CELLS_PER_TICK = 11
_SLIVER = 1 / 16


class Glyphs(NamedTuple):
    sliver: str
    levels: str
    """For a cell that is ever fuller."""
    rule: str
    tick: str


BLOCKS = Glyphs("·", "▁▂▃▄▅▆▇█", "─", "┬")
ASCII = Glyphs(".", "_=#", "-", "+")
FAULT, PLANNED_STOP, MANY = "x", "o", "*"


class Lanes:
    """Every cell is the same length of time."""

    def __init__(self, history: JobHistory, cells: int, glyphs: Glyphs) -> None:
        self._history, self._cells, self._glyphs = history, cells, glyphs
        self._start, self._end = history.earlier.seconds.total, history.seconds.total
        self.cell_seconds = (self._end - self._start) / cells

    def activities(self) -> dict[str, str]:
        shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * self._cells)
        for span in self._history.spans:
            left, right = self._place(span.start), self._place(span.start + span.seconds)
            first, last = self._cell(span.start), self._cell(span.start + span.seconds)
            if right - left < _SLIVER:  # Across a border, it would look like two.
                shares[span.activity][first] += right - left
                continue
            for cell in range(first, last + 1):
                shares[span.activity][cell] += max(0, min(right, cell + 1) - max(left, cell))
        return {name: "".join(map(self._glyph, shares[name])) for name in figures.MEANINGS if name in shares}

    def numbers(self) -> str:
        """Each attempt's, where its work begins, if there is room."""
        return self._labels(
            (self._cell(each.start + each.waited), str(each.record.number))
            for each in figures.attempts(self._history)
        )

    def endings(self) -> str:
        marks: list[list[str]] = [[] for _ in range(self._cells)]
        for each in figures.attempts(self._history):
            if each.record.cause:
                marks[self._cell(each.end)].append(PLANNED_STOP if each.is_planned else FAULT)
        return "".join(
            MANY if len(here) > 9 else str(len(here)) if len(here) > 1 else "".join(here) or " "
            for here in marks
        )

    def axis(self) -> tuple[str, str]:
        most = max(2, self._cells // _CELLS_PER_TICK)
        labels = {self._cell(moment): text for moment, text in ticks(self._start, self._end, most)}
        rule = (self._glyphs.tick if cell in labels else self._glyphs.rule for cell in range(self._cells))
        return "".join(rule), self._labels(labels.items())

    def _place(self, moment: float) -> float:
        return (moment - self._start) / self.cell_seconds

    def _cell(self, moment: float) -> int:
        return max(0, min(self._cells - 1, int(self._place(moment))))

    def _glyph(self, share: float) -> str:
        levels = self._glyphs.levels
        if level := min(len(levels), round(share * len(levels))):
            return levels[level - 1]
        return self._glyphs.sliver if share > 1e-12 else " "

    def _labels(self, labels: Iterable[tuple[int, str]]) -> str:
        line = ""
        for cell, text in labels:
            place = min(cell, self._cells - len(text))
            if place >= len(line) + bool(line):
                line = line.ljust(place) + text
        return line
