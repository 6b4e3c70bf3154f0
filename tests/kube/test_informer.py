import asyncio

import msgspec
import pytest

from tests.kube.servers import PATIENCE, chunks, event, hang_up, page, pod, refuse, reply, status, stay_silent
from torchrelay.kube import list_watch
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.informer import Informer

LAST = chunks(event("ADDED", pod("last", 99, phase="last")), then=stay_silent)


class Pod(msgspec.Struct):
    phase: str


def phase_of(raw):
    return msgspec.json.decode(raw, type=Pod).phase


@pytest.fixture
def play(server, configure):
    """Runs a cache through the server's answers. Gives the cache and its changes."""

    async def scenario(on_change, on_unavailable):
        changes, finished = [], asyncio.Event()

        def record(old, new):
            if new == "last":
                finished.set()
            else:
                changes.append((old, new))
                on_change(cache)

        async with AsyncApi(configure()) as api:
            cache = Informer(api, "/pods", decode=phase_of, on_change=record, on_unavailable=on_unavailable)
            assert not cache.synced.is_set()
            task = asyncio.create_task(cache.run())
            await asyncio.wait_for(finished.wait(), PATIENCE / 2)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert cache.synced.is_set()
        return cache, changes

    def play(*answers, on_change=lambda cache: None, on_unavailable=None):
        server.will(*answers, LAST)
        return asyncio.run(scenario(on_change, on_unavailable))

    return play


def test_follows_a_paged_list_and_its_events(server, play):
    cache, changes = play(
        page(2, pod("a", 1, phase="a1"), next_page="more"),
        page(2, pod("b", 2, phase="b1")),
        chunks(
            event("MODIFIED", pod("a", 3, phase="a2", padding="x" * 3_000_000)),
            event("DELETED", pod("b", 4, phase="b2")),
            event("BOOKMARK", {"metadata": {"resourceVersion": "7"}}),
        ),
    )
    assert changes == [(None, "a1"), (None, "b1"), ("a1", "a2"), ("b1", None)]
    assert (cache.get("ns", "a"), cache.get("ns", "b"), cache.get("other", "a")) == ("a2", None, None)
    assert server.requests[-1].query["resourceVersion"] == "7"


@pytest.mark.parametrize(
    "trouble",
    [
        chunks(b'{"type', then=hang_up),
        chunks(then=stay_silent),
        stay_silent,
        chunks(b"<html>\n"),
        refuse(500),
    ],
    ids=["dropped", "silent", "no headers", "garbage", "refused"],
)
def test_resumes_without_listing_again(server, play, monkeypatch, caplog, trouble):
    monkeypatch.setattr(list_watch, "SILENCE_SECONDS", 0.3)
    play(page(5), trouble)
    assert [request.query.get("resourceVersion") for request in server.requests] == [None, "5", "5"]
    assert "cache interrupted" in caplog.text


def test_a_failed_list_is_tried_again(play):
    _, changes = play(refuse(403), reply(b"<html>"), page(1, pod("a", 1, phase="a1")))
    assert changes == [(None, "a1")]


@pytest.mark.parametrize(
    "unusable",
    [status(410), status(504, details={"causes": [{"reason": "ResourceVersionTooLarge"}]})],
    ids=["too old", "too new"],
)
def test_a_new_list_is_swapped_in_whole(play, unusable):
    seen = []
    _, changes = play(
        page(3, pod("same", 1, phase="s"), pod("gone", 2, phase="g"), pod("edited", 3, phase="e1")),
        chunks(event("ERROR", unusable)),
        page(8, pod("phantom", 4, phase="p"), next_page="expired"),
        refuse(410),
        page(9, pod("same", 1, phase="s"), pod("edited", 5, phase="e2"), next_page="more"),
        page(9, pod("new", 6, phase="n")),
        on_change=lambda cache: seen.append((cache.get("ns", "gone"), cache.get("ns", "new"))),
    )
    assert changes[3:] == [("g", None), ("e1", "e2"), (None, "n")]
    assert seen == [("g", None)] * 3 + [(None, "n")] * 3


def test_a_bad_object_harms_no_other(play, caplog):
    cache, changes = play(
        page(3, pod("bad", 1, phase=1), "no object", pod("a", 2, phase="a1"), pod("b", 3, phase="b1")),
        chunks(
            event("MODIFIED", pod("a", 4, phase=1)),
            event("DELETED", pod("b", 5, phase=1)),
            event("MODIFIED", pod("bad", 6, phase="mended")),
        ),
    )
    assert changes == [(None, "a1"), (None, "b1"), ("b1", None), (None, "mended")]
    assert cache.get("ns", "a") == "a1"
    assert "ns/bad" in [getattr(record, "object", None) for record in caplog.records]


def test_a_failing_handler_does_not_stop_the_cache(play, caplog):
    _, changes = play(page(2, pod("a", 1, phase="a"), pod("b", 2, phase="b")), on_change=lambda _: 1 / 0)
    assert changes == [(None, "a"), (None, "b")]
    assert "ZeroDivisionError" in caplog.text


def test_a_throttled_watch_waits_as_long_as_it_is_asked_to(server, play, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    play(page(5), refuse(429, headers={"Retry-After": "7"}), refuse(429, headers={"Retry-After": "90"}))
    assert waits[:2] == [7, 90]
    assert [request.query.get("resourceVersion") for request in server.requests] == [None, "5", "5", "5"]


def test_an_optional_collection_comes_and_goes_with_its_crd(play, monkeypatch, caplog):
    monkeypatch.setattr("torchrelay.kube.informer.UNAVAILABLE_RETRY_SECONDS", 0)
    told = []
    _, changes = play(
        refuse(404),
        refuse(403),
        page(1, pod("a", 1, phase="a1")),
        chunks(),
        refuse(404),
        page(2),
        on_unavailable=lambda refusal: told.append(refusal and refusal.status),
    )
    assert (told, changes) == ([404, None, 404, None], [(None, "a1"), ("a1", None)])
    assert "interrupted" not in caplog.text


def test_catching_up_shows_what_a_silent_watch_has_missed(server, configure):
    async def scenario():
        async with AsyncApi(configure()) as api:
            cache = Informer(api, "/pods", decode=phase_of, on_change=lambda *_: None)
            running = asyncio.create_task(cache.run())
            while len(server.script) > 2:
                await asyncio.sleep(0.002)
            await cache.relist()
            running.cancel()
            return cache.get("ns", "missed")

    silent = chunks(then=stay_silent)
    server.will(page(1), silent, page(2, pod("missed", 2, phase="m")), silent)
    assert asyncio.run(scenario()) == "m"


def test_an_optional_collection_that_cannot_catch_up_shows_nothing_outdated(server, configure):
    async def scenario():
        async with AsyncApi(configure()) as api:
            cache = Informer(
                api, "/pods", decode=phase_of, on_change=lambda *_: None, on_unavailable=lambda _: None
            )
            running = asyncio.create_task(cache.run())
            while len(server.script) > 1:
                await asyncio.sleep(0.002)
            await cache.relist()
            running.cancel()
            return cache.values()

    server.will(page(1, pod("a", 1, phase="outdated")), chunks(then=stay_silent), refuse(503))
    assert asyncio.run(scenario()) == []
