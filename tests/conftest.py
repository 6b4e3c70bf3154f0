"""Fixtures. `local` and `cluster` are the two places, and `place` runs a test in each."""

import os
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.lab import Cluster, why_unavailable
from tests.support import CHECKOUT
from tests.support.places import ClusterPlace, LocalPlace, OperatorProcess, run_cli
from torchrelay.dialects.arena.sync import GIT_IMAGE, RSYNC_IMAGE
from torchrelay.plan.objects.tensorboard import DEFAULT_IMAGE as TENSORBOARD_IMAGE


def pytest_configure():
    # A shell's background job ignores SIGINT, and every process that the tests press Ctrl-C at would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        place = getattr(item, "callspec", None) and item.callspec.params.get("place")
        if "lab" in item.fixturenames or place == "cluster":
            item.add_marker(pytest.mark.cluster)
    # The cluster starts as late as it can, and leaves both cores to the other tests until then.
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """No test reaches the developer's own cluster, jobs or GPUs."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("KUBE", "TORCHRELAY_", "PET_", "ARENA_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TORCHRELAY_HOME", str(home / "torchrelay"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def lab():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no test cluster: {reason}")
    with Cluster.start(nodes=3, python=sys.executable, mounts=[CHECKOUT]) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def lab_with_crds(lab):
    with lab.network():
        run_cli("install", "--crds-only", "--config", lab.kubeconfig, env={"NO_PROXY": "*"})
    for image in (GIT_IMAGE, RSYNC_IMAGE, TENSORBOARD_IMAGE):
        lab.image(image)
    return lab


@pytest.fixture
def idle_cluster(lab_with_crds, monkeypatch):
    """A namespace of its own, with no operator running."""
    lab, namespace = lab_with_crds, f"test-{uuid.uuid4().hex[:8]}"
    with lab.network(), tempfile.TemporaryDirectory(prefix="torchrelay-") as folder:
        place = ClusterPlace(lab, namespace, Path(folder))
        place.create_namespace(namespace)
        monkeypatch.setenv("KUBECONFIG", str(place.write_kubeconfig(Path(folder, ".kubeconfig"))))
        try:
            yield place
        finally:
            place.clean_up()


@pytest.fixture
def cluster(idle_cluster, tmp_path):
    with OperatorProcess(tmp_path / "operator.log") as operator:
        idle_cluster.operator = operator
        yield idle_cluster


@pytest.fixture
def local(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHRELAY_LOCAL", "1")
    monkeypatch.chdir(tmp_path)
    place = LocalPlace(tmp_path)
    yield place
    place.clean_up()


@pytest.fixture(params=["local", "cluster"])
def place(request):
    return request.getfixturevalue(request.param)
