"""Read a project's defaults for `run` from `[tool.torchrelay]` in its pyproject.toml."""

import os
import posixpath
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchrelay.cli.commands.job_flags import Flag
from torchrelay.jobspec.options import read_output
from torchrelay.model.errors import InvalidArguments, InvalidJob
from torchrelay.model.schema import subfield, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = "tool.torchrelay"
_CONFLICTS = (("local", "config"), ("local", "context"), ("no-warm-start", "preload"))
"""A flag for one overrules a default for the other."""


@contextmanager
def project_defaults(
    arguments: Namespace, directory: Path, settings: Sequence[Flag], refused: Mapping[str, str]
) -> Iterator[None]:
    """Fill in the arguments that no flag has set. Errors about those values name the file and the key."""
    file, table = _find_table(directory)
    by_key = {key: setting for setting in settings for key in setting.keys}
    flagged = {key for key, setting in by_key.items() if getattr(arguments, setting.dest)}
    overruled = {loser for pair in _CONFLICTS for winner, loser in (pair, pair[::-1]) if winner in flagged}
    origins: dict[str, str] = {}
    problems = []
    for spelling, value in table.items():
        key, field = spelling.replace("_", "-"), subfield(_TABLE, spelling)
        try:
            if key not in by_key:
                advice = suggestion(key, by_key, "the keys are the long flags of run")
                raise ArgumentTypeError(refused.get(f"--{key}") or f"is unknown; {advice}")
            setting = by_key[key]
            default = _read(setting, value, file.parent)
        except ArgumentTypeError as error:
            problems.append(InvalidJob(field, str(error), str(file)))
            continue
        if not overruled & set(setting.keys) and _fill(arguments, setting, default):
            flag = f"--{setting.keys[0]}"
            origins[flag] = f"{field} or {flag}" if key in flagged else field
    if problems:
        raise InvalidArguments(problems)

    def traced(error: InvalidJob) -> InvalidJob:
        origin = origins.get(error.field)
        return InvalidJob(origin, error.problem, str(file)) if origin else error

    try:
        yield
    except InvalidArguments as error:
        raise InvalidArguments([traced(each) for each in error.problems]) from None
    except InvalidJob as error:
        raise traced(error) from None


def project_image(directory: Path) -> str:
    return str(_find_table(directory)[1].get("image", ""))


def _find_table(directory: Path) -> tuple[Path, dict[str, Any]]:
    """Return the nearest file that has the table, and the table. The search ends at the repository's root."""
    for each in (directory, *directory.parents):
        file = each / "pyproject.toml"
        if _is_trusted(file, each == directory) and (table := _read_table(file)) is not None:
            return file, table
        if os.path.lexists(each / ".git"):
            break
    return directory, {}


def _is_trusted(file: Path, is_here: bool) -> bool:
    """Return whether the file exists and may be used.

    Anyone could leave one in /tmp, and a kubeconfig that it names could run a program.
    """
    if not os.path.isfile(file):  # noqa: PTH113 (pathlib's raises for a directory that is out of reach)
        return False
    return is_here or sys.platform == "win32" or file.stat().st_uid in (0, os.getuid())


def _read_table(file: Path) -> dict[str, Any] | None:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InvalidJob("", f"cannot be read ({error.strerror}); fix that", str(file)) from None
    if b"torchrelay" not in content:
        return None
    try:
        # A number goes on as it was written: 3.10 may be a version.
        text = content.decode("utf-8-sig")
        tools = tomllib.loads(text, parse_float=lambda number: number.replace("_", "")).get("tool")
    except (ValueError, RecursionError) as error:
        raise InvalidJob("", f"is not valid TOML ({error}); fix it", str(file)) from None
    table = tools.get("torchrelay") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise InvalidJob(_TABLE, f"is not a table; write [{_TABLE}] above its keys", str(file))
    return table


def _read(setting: Flag, value: object, directory: Path) -> bool | list[str]:
    if not setting.metavar:
        if not isinstance(value, bool):
            raise ArgumentTypeError("is a switch; write true or false")
        return value
    if isinstance(value, dict) and setting.separator:
        texts = [f"{key}{setting.separator}{_text(each)}" for key, each in value.items()]
    else:
        texts = [_text(each) for each in (value if isinstance(value, list) and setting.repeats else [value])]
    for text in texts:
        setting.convert(text)
    return [_resolve_path(setting, text, directory) for text in texts]


def _text(value: object) -> str:
    if type(value) not in (str, int):
        kind = {bool: "true or false", list: "a list", dict: "a table"}.get(type(value), "a date")
        raise ArgumentTypeError(f"cannot be {kind}; write it as after its flag, in quotes")
    return str(value)


def _resolve_path(setting: Flag, text: str, directory: Path) -> str:
    """Resolve a relative path against the directory of pyproject.toml."""
    key = setting.keys[0]
    is_path = key in ("requirements", "config-file", "config", "include") or (
        key == "output" and read_output(text).is_folder
    )
    return os.path.join(directory, text) if is_path and text and not text.startswith("~") else text  # noqa: PTH118


def _fill(arguments: Namespace, setting: Flag, default: bool | list[str]) -> bool:
    """Merge a default into the arguments, and return whether any of it was used."""
    given = getattr(arguments, setting.dest)
    if isinstance(default, bool):
        used = default and not given and not arguments.switched_off & set(setting.names)
        if used:
            setattr(arguments, setting.dest, True)
        return used
    if given is not None and not setting.repeats:
        return False
    if setting.separator:  # A flag's entry replaces a default with the same key.
        taken = {claim for text in given or () for claim in _unique_keys(text, setting.separator)}
        default = [text for text in default if taken.isdisjoint(_unique_keys(text, setting.separator))]
    setattr(arguments, setting.dest, [*default, *(given or ())] if setting.group else default[0])
    return bool(default)


def _unique_keys(entry: str, separator: str) -> list[tuple[str, str]]:
    """Return what no two entries may share: the key and, for mounts, the path."""
    key, _, value = entry.partition(separator)
    return [("key", key), *([("path", posixpath.normpath(value or key))] if separator == ":" else [])]
