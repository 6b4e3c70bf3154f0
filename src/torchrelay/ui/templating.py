"""Render the templates, and format the values that they show."""

import math
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import cache
from typing import NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from torchrelay.explain.history_view import NOTHING, percent
from torchrelay.model.history import Excerpt
from torchrelay.model.safe_text import count, printable
from torchrelay.model.units import parse_indexes, precise_duration, readable_size, short_duration

_COLOUR_CODE = re.compile(r"\x1b\[([0-9;:]{0,64})m")
_LINE_END = re.compile(r"\r*\n|\r")
_COLOURS = {
    base + offset: name
    for base in (30, 90)
    for offset, name in enumerate(("", "red", "green", "yellow", "blue", "magenta", "cyan", ""))
} | {39: ""}
_WITH_ARGUMENTS = (38, 48, 58)


def render(template: str, /, **values: object) -> str:
    """Return a page. Every value is made printable and then escaped, and no template exempts one."""
    return _environment().get_template(template).render(values)


def precompile() -> None:
    """Compile all templates now, so that no first view of a page waits for that."""
    for name in _environment().list_templates(["html"]):
        _environment().get_template(name)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(__package__, folder) for folder in ("templates", "static")]),
        autoescape=True,
        auto_reload=False,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        ago=_ago,
        clock=lambda moment: moment.astimezone(timezone.utc).strftime("%H:%M:%S"),
        counted=count,
        duration=precise_duration,
        number=number,
        percent=percent,
        size=readable_size,
        step_time=_step_time,
        styled_lines=styled_lines,
        utc=_utc,
        whose=_whose,
    )
    return environment


def number(value: float | None) -> str:
    """Format a count in full, and a measurement to four digits."""
    if value is None:
        return NOTHING
    if isinstance(value, int) or (math.isfinite(value) and 1000 <= abs(value) < 1e9):
        return f"{value:,.0f}"
    return f"{value:.4g}"


def _step_time(seconds: float | None) -> str:
    """Format a part of a step. In milliseconds, a difference of a few percent shows."""
    if seconds is None:
        return NOTHING
    return f"{1000 * seconds:.{1 if seconds < 0.1 else 0}f} ms" if seconds < 10 else precise_duration(seconds)


def _ago(moment: datetime) -> str:
    return short_duration((datetime.now(timezone.utc) - moment).total_seconds())


def _utc(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _whose(excerpt: Excerpt) -> str:
    ranks = len(parse_indexes(excerpt.ranks))
    return f"ranks {excerpt.ranks}" if ranks > 1 else f"rank {excerpt.ranks}" if ranks else "the pod"


class StyledText(NamedTuple):
    text: str
    style: str
    """Class names of ours. None of them can hide text."""


def styled_lines(text: str) -> list[list[StyledText]]:
    """Split a log into lines of coloured text, from its ANSI colour codes.

    A carriage return ends a line, so nothing is overwritten. Other escape codes stay in the text.
    """
    lines, colour, is_bold = [], "", False
    for line in _LINE_END.split(text.rstrip("\r\n")):
        pieces = []
        for index, part in enumerate(_COLOUR_CODE.split(line.expandtabs())):
            if index % 2 == 0:
                pieces += [StyledText(part, f"{colour} {'bold' * is_bold}".strip())] if part else []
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
