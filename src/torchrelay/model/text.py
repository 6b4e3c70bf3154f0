"""Text from jobs and clusters, made safe to show."""

import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """Whatever a terminal would act on is spelled out, as in a Python literal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


_STYLE = re.compile(r"\x1b\[[0-9;]*[mK]")


def sanitize(text: str, longest: int) -> str:
    """Colours are dropped, and any other control character is spelled out."""
    line = printable(" ".join(_STYLE.sub("", text[: 8 * longest]).split()))
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def lines_of(output: str) -> list[str]:
    """Those that are not blank, as a terminal would leave them: a progress bar in its last state."""
    lines = (each.rstrip("\r").rpartition("\r")[2].strip() for each in _STYLE.sub("", output).split("\n"))
    return [line for line in lines if line.strip("^~")]


def quoted(lines: Iterable[str]) -> tuple[str, ...]:
    """Marked, so that a job's output never passes for our own words."""
    return tuple(f"| {line}" for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def short_list(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
