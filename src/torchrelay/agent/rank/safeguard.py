"""In a drill's rank: keep the script from replacing or removing a checkpoint that was there before."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrelay.protocol.variables import OUTPUT_VARIABLE

_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".distcp")
_PATHS_OF_EVENT = {"open": 1, "os.remove": 1, "os.rename": 2, "shutil.rmtree": 1}
"""How many of an audit event's first arguments are paths that it changes."""


class OlderCheckpoint(RuntimeError):
    """Not an OSError, which code that clears up would swallow before it goes on to the next file."""


class Safeguard:
    """`since` is the Unix time at which the drill began."""

    def __init__(self, since: float) -> None:
        self._since = since
        sys.addaudithook(self._audit)

    def check(self, file: Path) -> None:
        """The job's output is new, so nothing there is refused, whatever its storage's clock says."""
        with suppress(OSError, ValueError):
            output = os.environ.get(OUTPUT_VARIABLE)
            is_own = output and Path(output).absolute() in file.absolute().parents
            # Not the time of its content, which a copy keeps.
            if not is_own and file.is_file() and file.stat().st_ctime < self._since:
                raise OlderCheckpoint(
                    f"{file} is older than this drill, and was left as it is; "
                    f"save under ${OUTPUT_VARIABLE}, or give --overwrite"
                )

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_OF_EVENT or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        for path in arguments[: _PATHS_OF_EVENT[event]]:
            if isinstance(path, (str, os.PathLike)):
                inside = (Path(folder, name) for folder, _, names in os.walk(Path(path)) for name in names)
                for file in (Path(path), *inside):
                    if file.name.endswith(_SUFFIXES):
                        self.check(file)
