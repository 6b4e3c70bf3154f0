"""The commands that write a path as a tar stream, and the meaning of their exit codes."""

import posixpath
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen

from torchrelay.model.errors import NotFound, TorchrelayError

STAGING_PREFIX = ".torchrelay-cp-"
"""Starts the name of the directory that holds an unfinished copy."""
_MISSING = 44
CANNOT_START = (126, 127)

# For any Python 3. A running job prunes its checkpoints, so what vanishes on the way is skipped.
_SCRIPT = f"""\
import os, sys, tarfile
root = os.path.realpath(sys.argv[1])
if not os.path.exists(root):
    sys.exit({_MISSING})
if not (os.path.isfile(root) or os.path.isdir(root)):
    sys.exit("it is neither a file nor a directory")
def add(path, name):
    try:
        archive.inodes.clear()
        entry = archive.gettarinfo(path, name)
        content = open(path, "rb") if entry and entry.isreg() else None
        children = sorted(os.listdir(path)) if entry and entry.isdir() else []
    except FileNotFoundError:
        return print(path, "vanished during the copy", file=sys.stderr)
    if entry:
        archive.addfile(entry, content)
    if content:
        content.close()
    for child in children:
        if not child.startswith({STAGING_PREFIX!r}):
            add(os.path.join(path, child), name + "/" + child)
try:
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 16) as archive:
        archive.copybufsize = 1 << 16
        add(root, "copy")
    os.stat(root)
except OSError as error:
    sys.exit(str(error))
"""
_TAR_SCRIPT = f"""\
test -e "$0" || exit {_MISSING}
real=$(readlink -f -- "$0") && cd "${{real%/*}}/" && exec tar cf - "./${{real##*/}}"
"""


def commands(job_program: str, path: str, script: str = "") -> list[list[str]]:
    """Return the commands to try in turn, as an image may have any one.

    The job's Python may not be on PATH.
    """
    own = [job_program] if is_python(job_program) else []
    pythons = dict.fromkeys([*own, "python3", "python"])
    with_python = [_python_command(each, path, script) for each in pythons]
    return with_python if script else [*with_python, ["sh", "-c", _TAR_SCRIPT, path]]


def _python_command(python: str, path: str, script: str) -> list[str]:
    return [python, "-I", "-S", "-c", script or _SCRIPT, path]


def run_here(path: str, notify: Callable[[str], None], write: Callable[[bytes], None], script: str) -> None:
    """Write a path of this machine as a tar stream or, with `script`, what that prints for it."""
    command = _python_command(sys.executable, path, script)
    with tempfile.TemporaryFile() as errors:
        with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=errors) as sender:
            assert sender.stdout
            while data := sender.stdout.read(1 << 16):
                write(data)
        errors.seek(0)
        check_result(sender.returncode, errors.read().decode(errors="replace"), path, notify)


def write_here(path: str, notify: Callable[[str], None], script: str, chunks: Iterable[bytes]) -> bytes:
    """Run a script that changes a path of this machine, and return the little that it prints."""
    with Popen(_python_command(sys.executable, path, script), stdin=PIPE, stdout=PIPE, stderr=PIPE) as writer:
        assert writer.stdin
        with suppress(BrokenPipeError):
            writer.stdin.writelines(chunks)
        printed, errors = writer.communicate()
    check_result(writer.returncode, errors.decode(errors="replace"), path, notify, "write")
    return printed


def is_python(program: str) -> bool:
    return posixpath.basename(program).rstrip("0123456789.") == "python"


def check_result(
    code: int, errors: str, path: str, notify: Callable[[str], None], verb: str = "read"
) -> None:
    """Raise if the command failed, or else pass its warnings to `notify`."""
    lines = errors.strip().splitlines()
    if code == _MISSING:
        raise NotFound(f"there is no {path}" + ("" if path.startswith("/") else " in the working directory"))
    if code in CANNOT_START:
        raise TorchrelayError(
            "the job's image has neither Python nor sh and tar, so nothing can read its files"
        )
    if code:
        cause = lines[-1][:300] if lines else f"exit code {code}"
        fix = "if it was changing, try again" if verb == "read" else "fix that"
        raise TorchrelayError(f"cannot {verb} {path} ({cause}), and nothing was kept; {fix}")
    if lines:
        notify(lines[0][:300] + (f", and {len(lines) - 1} more like it" if len(lines) > 1 else ""))
