"""A log as pieces of plain text, each with the colour that a terminal would have given it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COLOUR_CODE = re.compile(r"\x1b\[([0-9;:]{0,64})m")
_LINE_END = re.compile(r"\r*\n|\r")
_COLOURS = {
    base + offset: name
    for base in (30, 90)
    for offset, name in enumerate(("", "red", "green", "yellow", "blue", "magenta", "cyan", ""))
} | {39: ""}
_WITH_ARGUMENTS = (38, 48, 58)


class Piece(NamedTuple):
    text: str
    style: str
    """Class names of ours. None of them can hide text."""


def styled_lines(text: str) -> list[list[Piece]]:
    """A carriage return ends a line, so nothing is overwritten. Other codes stay in the text."""
    lines, colour, is_bold = [], "", False
    for line in _LINE_END.split(text.rstrip("\r\n")):
        pieces = []
        for index, part in enumerate(_COLOUR_CODE.split(line.expandtabs())):
            if index % 2 == 0:
                pieces += [Piece(part, f"{colour} {'bold' * is_bold}".strip())] if part else []
                continue
            for code in _codes(part):
                colour = _COLOURS.get(code, "" if code in (0, 38) else colour)
                is_bold = code == 1 or (is_bold and code not in (0, 22))
        lines.append(pieces)
    return lines


def _codes(parameters: str) -> Iterator[int]:
    words = iter(parameters.split(";"))
    for word in words:
        code = int(word.partition(":")[0] or 0)
        if code in _WITH_ARGUMENTS and ":" not in word:
            for _ in range(3 if next(words, "") == "2" else 1):
                next(words, None)
        yield code
