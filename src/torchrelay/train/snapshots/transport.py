"""Let the ranks of one attempt read each other's snapshot files, over TCP.

A rank only ever asks for bytes, so nothing can be pushed to it. Both ends of a connection first prove that
they have a key, which rank 0 draws for the attempt and gives out through the ranks' own process group.
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Callable, Sequence

from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.sigterm import leave_signals_to_main_thread
from torchrelay.train.snapshots.file import SnapshotFile

_REQUEST = struct.Struct("!qQQQ")
_HANDSHAKE_SECONDS = 30


class SnapshotTransport:
    """Serves this rank's files, and reads those of others. Creating it is a collective.

    One thread at a time may read. A peer that has gone, or lacks the bytes, is a ConnectionError.
    """

    def __init__(self, ranks: RankGroup, files: Sequence[SnapshotFile]) -> None:
        self._files = list(files)
        self._changed = threading.Condition()
        self._finished_round = -1
        self._is_closed = False
        self._sockets: set[socket.socket] = set()
        self._threads: list[threading.Thread] = []
        self._peers: dict[int, socket.socket] = {}

        def listen() -> tuple[str, int]:
            family = socket.AF_INET6 if ":" in ranks.address else socket.AF_INET
            self._listener = socket.create_server((ranks.address, 0), family=family, backlog=ranks.size)
            return ranks.address, self._listener.getsockname()[1]

        self._key, self._addresses = ranks.gather_and_broadcast(
            listen, lambda addresses: (secrets.token_bytes(), addresses)
        )
        self._track(self._listener)
        self.start_thread(self._accept)

    def connect(self, rank: int) -> socket.socket:
        if rank not in self._peers:
            peer = socket.create_connection(self._addresses[rank], _HANDSHAKE_SECONDS)
            try:
                self._track(peer)
                self._authenticate(peer, answer_challenge, deliver_challenge)
            except BaseException:
                self._drop(peer)
                raise
            self._peers[rank] = peer
        return self._peers[rank]

    def read_into(
        self, view: memoryview, offset: int, *, rank: int, slot: int, after_round: int = -1
    ) -> None:
        """Read from a peer's file, once the peer has finished its part in `after_round`."""
        peer = self.connect(rank)
        try:
            peer.sendall(_REQUEST.pack(after_round, slot, offset, len(view)))
            _receive_into(peer, view)
        except BaseException:
            self._drop(self._peers.pop(rank))
            raise

    def finish_round(self, number: int) -> None:
        """Answer the peers that wait for this rank's part in a round."""
        with self._changed:
            self._finished_round = number
            self._changed.notify_all()

    def start_thread(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        """Start a thread that a lost connection ends, and that `close` waits for."""

        def run() -> None:
            leave_signals_to_main_thread()
            with suppress(OSError):
                work(*arguments)

        thread = threading.Thread(target=run, name="torchrelay-snapshots", daemon=True)
        with self._changed:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        return thread

    def close(self) -> None:
        """End all connections and threads, after which the files may be closed."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        while thread := next(filter(threading.Thread.is_alive, self._threads), None):
            thread.join()
        for each in list(self._sockets):
            self._drop(each)

    def _accept(self) -> None:
        while True:
            self.start_thread(self._serve, self._listener.accept()[0])

    def _serve(self, peer: socket.socket) -> None:
        try:
            self._track(peer)
            self._authenticate(peer, deliver_challenge, answer_challenge)
            request = bytearray(_REQUEST.size)
            while True:
                _receive_into(peer, memoryview(request))
                self._answer(peer, *_REQUEST.unpack(request))
        finally:
            self._drop(peer)

    def _answer(self, peer: socket.socket, after_round: int, slot: int, offset: int, size: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._finished_round >= after_round)
        end = offset + size
        while offset < end:
            if not (count := os.sendfile(peer.fileno(), self._files[slot].fileno(), offset, end - offset)):
                raise ConnectionError("the file is shorter")
            offset += count

    def _authenticate(self, peer: socket.socket, *steps: Callable[[Any, bytes], None]) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
        try:
            with Connection(os.dup(peer.fileno())) as connection:
                for step in steps:
                    step(connection, self._key)
        except (AuthenticationError, AssertionError, EOFError) as error:
            raise ConnectionError("the peer is no rank of this attempt") from error
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))

    def _track(self, connection: socket.socket) -> None:
        with self._changed:
            if self._is_closed:
                raise ConnectionAbortedError("the Session has ended")
            self._sockets.add(connection)

    def _drop(self, connection: socket.socket) -> None:
        with self._changed:
            self._sockets.discard(connection)
            connection.close()


def _receive_into(peer: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := peer.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("Connection closed by peer")
        view = view[count:]
