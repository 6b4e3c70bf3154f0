"""The job that `run` makes of its flags."""

import pytest

from tests.jobspec.test_builder import SAMPLES
from torchrelay.cli.commands.run import FLAGS, build
from torchrelay.cli.parser import parse


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.urandom", bytes)


def manifest(*flags, arguments=()):
    return build(parse(["run", *flags, "train.py", *arguments])).manifest()


def test_the_job_is_supervised_workers_that_are_kept():
    job = manifest("--workers=2")
    assert job["metadata"]["name"].startswith("train-")
    assert job["metadata"]["annotations"]["torchrelay/supervise"] == "true"
    [(name, role)] = job["spec"].pop("pytorchReplicaSpecs").items()
    assert (name, role["replicas"], role["restartPolicy"]) == ("Worker", 2, "Never")
    assert job["spec"] == {"runPolicy": {"cleanPodPolicy": "None"}}


@pytest.mark.parametrize("name", [flag.names[0] for flag in FLAGS])
def test_each_flag_changes_the_job(name):
    words = {"--clean-task-policy": ["--clean-task-policy=All"], "--hostNetwork": ["--hostNetwork"]}
    flags = [word for word in words.get(name, SAMPLES[name][0]) if word != "--supervise"]
    assert manifest(*flags) != manifest(*(flags[:-1] if flags[0] == "--tensorboard" else []))


def test_a_range_of_workers_is_elastic_and_asks_for_the_most():
    spec = manifest("--workers=2:5", "--gang")["spec"]
    worker = spec["pytorchReplicaSpecs"]["Worker"]
    assert (spec["elasticPolicy"], worker["replicas"]) == ({"minReplicas": 2, "maxReplicas": 5}, 5)
    assert worker["template"]["metadata"]["labels"]["pod-group.scheduling.sigs.k8s.io/min-available"] == "2"
    labels = worker["template"]["metadata"]["labels"]
    assert labels["scheduling.x-k8s.io/pod-group"] == labels["release"], "the name of the operator's PodGroup"


def test_no_retries_can_be_asked_for():
    assert manifest("--retry=0")["spec"]["runPolicy"]["backoffLimit"] == 0


def test_flags_after_the_script_are_its_own():
    words = ["--rdma=false", "-lr", "1", "--data", "-d", "--n", "--", "-p", "--shell", "--name=x", "-h"]
    role = manifest("--rdma=false", "-e", "A=1", arguments=words)["spec"]["pytorchReplicaSpecs"]["Worker"]
    [container] = role["template"]["spec"]["containers"]
    assert (container["command"], container["resources"]) == (["python", "train.py", *words], {})
