"""The agent's log lines about its connection to the coordinator, which no report can tell of.

Each ends in a reason code in brackets. `why` reads only that, so the words before it are free to change.
"""

from __future__ import annotations

import re
from typing import NamedTuple

CONNECTED = "connected to the coordinator [CoordinatorConnected]"

_CODE = re.compile(r"\[(?:CoordinatorConnected|CoordinatorUnreachable (\S+): (.*))]")
_OLDER_AGENTS_LINE = re.compile(
    r"torchrelay: (?:connected to the coordinator|cannot connect to the coordinator at (\S+), [^:]*: (.*))"
)


class Connection(NamedTuple):
    is_up: bool
    address: str = ""
    error: str = ""


def unreachable(address: str, error: str) -> str:
    return (
        f"cannot connect to the coordinator, and will keep trying [CoordinatorUnreachable {address}: {error}]"
    )


def last_state(log: str) -> Connection | None:
    """Return the state that a pod's log last tells of, if it tells of any."""
    if not (found := _CODE.findall(log) or _OLDER_AGENTS_LINE.findall(log)):
        return None
    address, error = found[-1]
    return Connection(not address, address, error)
