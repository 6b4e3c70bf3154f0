"""Render a job's history as one HTML page, which needs no other file, no network and no script."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from torchrelay.explain import history_view
from torchrelay.explain.history_view import JobHistory, percent, ticks
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.units import precise_duration as duration
from torchrelay.ui import templating

_MOST_LANES = 16
_MOST_TICKS = 8
_CROWD = 12
"""With more attempts than this, short ones share a heading."""


class Box(NamedTuple):
    """A rectangle of the timeline, in percent, so that it fits any window."""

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
    attempt: history_view.AttemptView
    culprit_top: float | None


class Heading(NamedTuple):
    left: float
    width: float
    attempts: list[history_view.AttemptView]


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
    """Lay the timeline out to scale. A line and a mark show each attempt's end, however short it was."""
    if not history.spans:
        return None
    start, end = history.earlier.seconds.total, history.seconds.total
    sizes = {record.number: record.world_size for record in history.attempts}
    lanes, room = _lanes(max(sizes.values(), default=0))
    sizes[0] = history.attempts[-1].world_size if history.attempts else room

    def position(moment: float) -> float:
        return round(100 * (moment - start) / (end - start), 4)

    def box(moment: float, seconds: float, number: int) -> Box:
        return Box(position(moment), position(start + seconds), round(100 * sizes[number] / room, 4))

    def column(attempt: history_view.AttemptView) -> Column:
        record = attempt.record
        rank = record.cause.rank if record.cause else None
        lane = None if rank is None else min(rank, room - 1) * len(lanes) // room
        top = None if lane is None else round(100 * (lane + 0.5) / len(lanes), 4)
        return Column(box(attempt.start, record.seconds.total, record.number), attempt, top)

    axis = ticks(start, end, _MOST_TICKS)
    if any(len(label) > len("1m30s") for _, label in axis):  # Every other label must fit on a phone.
        axis = ticks(start, end, _MOST_TICKS // 2)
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
        [column(attempt) for attempt in history_view.attempts(history)],
        [(position(moment), label) for moment, label in axis],
    )


def _lanes(ranks: int) -> tuple[list[str], int]:
    """Return the lanes' labels, and how many ranks they have room for."""
    if not ranks:
        return ["job"], 1
    size = 1
    while size * _MOST_LANES < ranks:
        size *= 2
    ends = [(first, min(first + size, ranks) - 1) for first in range(0, ranks, size)]
    return [f"{first}-{last}" if last > first else str(first) for first, last in ends], size * len(ends)


class Headline(NamedTuple):
    title: str
    figure: str
    detail: str


def render(history: JobHistory) -> str:
    return templating.render("history/page.html", **view_model(history))


def view_model(history: JobHistory) -> dict[str, object]:
    """Return what the templates in `history/` show. The dashboard includes them too."""
    return {
        "history": history,
        "headlines": _headlines(history),
        "chart": chart_of(history),
        "about_earlier": history_view.about_earlier(history),
        "ledger": history_view.ledger(history),
        "total": history_view.ledger_total(history),
        "meanings": history_view.MEANINGS,
        "attempts": history_view.attempts(history),
    }


def _headlines(history: JobHistory) -> list[Headline]:
    seconds, total = history.seconds, history_view.ledger_total(history)
    wall_time = Headline("Wall time", total.time, total.gpu_time and f"{total.gpu_time} of GPU time")
    if not history.attempts:
        return [wall_time]
    restarts = [each.seconds.restarting for each in history.attempts if each.seconds.restarting]
    scope = f"the last {len(restarts)}" if history.earlier.attempts else len(restarts)
    causes = ", ".join(f"{times:,} {kind}" for kind, times in history_view.cause_counts(history))
    training = Headline("Training", "unknown", f"no step seen in {total.time}")
    if (share := history_view.training_share(history)) is not None:
        training = Headline("Training", percent(share), f"{duration(seconds.training)} of {total.time}")
    return [
        training,
        *([Headline("GPU time", total.gpu_time, f"in {total.time} of wall time")] if total.gpu_time else []),
        Headline("Attempts", f"{history_view.attempt_count(history):,}", causes or "no fault"),
        Headline("Time lost", duration(history_view.time_lost(seconds)), "hung, restarting or redone"),
        Headline(
            "Restart",
            duration(median(restarts)) if restarts else "none",
            f"median of {scope}; longest {duration(max(restarts))}" if len(restarts) > 1 else "",
        ),
    ]


def save(page: bytes, name: str) -> None:
    """Write the page atomically: an existing file stays as it was until the new one is complete."""
    try:
        path = Path(name)
        if path.exists() and not path.is_file():
            path.write_bytes(page)  # A pipe or a device is not to be replaced, and a directory refuses.
        elif name.endswith(("/", os.sep)):
            raise TorchrelayError(f"{name} names a directory; give --html a file, such as {name}history.html")
        else:
            _replace(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise TorchrelayError(f"cannot write {name} ({error.strerror}); give --html another file") from None


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".torchrelay-history-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
