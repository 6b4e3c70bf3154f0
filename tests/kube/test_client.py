"""Connections, lists and streams."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kube.servers import PATIENCE, chunks, hang_up, in_turn, page, pod, refuse, reply, stay_silent
from torchrelay.kube import ApiError, Unreachable
from torchrelay.kube.async_client import AsyncApi


def test_one_connection_serves_many_requests(server, api):
    server.will(reply({}), refuse(404), chunks(b"[", b"]"), reply(b""))
    api.request("GET", "/")
    with pytest.raises(ApiError):
        api.request("GET", "/")
    assert api.request("POST", "/", body={}) == []
    assert api.request("DELETE", "/") is None
    assert len({request.client_port for request in server.requests}) == 1


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_a_connection_closed_while_idle_is_not_an_error(server, api, headers):
    server.will(in_turn(reply({}, headers=headers), hang_up))
    api.request("GET", "/")
    assert server.closed_connections.acquire(timeout=PATIENCE)
    assert api.request("POST", "/", body={}) == {}


def test_a_read_lost_on_a_kept_connection_is_repeated(server, api):
    server.will(reply({}), hang_up, reply([1]))
    api.request("GET", "/")
    assert api.request("GET", "/") == [1]


def test_a_post_that_arrived_is_not_repeated(server, api):
    server.will(reply({}), hang_up)
    api.request("GET", "/")
    with pytest.raises(Unreachable, match="POST may have been applied"):
        api.request("POST", "/", body={})
    assert len(server.requests) == 2


def test_nor_does_the_async_client_repeat_it(server, configure):
    async def scenario():
        async with AsyncApi(configure()) as api:
            await api.request("GET", "/")
            await api.request("POST", "/", body={})

    server.will(reply({}), hang_up)
    with pytest.raises(Unreachable, match="POST may have been applied"):
        asyncio.run(scenario())
    assert len(server.requests) == 2


def test_threads_get_their_own_answers(server, api):
    server.default = lambda handler: reply(json.dumps(handler.path).encode())(handler)
    paths = [f"/{number}" for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda path: api.request("GET", path), paths)) == paths


def test_items_reads_every_page_of_one_snapshot(server, api):
    expired = [page(1, pod("stale", 1), next_page="old"), refuse(410)]
    server.will(*expired, page(2, pod("a", 1), next_page="next"), page(2, pod("b", 2)))
    assert api.items("/pods", params={"labelSelector": "x"}) == [pod("a", 1), pod("b", 2)]
    assert server.requests[-1].query == {"labelSelector": "x", "limit": "500", "continue": "next"}


def test_items_may_be_null(server, api):
    server.will(reply({"items": None}))
    assert api.items("/pods") == []


def test_a_stream_gives_chunks_as_they_come(server, api):
    first_was_read = threading.Event()
    server.will(chunks(b"one", first_was_read, b"two"))
    stream = api.stream("/log")
    assert next(stream) == b"one"
    first_was_read.set()
    assert list(stream) == [b"two"]


def test_closing_a_stream_hangs_up(server, api):
    server.will(chunks(b"one", then=stay_silent))
    stream = api.stream("/log")
    next(stream)
    stream.close()
    assert server.closed_connections.acquire(timeout=PATIENCE / 2)


@pytest.mark.parametrize(
    ("end", "timeout", "problem"), [(hang_up, None, "broke"), (stay_silent, 0.3, "timed out")]
)
def test_a_stream_cut_short_is_an_error(server, api, end, timeout, problem):
    server.will(chunks(b"one", then=end))
    stream = api.stream("/log", timeout=timeout)
    assert next(stream) == b"one"
    with pytest.raises(Unreachable, match=problem):
        next(stream)
