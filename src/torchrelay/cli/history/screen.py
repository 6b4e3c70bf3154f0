"""What standard output can show."""

import codecs
import locale
import os
import shutil
import sys
import textwrap
import unicodedata
from typing import NamedTuple

from torchrelay.model.text import printable


class Screen(NamedTuple):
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

    def show(self, text: str, style: str = "", *, after: str = "") -> None:
        """One line, cut to fit. All text passes here, so only `style`, an SGR code, can act on a terminal."""
        label, text = self._safe(after), self._safe(text).rstrip()
        if self.columns and _width(label + text) > self.columns:
            text = _cut(text, self.columns - _width(label) - 3) + "..."
        if style and text and self.has_colour:
            text = f"\x1b[{style}m{text}\x1b[0m"
        print((label + text).rstrip())

    def say(self, text: str, style: str = "", *, indent: str = "") -> None:
        """A paragraph."""
        text = self._safe(text)
        width = max(1, self.columns - len(indent)) if self.columns else len(text) + 1
        for line in textwrap.wrap(text, width, break_on_hyphens=False):
            self.show(line, style, after=indent)

    def fits(self, text: str) -> bool:
        return self.columns is None or _width(self._safe(text)) <= self.columns

    def _safe(self, text: str) -> str:
        text = printable(text)
        return text if self.has_unicode else text.encode("ascii", "backslashreplace").decode()


def _reads_utf8() -> bool:
    """Output is always UTF-8, so only the settings tell what its reader expects."""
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
