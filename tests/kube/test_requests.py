"""What both clients do alike."""

import gzip
import json
import pickle
import socket

import pytest

from tests.kube.servers import hang_up, in_turn, refuse, reply, stay_silent
from torchrelay.kube import ApiError, KubeError, Resource, Unreachable

HTML = {"Content-Type": "text/html"}


def test_a_request_under_a_path_prefix(server, configure, send):
    server.will(reply({"ok": True}))
    config = configure(f"{server.url}/k8s/clusters/c-1/")
    path, params = Resource("v1", "pods").path("ns", "a?b"), {"labelSelector": "a in (b,c),d=e+f"}
    answer = send(
        config, "PATCH", path, params=params, body={"é": 1}, content_type="application/merge-patch+json"
    )
    [request] = server.requests
    assert answer == {"ok": True}
    assert (request.path, request.query) == ("/k8s/clusters/c-1/api/v1/namespaces/ns/pods/a%3Fb", params)
    assert json.loads(request.body) == {"é": 1}
    assert request.headers["Content-Type"] == "application/merge-patch+json"


def test_a_compressed_answer(server, configure, send):
    server.will(reply(gzip.compress(b"[1]"), headers={"Content-Encoding": "gzip"}))
    assert send(configure()) == [1]


def test_a_status_becomes_an_error(server, configure, send):
    server.will(refuse(409, "AlreadyExists", message="a\nexists", details={"name": "a"}))
    with pytest.raises(ApiError) as caught:
        send(configure(), "POST", body={})
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.status, error.reason, error.message) == (409, "AlreadyExists", "a\nexists")
        assert (error.details, error.retry_after, json.loads(error.body)["code"]) == (
            {"name": "a"},
            None,
            409,
        )
        assert str(error) == "a exists (HTTP 409)"


@pytest.mark.parametrize(
    ("answer", "error", "problem"),
    [
        (reply(b"<html>Log in</html>", 200, HTML), Unreachable, "not the Kubernetes API's JSON"),
        (reply(b"<html>Oops</html>", 502, HTML), ApiError, "not the Kubernetes API's JSON.*HTTP 502"),
        (reply(b"404 page not found\n", 404), ApiError, "404 page not found"),
        (reply(b"", 302, {"Location": "/login"}), ApiError, "HTTP 302"),
        (in_turn(reply(b"{", headers={"Content-Length": "9"}), hang_up), Unreachable, "connection broke"),
        (reply(b"not gzip", headers={"Content-Encoding": "gzip"}), Unreachable, "connection broke"),
        (in_turn(lambda handler: handler.wfile.write(b"SSH-2.0\r\n\r\n"), hang_up), Unreachable, "broke"),
    ],
)
def test_bad_answers(server, configure, send, answer, error, problem):
    server.default = answer
    with pytest.raises(error, match=problem):
        send(configure())


def test_a_silent_server(server, configure, send):
    server.default = stay_silent
    with pytest.raises(Unreachable, match="timed out"):
        send(configure(), timeout=0.05)


def test_nothing_listens(configure, send):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(Unreachable, match=f"{url}: connection refused; check that the cluster is up"):
            send(configure(url), "POST", body={})


def test_tls_to_a_plain_server(plain_server, configure, send):
    with pytest.raises(Unreachable):
        send(configure(plain_server.url.replace("http", "https")), timeout=0.5)


def test_a_body_that_is_not_json(configure, send):
    with pytest.raises(KubeError, match="cannot encode"):
        send(configure(), "POST", body={"a": object()})


@pytest.mark.parametrize(("code", "method"), [(429, "POST"), (503, "POST"), (500, "PUT"), (504, "GET")])
def test_retry_after_is_waited_out(server, configure, send, code, method):
    server.will(refuse(code, headers={"Retry-After": "0"}), reply({"ok": True}))
    assert send(configure(), method, body={}) == {"ok": True}


@pytest.mark.parametrize(
    ("code", "method", "headers"),
    [
        pytest.param(504, "POST", {"Retry-After": "0"}, id="it may have been applied"),
        pytest.param(503, "GET", {}, id="the server does not ask for it"),
        pytest.param(403, "GET", {"Retry-After": "0"}, id="the fault is the request's"),
    ],
)
def test_a_refusal_is_not_retried(server, configure, send, code, method, headers):
    server.will(refuse(code, headers=headers))
    with pytest.raises(ApiError, match=f"HTTP {code}"):
        send(configure(), method, body={})


def test_each_warning_is_passed_on_once(server, configure, send):
    warnings = {
        "Warning": r'299 - "would violate \"restricted\", twice", 110 cache "is stale"',
        "warning": '299 - "caf\xc3\xa9\tis deprecated", 299 - ""',
    }
    server.will(refuse(429, headers={"Retry-After": "0", **warnings}), reply({}, headers=warnings))
    told = []
    send(configure(), notify=told.append)
    assert told == [
        'the cluster warns: would violate "restricted", twice',
        "the cluster warns: café is deprecated",
    ]


@pytest.mark.parametrize(("retry_after", "attempts"), [(0, 6), (3600, 1)])
def test_throttling_is_not_waited_out_for_ever(server, configure, send, retry_after, attempts):
    server.default = refuse(429, headers={"Retry-After": str(retry_after)})
    with pytest.raises(ApiError) as caught:
        send(configure())
    assert (caught.value.retry_after, len(server.requests)) == (retry_after, attempts)
