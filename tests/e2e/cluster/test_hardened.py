"""Hardened namespaces, and what is open by default."""

import json
from pathlib import Path

import pytest

from tests.e2e.projects.conftest import Project
from tests.e2e.projects.test_requirements import OFFLINE, build_wheel
from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import OperatorProcess, refusal
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, role
from tests.support.sync_servers import commit, git_daemon
from tests.support.tensorboard import WRITE_SCALARS, forwarded_tensorboard, scalars
from torchrelay.install.manifests import render
from torchrelay.install.settings import Settings

TRAIN = f"""
import getpass, os, pathlib, greeting
(pathlib.Path.home() / ".cache").mkdir(exist_ok=True)
print(greeting.WORD, "from", getpass.getuser(), os.getuid())
{WRITE_SCALARS}
"""


@pytest.fixture
def restricted(cluster, tmp_path, monkeypatch):
    """The namespace enforces `restricted`, and the commands are those of a user with only `edit` there."""
    lab = cluster.lab
    [extension] = [
        each for each in render(Settings(image="i"), "any") if each["metadata"]["name"] == "torchrelay-edit"
    ]
    # Under a name of its own, which leaves an installation's alone.
    extension["metadata"] = {"name": cluster.namespace, "labels": extension["metadata"]["labels"]}
    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    lab.request("POST", roles, extension)
    lab.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    cluster.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", "--user=ada")
    config = cluster.write_kubeconfig(cluster.folder / "ada", {"token": lab.token, "as": "ada"})
    monkeypatch.setenv("KUBECONFIG", str(config))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    until(lambda: cluster.cli("list", code=None).returncode == 0, "the role to take effect")
    yield cluster
    lab.request("DELETE", f"{roles}/{cluster.namespace}")


def test_run_with_tensorboard_and_requirements_needs_no_flag_in_a_restricted_namespace(restricted):
    build_wheel(Path("wheels"), "greeting", 1, {"greeting.py": "WORD = 'hello'"})
    Path("needs.txt").write_text(f"{OFFLINE}greeting")
    Path("train.py").write_text(TRAIN)
    flags = ["--name=train", f"--image={BASE_IMAGE}", "--tensorboard", "--requirements=needs.txt"]

    assert "hello from 1000 1000" in restricted.cli("run", *flags, "train.py", "/training_logs").stdout
    restricted.until_pods({"worker-0": "Completed"})
    with forwarded_tensorboard() as url:
        until(lambda: scalars(url) == [[0, 8], [1, 4], [2, 2]], "the scalars")
    assert list(restricted.objects("networkpolicies")) == ["train"]
    assert restricted.objects("configmaps", "--selector=release") == {}


@pytest.mark.soak
def test_all_that_is_added_to_a_plain_job_is_admitted_in_a_restricted_namespace(restricted, tmp_path):
    project = Project(restricted, Path.cwd())
    project.claim_the_volume()
    restricted.folder.chmod(0o755)
    project.volume.chmod(0o777)
    script = 'id -u > "/results/user-$RANK"; until test -s /results/user-1; do sleep 0.1; done'
    commit(tmp_path / "code", {"train.sh": script})
    flags = ["--workers=2", "--working-dir=/work", "--tensorboard", "--sync-mode=git"]
    with git_daemon(restricted.host, tmp_path) as server:
        flags.append(f"--sync-source=git://{server}/code")
        assert "which the namespace forbids" in restricted.submit(*flags, "true", code=1).stderr
        restricted.submit(*flags, "--data=results:/results", "--logdir=/results", "sh code/code/train.sh")
        restricted.cli("wait", "train", "--timeout=2m")
    with forwarded_tensorboard():
        restricted.cli("cp", "train:/results", "copy")
    assert [each.read_text() for each in Path("copy").glob("user-*")] == ["1000\n"] * 2


def test_a_user_who_may_not_create_pods_learns_the_standard_from_the_namespace(idle_cluster):
    cluster = idle_cluster
    cluster.lab.kubectl(
        "label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=baseline"
    )
    cluster.kubectl("create", "role", "bob", "--verb=*", "--resource=pytorchjobs,namespaces")
    cluster.kubectl("create", "rolebinding", "bob", "--role=bob", "--user=bob")
    config = cluster.write_kubeconfig(cluster.folder / "bob", {"token": cluster.lab.token, "as": "bob"})
    flags = ["--supervise", "--tensorboard", "--dry-run", "true"]
    for printed in (
        cluster.submit(*flags).stdout,
        until(lambda: "hostPath" not in (text := cluster.submit("--config", config, *flags).stdout) and text),
    ):
        assert "training-logs-volume" in printed
        assert "hostPath" not in printed
        assert "runAsUser" not in printed


def test_tensorboard_is_exposed_only_while_the_administrator_allows_it(idle_cluster, tmp_path):
    cluster, image = idle_cluster, {"torchrelay/tensorboard-image": "no.invalid/board"}
    board = {"logDir": "/logs", "ingressSpec": {"host": "a.invalid"}}
    waiting = role(pod={"nodeSelector": {"pool": "none"}})
    cluster.apply(
        job("arena", master=waiting, annotations={"torchrelay/tensorboard-logdir": "/logs", **image})
    )
    cluster.apply(kubedl_job(master=waiting, annotations={"kubedl.io/tensorboard-config": json.dumps(board)}))

    assert "once the job runs" in refusal("tensorboard", "arena")

    def urls():
        return cluster.job("arena").tensorboard, cluster.job().tensorboard

    path = f"/{cluster.namespace}/train"
    with OperatorProcess(tmp_path / "log", "--expose-tensorboard=node-port", "--expose-tensorboard=ingress"):
        until(lambda: urls()[0] and urls()[1] == f"http://a.invalid{path}")
        [port] = cluster.objects("services")["arena-tensorboard"]["spec"]["ports"]
        assert urls()[0].endswith(f":{port['nodePort']}")
        [deployment] = until(lambda: cluster.objects("deployments")).values()
        assert "0.0.0.0" in deployment["spec"]["template"]["spec"]["containers"][0]["command"]
        until(lambda: "train-tensorboard-0" in cluster.objects("pods"))
    with OperatorProcess(tmp_path / "log"):
        until(lambda: urls() == ("http://localhost:6006", f"http://localhost:6006{path}"))
    assert "nodePort" not in cluster.objects("services")["arena-tensorboard"]["spec"]["ports"][0]
    assert cluster.objects("ingresses") == {}
    assert "is not running yet" in refusal("tensorboard", "arena")
