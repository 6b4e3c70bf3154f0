"""A command in a container, against a WebSocket server on loopback."""

import asyncio
import json

from aiohttp import WSMsgType, web
from aiohttp.test_utils import TestServer

from torchrelay.kube import exec, static_config
from torchrelay.kube.async_client import AsyncApi


def test_an_idle_command_is_kept_alive_by_pings_that_need_no_answer(monkeypatch):
    monkeypatch.setattr(exec, "PING_SECONDS", 0.01)
    received = []

    async def end_after_three_frames(request):
        socket = web.WebSocketResponse(autoping=False, protocols=["v5.channel.k8s.io"])
        await socket.prepare(request)
        received.extend([(await socket.receive()).type for _ in range(3)])
        await socket.send_bytes(b"\3" + json.dumps({"status": "Success"}).encode())
        await socket.close()
        return socket

    async def run_command():
        application = web.Application()
        application.router.add_get("/exec", end_after_three_frames)
        async with (
            TestServer(application) as server,
            AsyncApi(static_config(str(server.make_url("/")))) as api,
            exec.execute(api, "/exec", "pytorch", ["sh"], tty=False) as execution,
        ):
            return await asyncio.wait_for(execution.result(print), 60)

    assert asyncio.run(run_command()) == 0
    assert received == [WSMsgType.PING] * 3
