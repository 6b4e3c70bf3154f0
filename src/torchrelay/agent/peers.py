"""Probe other nodes of the attempt, so that a lost one is known before its heartbeat times out.

A probe is a TCP connection to a closed port of a peer's pod. Its kernel refuses that at once, however busy
the node is, while one that has lost power says nothing.
"""

from __future__ import annotations

import socket
import threading
import time
from typing import Callable, Mapping

_DISCARD_PORT = 9
_PROBE_SECONDS = 0.5
_FAILURES = 2


class PeerMonitor:
    """`answered_at` tells when the coordinator last answered, and `on_change` is called from a thread."""

    def __init__(self, answered_at: Callable[[], float], on_change: Callable[[], None]) -> None:
        self._answered_at, self._on_change = answered_at, on_change
        self._unreachable: dict[str, bool] = {}

    @property
    def unreachable(self) -> list[str]:
        """Return the nodes that did answer, and no longer do."""
        return [node for node, is_unreachable in self._unreachable.items() if is_unreachable]

    def watch(self, addresses: Mapping[str, str]) -> None:
        """Probe these pods, given by node, in place of the earlier ones."""
        self._unreachable = dict.fromkeys(addresses, False)
        for node, address in addresses.items():
            threading.Thread(target=self._run, args=(node, address, self._unreachable), daemon=True).start()

    def _run(self, node: str, address: str, results: dict[str, bool]) -> None:
        # A failure counts once for each answer of the coordinator, so an agent that is cut off blames no one.
        failures: set[float] | None = None
        while results is self._unreachable:
            began, answered_at = time.monotonic(), self._answered_at()
            if is_reachable(address):
                failures = set()
            elif failures is not None and len(failures) < _FAILURES:
                failures.add(answered_at)
            if (is_unreachable := len(failures or ()) == _FAILURES) != results[node]:
                results[node] = is_unreachable
                self._on_change()
            time.sleep(max(0, began + _PROBE_SECONDS - time.monotonic()))


def is_reachable(address: str) -> bool:
    try:
        socket.create_connection((address, _DISCARD_PORT), _PROBE_SECONDS).close()
    except ConnectionRefusedError:
        pass
    except OSError:
        return False
    return True
