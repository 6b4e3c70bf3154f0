"""When the asyncio client lets a request leave."""

import asyncio
from types import SimpleNamespace

from tests.kube.servers import PATIENCE, chunks, refuse, reply, tunnel_to
from torchrelay.kube import async_client
from torchrelay.kube.async_client import AsyncApi


def test_a_burst_leaves_at_once_and_the_rest_at_the_rate_but_watches_never_wait(
    server, configure, monkeypatch
):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(async_client, "time", SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))

    async def scenario():
        async with AsyncApi(configure(), qps=4, burst=3) as api:
            for _ in range(5):
                await api.request("GET", "/pods")
            server.will(chunks(b"event"))
            assert b"".join([chunk async for chunk in api.stream("/pods", timeout=10)]) == b"event"
            assert waits == [0.25, 0.5]

    asyncio.run(scenario())
    assert len({request.client_port for request in server.requests}) == 1


def test_a_retry_is_held_back_too_once_the_write_is_no_longer_allowed(server, configure):
    looks = []

    def allowed():
        looks.append(len(server.requests))
        return len(looks) not in (2, 3)

    async def scenario():
        async with AsyncApi(configure(), may_write=allowed) as api:
            await api.request("POST", "/pods", body={})

    server.will(refuse(429, headers={"Retry-After": "0"}), reply({}))
    asyncio.run(scenario())
    assert (looks, len(server.requests)) == ([0, 1, 1, 1], 2)


def test_a_write_is_checked_after_connecting_and_sends_nothing_if_it_is_not_allowed(
    server, plain_server, configure
):
    def allowed():
        return not plain_server.requests  # It turns false while the tunnel is being opened.

    async def scenario():
        config, checked = configure(cluster={"proxy-url": plain_server.url}), asyncio.Event()
        async with AsyncApi(config, may_write=lambda: checked.set() or allowed()) as api:
            write = asyncio.create_task(api.request("DELETE", "/pods/a"))
            for _ in range(2):
                await checked.wait()
                checked.clear()
            write.cancel()
            await asyncio.wait([write])

    plain_server.will(tunnel_to(server))
    asyncio.run(asyncio.wait_for(scenario(), PATIENCE))
    assert server.closed_connections.acquire(timeout=PATIENCE)
    assert (len(plain_server.requests), server.requests) == (1, [])
