"""Where a copy goes. It is made beside its place, and moves there only once it is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchrelay.client.transfer import DRAFT_PREFIX
from torchrelay.model.errors import TorchrelayError


class Destination:
    """As for `cp -r`: a folder that exists, or a name that ends in a slash, is copied into."""

    def __init__(self, target: str) -> None:
        self._target = Path(target)
        self._is_folder = self._target.is_dir() or target.endswith(("/", os.sep))
        home = self._target if self._target.is_dir() else self._target.parent
        self._scratch = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=home))
        self.draft = self._scratch / "copy"

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def start_again(self) -> None:
        shutil.rmtree(self._scratch)
        self._scratch.mkdir(mode=0o700)

    def settle(self, name: str) -> Path:
        """Files of the same names are replaced, and others stay."""
        place = self._target / name if self._is_folder else self._target
        moves = list(_moves(self.draft, place))
        place.parent.mkdir(exist_ok=True)
        for draft, path in moves:
            draft.replace(path)
        return place


def _moves(draft: Path, place: Path) -> Iterator[tuple[Path, Path]]:
    if _is_real_folder(draft) and _is_real_folder(place):
        for child in draft.iterdir():
            yield from _moves(child, place / child.name)
    elif os.path.lexists(place) and (_is_real_folder(draft) or not (place.is_symlink() or place.is_file())):
        raise TorchrelayError(
            f"{place} is in the way, and nothing was copied; move it, or choose another DEST"
        )
    else:
        yield draft, place


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
