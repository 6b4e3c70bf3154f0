"""Where a job goes."""

import json
import socket

import pytest

from tests.support.backends import refusal, run_cli


@pytest.fixture
def dead_cluster(tmp_path, monkeypatch):
    """A kubeconfig for a loopback port where nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cluster = {"server": f"https://127.0.0.1:{unused.getsockname()[1]}"}
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": cluster}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield tmp_path / "config"


def test_with_no_cluster_it_is_this_machine_and_says_so():
    assert run_cli("list").stderr == "torchrelay: no cluster is configured, so using this machine\n"


def test_an_unreachable_cluster_is_an_error(dead_cluster):
    assert "127.0.0.1" in refusal("list")


def test_a_broken_kubeconfig_is_an_error(dead_cluster):
    dead_cluster.write_text("clusters: [")
    assert str(dead_cluster) in refusal("list")


def test_local_wins_before_or_after_the_command_or_by_variable(dead_cluster):
    for done in (
        run_cli("--local", "list"),
        run_cli("list", "--local"),
        run_cli("list", env={"TORCHRELAY_LOCAL": "1"}),
    ):
        assert (done.stdout.split()[0], done.stderr) == ("NAME", "")


def test_run_goes_to_the_configured_cluster_and_needs_an_image_there(dead_cluster, tmp_path):
    (tmp_path / "train.py").touch()
    line = refusal("run", "train.py", cwd=tmp_path)
    assert "--image" in line
    assert "--local" in line
    assert "127.0.0.1" in refusal("run", "--image=i", "train.py", cwd=tmp_path)
    assert run_cli("run", "--local", "--dry-run", "train.py", cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("command", [["operator"], ["install", "--crds-only"]])
def test_cluster_commands_need_a_cluster(command):
    assert "needs a cluster" in refusal(*command)
