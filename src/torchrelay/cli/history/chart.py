"""Where things lie in the page's timeline. Places are percentages, so it fits any window with no script."""

from typing import NamedTuple

from torchrelay.cli.history import figures
from torchrelay.cli.history.units import ticks
from torchrelay.explain.ledger import JobHistory
from torchrelay.model.units import precise_duration as duration

_MOST_LANES = 16
_MOST_TICKS = 8
_CROWD = 12
"""With more attempts than this, short ones share a heading."""


class Box(NamedTuple):
    left: float
    width: float
    height: float


class Bar(NamedTuple):
    box: Box
    activity: str
    title: str


class Column(NamedTuple):
    """An attempt, with the wait before it."""

    box: Box
    attempt: figures.Attempt
    culprit_top: float | None


class Heading(NamedTuple):
    left: float
    width: float
    attempts: list[figures.Attempt]


class Chart(NamedTuple):
    lanes: list[str]
    """Their ranks. A lane holds several once there are too many to tell apart."""
    bars: list[Bar]
    columns: list[Column]
    ticks: list[tuple[float, str]]

    @property
    def is_crowded(self) -> bool:
        return len(self.columns) > _CROWD

    @property
    def headings(self) -> list[Heading]:
        least = 100 / _MOST_TICKS if self.is_crowded else 0
        headings: list[Heading] = []
        for box, attempt, _ in self.columns:
            if headings and max(headings[-1].width, box.width) < least:
                left, width, attempts = headings[-1]
                headings[-1] = Heading(left, round(width + box.width, 4), [*attempts, attempt])
            else:
                headings.append(Heading(box.left, box.width, [attempt]))
        return headings


def chart_of(history: JobHistory) -> Chart | None:
    """To scale, with no least width: a line and a mark, which have no length, show each attempt's end."""
    if not history.spans:
        return None
    start, end = history.earlier.seconds.total, history.seconds.total
    sizes = {record.number: record.world_size for record in history.attempts}
    lanes, room = _lanes(max(sizes.values(), default=0))
    sizes[0] = history.attempts[-1].world_size if history.attempts else room

    def place(moment: float) -> float:
        return round(100 * (moment - start) / (end - start), 4)

    def box(moment: float, seconds: float, number: int) -> Box:
        return Box(place(moment), place(start + seconds), round(100 * sizes[number] / room, 4))

    def column(attempt: figures.Attempt) -> Column:
        record = attempt.record
        rank = record.cause.rank if record.cause else None
        lane = None if rank is None else min(rank, room - 1) * len(lanes) // room
        top = None if lane is None else round(100 * (lane + 0.5) / len(lanes), 4)
        return Column(box(attempt.start, record.seconds.total, record.number), attempt, top)

    return Chart(
        lanes,
        [
            Bar(
                box(span.start, span.seconds, span.attempt),
                span.activity,
                f"{span.activity} {duration(span.seconds)}"
                + f", attempt {span.attempt}" * bool(span.attempt),
            )
            for span in history.spans
        ],
        [column(attempt) for attempt in figures.attempts(history)],
        [(place(moment), label) for moment, label in _ticks(start, end)],
    )


def _ticks(start: float, end: float) -> list[tuple[float, str]]:
    """Every other label fits a phone."""
    many = ticks(start, end, _MOST_TICKS)
    return (
        many if all(len(label) <= len("1m30s") for _, label in many) else ticks(start, end, _MOST_TICKS // 2)
    )


def _lanes(ranks: int) -> tuple[list[str], int]:
    """Their labels, and how many ranks they have room for."""
    if not ranks:
        return ["job"], 1
    size = 1
    while size * _MOST_LANES < ranks:
        size *= 2
    ends = [(first, min(first + size, ranks) - 1) for first in range(0, ranks, size)]
    return [f"{first}-{last}" if last > first else str(first) for first, last in ends], size * len(ends)
