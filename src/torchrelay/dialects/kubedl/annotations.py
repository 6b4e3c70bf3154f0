"""Read and write KubeDL's annotations that hold JSON."""

from collections.abc import Mapping
from datetime import datetime
from typing import TypeVar

import msgspec

from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Record

Shape = TypeVar("Shape")


class Version(Record, frozen=True):
    """The content of both checkpoint annotations. An AIMaster needs to give only the version."""

    version: int
    status: str = ""
    context: str = ""


def read_json(annotations: Mapping[str, str], key: str, shape: type[Shape]) -> Shape | None:
    """Return an annotation parsed as `shape`, or None if it is absent or blank.

    Errors never quote the text, which may hold a password.
    """
    if not annotations.get(key, "").strip():
        return None
    try:
        return msgspec.convert(_without_nulls(msgspec.json.decode(annotations[key])), shape)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = str(error).replace("`", "")[:200]
        raise InvalidJob(
            f"metadata.annotations.{key}", f"cannot be read ({problem}); correct its JSON"
        ) from None


def _without_nulls(value: object) -> object:
    """Drop null fields, as Go's decoder does."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def write_version(version: int, status: str, context: str, moment: datetime) -> str:
    """Return the JSON for a checkpoint annotation."""
    fields = {
        "version": version,
        "status": status,
        "context": context,
        "timestamp": moment.replace(microsecond=0),
    }
    return msgspec.json.encode(fields).decode()
