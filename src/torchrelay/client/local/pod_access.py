"""Reach into a local pod: read its logs, run commands in it and read its files."""

import os
import posixpath
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone

from torchrelay.client.backend import LogOptions, Write
from torchrelay.client.info import declared_output
from torchrelay.client.local.caller import search_path
from torchrelay.client.logs.lines import format_stamp
from torchrelay.client.transfer import sending
from torchrelay.dialects.registry import outline
from torchrelay.local.store import logs
from torchrelay.local.store.jobs import Caller, ExecEnvironment, JobDirectory
from torchrelay.model.errors import JobNotFound, TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.model.pod import Pod
from torchrelay.protocol.launch import BUNDLE_FILE


def read_log(job_dir: JobDirectory, pod: Pod, container: str, options: LogOptions) -> Iterator[bytes]:
    def more_may_come() -> bool:
        try:
            pods = job_dir.state().pods if options.follow and job_dir.has_processes() else ()
        except JobNotFound:
            return False
        return any(each.name == pod.name and not (each.ended or each.exit_of(container)) for each in pods)

    since = options.since.timestamp() if options.since else 0
    starts_line = True
    log = job_dir.log(pod.name, container)
    with suppress(FileNotFoundError):  # It has just been replaced.
        for chunk in logs.read(log, tail=options.tail, since=since, more_may_come=more_may_come):
            yield _stamped(chunk, starts_line=starts_line) if options.timestamps else chunk.text
            starts_line = chunk.text.endswith(b"\n")


def _stamped(chunk: logs.LogChunk, *, starts_line: bool) -> bytes:
    stamp = format_stamp(datetime.fromtimestamp(chunk.time, timezone.utc))
    return stamp * starts_line + chunk.text[:-1].replace(b"\n", b"\n" + stamp) + chunk.text[-1:]


def attach(shell: ExecEnvironment, caller: Caller, command: Sequence[str]) -> int:
    """Run a command in the pod's directory with the pod's environment, and return its exit code."""
    try:
        process = subprocess.Popen(
            command, cwd=shell.folder, env=os.environ | {"PATH": search_path(caller)} | shell.env
        )
    except OSError as error:
        raise TorchrelayError(f"cannot start {command[0]!r} ({error.strerror}); check its name") from error
    while process.returncode is None:
        with suppress(KeyboardInterrupt):  # Ctrl-C reaches the command too, and is its own to answer.
            process.wait()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def ask_agent(job_dir: JobDirectory, pod: str, verb: str, *arguments: str) -> bytes:
    command = [sys.executable, str(job_dir.agent / BUNDLE_FILE), verb, str(job_dir.scratch(pod)), *arguments]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise TorchrelayError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout


def send_files(
    job_dir: JobDirectory, pod: str, path: str, notify: Callable[[str], None], write: Write, script: str
) -> None:
    """Write a path as a tar stream. The output's path on a cluster maps to its path on this machine."""
    submission, shell = job_dir.submission(), job_dir.state().shells.get(pod)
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
        sending.check_result(
            sending.CommandResult(sender.returncode, errors.read().decode(errors="replace")), path, notify
        )
