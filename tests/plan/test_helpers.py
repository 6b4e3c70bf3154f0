"""What the containers and pods that are added to a job take from its trainer."""

import json

import msgspec
import pytest

from tests.plan.scenes import at
from tests.plan.supervised.world import World
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, role
from torchrelay.client.kubernetes.volume_reader import render_reader
from torchrelay.dialects.registry import to_job
from torchrelay.explain.facts import Facts
from torchrelay.explain.why import explain
from torchrelay.jobspec.builder import ScriptJobBuilder
from torchrelay.model.pod import Pod
from torchrelay.plan import CLUSTER, PlannerConfig
from torchrelay.plan.render import render_pod, render_tensorboard

LIMITED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
NO_ISTIO = {"sidecar.istio.io/inject": "false"}
BOARD = {"torchrelay/tensorboard-logdir": "/logs"}


def trainer(context, **volume):
    return role(
        securityContext=context,
        resources={"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}},
        volumeMounts=[{"name": "logs", "mountPath": "/logs"}],
        metadata={"annotations": NO_ISTIO},
        pod={"securityContext": {"runAsNonRoot": True}, "volumes": [{"name": "logs", **volume}]},
    )


def added(config, context):
    """Each added container with its pod, for both kinds of job."""
    both = dict.fromkeys(("master", "worker"), trainer(context, persistentVolumeClaim={"claimName": "c"}))
    kubedl = {
        "kubedl.io/tensorboard-config": json.dumps({"logDir": "/logs"}),
        "kubedl.io/git-sync-config": json.dumps({"source": "https://a.invalid/code"}),
        "kubedl.io/enable-elastic-training": "true",
    }
    mirrored = job(worker=trainer(context, emptyDir={}), annotations=BOARD | {"torchrelay/supervise": "true"})
    jobs = [to_job(job(**both, annotations=BOARD)), to_job(kubedl_job(**both, annotations=kubedl))]
    for found in (*jobs, World(mirrored).settle().job):
        board = render_tensorboard(found, config)
        for pod in (
            render_pod(found, list(found.replicas())[-1], config),
            board["spec"].get("template", board),
        ):
            for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
                if container["name"] != "pytorch":
                    yield container, pod


@pytest.mark.parametrize(
    ("config", "user", "expected"),
    [
        pytest.param(CLUSTER, {"runAsUser": 7}, 7, id="the trainer names its user"),
        pytest.param(CLUSTER, {}, 1000, id="only the trainer's image does"),
        pytest.param(PlannerConfig(assigns_user_ids=True), {}, None, id="OpenShift does"),
    ],
)
def test_each_has_the_trainers_security_context_and_requests(config, user, expected):
    names = set()
    for container, pod in added(config, LIMITED | user):
        names.add(container["name"])
        assert container["securityContext"].items() >= LIMITED.items()
        assert pod["spec"]["securityContext"] == {"runAsNonRoot": True}
        assert pod["metadata"]["annotations"].items() >= NO_ISTIO.items()
        if container["image"] != "lab.invalid/base:1":
            assert container["securityContext"].get("runAsUser") == expected
        resources = container["resources"]
        assert (resources["requests"] | resources["limits"]).keys() == {"cpu", "memory"}
        if container["name"] == "tensorboard":
            assert "/tmp" in [each["mountPath"] for each in container["volumeMounts"]]
    assert names >= {"init-pytorch", "git-sync-code", "tensorboard", "log-receiver"}


def test_another_image_gets_none_of_the_trainers_privileges():
    privileged = {"privileged": True, "capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 7}
    foreign = [each for each, _ in added(CLUSTER, privileged) if each["image"] != "lab.invalid/base:1"]
    assert {json.dumps(each["securityContext"]) for each in foreign} == {'{"runAsUser": 7}'}


def test_the_pod_of_cp_is_like_the_trainer():
    found = to_job(job(master=trainer(LIMITED, persistentVolumeClaim={"claimName": "c"})))
    pod = render_reader(found, found.chief.role, "/logs", "")
    assert (pod["spec"]["containers"][0]["securityContext"], pod["metadata"]["annotations"]) == (
        LIMITED,
        NO_ISTIO,
    )


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "false"), ({"sidecar.istio.io/inject": "true"}, "true")]
)
def test_run_opts_out_of_istio_unless_told_otherwise(given, expected):
    found = to_job(ScriptJobBuilder(["python", "train.py"], "train").annotations(given).build().manifest())
    assert render_pod(found, found.chief)["metadata"]["annotations"]["sidecar.istio.io/inject"] == expected


@pytest.mark.parametrize("place", ["containerStatuses", "initContainerStatuses"])
def test_why_notices_istios_proxy(place):
    found = to_job(job(master=role()) | {"status": {"conditions": [{"type": "Running", "status": "True"}]}})
    status = {"phase": "Running", place: [{"name": "istio-proxy", "state": {"running": {}}}]}
    pod = msgspec.convert(render_pod(found, found.chief) | {"status": status}, Pod)
    [note, *_] = explain(Facts(job=found, now=at(0), pods=(pod,))).evidence
    assert "istio-proxy" in note
    assert "sidecar.istio.io/inject=false" in note
