"""Writing a page to the file that the user names."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from torchrelay.model.errors import TorchrelayError


def save(page: bytes, name: str) -> None:
    """Whole or not at all: a file of that name stays as it was until the new one is complete."""
    try:
        path = Path(name)
        if path.exists() and not path.is_file():
            path.write_bytes(page)  # A pipe or a device is not to be replaced, and a folder refuses.
        elif name.endswith(("/", os.sep)):
            raise TorchrelayError(f"{name} names a folder; give --html a file, such as {name}history.html")
        else:
            _replace(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise TorchrelayError(f"cannot write {name} ({error.strerror}); give --html another file") from None


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".torchrelay-history-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
