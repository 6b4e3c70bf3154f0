"""The messages between an agent and whoever directs it: one JSON object a line.

Standard library only, and Python 3.8: an agent must be able to run on any image's Python.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Union

VERSION = 1


@dataclass(frozen=True)
class Group:
    """A pod's place among the job's pods."""

    run_id: str
    pod_rank: int
    pods: int
    ranks_per_pod: int
    master_host: str
    master_port: int


@dataclass(frozen=True)
class Start:
    """With no group, the command runs once and `env` is all that it gets."""

    command: list[str]
    env: dict[str, str]
    folder: str
    group: Group | None = None


@dataclass(frozen=True)
class Stop:
    """SIGTERM now, SIGKILL after the grace. A later Stop can only bring that forward."""

    grace_seconds: float


@dataclass(frozen=True)
class Ended:
    """Sent once no process of the command is left."""

    exit_code: int
    detail: str = ""


Message = Union[Start, Stop, Ended]
_TYPES = {kind.__name__: kind for kind in (Start, Stop, Ended)}


def encode(message: Message) -> bytes:
    return (
        json.dumps({"version": VERSION, "type": type(message).__name__, **asdict(message)}).encode() + b"\n"
    )


def decode(line: bytes) -> Message:
    fields = json.loads(line)
    version = fields.pop("version")
    if version != VERSION:
        raise ValueError(f"got a message of version {version}, but this side speaks version {VERSION}")
    if fields.get("group"):
        fields["group"] = Group(**fields["group"])
    message: Message = _TYPES[fields.pop("type")](**fields)
    return message
