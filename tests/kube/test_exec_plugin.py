import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kube.certificates import AUTHORITY
from tests.kube.kubeconfigs import encoded
from tests.kube.servers import refuse
from torchrelay.kube import ApiError, ConfigError
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.config import exec_plugin

V1 = "client.authentication.k8s.io/v1"
COUNTING = """
import json, os, sys
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
with open(sys.argv[1], "a+") as log:
    print(json.dumps(info), file=log)
    log.seek(0)
    status = {"token": f"run-{len(log.readlines())}", **json.loads(os.environ["STATUS"])}
print(json.dumps({"apiVersion": info["apiVersion"], "kind": "ExecCredential", "status": status}))
"""


@pytest.fixture
def with_plugin(configure, tmp_path):
    def with_plugin(code=COUNTING, *, status=None, cluster=None, **settings):
        (tmp_path / "login.py").write_text(code)
        (tmp_path / "login").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$0.py" "$@"\n')
        (tmp_path / "login").chmod(0o700)
        defaults = {
            "apiVersion": V1,
            "command": "./login",
            "args": [str(tmp_path / "runs")],
            "env": [{"name": "STATUS", "value": json.dumps(status or {})}],
            "interactiveMode": "Never",
        }
        return configure(cluster=cluster, user={"exec": defaults | settings})

    return with_plugin


def tokens(server):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in server.requests]


@pytest.mark.parametrize(
    ("expiry", "second"),
    [(None, "run-1"), ("2999-01-01T00:00:00.123456789Z", "run-1"), ("2001-01-01T00:00:00+02:00", "run-2")],
)
def test_a_token_is_kept_until_it_expires(server, with_plugin, send, expiry, second):
    config = with_plugin(status={"expirationTimestamp": expiry})
    send(config)
    send(config)
    assert tokens(server) == ["run-1", second]


def test_a_401_runs_it_once_more(server, with_plugin, send):
    server.default = refuse(401)
    with pytest.raises(ApiError):
        send(with_plugin(apiVersion=f"{V1}beta1"))
    assert tokens(server) == ["run-1", "run-2"]


def test_threads_share_one_run(server, with_plugin, send):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, [with_plugin()] * 4))
    assert tokens(server) == ["run-1"] * 4


def test_a_client_certificate(server, with_plugin, send):
    certificate, key = (pem.decode() for pem in AUTHORITY.issue("alice"))
    send(with_plugin(status={"token": None, "clientCertificateData": certificate, "clientKeyData": key}))
    assert server.requests[0].common_name == "alice"


def test_cluster_information(server, with_plugin, tmp_path):
    extension = {"audience": "x", "retries": 3, "strict": True}
    cluster = {"extensions": [{"name": "client.authentication.k8s.io/exec", "extension": extension}]}
    with_plugin(cluster=cluster, provideClusterInfo=True).credentials.current()
    told = {"server": server.url, "certificate-authority-data": encoded(AUTHORITY.pem), "config": extension}
    assert json.loads((tmp_path / "runs").read_text())["spec"] == {"interactive": False, "cluster": told}


def test_the_event_loop_runs_while_it_waits(server, with_plugin, tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    config = with_plugin(f"open({str(gate)!r}).read()\n{COUNTING}")

    async def scenario():
        async with AsyncApi(config) as api:
            await asyncio.gather(api.request("GET", "/api"), asyncio.to_thread(gate.write_text, "go"))

    asyncio.run(scenario())
    assert tokens(server) == ["run-1"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"command": "./absent", "installHint": "Install it\nwith brew"}, "not found; Install it with brew"),
        ({"command": "./login.py"}, "cannot be run"),
        ({"code": "print('SECRET'); raise SystemExit(3)"}, "exited with code 3"),
        ({"code": "print('SECRET')"}, "did not print a valid ExecCredential"),
        ({"code": """print('{"apiVersion": "v0", "status": {"token": "SECRET"}}')"""}, "answered in v0"),
        ({"status": {"token": "", "clientKeyData": "SECRET"}}, "neither a token nor a certificate"),
        ({"interactiveMode": "Always"}, "needs a terminal"),
    ],
)
def test_failures(with_plugin, send, monkeypatch, settings, problem):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(ConfigError, match=problem) as caught:
        send(with_plugin(**settings))
    assert "users[main].user.exec" in str(caught.value)
    assert "SECRET" not in str(caught.value)


def test_an_unattended_plugin_cannot_hang_for_ever(with_plugin, monkeypatch):
    monkeypatch.setattr(exec_plugin, "UNATTENDED_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ConfigError, match="gave no answer"):
        with_plugin("import signal; signal.pause()").credentials.current()
