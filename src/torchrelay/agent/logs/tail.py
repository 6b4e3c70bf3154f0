"""Keep the end of a rank's output as a terminal would show it, for the job's history."""

from __future__ import annotations

from typing import NamedTuple

from torchrelay.agent.secrets import SecretMasker

_KEPT_BYTES = 8 * 1024
_SCANNED_BYTES = 128 * 1024
"""The limit for one write. It exceeds _KEPT_BYTES because progress bars collapse to one line."""
_CUT = b"\0"
"""Marks a line whose beginning was cut off."""


class _TailState(NamedTuple):
    lines: bytes
    unfinished: dict[int, bytes]
    """By stream."""


class OutputTail:
    """The last lines of both of a rank's streams. One thread may add while another reads."""

    def __init__(self) -> None:
        self._state = _TailState(b"", {})
        self._last_answer: tuple[_TailState | None, int, str] = (None, 0, "")

    def __bool__(self) -> bool:
        return bool(self._state.lines or self._state.unfinished)

    def add(self, stream: int, data: bytes) -> None:
        lines, unfinished = self._state
        text = _last_bytes(unfinished.get(stream, b"") + data, _SCANNED_BYTES)
        if b"\r" in text:
            text = b"\n".join(map(_last_drawn, text.split(b"\n")))
        end = text.rfind(b"\n") + 1
        self._state = _TailState(
            _last_bytes(lines + text[:end], _KEPT_BYTES),
            {**unfinished, stream: _last_bytes(text[end:], _KEPT_BYTES)},
        )

    def end(self, characters: int, secrets: SecretMasker) -> str:
        """Return the last `characters`. Secrets are masked first, so that no cut leaves part of one."""
        state = self._state
        if self._last_answer[:2] != (state, characters):
            lines = _last_bytes(state.lines, _KEPT_BYTES if secrets else 4 * characters)
            parts = [lines, *(text for _, text in sorted(state.unfinished.items()) if text.strip())]
            text = "".join(_readable(part, secrets) for part in parts if part)
            self._last_answer = (state, characters, last_lines(text, characters))
        return self._last_answer[2]


def last_lines(text: str, characters: int) -> str:
    """Return the whole lines that fit in `characters`, or the end of the last if it is too long."""
    if len(text) <= characters:
        return text
    return text[text.find("\n", -characters - 1, -1) + 1 or -characters :]


def _last_bytes(text: bytes, size: int) -> bytes:
    if len(text) <= size:
        return text
    start = text.find(b"\n", -size - 1, -size // 2) + 1
    return text[start:] if start else _CUT + text[-size:]


def _last_drawn(line: bytes) -> bytes:
    """Return the text after a line's last carriage return. A trailing one stays, as more may follow."""
    return line[line.rstrip(b"\r").rfind(b"\r") + 1 :].rstrip(b"\r") + b"\r" * line.endswith(b"\r")


def _readable(part: bytes, secrets: SecretMasker) -> str:
    lines = secrets.masked(part.replace(b"\r", b"").decode(errors="replace")).split("\n")
    cut = _CUT.decode()
    lines = [secrets.masked_at_start(line[1:]) if line.startswith(cut) else line for line in lines]
    if lines[-1]:
        lines[-1] = secrets.masked_at_end(lines[-1]) + "\n"
    return "\n".join(lines)
