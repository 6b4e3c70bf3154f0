import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.kube.certificates import AUTHORITY
from tests.kube.kubeconfigs import encoded, kubeconfig, save
from torchrelay.kube import ConfigError, find_config

TEAM = kubeconfig(context={"namespace": "team"})
TEXT = yaml.safe_dump(TEAM)
NO_CA = {"certificate-authority-data": None}
ALICE, LOCKED = AUTHORITY.issue("alice"), AUTHORITY.issue("bob", password=b"x")


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.encode(), id="YAML"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(TEXT.encode("utf-16"), id="UTF-16"),
        pytest.param(f"---\n{TEXT}---\n".encode(), id="document markers"),
        pytest.param(json.dumps(TEAM, indent="\t").encode(), id="JSON with tabs"),
    ],
)
def test_ways_of_saving(tmp_path, content):
    config = find_config(save(tmp_path / "config", content))
    assert (config.server, config.namespace, config.user) == ("https://127.0.0.1:1", "team", "main")


@pytest.mark.parametrize("word", ["007", "no", "2024-13-01", "1.10"])
def test_unquoted_names_stay_as_typed(tmp_path, word):
    config = find_config(save(tmp_path / "config", TEXT.replace("team", word).replace("main", word).encode()))
    assert (config.namespace, config.user) == (word, word)


@pytest.mark.parametrize(
    "content", [None, b"", b"# nothing\n", b"kind: Config\nclusters: null\ncontexts: []\n"]
)
def test_no_cluster_is_configured(tmp_path, content):
    if content is not None:
        save(tmp_path / ".kube/config", content)
    assert find_config() is None
    with pytest.raises(ConfigError, match="'prod' is not defined"):
        find_config(context="prod")


def test_the_path_wins_over_the_variable_and_that_over_the_default(tmp_path, monkeypatch):
    save(tmp_path / ".kube/config", kubeconfig(name="default"))
    monkeypatch.setenv("KUBECONFIG", "")
    assert find_config().user == "default"
    monkeypatch.setenv("KUBECONFIG", save(tmp_path / "a", kubeconfig(name="variable")))
    assert find_config().user == "variable"
    assert find_config(save(tmp_path / "b", kubeconfig(name="path"))).user == "path"


def test_the_first_file_wins_and_paths_follow_their_own_file(tmp_path, monkeypatch):
    first = kubeconfig(context={"namespace": "first"}) | {"users": None}
    second = kubeconfig("https://127.0.0.1:2", user={"tokenFile": "token"})
    save(tmp_path / "two/token", b"second\n")
    files = ["missing", save(tmp_path / "one/config", first), "", save(tmp_path / "two/config", second)]
    files.append(save(tmp_path / "three", kubeconfig(name="other")))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(files))
    config = find_config()
    assert (config.server, config.namespace) == ("https://127.0.0.1:1", "first")
    assert config.credentials.current().authorization == "Bearer second"
    assert find_config(context="other").namespace == "default"


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    save(tmp_path / ".kube/config", TEAM)
    with pytest.raises(ConfigError, match=r"cannot read .*missing"):
        find_config(str(tmp_path / "missing"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    with pytest.raises(ConfigError, match="KUBECONFIG names no file that exists"):
        find_config()


def test_a_named_file_may_not_be_empty(tmp_path):
    with pytest.raises(ConfigError, match="defines no cluster or context"):
        find_config(save(tmp_path / "config", b""))


def test_content_in_the_variable_is_not_printed(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", yaml.safe_dump(kubeconfig(user={"token": "SECRET"})))
    with pytest.raises(ConfigError, match="must hold paths") as caught:
        find_config()
    assert "SECRET" not in str(caught.value)


def with_key_pair(certificate, key):
    return kubeconfig(user={"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)})


BROKEN = {
    "not valid YAML or JSON at line 2": b"users:\n- token: SECRET: x\n",
    "not UTF-8": b"\xff\x00\xfe",
    "must be a mapping": b"SECRET",
    "none of a kubeconfig's fields": b"colour: red",
    "kind must be Config": b"kind: Pod",
    "several YAML documents": f"{TEXT}---\n{TEXT}".encode(),
    "clusters is given twice": f"{TEXT}clusters: []\n".encode(),
    "clusters must be a list": TEAM | {"clusters": {"a": 1}},
    "current-context is not set": TEAM | {"current-context": ""},
    "context 'gone' is not defined": TEAM | {"current-context": "gone"},
    "cluster 'main' is not defined": TEAM | {"clusters": None},
    "user 'main' is not defined": TEAM | {"users": None},
    "users[main] is defined twice": TEAM
    | {"users": [*TEAM["users"], {"name": "main", "user": {"token": "a"}}]},
    "cluster.server is missing": kubeconfig(None),
    "cluster.server is not a valid URL": kubeconfig("https://me:SECRET@127.0.0.1:port"),
    "unsupported scheme 'ftp'": kubeconfig("ftp://127.0.0.1"),
    "authority-data is not valid base64": kubeconfig(cluster={"certificate-authority-data": "DATA+OMITTED!"}),
    "holds no valid PEM certificate": kubeconfig(cluster={"certificate-authority-data": "REDACTED"}),
    "certificate-authority: cannot read": kubeconfig(cluster=NO_CA | {"certificate-authority": "ca.crt"}),
    "contradicts certificate-authority": kubeconfig(cluster={"insecure-skip-tls-verify": True}),
    "must be true or false": kubeconfig(cluster={"insecure-skip-tls-verify": "maybe"}),
    "proxy-url names a socks5 proxy": kubeconfig(cluster={"proxy-url": "socks5://me:SECRET@127.0.0.1:1"}),
    "token must be a string": kubeconfig(user={"token": ["SECRET"]}),
    "token is empty or holds a line break": kubeconfig(user={"token": "SECRET\nX: y"}),
    "client-key is missing": kubeconfig(user={"client-certificate-data": encoded(ALICE.certificate)}),
    "client-key: cannot read the file": kubeconfig(user={"client-key": "-----BEGIN SECRET"}),
    "matching pair": with_key_pair(LOCKED.certificate, ALICE.key),
    "not encrypted": with_key_pair(*LOCKED),
    "'gcp' is not supported": kubeconfig(user={"auth-provider": {"name": "gcp"}}),
    "id-token is missing": kubeconfig(user={"auth-provider": {"name": "oidc"}}),
    "user.as is missing": kubeconfig(user={"as-groups": ["admins"]}),
    "exec.apiVersion must be": kubeconfig(user={"exec": {"apiVersion": "v1alpha1", "command": "x"}}),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_default_file_is_an_error_that_names_it(tmp_path, problem):
    path = save(tmp_path / ".kube/config", BROKEN[problem])
    with pytest.raises(ConfigError) as caught:
        find_config()
    message = str(caught.value)
    assert problem in message
    assert path in message
    assert "SECRET" not in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("https://api.corp.test", "", True),
        ("https://api.corp.test", "*", False),
        ("https://api.corp.test", "other.test, CORP.test", False),
        ("https://api.corp.test", "*.corp.test", False),
        ("https://corp.test", ".corp.test", True),
        ("https://api.corp.test", "orp.test", True),
        ("https://api.corp.test", "corp.test:443", False),
        ("https://api.corp.test", "corp.test:6443", True),
        ("https://192.0.2.7:6443", "192.0.2.0/24", False),
        ("https://192.0.2.7:6443", "192.0.2.8", True),
        ("https://[2001:db8::1]:6443", "2001:db8::/32", False),
        ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("https://127.0.0.1:6443", "", False),
        ("https://localhost:6443", "", False),
        ("http://api.corp.test", "", False),
    ],
)
def test_proxy_variables(tmp_path, monkeypatch, server, no_proxy, proxied):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    proxy = find_config(save(tmp_path / "config", kubeconfig(server))).proxy
    assert (proxy and proxy.origin) == ("http://127.0.0.1:3128" if proxied else None)


def test_the_blocking_side_loads_no_heavy_module(tmp_path):
    code = (
        "import sys, msgspec; before = set(sys.modules); import torchrelay.kube as kube; "
        "kube.Api(kube.find_config(sys.argv[1])); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, save(tmp_path / "config", TEAM)], text=True)
    assert not {"aiohttp", "asyncio", "subprocess", "urllib.request", "logging"} & set(loaded.split())
