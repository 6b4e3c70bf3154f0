"""A history as text: the timeline, the attempts and the ledger."""

from collections.abc import Sequence

from torchrelay.cli.history import figures
from torchrelay.cli.history.lanes import ASCII, BLOCKS, FAULT, MANY, PLANNED_STOP, Lanes
from torchrelay.cli.history.screen import Screen
from torchrelay.explain.ledger import JobHistory
from torchrelay.model.text import count
from torchrelay.model.units import precise_duration as duration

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


def print_history(history: JobHistory, screen: Screen) -> None:
    screen.say(_headline(history), _BOLD)
    screen.say(history.note and f"Note: {history.note}.")
    screen.say(figures.about_earlier(history))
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
    if attempts := figures.attempt_count(history):
        training = next(each for each in figures.ledger(history) if each.activity == "training")
        faults = count(figures.fault_count(history), "fault")
        share = f"{training.percent} training" if figures.is_training_known(history) else "no step seen"
        facts += [share, count(attempts, "attempt"), faults]
    return ", ".join(facts)


def _print_timeline(history: JobHistory, screen: Screen) -> None:
    columns = min(screen.columns or _COLUMNS_OF_A_FILE, _MOST_COLUMNS)
    glyphs = BLOCKS if screen.has_unicode else ASCII
    lanes = Lanes(history, max(1, columns - _LABEL_COLUMNS), glyphs)
    activities, endings = lanes.activities(), lanes.endings().rstrip()
    for label, line, style in (
        ("attempt", lanes.numbers(), _BOLD),
        *((name, lane, _STYLES[name]) for name, lane in activities.items()),
        ("ended", endings, _BOLD),
        *(("", line, _FAINT) for line in lanes.axis()),
    ):
        if line:
            screen.show(line, style, after=label.ljust(_LABEL_COLUMNS))

    key = [f"A column is {duration(lanes.cell_seconds)}"]
    key += [f"{glyphs.sliver} is a sliver of one"] * any(
        glyphs.sliver in each for each in activities.values()
    )
    key += [f"{FAULT} a fault"] * (FAULT in endings)
    key += [f"{PLANNED_STOP} a planned stop"] * (PLANNED_STOP in endings)
    key += ["2-9 so many ends"] * any(map(str.isdigit, endings))
    key += [f"{MANY} ten or more ends"] * (MANY in endings)
    saves = " An attempt's saves are drawn as one." * ("saving" in activities)
    screen.say(f"{'; '.join(key)}.{saves}", _FAINT)


def _print_attempts(history: JobHistory, screen: Screen) -> None:
    attempts = figures.attempts(history)
    columns = {
        "#": [str(each.record.number) for each in attempts],
        "PODS": [str(each.record.pods) for each in attempts],
        "RANKS": [str(each.record.world_size) for each in attempts],
        "WAITED": [duration(each.waited) for each in attempts],
        "RAN": [duration(each.ran) for each in attempts],
        "STEPS": [each.steps for each in attempts],
        "LOST": [each.lost for each in attempts],
        "CAUSE": [each.outcome for each in attempts],
    }
    if columns["PODS"] == columns["RANKS"]:
        del columns["PODS"]
    header, *rows = _fitted(columns, screen, spare=("PODS", "CAUSE", "RANKS", "STEPS"), text=("CAUSE",))
    has_kinds = header.endswith("CAUSE")
    messages = [each.record.cause.message if each.record.cause else "" for each in attempts]
    is_wide = has_kinds and all(map(screen.fits, map("{}: {}".format, rows, messages)))
    indent = " " * (len(columns["#"][-1]) + 2)

    screen.show(header, _BOLD)
    for attempt, row, message in zip(attempts, rows, messages, strict=True):
        screen.show(f"{row}: {message}" if is_wide and message else row)
        if rest := ": ".join(
            filter(None, ["" if has_kinds else attempt.outcome, "" if is_wide else message])
        ):
            screen.show(rest, _FAINT, after=indent)
        if delayed_by := attempt.record.delayed_by:
            screen.show(f"its start was delayed: {delayed_by}", _FAINT, after=indent)
        for note in attempt.notes:
            screen.say(note, indent=indent)


def _print_ledger(history: JobHistory, screen: Screen) -> None:
    entries = [*figures.ledger(history), figures.ledger_total(history)]
    columns = {
        "LEDGER": [each.activity for each in entries],
        "TIME": [each.time for each in entries],
        "SHARE": [each.percent for each in entries],
        "GPU TIME": [each.gpu_time for each in entries],
        "": [figures.MEANINGS.get(each.activity, "") for each in entries],
    }
    if not history.gpu_seconds.total:
        del columns["GPU TIME"]
    header, *rows = _fitted(columns, screen, spare=("",), text=("LEDGER", ""))
    screen.show(header, _BOLD)
    for entry, row in zip(entries, rows, strict=True):
        screen.show(row, "" if entry.seconds else _FAINT)


def _fitted(
    columns: dict[str, list[str]], screen: Screen, *, spare: Sequence[str], text: Sequence[str]
) -> list[str]:
    """A table's lines, less as many of the `spare` columns as must go. All but `text` align to the right."""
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
