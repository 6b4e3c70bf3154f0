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

from torchrelay.jobspec.options import JobOptions
from torchrelay.model.errors import TorchrelayError

_SHELLS = ("sh", "bash")


def check_syntax(options: JobOptions, root: Path) -> None:
    """Raise if a script or module that the command names, or one that those import, has a syntax error.

    Other files do not count, as many projects keep some that never run.
    """
    words = options.script
    script = None if options.script_at is None else root / words[options.script_at]
    files = [script] if script and words[0] == "python" else []
    if script and words[0] in _SHELLS:
        _check_shell(words[0], script)
        words = [*words, script.read_text(errors="replace")]
    elif words[0] == "python":  # Its arguments are not run.
        words = words[: 3 if words[1:2] == ["-m"] else 2]
    tokens = [
        token
        for word in words
        for token in ([word] if _is_file(root / word) else re.split(r"""[\s'";&|]+""", word))
    ]
    files += [root / each for each in tokens if each.endswith(".py") and _is_file(root / each)]
    roots = [*(file.parent for file in files), root, root / "src"]
    for flag, name in pairwise(tokens):
        if flag == "-m":
            files += _files_of(f"{name}.__main__", roots)
    seen = set(files)
    while files:
        for imported in set(_imports(files.pop(), root, roots)) - seen:
            seen.add(imported)
            files.append(imported)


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
