"""Recognise the script in which Kubeflow's SDK sends a function, so that it needs no shell and starts warm.

The script may install packages. It then writes a here-document to a file, and runs that file.
"""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from torchrelay.agent import processes
from torchrelay.agent.command.parser import RankCommand

_SCRIPT = re.compile(
    r"""(?P<installation>\s*if ! \[ -x "\$\(command -v pip\)" \]; then\n.*?\nfi\n)?\s*"""
    r"""read -r -d '' SCRIPT << 'EOM'\n(?P<source>.*)\nEOM\n"""
    r'''printf "%s" "\$SCRIPT" > "(?P<file>[^"/\n]+)"\n(?P<program>torchrun|python) "(?P=file)"''',
    re.DOTALL,
)


class SdkFunction(NamedTuple):
    installation: str
    """The shell commands that install its packages, if any."""
    source: str
    file: str
    program: str

    def write(self, directory: Path) -> list[str]:
        """Write the function's file, and return the command that runs it.

        It does not go in the working directory, where it would replace the user's file of that name.
        """
        directory.mkdir(exist_ok=True)
        (directory / self.file).write_bytes(os.fsencode(self.source.strip() + "\n"))
        return [self.program, str(directory / self.file)]


def find_function(words: list[str]) -> SdkFunction | None:
    found = _SCRIPT.fullmatch(words[2]) if words[:2] == ["bash", "-c"] and len(words) > 2 else None
    return SdkFunction(**found.groupdict("")) if found else None


class ShellInstallation:
    """The `SetupStep` that installs a function's packages once for each pod, with the SDK's own commands."""

    def __init__(self, script: str) -> None:
        self._script = script

    def start(self, command: RankCommand, environment: dict[str, str], log: int) -> int:
        words = ["bash", "-c", self._script]
        return processes.spawn(words, env=dict(os.environ), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def problem(self, code: int) -> str:
        return "pip could not install the function's packages_to_install; see the pod's log" if code else ""

    def visible_in(self, environment: dict[str, str]) -> dict[str, str]:
        return environment
