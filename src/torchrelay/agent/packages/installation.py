"""Run the installer as a child process, so that the agent keeps reporting and applying orders meanwhile."""

from __future__ import annotations

import os
import pkgutil
import shutil
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.command.parser import RankCommand
from torchrelay.agent.secrets import SecretMasker

_DRAIN_SECONDS = 1
_PIP_CRASHED = "ERROR: Exception:"


class PackageInstallation:
    def __init__(self, requirements: str, scratch: Path, secrets: SecretMasker) -> None:
        self._requirements = requirements
        self._directory = scratch / "packages"
        self._secrets = secrets
        self._errors: list[str] = []
        self._last_line: deque[str] = deque(maxlen=1)
        self._reader: threading.Thread | None = None

    def visible_in(self, environment: dict[str, str]) -> dict[str, str]:
        """Return the environment with the packages added. The agent's `sitecustomize` stays first."""
        own_site, *users = environment["PYTHONPATH"].split(os.pathsep)
        return {
            **environment,
            "PYTHONPATH": os.pathsep.join([own_site, str(self._directory / "site"), *users]),
            "PATH": os.pathsep.join([str(self._directory / "bin"), environment.get("PATH", os.defpath)]),
        }

    def start(self, command: RankCommand, _: object, log: int) -> int:
        """Start the installer and return its pid. Its output goes to the descriptor `log`."""
        environment = {**os.environ, **command.assigned, "PYTHONUNBUFFERED": "1"}
        shutil.rmtree(self._directory, ignore_errors=True)
        for source, name in (("installer.py", "installer.py"), ("sitecustomize.py", "site/sitecustomize.py")):
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self._directory / name).write_bytes(pkgutil.get_data(__package__, source) or b"")
        reader, writer = os.pipe()
        try:
            pid = processes.spawn(
                [command.python(environment), str(self._directory / "installer.py"), self._requirements],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
            )
        finally:
            os.close(writer)
        self._reader = threading.Thread(target=self._relay, args=(reader, log), name="pip", daemon=True)
        self._reader.start()
        return pid

    def problem(self, code: int) -> str:
        """Return the error message for the installer's exit code, or an empty string if it succeeded."""
        assert self._reader
        self._reader.join(_DRAIN_SECONDS)
        if not code:
            self._make_importable()
            return ""
        killed = f"it was killed by {processes.signal_name(-code)}" if code < 0 else ""
        reason = killed or "; ".join(self._errors[:2] or self._last_line) or f"exit code {code}"
        return f"pip could not install {Path(self._requirements).name}: {reason[:600]}"

    def _make_importable(self) -> None:
        """Let the agent itself import the packages, ahead of the image's, as it may need a URL's driver."""
        at = next((at for at, entry in enumerate(sys.path) if entry.endswith("-packages")), len(sys.path))
        sys.path[at:at] = map(str, self._directory.glob("environment/lib/python*/site-packages"))

    def _relay(self, reader: int, log: int) -> None:
        has_crashed, previous = False, ""
        with open(reader, errors="replace") as lines:
            for line in map(self._secrets.masked, lines):
                if line.strip() == _PIP_CRASHED:
                    has_crashed = True
                elif has_crashed:
                    if previous.startswith(" ") and line[:1].strip():  # The line after a traceback's frames.
                        self._errors = [f"pip itself crashed with {line.strip()}"]
                    previous = line
                elif line.lower().startswith("error: "):
                    self._errors.append(line[len("error: ") :].strip())
                if line.strip():
                    self._last_line.append(line.strip())
                with suppress(OSError):
                    os.write(log, line.encode(errors="replace"))
