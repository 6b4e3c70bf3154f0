import sys

import pytest

from tests.agent.harness import PYTHON, Pod, write

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def pod(tmp_path_factory):
    """Starts agents, on the oldest Python, and ends them with the test."""
    pods = []

    def start(*arguments, **options):
        pods.append(Pod(tmp_path_factory.mktemp("pod"), *arguments, **options))
        return pods[-1]

    yield start
    for each in pods:
        each.close()


@pytest.fixture(params=["warm", "cold"])
def script(request, pod):
    """Starts an agent for a script, once for each way of starting ranks."""

    def start(text, files=(), **options):
        is_warm = request.param == "warm"
        agent = pod([PYTHON, "train.py"], {"train.py": text, **dict(files)}, warm_start=is_warm, **options)
        assert bool(agent.ready().cold_reason) != is_warm, agent.report
        return agent

    return start


@pytest.fixture
def installed(tmp_path):
    """Puts modules where they count as installed. Returns the environment that finds them."""

    def install(files):
        write(tmp_path / "site-packages", files)
        return {"PYTHONPATH": str(tmp_path / "site-packages")}

    return install
