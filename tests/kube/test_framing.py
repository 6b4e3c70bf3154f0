"""What both clients make of bytes that follow a response."""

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


def test_garbage_after_a_response_never_causes_a_second_post():
    with Server() as server:
        server.will(raw(CREATED + b"garbage"))
        assert post_twice_blocking(static_config(server.url)) == [b"[]", b"{}"]
        server.will(raw(CREATED + b"garbage"))
        with pytest.raises(Unreachable, match="POST may have been applied"):
            post_twice(static_config(server.url))
    assert len(server.requests) == 3


def test_a_proxy_that_spoils_its_tunnel_is_an_ordinary_failure():
    with Server() as proxy:
        proxy.will(raw(EMPTY + b"garbage"))
        with pytest.raises(Unreachable, match="through the proxy"):
            post_twice(static_config("https://127.0.0.1:1", proxy=proxy.url))
