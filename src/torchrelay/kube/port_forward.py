"""Carry one TCP connection to a port of a pod, over the WebSocket channel protocol."""

import asyncio
from contextlib import suppress

import aiohttp

from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import ApiError, KubeError

_DATA, _ERROR = 0, 1
_PROTOCOLS = ("v4.channel.k8s.io",)
_PORT_BYTES = 2
"""Each channel starts with the number of its port."""


async def forward(
    api: AsyncApi, path: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Forward a connection through `path`, the pod's `portforward` subresource, until either end closes."""
    try:
        async with api.websocket(path, params=[("ports", str(port))], protocols=_PROTOCOLS) as socket:
            sending = asyncio.create_task(_send(reader, socket))
            try:
                with suppress(ConnectionError):
                    await _receive(socket, writer)
            finally:
                sending.cancel()
    except ApiError as error:
        if error.status != 403:
            raise
        raise KubeError(f"{error.message}; ask for 'get' and 'create' on pods/portforward") from error


async def _send(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(ConnectionError):
        while data := await reader.read(1 << 15):
            await socket.send_bytes(bytes([_DATA]) + data)
    await socket.close()


async def _receive(socket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    started = set()
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            continue
        channel = message.data[0]
        data = message.data[1 if channel in started else 1 + _PORT_BYTES :]
        started.add(channel)
        if channel == _ERROR and data:
            raise KubeError(data.decode(errors="replace"))
        writer.write(data)
        await writer.drain()
