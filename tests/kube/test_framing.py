"""What both clients make of a broken response, and of bytes that follow a response."""

import asyncio
import json
from contextlib import closing

import pytest

from tests.kube.servers import Server
from torchrelay.kube import Api, Unreachable, static_config
from torchrelay.kube.async_client import AsyncApi

CREATED = b"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\n[]"
EMPTY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


def raw(data):
    return lambda handler: handler.wfile.write(data)


def connections(server):
    return len({request.client_port for request in server.requests})


def post_twice(config):
    async def scenario():
        async with AsyncApi(config) as api:
            return [await api.request("POST", "/pods", body={}) for _ in range(2)]

    return asyncio.run(scenario())


def post_twice_blocking(config):
    with closing(Api(config)) as api:
        return [json.dumps(api.request("POST", "/pods", body={})).encode() for _ in range(2)]


@pytest.mark.parametrize("post_twice", [post_twice, post_twice_blocking])
def test_an_unrequested_response_is_not_taken_for_the_next_one(post_twice):
    with Server() as server:
        server.will(raw(CREATED + b"HTTP/1.1 408 Timeout\r\nContent-Length: 4\r\n\r\nidle"))
        assert post_twice(static_config(server.url)) == [b"[]", b"{}"]


@pytest.mark.parametrize("post_twice", [post_twice, post_twice_blocking])
def test_a_connection_with_unread_bytes_is_not_used_again(server, configure, post_twice):
    # More than `http.client` buffers and discards, yet one TLS record, so the socket is not readable.
    unrequested = b"HTTP/1.1 408 Timeout\r\nContent-Length: 12000\r\n\r\n" + b"x" * 12000
    server.will(raw(CREATED + unrequested))
    assert post_twice(configure()) == [b"[]", b"{}"]
    assert connections(server) == 2


def test_garbage_after_a_response_never_causes_a_second_post():
    with Server() as server:
        server.will(raw(CREATED + b"garbage"))
        assert post_twice_blocking(static_config(server.url)) == [b"[]", b"{}"]
        server.will(raw(CREATED + b"garbage"))
        with pytest.raises(Unreachable, match="POST may have been applied"):
            post_twice(static_config(server.url))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "response",
    [
        pytest.param(b"garbage\r\n\r\n", id="no status line"),
        pytest.param(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\ngarbage\r\n", id="a bad chunk"),
        pytest.param(CREATED[:-1], id="cut short"),
    ],
)
def test_the_connection_of_a_broken_response_is_not_used_again(response):
    async def scenario(config):
        async with AsyncApi(config) as api:
            with pytest.raises(Unreachable):
                await api.request("POST", "/pods", timeout=0.5)
            return await api.request("POST", "/pods")

    with Server() as server, closing(Api(static_config(server.url))) as api:
        server.will(raw(response))
        with pytest.raises(Unreachable):
            api.request("POST", "/pods", timeout=0.5)
        assert api.request("POST", "/pods") == {}
        server.will(raw(response))
        assert asyncio.run(scenario(api.config)) == b"{}"
    assert connections(server) == 4


def test_a_proxy_that_spoils_its_tunnel_is_an_ordinary_failure():
    with Server() as proxy:
        proxy.will(raw(EMPTY + b"garbage"))
        with pytest.raises(Unreachable, match="through the proxy"):
            post_twice(static_config("https://127.0.0.1:1", proxy=proxy.url))
