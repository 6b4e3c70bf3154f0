"""`attach` on this machine: a command in the pod's folder, with the pod's variables."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from torchrelay.client.machine.caller import search_path
from torchrelay.model.errors import TorchrelayError
from torchrelay.store import Caller, Shell


def attach(shell: Shell, caller: Caller, command: Sequence[str]) -> int:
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
