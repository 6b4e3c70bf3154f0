"""Keep torch's stores off the network when gloo is on loopback, as in a local job.

A TCPStore listens on every interface, whatever host it is given. `sitecustomize` loads this file by itself,
so it imports nothing of torchrelay's.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PARAMETERS = ("host_name", "port", "world_size", "is_master")
_HOSTS = ("127.0.0.1", "localhost")
_BACKLOG = 1024


class _WhenDefined:
    """An import finder that only waits for TCPStore to exist. torch imports more after defining it."""

    is_done = False

    def find_spec(self, *_: object, **__: object) -> None:
        if self.is_done:
            return
        if store := getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None):
            self.is_done = True
            # An older torch cannot be given a socket.
            if "master_listen_fd" in (store.__init__.__doc__ or ""):
                _confine(store)


def install() -> None:
    sys.meta_path.insert(0, _WhenDefined())


def _confine(store: Any) -> None:
    """Patch TCPStore itself, since process groups, torchrun's rendezvous and scripts each create one."""
    real_init = store.__init__

    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        given = {**dict(zip(_PARAMETERS, arguments)), **keywords}
        is_ours = given.get("is_master") and given.get("host_name") in _HOSTS
        if is_ours and given.get("master_listen_fd") is None and len(arguments) < 8:
            import socket

            try:
                listener = socket.create_server((_HOSTS[0], given["port"]), backlog=_BACKLOG)
            except (OSError, KeyError, TypeError, OverflowError):
                pass  # torch shares a store that this process has on that port, or reports the error.
            else:
                port = listener.getsockname()[1]  # The kernel's choice, if 0 was asked for.
                if len(arguments) > 1:
                    arguments = (arguments[0], port, *arguments[2:])
                else:
                    keywords["port"] = port
                keywords["master_listen_fd"] = listener.detach()
        try:
            real_init(self, *arguments, **keywords)
        except Exception as error:
            error.__traceback__ = None  # Leaves this frame out.
            raise

    init.__doc__ = real_init.__doc__
    store.__init__ = init
