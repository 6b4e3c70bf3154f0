from itertools import islice

import pytest

from tests.kube.servers import chunks, event, hang_up, page, pod, refuse, status, stay_silent
from torchrelay.kube import ApiError, Unreachable, client, request

SYNCED = ("SYNCED", {})


def test_lists_then_follows_and_resumes(server, api):
    modified, final = event("MODIFIED", pod("a", 6)), pod("a", 9, phase="Failed")
    server.will(
        page(5, pod("a", 1)),
        chunks(modified[:9], modified[9:], event("BOOKMARK", pod("", 7)), modified[:9], then=hang_up),
        refuse(503),
        refuse(403),
        chunks(event("ADDED", pod("b", 8)) + event("DELETED", final)),
    )
    assert list(islice(api.watch("/pods", params={"labelSelector": "x"}), 5)) == [
        ("ADDED", pod("a", 1)),
        SYNCED,
        ("MODIFIED", pod("a", 6)),
        ("ADDED", pod("b", 8)),
        ("DELETED", final),
    ]
    assert [request.query.get("resourceVersion") for request in server.requests] == [None, "5", "7", "7", "7"]
    assert all(request.query["labelSelector"] == "x" for request in server.requests)


@pytest.mark.parametrize("expired", [refuse(410), chunks(event("ERROR", status(410)))])
def test_a_new_list_tells_only_what_changed(server, api, expired):
    server.will(
        page(5, pod("same", 1), pod("gone", 2), pod("edited", 3), pod("reborn", 4)),
        expired,
        refuse(503),
        page(9, pod("same", 1), pod("edited", 6), pod("reborn", 7, uid="new")),
    )
    assert list(islice(api.watch("/pods"), 4, 9)) == [
        SYNCED,
        ("DELETED", pod("gone", 2)),
        ("MODIFIED", pod("edited", 6)),
        ("DELETED", pod("reborn", 4)),
        ("ADDED", pod("reborn", 7, uid="new")),
    ]


@pytest.mark.parametrize("timeout", [0, 0.1])
@pytest.mark.parametrize("answer", [chunks(then=stay_silent), stay_silent, refuse(503)])
def test_returns_when_the_time_is_up(server, api, timeout, answer):
    server.will(page(1, pod("a", 1)))
    server.default = answer
    assert list(api.watch("/pods", timeout=timeout)) == [("ADDED", pod("a", 1)), SYNCED]


@pytest.mark.parametrize(
    "answers", [[refuse(503)], [page(1), refuse(403)]], ids=["first list", "may not watch"]
)
def test_early_refusals_are_not_retried(server, api, answers):
    server.will(*answers)
    with pytest.raises(ApiError):
        list(api.watch("/pods"))
    assert len(server.requests) == len(answers)


@pytest.mark.parametrize(
    ("answer", "error"), [(refuse(503), ApiError), (hang_up, Unreachable), (chunks(), Unreachable)]
)
def test_a_long_outage_raises(server, api, monkeypatch, answer, error):
    monkeypatch.setattr(client, "OUTAGE_SECONDS", 0.05)
    server.will(page(1))
    server.default = answer
    with pytest.raises(error):
        list(api.watch("/pods"))


def test_waits_grow_to_a_limit_and_start_over():
    waits = request.Backoff()
    delays = [waits.next_delay(None) for _ in range(20)]
    assert delays[0] == 0 < delays[1] < delays[3]
    assert request.MAX_DELAY_SECONDS / 2 <= delays[-1] <= request.MAX_DELAY_SECONDS
    waits.reset()
    assert waits.next_delay(ApiError(429, retry_after=3)) == 3
