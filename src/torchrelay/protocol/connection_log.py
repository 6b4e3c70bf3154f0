"""The agent's log lines about its connection to the coordinator, which a report cannot carry.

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


class ConnectionState(NamedTuple):
    is_up: bool
    address: str = ""
    error: str = ""


def unreachable(address: str, error: str) -> str:
    return (
        f"cannot connect to the coordinator, and will keep trying [CoordinatorUnreachable {address}: {error}]"
    )


def last_state(log: str) -> ConnectionState | None:
    """Return the last connection state in a pod's log, if there is one."""
    if not (found := _CODE.findall(log) or _OLDER_AGENTS_LINE.findall(log)):
        return None
    address, error = found[-1]
    return ConnectionState(not address, address, error)
