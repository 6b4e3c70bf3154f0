"""Run a command in a container, over the WebSocket channel protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import msgspec

from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.errors import ApiError, KubeError, Unreachable

STDIN, STDOUT, STDERR, _RESULT, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_CAN_CLOSE_INPUT = "v5.channel.k8s.io"
_PROTOCOLS = (_CAN_CLOSE_INPUT, "v4.channel.k8s.io")
PING_SECONDS = 5.0


class ExecSession:
    """A command that runs in a container, with its standard streams."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def write(self, data: bytes) -> None:
        await self._send(STDIN, data)

    async def close_input(self) -> None:
        """Close the command's stdin.

        Before Kubernetes 1.30 this does nothing, and the command keeps waiting.
        """
        if self._socket.protocol == _CAN_CLOSE_INPUT:
            await self._send(_CLOSE, bytes([STDIN]))

    async def resize(self, columns: int, rows: int) -> None:
        await self._send(_RESIZE, msgspec.json.encode({"Width": columns, "Height": rows}))

    async def result(self, on_output: Callable[[int, bytes], None]) -> int:
        """Pass on STDOUT and STDERR until the command ends, and return its exit code."""
        async for message in self._socket:
            if message.type is aiohttp.WSMsgType.BINARY and len(message.data) > 1:
                channel, data = message.data[0], message.data[1:]
                if channel == _RESULT:
                    return _exit_code(data)
                on_output(channel, data)
        raise Unreachable("the connection to the container broke; check the pod, and try again")

    async def _send(self, channel: int, data: bytes) -> None:
        with suppress(ConnectionError):  # The command has ended, and `result` tells how.
            await self._socket.send_bytes(bytes([channel]) + data)


@asynccontextmanager
async def execute(
    api: AsyncApi, path: str, container: str, command: Sequence[str], *, tty: bool
) -> AsyncIterator[ExecSession]:
    """Start `command` through `path`, the pod's `exec` subresource. With `tty`, stderr joins stdout."""
    params = [("container", container), *(("command", word) for word in command)]
    params += [(stream, "true") for stream in ("stdin", "stdout", "tty" if tty else "stderr")]
    async with AsyncExitStack() as stack:
        try:
            socket = await stack.enter_async_context(api.websocket(path, params=params, protocols=_PROTOCOLS))
        except ApiError as error:
            if error.status != 403:
                raise
            # A WebSocket opens with a GET. kubectl can do with `create` alone, by falling back to SPDY.
            message = f"{error.message}, which takes the permissions 'get' and 'create' on pods/exec"
            raise ApiError(403, "Forbidden", message) from error
        stack.callback(asyncio.create_task(_keep_alive(socket)).cancel)
        yield ExecSession(socket)


async def _keep_alive(socket: aiohttp.ClientWebSocketResponse) -> None:
    """Ping, so that no load balancer drops an idle connection.

    aiohttp's own heartbeat hangs up on a late pong, and pongs are late while a command reads no input.
    """
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(PING_SECONDS)
            await socket.ping()


def _exit_code(report: bytes) -> int:
    status = msgspec.json.decode(report)
    if status.get("status") == "Success":
        return 0
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise KubeError(
        f"{status.get('message', 'the command did not start')}; check that the image has that program"
    )
