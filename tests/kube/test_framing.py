"""What both clients make of bytes that follow an answer."""

import asyncio
import json
from contextlib import closing

import pytest

from tests.kube.servers import Server
from torchrelay.kube import Api, Unreachable, static_config
from torchrelay.kube.async_client import AsyncApi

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
@pytest.mark.parametrize("extra", [b"HTTP/1.1 408 Timeout\r\nContent-Length: 4\r\n\r\nidle", b"garbage"])
def test_an_answer_stands_whatever_follows_it_and_its_connection_is_not_used_again(extra, post_twice):
    with Server() as server:
        server.will(raw(b"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\n[]" + extra))
        assert post_twice(static_config(server.url)) == [b"[]", b"{}"]
    assert len({request.client_port for request in server.requests}) == 2


def test_a_proxy_that_spoils_its_tunnel_is_an_ordinary_failure():
    with Server() as proxy:
        proxy.will(raw(EMPTY + b"garbage"))
        with pytest.raises(Unreachable, match="through the proxy"):
            post_twice(static_config("https://127.0.0.1:1", proxy=proxy.url))
