"""Count a pod's accelerators where its spec does not say how many it has.

A child process asks torch, since the agent has none, and a template that has initialised CUDA cannot fork.
"""

from __future__ import annotations

import subprocess
from contextlib import suppress
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.command import Command

_PROGRAM = """
import sys, torch
count = torch.cuda.device_count() or getattr(torch, "accelerator", torch.cuda).device_count()
with open(sys.argv[1], "w") as file:
    file.write(str(count))
"""


class DeviceCounter:
    def __init__(self, scratch: Path) -> None:
        self._file = scratch / "devices"

    def start(self, command: Command, environment: dict[str, str], log: int) -> int:
        """Start the child and return its id. Its output goes to the file `log`."""
        self._file.write_bytes(b"")
        return processes.spawn(
            [command.python(environment), "-c", _PROGRAM, str(self._file)],
            env=environment,
            cwd=command.folder or None,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def result(self) -> int | None:
        """Return the count once the child has ended, or None if it failed."""
        with suppress(OSError, ValueError):
            return int(self._file.read_text())
        return None
