"""Stage a copy beside its destination, and move it there only once it is complete."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchrelay.client.transfer import STAGING_PREFIX
from torchrelay.model.errors import TorchrelayError


class Destination:
    """The target of a copy.

    As for `cp -r`, an existing directory or a name ending in a slash is copied into.
    """

    def __init__(self, target: str) -> None:
        self._target = Path(target)
        self._is_directory = self._target.is_dir() or target.endswith(("/", os.sep))
        home = self._target if self._target.is_dir() else self._target.parent
        self._scratch = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=home))
        self.staged = self._scratch / "copy"

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def reset(self) -> None:
        shutil.rmtree(self._scratch)
        self._scratch.mkdir(mode=0o700)

    def commit(self, name: str) -> Path:
        """Move the copy to its destination and return that.

        Files of the same names are replaced; others stay.
        """
        final = self._target / name if self._is_directory else self._target
        moves = list(_moves(self.staged, final))
        final.parent.mkdir(exist_ok=True)
        for staged, path in moves:
            staged.replace(path)
        return final


def _moves(staged: Path, final: Path) -> Iterator[tuple[Path, Path]]:
    if _is_real_directory(staged) and _is_real_directory(final):
        for child in staged.iterdir():
            yield from _moves(child, final / child.name)
    elif os.path.lexists(final) and (
        _is_real_directory(staged) or not (final.is_symlink() or final.is_file())
    ):
        raise TorchrelayError(
            f"{final} is in the way, and nothing was copied; move it, or choose another DEST"
        )
    else:
        yield staged, final


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
