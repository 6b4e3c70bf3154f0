"""Fetch a file or folder from a URL, with this machine's credentials."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchrelay.client.transfer.unpacking import safe_parts
from torchrelay.model.errors import NotFound, TorchrelayError


def download(url: str, draft: Path) -> None:
    with translated_driver_errors(url, "copy"):
        from fsspec.core import url_to_fs

        storage, root = url_to_fs(url, use_listings_cache=False)
        root = root.rstrip("/")
        names = [root] if storage.isfile(root) else storage.find(root)
        if not names:
            raise NotFound(f"there is no {url}")
        for name in names:
            if not name.endswith("/"):  # Some tools mark a folder with an empty object.
                path = draft.joinpath(*safe_parts(name.removeprefix(root).lstrip("/")))
                path.parent.mkdir(parents=True, exist_ok=True)
                with storage.open(name, "rb") as source, path.open("wb") as file:
                    shutil.copyfileobj(source, file, 1 << 24)
        if not draft.exists():
            draft.mkdir()


@contextmanager
def translated_driver_errors(url: str, verb: str) -> Iterator[None]:
    """Turn whatever fsspec raises into one line."""
    try:
        yield
    except TorchrelayError:
        raise
    except ImportError as error:
        raise TorchrelayError(
            f"cannot read {url} ({error}); install fsspec and its driver, as with 'pip install s3fs'"
        ) from error
    except Exception as error:  # Each driver has errors of its own.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise TorchrelayError(
            f"cannot {verb} {url} ({cause}); check this machine's credentials, and try again"
        ) from error
