"""Run a command in a local pod."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from torchrelay.client.local.caller import search_path
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol.launch import BUNDLE_FILE
from torchrelay.store import Caller, JobFolder, Shell


def attach(shell: Shell, caller: Caller, command: Sequence[str]) -> int:
    """In the pod's folder, with the pod's variables."""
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


def ask_agent(folder: JobFolder, pod: str, verb: str, *arguments: str) -> bytes:
    command = [sys.executable, str(folder.agent / BUNDLE_FILE), verb, str(folder.scratch(pod)), *arguments]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise TorchrelayError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout
