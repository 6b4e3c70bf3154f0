"""Mask the job's secrets in what the agent reports, since that ends up in the job's status and events."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Iterable, Iterator, TypeVar
from urllib.parse import quote

from torchrelay.protocol.variables import SECRET_PREFIX, SECRETS_VARIABLE

T = TypeVar("T")

_MASK = "***"
_SHORTEST = 6
"""A Secret also holds values such as `1` and `true`, and masking those would garble every message."""
_SHORTEST_PART = 3
_LARGEST_FILE_BYTES = 1 << 16
_LONG_WORD = r"[\w+/-]{20,}"
_SETTINGS_NAME = r"[a-z_-]+|[A-Z_]+"


class SecretMasker:
    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = {form for value in values for form in _forms(value) if len(form) >= _SHORTEST}
        self._forms = sorted(forms, key=len, reverse=True)

    @classmethod
    def take_from_environment(cls) -> SecretMasker:
        """Collect the secrets, and remove the variables that list them, so that no rank inherits those."""
        values = [os.environ.pop(name) for name in list(os.environ) if name.startswith(SECRET_PREFIX)]
        for source in filter(None, os.environ.pop(SECRETS_VARIABLE, "").split(":")):
            values += _contents(Path(source)) if source.startswith("/") else [os.environ.get(source, "")]
        return cls(values)

    def __bool__(self) -> bool:
        return bool(self._forms)

    def masked(self, value: T) -> T:
        """Return a string, list or dataclass with every secret in it masked."""
        return self._mask(value) if self._forms else value

    def masked_at_start(self, line: str) -> str:
        """Mask the start of a truncated line, which may begin inside a secret."""
        # The cut may also have split a character.
        backwards = line.lstrip("\ufffd")[::-1]
        return _mask_partial_secret(backwards, (form[::-1] for form in self._forms))[::-1]

    def masked_at_end(self, line: str) -> str:
        """Mask the end of an unfinished line, which may stop inside a secret."""
        return _mask_partial_secret(line.rstrip("\ufffd"), self._forms)

    @property
    def longest(self) -> int:
        """The length of the longest text that it masks."""
        return len(self._forms[0]) if self._forms else 0

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            for form in self._forms:
                value = value.replace(form, _MASK)
        elif isinstance(value, list):
            return [self._mask(each) for each in value]
        elif is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{each.name: self._mask(getattr(value, each.name)) for each in fields(value)}
            )
        return value


def _forms(value: str) -> Iterator[str]:
    """Yield the forms in which a secret may appear: whole or in part, and plain, escaped or URL-encoded."""
    passwords = re.findall(r"://[^/:@\s]*:([^/@\s]+)@", value)
    # A file of credentials has its keys among the names of its settings.
    keys = [word for word in re.findall(_LONG_WORD, value) if not re.fullmatch(_SETTINGS_NAME, word)]
    for text in (value, *value.splitlines(), *passwords, *keys):
        text = text.strip()
        yield from (text, repr(text)[1:-1], quote(text, safe="", errors="replace"))


def _mask_partial_secret(text: str, forms: Iterable[str]) -> str:
    """Mask the end of `text` if it is a prefix of one of the forms."""
    end = len(text)
    for form in forms:
        opening = form[:_SHORTEST_PART]
        start = text.find(opening, max(len(text) - len(form), 0))
        while start >= 0 and not form.startswith(text[start:]):
            start = text.find(opening, start + 1)
        end = min(end, start) if start >= 0 else end
    return text[:end] + _MASK if end < len(text) else text


def _contents(mount: Path) -> list[str]:
    found = []
    with suppress(OSError):
        for file in mount.iterdir() if mount.is_dir() else [mount]:
            with suppress(OSError):
                if file.is_file() and file.stat().st_size <= _LARGEST_FILE_BYTES:
                    found.append(file.read_text(errors="replace"))
    return found
