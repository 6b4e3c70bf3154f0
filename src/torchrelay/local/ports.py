"""Loopback ports that stay a job's own for as long as it runs."""

import socket


def reserve_port(host: str = "127.0.0.1") -> socket.socket:
    """A socket that is bound but never listens.

    While it is open, the kernel gives its port to no one who asks for a free one, yet torch's store,
    which also sets SO_REUSEADDR, can listen there, again after each restart.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder
