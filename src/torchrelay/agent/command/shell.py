"""Parse a shell command that is simple enough to run without the shell, to the same effect."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple, Sequence

UNKNOWN = "\0"
"""A placeholder for a variable whose value only the shell will know. No real argument contains it."""

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = rf"\$(?:{_NAME}|\{{{_NAME}\}})"
_ALL_ARGUMENTS = '"$@"'
_PIECE = re.compile(
    rf""""\$@"|'[^']*'|"(?:[^"\\$`]|\\.|{_VARIABLE})*"|\\.|{_VARIABLE}|[\w@%+=:,./-]+""", re.DOTALL
)
_ASSIGNMENT = re.compile(rf"{_NAME}=")


class NeedsShell(Exception):
    """The command is too complex to run without a shell."""


class SimpleCommand(NamedTuple):
    words: list[str]
    assigned: dict[str, str]
    directory: str


def simplify(text: str, known: dict[str, str], arguments: Sequence[str] = ()) -> SimpleCommand:
    """Parse one command, optionally after `cd DIR &&`, `export NAME=VALUE &&`, `NAME=VALUE` and `exec`."""
    *preparations, last = split(text.strip())
    assigned: dict[str, str] = {}
    directory = ""
    for verb, *rest in preparations:
        variables = {**known, **assigned}
        if verb == "cd" and len(rest) == 1 and "CDPATH" not in variables:
            directory = os.path.normpath(Path.cwd() / directory / _expand(rest[0], variables))
            if UNKNOWN in directory or not Path(directory).is_dir():
                raise NeedsShell
            assigned["PWD"] = directory
        elif verb == "export" and all(map(_ASSIGNMENT.match, rest)):
            assigned.update(_assignment(word, variables) for word in rest)
        else:
            raise NeedsShell
    variables = {**known, **assigned}  # The command's own assignments do not reach its arguments.
    while last and _ASSIGNMENT.match(last[0]):
        assigned.update([_assignment(last.pop(0), {**known, **assigned})])
    words: list[str] = []
    for word in last[1:] if last[:1] == ["exec"] else last:
        words += arguments if word == _ALL_ARGUMENTS else [_expand(word, variables)]
    if not words or any(UNKNOWN in value for value in assigned.values()):
        raise NeedsShell
    return SimpleCommand(words, assigned, directory)


def split(text: str) -> list[list[str]]:
    """Split at `&&` into commands, and those into words, which keep their quotes."""
    commands: list[list[str]] = [[]]
    position, in_word = 0, False
    while position < len(text):
        if text.startswith("\\\n", position):
            position += 2
        elif text.startswith("&&", position):
            commands.append([])
            position, in_word = position + 2, False
        elif text[position] in " \t" or (text[position] == "\n" and not commands[-1]):
            position, in_word = position + 1, False
        elif piece := _PIECE.match(text, position):
            commands[-1].append((commands[-1].pop() if in_word else "") + piece.group())
            position, in_word = piece.end(), True
        else:
            raise NeedsShell
    if not all(commands):
        raise NeedsShell
    return commands


def _assignment(word: str, variables: dict[str, str]) -> tuple[str, str]:
    name, _, value = word.partition("=")
    if "PYTHONPATH" not in variables:  # Often extended while unset, and never one of the shell's own.
        variables = {**variables, "PYTHONPATH": ""}
    return name, _expand(value, variables, splits=False)


def _expand(word: str, variables: dict[str, str], *, splits: bool = True) -> str:
    def value_of(reference: str) -> str:
        return variables.get(reference.strip("${}"), UNKNOWN)

    def in_double_quotes(found: re.Match[str]) -> str:
        return value_of(found.group()) if found.group()[0] == "$" else found.group()[1].strip("\n")

    def expand_piece(piece: str) -> str:
        if piece == _ALL_ARGUMENTS:
            raise NeedsShell
        if piece[0] == "'":
            return piece[1:-1]
        if piece[0] == '"':
            return re.sub(rf'\\[$`"\\\n]|{_VARIABLE}', in_double_quotes, piece[1:-1])
        if piece[0] == "$":
            value = value_of(piece)
            return UNKNOWN if splits and re.search(r"^$|[\s*?\[]", value) else value
        return piece[1] if piece[0] == "\\" else piece

    return "".join(map(expand_piece, _PIECE.findall(word)))
