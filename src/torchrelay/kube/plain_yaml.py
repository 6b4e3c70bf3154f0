"""Read the YAML that kubectl writes without a YAML library, whose import is a tenth of a command's time.

Only nested blocks of one-word values are understood. For anything else the answer is None, never a guess.
"""

import re
from typing import Any

_WORD = r"(?:[A-Za-z0-9_/]|--?[A-Za-z])[\w./+=@:-]*(?<!:)"
_CONSTANTS = {"null": None, "Null": None, "NULL": None, '""': ""}
_LINE = re.compile(rf'((?: |- )*)(?:([A-Za-z][\w./-]{{0,200}}):(?: |$))?({_WORD}|""|\{{}}|\[])?', re.ASCII)
_MAX_INDENT = 40


class _NotPlain(Exception):
    pass


def read_plain_yaml(text: str) -> dict[str, Any] | None:
    """Numbers and flags come back as text, as typed."""
    try:
        tokens = [token for line in text.split("\n") if line for token in _tokens(line)][::-1]
        document = _block(tokens, 0) if tokens else None
    except _NotPlain:
        return None
    return document if isinstance(document, dict) and not tokens else None


def _tokens(line: str) -> list[tuple[int, str, str]]:
    """The column, key and value of each dash and entry. A dash has the key `-`, and a bare value none."""
    match = _LINE.fullmatch(line)
    if not match or not (match[2] or match[3]) or len(match[1]) > _MAX_INDENT:
        raise _NotPlain
    dashes = [(column, "-", "") for column, char in enumerate(match[1]) if char == "-"]
    return [*dashes, (len(match[1]), match[2] or "", match[3] or "")]


def _block(tokens: list[tuple[int, str, str]], column: int) -> Any:
    """Takes its tokens from the end of the list."""
    if tokens[-1][0] != column:
        raise _NotPlain
    if not tokens[-1][1]:
        return _scalar(tokens.pop()[2])
    if tokens[-1][1] == "-":
        items = []
        while tokens and tokens[-1][:2] == (column, "-"):
            tokens.pop()
            items.append(_block(tokens, column + 2))
        return items
    fields: dict[str, Any] = {}
    while tokens and tokens[-1][0] == column and tokens[-1][1] not in ("", "-"):
        _, key, value = tokens.pop()
        if key in fields or key in _CONSTANTS:
            raise _NotPlain
        nested = (
            not value
            and tokens
            and (tokens[-1][:2] == (column, "-") or (tokens[-1][0] > column and tokens[-1][1]))
        )
        fields[key] = _block(tokens, tokens[-1][0]) if nested else _scalar(value) if value else None
    return fields


def _scalar(word: str) -> Any:
    return {} if word == "{}" else [] if word == "[]" else _CONSTANTS.get(word, word)
