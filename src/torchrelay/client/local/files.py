"""Read a local job's files."""

import posixpath
import subprocess
import sys
import tempfile
from collections.abc import Callable

from torchrelay.client.backend import Write
from torchrelay.client.outputs import declared_output
from torchrelay.client.transfer import sending
from torchrelay.dialects.registry import outline
from torchrelay.model.job import is_within
from torchrelay.store import JobFolder


def send_files(
    folder: JobFolder, pod: str, path: str, notify: Callable[[str], None], write: Write, script: str
) -> None:
    """The path that the output would have on a cluster means the one that it has here."""
    submission, shell = folder.submission(), folder.state().shells.get(pod)
    declared = declared_output(outline(submission.manifest))
    if declared.startswith("/") and submission.output and is_within(path, declared):
        path = submission.output + path.removeprefix(posixpath.normpath(declared))
    path = posixpath.join(shell.folder if shell else submission.caller.folder, path)
    command = sending.python_command(sys.executable, path, script)
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as sender:
            assert sender.stdout
            while data := sender.stdout.read(1 << 16):
                write(data)
        errors.seek(0)
        sending.judge(sending.Ending(sender.returncode, errors.read().decode(errors="replace")), path, notify)
