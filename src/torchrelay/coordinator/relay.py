"""On a standby, forward each agent's connection to the leader, unread.

TLS thus runs from the agent to the leader, and an agent of any version needs only one address.
"""

import asyncio
import hashlib
import logging
import socket
import ssl
from contextlib import closing, suppress

from torchrelay.coordinator.connection import accept_all
from torchrelay.coordinator.server import STANDBY, TICK_SECONDS
from torchrelay.protocol.messages import VERSION, Hello, encode

log = logging.getLogger(__name__)

Address = tuple[str, int]

_CONNECT_SECONDS = 2
_CHUNK_BYTES = 1 << 14


class Relay:
    """Proxies agents to the leader.

    `token` authenticates it to a leader whose certificate has `fingerprint`.
    """

    def __init__(self, listener: socket.socket, fingerprint: str, token: str) -> None:
        self._listener = listener
        self._fingerprint = fingerprint
        self._hello = encode(Hello(VERSION, STANDBY, "", token))
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE  # The pin stands in for both.
        self._leader: Address | None = None
        self._forwardings: set[asyncio.Task[None]] = set()
        self._heartbeats: asyncio.Task[None] | None = None

    def follow(self, leader: Address | None) -> None:
        """Switch to a new leader, and disconnect the agents of the old one. With None, refuse all agents."""
        if leader != self._leader:
            for task in filter(None, [*self._forwardings, self._heartbeats]):
                task.cancel()
            self._leader = leader
            self._heartbeats = asyncio.create_task(self._send_heartbeats(leader)) if leader else None

    async def run(self) -> None:
        """Forward connections until cancelled. It can run again."""
        try:
            await accept_all(self._listener, self._on_agent)
        finally:
            self.follow(None)

    def _on_agent(self, agent: socket.socket, _: str) -> None:
        if self._leader is None:
            agent.close()
            return
        forwarding = asyncio.create_task(_forward(agent, self._leader))
        self._forwardings.add(forwarding)
        forwarding.add_done_callback(self._forwardings.discard)
        forwarding.add_done_callback(lambda _: agent.close())

    async def _send_heartbeats(self, leader: Address) -> None:
        """Send heartbeats to the leader, so that it does not blame the agents if this process freezes."""
        while (
            self._heartbeats is asyncio.current_task()
        ):  # Before Python 3.12, wait_for can swallow a cancel.
            with suppress(OSError, asyncio.TimeoutError):
                opening = asyncio.open_connection(*leader, ssl=self._tls)
                _, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
                try:
                    if _fingerprint_of(writer) not in (self._fingerprint, None):
                        log.warning(
                            "the leader has another TLS key; give every replica the same --key-secret"
                        )
                        return
                    line = self._hello
                    while self._heartbeats is asyncio.current_task() and not writer.is_closing():
                        writer.write(line)
                        await writer.drain()
                        await asyncio.sleep(TICK_SECONDS)
                        line = b"\n"
                finally:
                    writer.transport.abort()
            await asyncio.sleep(TICK_SECONDS)


def _fingerprint_of(writer: asyncio.StreamWriter) -> str | None:
    """Return the fingerprint of the peer's certificate, or None if the connection has closed."""
    if writer.is_closing():
        return None
    return hashlib.sha256(writer.get_extra_info("ssl_object").getpeercert(True)).hexdigest()


async def _forward(agent: socket.socket, address: Address) -> None:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with suppress(OSError, asyncio.TimeoutError), closing(socket.socket(family)) as leader:
        for end in (agent, leader):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop = asyncio.get_running_loop()
        await asyncio.wait_for(loop.sock_connect(leader, address), _CONNECT_SECONDS)
        pumps = [asyncio.create_task(_pump(agent, leader)), asyncio.create_task(_pump(leader, agent))]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)  # The loop must have let go of the sockets before they close.


async def _pump(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await loop.sock_recv(source, _CHUNK_BYTES):
            await loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # Neither call yields while data flows.
