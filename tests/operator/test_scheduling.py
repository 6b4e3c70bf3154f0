"""Gangs, autoscalers, network policies, queues and adoption, against the real API server."""

import pytest

from tests.support import pod_groups, until
from tests.support.backends import OperatorProcess, api_path
from tests.support.manifests import job, role
from torchrelay.model.patch import merge_patch

POLICY = {"queue": "research", "priorityClass": "high", "scheduleTimeoutSeconds": 30}
HALF_A_CORE = {"requests": {"cpu": "500m", "memory": "100Mi"}}


def patch_job(cluster, patch):
    cluster.lab.request("PATCH", f"{api_path('pytorchjobs', cluster.namespace)}/train", patch)


def until_event(cluster, kind, reason):
    until(lambda: (kind, reason) in cluster.event_reasons(), reason)


@pytest.mark.parametrize(
    ("scheduler", "crd", "own_fields"),
    [
        ("volcano", pod_groups.VOLCANO, {"queue": "research", "priorityClassName": "high"}),
        ("coscheduler", pod_groups.SCHEDULER_PLUGINS, {"scheduleTimeoutSeconds": 30}),
    ],
    ids=["volcano", "scheduler-plugins"],
)
def test_each_gang_form_is_accepted_and_volcanos_pods_wait(
    idle_cluster, tmp_path, scheduler, crd, own_fields
):
    cluster = idle_cluster
    cluster.establish(crd)
    version = f"{crd['spec']['group']}/{crd['spec']['versions'][0]['name']}"
    groups = f"/apis/{version}/namespaces/{cluster.namespace}/podgroups"
    with OperatorProcess(tmp_path / "log", f"--gang-scheduler-name={scheduler}"):
        trainer = role(resources=HALF_A_CORE)
        cluster.apply(
            job(master=trainer, worker=trainer | {"replicas": 2}, runPolicy={"schedulingPolicy": POLICY})
        )
        [group] = until(lambda: cluster.lab.request("GET", groups)["items"], "the group")
        assert group["spec"] == {
            "minMember": 3,
            "minResources": {"cpu": "1500m", "memory": "300Mi"},
            **own_fields,
        }
        if scheduler == "volcano":
            cluster.lab.request("PATCH", f"{groups}/train", {"status": {"phase": "Pending"}})
            until_event(cluster, "Normal", "WaitingForGang")
            assert not cluster.objects("pods")
            cluster.lab.request("PATCH", f"{groups}/train", {"status": {"phase": "Inqueue"}})
        until(lambda: len(cluster.objects("pods")) == 3, "the pods")
        assert {pod["spec"]["schedulerName"] for pod in cluster.objects("pods").values()} == {scheduler}
        cluster.cli("suspend", "train")
        until(lambda: not cluster.lab.request("GET", groups)["items"], "the group to go")


def test_kubernetes_autoscaler_scales_the_job_which_has_its_network_policy(idle_cluster, tmp_path):
    cluster = idle_cluster
    load = {
        "type": "Resource",
        "resource": {"name": "cpu", "target": {"type": "AverageValue", "averageValue": "1000m"}},
    }
    worker = role(replicas=1, pod={"schedulerName": "none"})
    with OperatorProcess(tmp_path / "log", "--network-policies"):
        cluster.apply(
            job(worker=worker, elasticPolicy={"minReplicas": 2, "maxReplicas": 3, "metrics": [load]})
        )
        until(lambda: len(cluster.objects("pods")) == 2, "the autoscaler to bring the job up to its minimum")
        assert list(cluster.objects("networkpolicies")) == ["train"]

        scaler = f"{api_path('horizontalpodautoscalers', cluster.namespace)}/train"
        cluster.lab.request("PATCH", scaler, {"spec": {"maxReplicas": 9}})
        until(
            lambda: cluster.lab.request("GET", scaler)["spec"]["maxReplicas"] == 3, "the drift to be undone"
        )
        patch_job(cluster, {"spec": {"elasticPolicy": {"metrics": None}}})
        until(lambda: not cluster.objects("horizontalpodautoscalers"), "the autoscaler to go")


def test_an_autoscaler_of_the_jobs_name_that_is_someone_elses_is_left_alone(cluster):
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
    theirs = {"metadata": {"name": "train"}, "spec": {"scaleTargetRef": target, "maxReplicas": 7}}
    cluster.lab.request("POST", api_path("horizontalpodautoscalers", cluster.namespace), theirs)
    policy = {"metrics": [{"type": "Resource"}]}
    cluster.apply(job(worker=role(pod={"schedulerName": "none"}), elasticPolicy=policy))
    until_event(cluster, "Warning", "FailedCreateHorizontalPodAutoscaler")
    [event] = cluster.objects(
        "events", "--field-selector=reason=FailedCreateHorizontalPodAutoscaler"
    ).values()
    assert "does not own" in event["message"]
    assert cluster.objects("horizontalpodautoscalers")["train"]["spec"]["scaleTargetRef"] == target


def test_a_queue_admits_with_a_placement_and_takes_both_back(cluster):
    """The steps that Kueue takes, and the fields that it reads."""

    def admit(node):
        placed = {"template": {"spec": {"nodeSelector": node and {"kubernetes.io/hostname": node}}}}
        patch_job(
            cluster, {"spec": {"runPolicy": {"suspend": not node}, "pytorchReplicaSpecs": {"Master": placed}}}
        )

    cluster.apply(job(master=cluster.role("gate finish"), runPolicy={"suspend": True}))
    for node in ("node1", "node2"):
        cluster.until_state("Suspended")
        until(lambda: not any(each.get("active") for each in cluster.status()["replicaStatuses"].values()))
        admit(node)
        assert [each.node for each in cluster.until_state("Running").instances] == [node]
        admit(None)


NEWER = "training.kubeflow.org/"


def labels_of(operator, kind):
    if operator == "v1.9.4":
        own = {
            "operator-name": "pytorchjob-controller",
            "job-name": "train",
            "replica-type": kind,
            "replica-index": "0",
        }
        return {NEWER + key: value for key, value in own.items()}
    return {
        "group-name": "kubeflow.org",
        "controller-name": "pytorch-operator",
        "job-name": "train",
        "pytorch-job-name": "train",
        "pytorch-replica-type": kind,
        "pytorch-replica-index": "0",
    }


@pytest.mark.parametrize("operator", ["v1.9.4", "older"])
@pytest.mark.own_operator
def test_a_job_that_a_kubeflow_operator_started_carries_on(cluster, operator):
    """Its pods, services and status are made here as that operator makes them."""
    cluster.operator.kill()
    trainer, request = cluster.role("echo started >>starts; gate finish"), cluster.lab.request
    jobs = api_path("pytorchjobs", cluster.namespace)
    stored = request("POST", jobs, job(master=trainer, worker=trainer))
    owner = {key: stored[key] for key in ("apiVersion", "kind")} | {
        "name": "train",
        "uid": stored["metadata"]["uid"],
        "controller": True,
    }
    for kind in ("master", "worker"):
        metadata = {
            "name": f"train-{kind}-0",
            "labels": labels_of(operator, kind),
            "ownerReferences": [owner],
        }
        pod = merge_patch(trainer["template"], {"metadata": metadata, "spec": {"restartPolicy": "OnFailure"}})
        request("POST", api_path("pods", cluster.namespace), pod)
        if operator == "v1.9.4" or kind == "master":
            spec = {"clusterIP": "None", "selector": metadata["labels"], "ports": [{"port": 23456}]}
            request("POST", api_path("services", cluster.namespace), {"metadata": metadata, "spec": spec})
    since = stored["metadata"]["creationTimestamp"]
    status = {
        "conditions": [
            {"type": state, "status": "True", "reason": f"PyTorchJob{state}", "lastTransitionTime": since}
            for state in ("Created", "Running")
        ],
        "replicaStatuses": {"Master": {"active": 1}, "Worker": {"active": 1}},
        "startTime": since,
    }
    request("PATCH", f"{jobs}/train/status", {"status": status})
    until(lambda: len(cluster.lines("starts")) == 2, "both to start")

    def uids():
        return {
            each["metadata"]["uid"]
            for kind in ("pods", "services")
            for each in cluster.objects(kind).values()
        }

    before = uids()
    cluster.operator.start()
    until(
        lambda: (
            len(cluster.objects("pods", f"--selector={NEWER}job-name=train"))
            == len(cluster.objects("services"))
            == 2
        )
    )
    until(lambda: cluster.status()["replicaStatuses"]["Worker"].get("activeIndexes") == "0", "our status")
    cluster.open_gate("finish")
    cluster.cli("wait", "train")
    assert (before <= uids(), len(cluster.lines("starts")), cluster.status()["startTime"]) == (True, 2, since)
    assert [each["type"] for each in cluster.status()["conditions"]] == ["Created", "Running", "Succeeded"]
    assert not any(kind == "Warning" for kind, _ in cluster.event_reasons())
