import os
import socket
import tempfile

import pytest

from tests.kube.certificates import AUTHORITY, Authority
from tests.kube.kubeconfigs import encoded, save
from tests.kube.servers import Server, refuse, reply, tunnel_to
from torchrelay.kube import ApiError, ConfigError, Unreachable, find_config, static_config
from torchrelay.kube.config import credentials

NO_CA = {"certificate-authority-data": None}


def authorizations(server):
    return [request.headers["Authorization"] for request in server.requests]


@pytest.mark.parametrize(
    ("user", "header"),
    [
        (None, None),
        ({"token": "abc\n"}, "Bearer abc"),
        ({"token": "abc", "exec": {"command": "unused"}}, "Bearer abc"),
        ({"username": "me", "password": "pw"}, "Basic bWU6cHc="),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "jwt"}}}, "Bearer jwt"),
    ],
)
def test_stored_credentials(server, configure, send, user, header):
    send(configure(user=user))
    assert authorizations(server) == [header]


def test_a_kubeconfigs_credentials_never_travel_in_clear_text(plain_server, configure, send):
    send(configure(plain_server.url, user={"token": "abc"}))
    assert authorizations(plain_server) == [None]


def test_impersonation(server, configure, send):
    send(configure(user={"as": "jane", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}))
    headers = server.requests[0].headers
    assert headers["Impersonate-User"] == "jane"
    assert headers.get_all("Impersonate-Group") == ["a", "b"]
    assert headers["Impersonate-Extra-x%2Fy"] == "z"


@pytest.mark.parametrize("memory_files", [True, False])
def test_a_client_key_is_used_and_not_left_on_disk(
    server, configure, send, tmp_path, monkeypatch, memory_files
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    if not memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    certificate, key = map(encoded, AUTHORITY.issue("alice"))
    send(configure(user={"client-certificate-data": certificate, "client-key-data": key}))
    assert server.requests[0].common_name == "alice"
    assert not list(scratch.iterdir())


def test_rotated_files_are_read_again_in_time(server, configure, send, tmp_path, monkeypatch):
    def rotate(name):
        save(tmp_path / "token", name.encode())
        save(tmp_path / "pair.pem", b"".join(AUTHORITY.issue(name)))

    monkeypatch.setattr(credentials, "FILE_REREAD_SECONDS", 0)
    rotate("old")
    config = configure(
        user={"tokenFile": "token", "client-certificate": "pair.pem", "client-key": "pair.pem"}
    )
    send(config)
    rotate("new")
    send(config)
    (tmp_path / "token").unlink()
    send(config)
    assert authorizations(server) == ["Bearer old", "Bearer new", "Bearer new"]
    assert [request.common_name for request in server.requests] == ["old", "new", "new"]


def test_in_cluster_token_is_read_again_on_401(server, send, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
    assert find_config() is None
    for name, content in {"token": b"old", "ca.crt": AUTHORITY.pem, "namespace": b"team\n"}.items():
        save(tmp_path / "serviceaccount" / name, content)
    config = find_config()
    assert (config.server, config.namespace, config.user) == (server.url, "team", "")
    save(tmp_path / "serviceaccount/token", b"new")
    server.will(refuse(401))
    send(config)
    assert authorizations(server) == ["Bearer old", "Bearer new"]


def test_a_rejected_token_is_not_tried_again(server, configure, send):
    server.will(refuse(401))
    with pytest.raises(ApiError, match="log in to the cluster again"):
        send(configure(user={"token": "abc"}))
    assert len(server.requests) == 1


def test_static_config_asks_for_the_header_each_time(server, send, tmp_path):
    values = iter(["Bearer a", None])
    config = static_config(
        server.url,
        ca_file=save(tmp_path / "ca", AUTHORITY.pem),
        cert_file=save(tmp_path / "pair", b"".join(AUTHORITY.issue("alice"))),
        authorization=lambda: next(values),
    )
    send(config)
    send(config)
    assert authorizations(server) == ["Bearer a", None]
    assert server.requests[0].common_name == "alice"
    with pytest.raises(ConfigError, match="credentials failed"):
        send(config)


@pytest.mark.parametrize(
    "cluster", [{"tls-server-name": "api.test"}, NO_CA | {"insecure-skip-tls-verify": True}]
)
def test_trusted_servers(configure, send, cluster):
    assert send(configure(cluster=cluster)) == {}


@pytest.mark.parametrize(
    "cluster",
    [
        {"tls-server-name": "other.test"},
        NO_CA,
        {"certificate-authority-data": encoded(Authority("other").pem)},
    ],
)
def test_untrusted_servers_get_no_request(server, configure, send, cluster):
    with pytest.raises(Unreachable, match="certificate is not trusted"):
        send(configure(cluster=cluster))
    assert not server.requests


def test_ipv6(configure, send, tmp_path):
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        pytest.skip("no IPv6 loopback")
    with Server(tmp_path, "::1") as server:
        send(configure(server.url))
    assert server.requests[0].headers["Host"] == f"[::1]:{server.server_port}"


def behind(proxy):
    return {"proxy-url": proxy.url.replace("://", "://me:p%40ss@")}


def test_each_secret_goes_to_its_own_side_of_a_tunnel(server, plain_server, configure, send):
    plain_server.will(tunnel_to(server))
    send(configure(cluster=behind(plain_server) | {"tls-server-name": "api.test"}, user={"token": "abc"}))
    [connect], [request] = plain_server.requests, server.requests
    assert (connect.method, connect.target) == ("CONNECT", f"127.0.0.1:{server.server_port}")
    assert (connect.headers["Proxy-Authorization"], connect.headers["Authorization"]) == (
        "Basic bWU6cEBzcw==",
        None,
    )
    assert (request.headers["Proxy-Authorization"], request.headers["Authorization"]) == (None, "Bearer abc")


def test_plain_http_through_a_proxy(plain_server, configure, send):
    send(configure("http://127.0.0.1:1", cluster=behind(plain_server)))
    assert plain_server.requests[0].target == "http://127.0.0.1:1/api"
    assert plain_server.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="


def test_a_refusing_proxy(plain_server, configure, send):
    plain_server.will(reply(b"", 407))
    with pytest.raises(Unreachable, match=f"proxy {plain_server.url}: the proxy answered HTTP 407"):
        send(configure(cluster=behind(plain_server)))
