"""Check that the project's code which a command reaches compiles, before it replaces a running job."""

import ast
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PurePath

from torchrelay.agent.command.parser import python_program
from torchrelay.agent.rank import Program
from torchrelay.jobspec.options import JobOptions
from torchrelay.model.errors import TorchrelayError

_SHELLS = ("sh", "bash")


def check_syntax(options: JobOptions, root: Path) -> None:
    """Raise if a script or module that the command names, or one that those import, has a syntax error.

    Other files do not count, as many projects keep some that never run.
    """
    words, files = options.script, []
    if options.script_at is not None and words[0] in _SHELLS:
        _check_shell(words[0], root / words[options.script_at])
        words = [*words, (root / words[options.script_at]).read_text(errors="replace")]
    elif program := python_program(words):  # Its arguments are not run.
        words = ["-m", program.target] if program.is_module else []
        files = [] if program.is_module else [root / program.target]
        _require_target(program, root)
    tokens = [
        token
        for word in words
        for token in ([word] if _is_file(root / word) else re.split(r"""[\s'";&|]+""", word))
    ]
    files = list(filter(_is_file, [*files, *(root / each for each in tokens if each.endswith(".py"))]))
    roots = [*(file.parent for file in files), root, root / "src"]
    for flag, name in pairwise(tokens):
        if flag == "-m":
            files += _files_of(f"{name}.__main__", roots)
    seen = set(files)
    while files:
        for imported in set(_imports(files.pop(), root, roots)) - seen:
            seen.add(imported)
            files.append(imported)


def _require_target(program: Program, root: Path) -> None:
    """Raise if the script or module should be the project's, and is not there."""
    path = root.joinpath(*program.target.split(".")) if program.is_module else root / program.target
    if program.is_module:
        is_ours = any((root / program.target.partition(".")[0]).glob("*.py"))
        is_missing = is_ours and not (_is_file(Path(f"{path}.py")) or _is_file(path / "__main__.py"))
    else:
        is_missing = not (program.target.startswith(("/", "$(")) or os.path.lexists(path))
    if is_missing:
        raise TorchrelayError(
            f"there is no {program.target} here, so the old job is left running; check its name"
        )


def _check_shell(shell: str, script: Path) -> None:
    with suppress(OSError):  # Only the image may have that shell.
        checked = subprocess.run([shell, "-n", script], capture_output=True, stdin=subprocess.DEVNULL)
        if checked.returncode:
            said = checked.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise TorchrelayError(f"{said}; the old job is left running")


def _imports(file: Path, root: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Compile a file, and yield the project's files that it imports."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read_bytes(), file)
            compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, OSError) as error:
        line = getattr(error, "lineno", None)
        place = f"{os.path.relpath(file, root)}{f', line {line},' if line else ''}"
        raise TorchrelayError(
            f"{place} does not compile in Python {sys.version_info.major}.{sys.version_info.minor} "
            f"({getattr(error, 'msg', error)}), so the old job is left running; fix it, or if it is for "
            "a newer Python, suspend and delete the job before you run it"
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each for alias in node.names for each in _files_of(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            bases = file.parents[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}".lstrip("."), bases)


def _files_of(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files of a module and of the packages above it."""
    parts = module.split(".")
    for base in roots:
        for path in (base / PurePath(*parts[: count + 1]) for count in range(len(parts))):
            yield from filter(_is_file, (path / "__init__.py", Path(f"{path}.py")))


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises for a name that is too long)
