"""Fixtures. `local` and `cluster` are the two backends, and `backend` runs a test on each."""

import os
import signal
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.lab import why_unavailable
from tests.support.backends import ClusterFixture, LocalFixture, OperatorProcess, SharedOperator, run_cli
from tests.support.deployed import DeployedOperator
from tests.support.sharing import SHARED_LAB, is_exclusive
from torchrelay.jobspec.sync import GIT_IMAGE, RSYNC_IMAGE
from torchrelay.plan.kubeflow import TENSORBOARD_IMAGE

pytest_plugins = ["tests.manual.plugin", "tests.support.sharing"]


def pytest_addoption(parser):
    parser.addoption(
        "--deployed",
        action="store_true",
        help="run the `cluster` fixture's operator as a Deployment, under its own service account",
    )


def pytest_configure():
    # Under `&` or nohup these are ignored, and so would be by every child. A handler is not inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """No test reaches the developer's own cluster, jobs or GPUs."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(
            ("KUBE", "TORCHRELAY_", "PET_", "ARENA_", "COLUMNS", "NO_COLOR")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TORCHRELAY_HOME", str(home / "torchrelay"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def _prepare(lab):
    with lab.network():
        run_cli("install", "--crds-only", "--trainjobs", "--config", lab.kubeconfig, env={"NO_PROXY": "*"})
    for image in (GIT_IMAGE, RSYNC_IMAGE, TENSORBOARD_IMAGE):
        lab.image(image)


@pytest.fixture(scope="session")
def lab(pytestconfig):
    """The cluster that all workers share, with the CRDs installed."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no test cluster: {reason}")
    return pytestconfig.stash[SHARED_LAB].join(_prepare)


@pytest.fixture(scope="session")
def _shared_operator(lab, tmp_path_factory):
    with ExitStack() as stack:
        with lab.network():
            operator = stack.enter_context(SharedOperator(lab, tmp_path_factory.mktemp("operator")))
        yield operator


@contextmanager
def _own_namespace(lab, request, monkeypatch, **options):
    with lab.network(), tempfile.TemporaryDirectory(prefix="torchrelay-") as folder:
        backend = ClusterFixture(lab, Path(folder), exclusive=is_exclusive(request.node), **options)
        monkeypatch.setenv("KUBECONFIG", str(backend.write_kubeconfig(Path(folder, ".kubeconfig"))))
        if not backend.exclusive:
            monkeypatch.setenv("KUBEFLOW_NAMESPACE", backend.namespace)
        try:
            yield backend
        finally:
            backend.clean_up()


@pytest.fixture
def idle_cluster(lab, request, monkeypatch):
    """A namespace of its own, with no operator running. Only an exclusive test's operators see any other."""
    with _own_namespace(lab, request, monkeypatch) as backend:
        yield backend


@pytest.fixture
def cluster(lab, request, monkeypatch, tmp_path):
    """A namespace of its own, served by the worker's shared operator unless the test needs its own."""
    deployed = request.config.getoption("--deployed")
    # A test that has both fixtures must get one namespace.
    has_own = request.node.get_closest_marker("own_operator") or "idle_cluster" in request.fixturenames
    if deployed or has_own or is_exclusive(request.node):
        backend = request.getfixturevalue("idle_cluster")
        operator = DeployedOperator(backend) if deployed else OperatorProcess(tmp_path / "operator.log")
        with operator as backend.operator:
            yield backend
    else:
        shared = request.getfixturevalue("_shared_operator")
        with (
            _own_namespace(lab, request, monkeypatch, namespace_prefix=shared.namespace_prefix) as backend,
            shared.checking_log(),
        ):
            yield backend


@pytest.fixture
def local(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHRELAY_LOCAL", "1")
    monkeypatch.chdir(tmp_path)
    backend = LocalFixture(tmp_path)
    yield backend
    backend.clean_up()


@pytest.fixture(params=["local", "cluster"])
def backend(request):
    return request.getfixturevalue(request.param)
