"""Pass on the API server's warnings, such as an admission policy's or a deprecation."""

import re
from collections.abc import Callable

from torchrelay.kube.errors import one_line

_WARNING = re.compile(r'(\d{3}) \S+ "((?:[^"\\]|\\.)*)"')
_FROM_KUBERNETES = "299"
_MAX_REMEMBERED = 1000


class WarningHandler:
    """Gives each warning to `notify` once, as one printable line."""

    def __init__(self, notify: Callable[[str], None] | None) -> None:
        self._notify = notify
        self._seen: set[str] = set()

    def handle(self, header: str) -> None:
        """`header` holds a response's Warning headers, joined by commas and decoded as Latin-1."""
        if not (header and self._notify):
            return
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.clear()
        for code, quoted in _WARNING.findall(header.encode("latin-1").decode(errors="replace")):
            text = one_line(re.sub(r"\\(.)", r"\1", quoted))
            if code == _FROM_KUBERNETES and text and text not in self._seen:
                self._seen.add(text)
                self._notify(f"the cluster warns: {text}")
