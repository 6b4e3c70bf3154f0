"""Make text from jobs and clusters safe and short enough to print."""

import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """Return the text with control characters escaped, as in a Python literal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


_STYLE = re.compile(r"\x1b\[[0-9;]*[mK]")


def sanitize(text: str, longest: int) -> str:
    """Return one line of at most `longest` characters, without colour codes or control characters."""
    line = printable(" ".join(_STYLE.sub("", text[: 8 * longest]).split()))
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def lines_of(output: str) -> list[str]:
    """Return the non-blank lines as a terminal would leave them, so a progress bar is in its last state."""
    lines = (each.rstrip("\r").rpartition("\r")[2].strip() for each in _STYLE.sub("", output).split("\n"))
    return [line for line in lines if line.strip("^~")]


def quoted(lines: Iterable[str]) -> tuple[str, ...]:
    """Prefix each line with `| `, so that a job's output is never mistaken for our own."""
    return tuple(f"| {line}" for line in lines)


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 pod` or `1,024 pods`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def short_list(names: Iterable[str], most: int = 3) -> str:
    """Join the first few distinct names, and say how many more there are."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
