"""Print a job's history in a terminal: the timeline, the attempts and the ledger."""

import codecs
import locale
import os
import shutil
import sys
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchrelay.explain import history_view
from torchrelay.explain.history_view import JobHistory, ticks
from torchrelay.model.safe_text import count, printable
from torchrelay.model.units import precise_duration as duration

_CELLS_PER_TICK = 11
_SLIVER = 1 / 16
FAULT, PLANNED_STOP, MANY = "x", "o", "*"
_BOLD, _FAINT = "1", "2"
_STYLES = {
    "unknown": _FAINT,
    "queued": _FAINT,
    "starting": "",
    "training": "34",
    "saving": "36",
    "hung": "31",
    "restarting": "35",
    "redone": "33",
}
_LABEL_COLUMNS = 12
_COLUMNS_OF_A_FILE = 100
_MOST_COLUMNS = 160


class Screen(NamedTuple):
    """The width, colour and Unicode support of standard output."""

    columns: int | None
    """None for a pipe or a file, whose lines have no limit."""
    has_colour: bool = False
    has_unicode: bool = True

    @classmethod
    def of_stdout(cls) -> "Screen":
        is_terminal = sys.stdout.isatty()
        return cls(
            columns=shutil.get_terminal_size((80 if is_terminal else 0, 0)).columns or None,
            has_colour=is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb",
            has_unicode=_reads_utf8(),
        )

    def print_line(self, text: str, style: str = "", *, after: str = "") -> None:
        """Print one line, cut to fit.

        The text is escaped, so only `style`, an SGR code, acts on the terminal.
        """
        label, text = self._safe(after), self._safe(text).rstrip()
        if self.columns and _width(label + text) > self.columns:
            text = _cut(text, self.columns - _width(label) - 3) + "..."
        if style and text and self.has_colour:
            text = f"\x1b[{style}m{text}\x1b[0m"
        print((label + text).rstrip())

    def print_paragraph(self, text: str, style: str = "", *, indent: str = "") -> None:
        """Print a wrapped paragraph."""
        text = self._safe(text)
        width = max(1, self.columns - len(indent)) if self.columns else len(text) + 1
        for line in textwrap.wrap(text, width, break_on_hyphens=False):
            self.print_line(line, style, after=indent)

    def fits(self, text: str) -> bool:
        return self.columns is None or _width(self._safe(text)) <= self.columns

    def _safe(self, text: str) -> str:
        text = printable(text)
        return text if self.has_unicode else text.encode("ascii", "backslashreplace").decode()


def _reads_utf8() -> bool:
    """Return whether the output's reader expects UTF-8, going by the locale and PYTHONIOENCODING."""
    chosen = os.environ.get("PYTHONIOENCODING", "").partition(":")[0]
    of_locale = locale.nl_langinfo(locale.CODESET) if hasattr(locale, "nl_langinfo") else "utf-8"
    try:
        return codecs.lookup(chosen or of_locale).name == "utf-8"
    except LookupError:
        return False


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def _cut(text: str, columns: int) -> str:
    text = text[: max(0, columns)]
    while text and _width(text) > columns:
        text = text[:-1]
    return text


class Glyphs(NamedTuple):
    sliver: str
    levels: str
    """For a cell that is ever fuller."""
    rule: str
    tick: str


BLOCKS = Glyphs("·", "▁▂▃▄▅▆▇█", "─", "┬")
ASCII = Glyphs(".", "_=#", "-", "+")


class TimelineLanes:
    """The timeline as text: one lane for each activity, in cells of equal duration. It needs no colour."""

    def __init__(self, history: JobHistory, cells: int, glyphs: Glyphs) -> None:
        self._history, self._cells, self._glyphs = history, cells, glyphs
        self._start, self._end = history.earlier.seconds.total, history.seconds.total
        self.cell_seconds = (self._end - self._start) / cells

    def activities(self) -> dict[str, str]:
        shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * self._cells)
        for span in self._history.spans:
            left, right = self._position(span.start), self._position(span.start + span.seconds)
            first, last = self._cell(span.start), self._cell(span.start + span.seconds)
            if right - left < _SLIVER:  # Across a border, it would look like two.
                shares[span.activity][first] += right - left
                continue
            for cell in range(first, last + 1):
                shares[span.activity][cell] += max(0, min(right, cell + 1) - max(left, cell))
        return {
            name: "".join(map(self._glyph, shares[name])) for name in history_view.MEANINGS if name in shares
        }

    def numbers(self) -> str:
        """Return the lane of attempt numbers, each where its work begins, if there is room."""
        return self._labels(
            (self._cell(each.start + each.waited), str(each.record.number))
            for each in history_view.attempts(self._history)
        )

    def endings(self) -> str:
        marks: list[list[str]] = [[] for _ in range(self._cells)]
        for each in history_view.attempts(self._history):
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

    def _position(self, moment: float) -> float:
        return (moment - self._start) / self.cell_seconds

    def _cell(self, moment: float) -> int:
        return max(0, min(self._cells - 1, int(self._position(moment))))

    def _glyph(self, share: float) -> str:
        levels = self._glyphs.levels
        if level := min(len(levels), round(share * len(levels))):
            return levels[level - 1]
        return self._glyphs.sliver if share > 1e-12 else " "

    def _labels(self, labels: Iterable[tuple[int, str]]) -> str:
        line = ""
        for cell, text in labels:
            column = min(cell, self._cells - len(text))
            if column >= len(line) + bool(line):
                line = line.ljust(column) + text
        return line


def print_history(history: JobHistory, screen: Screen) -> None:
    screen.print_paragraph(_headline(history), _BOLD)
    screen.print_paragraph(history.note and f"Note: {history.note}.")
    screen.print_paragraph(history_view.about_earlier(history))
    if history.spans:
        print()
        _print_timeline(history, screen)
    if history.attempts:
        print()
        _print_attempts(history, screen)
    print()
    _print_ledger(history, screen)


def _headline(history: JobHistory) -> str:
    facts = [f"{history.name}: {history.state} after {duration(history.seconds.total)}"]
    if attempts := history_view.attempt_count(history):
        training = next(each for each in history_view.ledger(history) if each.activity == "training")
        faults = count(history_view.fault_count(history), "fault")
        share = f"{training.percent} training" if history_view.is_training_known(history) else "no step seen"
        facts += [share, count(attempts, "attempt"), faults]
    return ", ".join(facts)


def _print_timeline(history: JobHistory, screen: Screen) -> None:
    columns = min(screen.columns or _COLUMNS_OF_A_FILE, _MOST_COLUMNS)
    glyphs = BLOCKS if screen.has_unicode else ASCII
    lanes = TimelineLanes(history, max(1, columns - _LABEL_COLUMNS), glyphs)
    activities, endings = lanes.activities(), lanes.endings().rstrip()
    for label, line, style in (
        ("attempt", lanes.numbers(), _BOLD),
        *((name, lane, _STYLES[name]) for name, lane in activities.items()),
        ("ended", endings, _BOLD),
        *(("", line, _FAINT) for line in lanes.axis()),
    ):
        if line:
            screen.print_line(line, style, after=label.ljust(_LABEL_COLUMNS))

    key = [f"A column is {duration(lanes.cell_seconds)}"]
    key += [f"{glyphs.sliver} is a sliver of one"] * any(
        glyphs.sliver in each for each in activities.values()
    )
    key += [f"{FAULT} a fault"] * (FAULT in endings)
    key += [f"{PLANNED_STOP} a planned stop"] * (PLANNED_STOP in endings)
    key += ["2-9 so many ends"] * any(map(str.isdigit, endings))
    key += [f"{MANY} ten or more ends"] * (MANY in endings)
    saves = " An attempt's saves are drawn as one." * ("saving" in activities)
    screen.print_paragraph(f"{'; '.join(key)}.{saves}", _FAINT)


def _print_attempts(history: JobHistory, screen: Screen) -> None:
    attempts = history_view.attempts(history)
    columns = {
        "#": [str(each.record.number) for each in attempts],
        "PODS": [str(each.record.pods) for each in attempts],
        "RANKS": [str(each.record.world_size) for each in attempts],
        "WAITED": [duration(each.waited) for each in attempts],
        "RAN": [duration(each.ran) for each in attempts],
        "FROM": [each.tier for each in attempts],
        "STEPS": [each.steps for each in attempts],
        "LOST": [each.lost for each in attempts],
        "CAUSE": [each.outcome for each in attempts],
    }
    if columns["PODS"] == columns["RANKS"]:
        del columns["PODS"]
    if not any(each.record.from_snapshot for each in attempts):
        del columns["FROM"]
    header, *rows = _fitted(
        columns, screen, spare=("PODS", "FROM", "CAUSE", "RANKS", "STEPS"), text=("CAUSE",)
    )
    has_kinds = header.endswith("CAUSE")
    messages = [each.record.cause.message if each.record.cause else "" for each in attempts]
    is_wide = has_kinds and all(map(screen.fits, map("{}: {}".format, rows, messages)))
    indent = " " * (len(columns["#"][-1]) + 2)

    screen.print_line(header, _BOLD)
    for attempt, row, message in zip(attempts, rows, messages, strict=True):
        screen.print_line(f"{row}: {message}" if is_wide and message else row)
        if rest := ": ".join(
            filter(None, ["" if has_kinds else attempt.outcome, "" if is_wide else message])
        ):
            screen.print_line(rest, _FAINT, after=indent)
        if delayed_by := attempt.record.delayed_by:
            screen.print_line(f"its start was delayed: {delayed_by}", _FAINT, after=indent)
        for note in attempt.notes:
            screen.print_paragraph(note, indent=indent)


def _print_ledger(history: JobHistory, screen: Screen) -> None:
    entries = [*history_view.ledger(history), history_view.ledger_total(history)]
    columns = {
        "LEDGER": [each.activity for each in entries],
        "TIME": [each.time for each in entries],
        "SHARE": [each.percent for each in entries],
        "GPU TIME": [each.gpu_time for each in entries],
        "": [history_view.MEANINGS.get(each.activity, "") for each in entries],
    }
    if not history.gpu_seconds.total:
        del columns["GPU TIME"]
    header, *rows = _fitted(columns, screen, spare=("",), text=("LEDGER", ""))
    screen.print_line(header, _BOLD)
    for entry, row in zip(entries, rows, strict=True):
        screen.print_line(row, "" if entry.seconds else _FAINT)


def _fitted(
    columns: dict[str, list[str]], screen: Screen, *, spare: Sequence[str], text: Sequence[str]
) -> list[str]:
    """Return a table's lines, dropping `spare` columns until it fits. Only `text` columns align left."""
    padded = {}
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        padded[title] = [
            cell.ljust(width) if title in text else cell.rjust(width) for cell in [title, *cells]
        ]
    for dropped in range(len(spare) + 1):
        kept = [cells for title, cells in padded.items() if title not in spare[:dropped]]
        lines = ["  ".join(row).rstrip() for row in zip(*kept, strict=True)]
        if all(map(screen.fits, lines)):
            break
    return lines
