"""Reserve a free port for the next attempt's TCPStore."""

from __future__ import annotations

import socket
from collections import deque
from contextlib import ExitStack

_HELD = 8
_REMEMBERED = 512


class PortReserver:
    """Holds each port with a socket that is bound but never listens.

    The kernel then gives the port to no one who asks for a free one, yet torch's store, which also sets
    SO_REUSEADDR, can listen there. The last few stay held, since an attempt may be using one.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        self._holders: deque[socket.socket] = deque()
        self._used: deque[int] = deque(maxlen=_REMEMBERED)
        self.renew()

    @property
    def next(self) -> int:
        return self._used[-1]

    def renew(self) -> None:
        """Reserve a port that no recent attempt used, so that none of their leftover processes connects."""
        with ExitStack() as rejected:
            while (holder := self._bind()).getsockname()[1] in self._used:
                rejected.enter_context(holder)
        self._used.append(holder.getsockname()[1])
        self._holders.append(holder)
        if len(self._holders) > _HELD:
            self._holders.popleft().close()

    def _bind(self) -> socket.socket:
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._host, 0))
        return holder
