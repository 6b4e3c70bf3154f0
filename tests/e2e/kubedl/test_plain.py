"""KubeDL's jobs with no agents, on the real cluster."""

import json

import pytest
import yaml

from tests.support import DIGITS, until, upstream_file
from tests.support.digits import assert_trained
from tests.support.kubedl import ELASTIC, READY, completion, kubedl_job
from tests.support.manifests import role
from tests.support.sync_servers import commit, git_daemon
from torchrelay.dialects.expansion import expand
from torchrelay.jobspec.sync import git_command


@pytest.mark.soak
@pytest.mark.slow
def test_kubedls_own_example_trains(cluster):
    manifest = yaml.safe_load(upstream_file("manifests/kubedl-mnist.yaml").read_text())
    manifest["metadata"]["namespace"] = cluster.namespace
    name = manifest["metadata"]["name"]
    cluster.lab.image("kubedl/pytorch-dist-example", "python", str(DIGITS))
    cluster.kubectl("apply", "-f", "-", input=json.dumps(manifest))
    cluster.cli("wait", name)
    pods = [f"{name}-{replica}" for replica in ("master-0", "worker-0", "worker-1")]
    assert (list(cluster.objects("pods")), list(cluster.objects("services"))) == (pods, pods[:1])
    assert_trained("".join(cluster.cli("logs", name, "-i", pod).stdout for pod in pods), 3)


def test_code_sync_the_model_folder_the_hosts_network_and_tensorboard(cluster, tmp_path):
    commit(tmp_path / "code", {"serve.sh": 'echo "$RANK" | nc -l -p "$MASTER_PORT"'})
    cluster.lab.image("kubedl/git-sync:v1", *(expand(word, {}) for word in git_command()))
    (cluster.folder / "model").mkdir()
    board = {
        "logDir": "/logs",
        "ttlSecondsAfterJobFinished": 3600,
        "image": "no.invalid/board",
        "ingressSpec": {"host": "a.invalid"},
    }
    hear = 'nc -w 1 "$MASTER_ADDR" "$MASTER_PORT" </dev/null >"$KUBEDL_MODEL_PATH/heard"'
    with git_daemon(cluster.host, tmp_path) as server:
        annotations = {
            "kubedl.io/git-sync-config": json.dumps({"source": f"git://{server}/code"}),
            "kubedl.io/tensorboard-config": json.dumps(board),
            "kubedl.io/network-mode": "host",
        }
        cluster.apply(
            kubedl_job(
                master=role(["sh", "code/serve.sh"], workingDir="/app"),
                worker=role(["sh", "-c", f"until {hear}; do sleep 0.2; done"]),
                annotations=annotations,
                modelVersion={"storage": {"localStorage": {"path": str(cluster.folder / "model")}}},
            )
        )
        cluster.cli("wait", "train", "--timeout=2m")
    assert cluster.lines("model/heard") == ["0"]
    pods = cluster.objects("pods")
    assert cluster.status()["modelOutputNode"] == pods["train-master-0"]["spec"]["nodeName"]
    assert pods["train-worker-0"]["spec"]["hostNetwork"]
    for kind in ("pods", "services"):
        assert "train-tensorboard-0" in cluster.objects(kind)
    assert cluster.objects("ingresses") == {}
    assert ("Warning", "IngressNotAllowed") in cluster.event_reasons()


def test_with_no_command_a_resize_replaces_the_pods_after_the_checkpoint(cluster, watched):
    image = f"example.invalid/{cluster.namespace}:1"
    script = 'trap "exit 143" TERM; echo "$RANK/$WORLD_SIZE" >>starts; while :; do sleep 0.2; done'
    cluster.lab.image(image, "sh", "-c", script)
    trainer = cluster.role("", image=image, workingDir=str(cluster.folder))
    del trainer["template"]["spec"]["containers"][0]["command"]
    cluster.apply(
        kubedl_job(
            master=trainer,
            worker=trainer,
            ai_master=cluster.role("gate finish", policy="Never"),
            annotations=ELASTIC | READY,
        )
    )
    until(lambda: len(cluster.lines("starts")) == 2, "both to start")

    cluster.cli("scale", "train", "--workers=3")
    version = watched.until_requested()
    watched.annotate(completion(version))
    watched.until_scaled(version)
    until(lambda: len(cluster.lines("starts")) == 5, "all three to start")
    assert sorted(cluster.lines("starts")) == ["0/2", "0/3", "1/2", "1/3", "2/3"]
    cluster.open_gate("finish")
    cluster.cli("wait", "train")
