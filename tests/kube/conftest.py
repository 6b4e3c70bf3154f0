import asyncio
import json
from contextlib import closing

import pytest

from tests.kube.kubeconfigs import kubeconfig, save
from tests.kube.servers import Server
from torchrelay.kube import Api, find_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.config import loader


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(loader, "SERVICE_ACCOUNT", tmp_path / "serviceaccount")
    monkeypatch.setattr("torchrelay.kube.request.FIRST_DELAY_SECONDS", 0.005)


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def plain_server():
    with Server() as server:
        yield server


@pytest.fixture
def configure(server, tmp_path):
    """Gives the Config of a kubeconfig that leads to `server`."""

    def configure(url=server.url, **sections):
        return find_config(save(tmp_path / "config", kubeconfig(url, **sections)))

    return configure


@pytest.fixture
def api(configure):
    with closing(Api(configure())) as api:
        yield api


@pytest.fixture(params=["blocking", "async"])
def send(request):
    """Makes one request with each client in turn, as both must behave alike."""

    def blocking(config, method="GET", path="/api", notify=None, **options):
        with closing(Api(config, notify=notify)) as api:
            return api.request(method, path, **options)

    async def concurrent(config, method="GET", path="/api", notify=None, **options):
        async with AsyncApi(config, notify=notify) as api:
            return json.loads(await api.request(method, path, **options))

    if request.param == "blocking":
        return blocking
    return lambda *arguments, **options: asyncio.run(concurrent(*arguments, **options))
