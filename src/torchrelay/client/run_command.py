"""Turn what follows `run`'s flags into the command of each rank: a script, a module or another program."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from torchrelay.agent.command import shell
from torchrelay.jobspec.builder import ScriptJobBuilder
from torchrelay.model.errors import TorchrelayError

_SCRIPT_BYTES = 1 << 16
_SHELLS = {".sh": "sh", ".bash": "bash"}
_BINARY_MARKS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_STRICT_MODE = re.compile(r"set( -[eu]+| -[eu]*o pipefail)+")


def builder_for(words: Sequence[str]) -> ScriptJobBuilder:
    """Return a job's builder for `SCRIPT ARG...`, `-m MODULE ARG...` or `-- COMMAND...`."""
    is_command = words[:1] == ["--"]
    if not (words := words[is_command:]):
        raise TorchrelayError("no script was given; name one, as in 'torchrelay run train.py'")
    first, *arguments = words
    if first.startswith("-m") and not is_command:
        return _module(*([first[2:], *arguments] if first[2:] else arguments))
    if os.path.isfile(first) and not (is_command and _is_installed_program(Path(first))):  # noqa: PTH113
        return _file(first, arguments)
    if is_command and re.match(r"\w+=|\S+ ", first):
        fix = "give its words unquoted" if " " in first else "set variables with --env"
        raise TorchrelayError(f"{first!r} is not a program, and no shell reads the command; {fix}")
    if is_command and not first.startswith("-") and not first.endswith((".py", *_SHELLS)):
        named = (word for word in words if word.endswith((".py", *_SHELLS)) and "=" not in word)
        return ScriptJobBuilder(words, PurePath(next(named, first)).stem)
    fix = "check the path" if re.search(r"[./]", first) else "check the path, or put -- before a command"
    fix = "leave it out" if first in ("python", "python3", "torchrun") else fix
    raise TorchrelayError(f"{first!r} is not a script here; {fix}")


def _module(name: str = "", *arguments: str) -> ScriptJobBuilder:
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise TorchrelayError(f"-m: {name!r} is not a module's name; write one like package.train")
    return ScriptJobBuilder(["python", "-m", name, *arguments], name)


def _is_installed_program(file: Path) -> bool:
    """Return whether it is a program from outside the project, which a cluster's image must have too."""
    is_inside = file.parent.resolve().is_relative_to(Path.cwd().resolve())
    return os.access(file, os.X_OK) and not is_inside and file.suffix != ".py"


def _file(path: str, arguments: Sequence[str]) -> ScriptJobBuilder:
    file = Path(path)
    content = b"" if file.suffix == ".py" else _beginning_of(file)
    interpreter = _interpreter(file, content)
    if line := _as_one_line(interpreter, content):
        return ScriptJobBuilder([*line, path, *arguments], file.stem)
    # No interpreter may take it for an option, nor may it be looked for on PATH.
    word = f"./{path}" if path.startswith("-") or not (interpreter or "/" in path) else path
    return ScriptJobBuilder([*interpreter, word, *arguments], file.stem, script_at=len(interpreter))


def _beginning_of(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_SCRIPT_BYTES)
    except OSError as error:
        raise TorchrelayError(f"{str(file)!r} cannot be read ({error.strerror}); fix that") from None


def _interpreter(file: Path, content: bytes) -> list[str]:
    """Return the words that run a file, which are none for a binary. A script need not be executable."""
    if content.startswith(_BINARY_MARKS):
        if not os.access(file, os.X_OK):
            raise TorchrelayError(f"{str(file)!r} is not executable; run 'chmod +x' on it")
        return []
    first_line = content.removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0].decode(errors="replace")
    words = first_line[2:].split() if first_line.startswith("#!") else []
    if words and PurePath(words[0]).name == "env":
        words = words[1 + (words[1:2] == ["-S"]) :]
    words = words or [_SHELLS.get(file.suffix, "python")]
    name = PurePath(words[0]).name
    if name.startswith("python"):
        return ["python"]
    if name in _SHELLS.values() and (b"\r" in content or content.startswith(b"\xef\xbb\xbf")):
        raise TorchrelayError(
            f"{str(file)!r} has Windows line endings or a byte order mark; run dos2unix on it"
        )
    is_standard = words[0].startswith(("/bin/", "/usr/bin/", "/usr/local/bin/"))
    return [name, *words[1:]] if is_standard else words  # An image may have it in another of these.


def _as_one_line(interpreter: list[str], content: bytes) -> list[str]:
    """Return a shell script as `sh -c LINE`, which can start warm, if it only sets up one command."""
    if interpreter not in (["sh"], ["bash"]) or len(content) == _SCRIPT_BYTES or b"BASH_" in content:
        return []
    with suppress(UnicodeError, shell.NeedsShell):
        lines = [each.strip() for each in re.split(r"(?<!\\)\n", content.decode())]
        if any(line.startswith("#") and "\n" in line for line in lines):  # A comment is not continued.
            return []
        lines = [line for line in lines if line and not line.startswith("#")]
        strict = lines.pop(0) if lines and _STRICT_MODE.fullmatch(lines[0]) else ""
        flags = "".join(flag for flag in "eu" if re.search(rf" -\w*{flag}", strict))
        verbs = [words[0] for line in lines for words in shell.split(line)]
        if verbs and set(verbs[:-1]) <= {"export", *["cd"] * ("e" in flags)}:
            return [*interpreter, f"-{flags}c", " && ".join(lines)]
    return []
