"""What only a cluster can show of the operator."""

import json
import re
import signal
import sys

import pytest

from tests.support import until
from tests.support.backends import OperatorProcess
from tests.support.manifests import job, role


def kubectl_apply(cluster, manifest):
    """Past the client's own checks."""
    cluster.kubectl("apply", "-f", "-", input=json.dumps(manifest))


def test_children_belong_to_the_job_and_go_with_it(cluster):
    cluster.apply(job(master=cluster.role("gate never"), worker=cluster.role("gate never")))
    cluster.until_pods({"master-0": "Running", "worker-0": "Running"})
    assert set(cluster.objects("services")) == {"train-master-0", "train-worker-0"}
    cluster.cli("delete", "train")
    until(lambda: not cluster.objects("pods,services"))


def test_events_tell_the_jobs_story(cluster):
    master = cluster.role("test -e tried && exit 0; touch tried; exit 130", policy="ExitCode")
    master["template"]["spec"]["restartPolicy"] = "Always"
    cluster.apply(job(master=master, cleanPodPolicy="All"))
    expected = {
        *(
            ("Normal", f"Successful{verb}{kind}")
            for verb in ("Create", "Delete")
            for kind in ("Pod", "Service")
        ),
        ("Normal", "ExitedWithCode"),
        ("Normal", "PyTorchJobSucceeded"),
        ("Warning", "PyTorchJobRestarting"),
        ("Warning", "SetPodTemplateRestartPolicy"),
    }
    until(lambda: cluster.event_reasons() >= expected)
    assert "PyTorchJobSucceeded" in cluster.kubectl("describe", "pytorchjob", "train")


@pytest.mark.exclusive  # Counts the nodes.
def test_a_pod_that_cannot_start_is_explained_on_the_job(cluster):
    cluster.apply(
        job(master=role(image="lab.invalid/missing:1"), worker=role(pod={"nodeSelector": {"no": "node"}}))
    )
    until(lambda: cluster.event_reasons() >= {("Warning", "ImagePullBackOff"), ("Warning", "Unschedulable")})
    shown = cluster.cli("get", "train").stdout
    assert "train-worker-0: Unschedulable: 0/3 nodes are available" in shown
    assert "has not started" in cluster.cli("logs", "train", code=1).stderr


def test_deleting_a_running_pod_fails_never_and_restarts_on_failure(cluster):
    for name, policy in (("strict", "Never"), ("patient", "OnFailure")):
        cluster.apply(job(name, master=cluster.role('trap "exit 0" TERM; gate never', policy=policy)))
    first = cluster.until_state("Running", "patient").chief.pod.metadata.uid
    cluster.until_state("Running", "strict")
    # kubectl's own wait can latch on to the pod that takes the name.
    cluster.kubectl("delete", "pod", "strict-master-0", "patient-master-0", "--wait=false")

    assert "was deleted" in cluster.until_state("Failed", "strict").message
    until(lambda: (chief := cluster.job("patient").chief) and chief.pod.metadata.uid != first)
    cluster.until_state("Running", "patient")


def test_a_failed_job_counts_its_survivors_as_active(cluster):
    cluster.apply(job(master=cluster.role("gate end"), worker=cluster.role("exit 1", policy="Never")))
    cluster.until_state("Failed")
    assert cluster.status()["replicaStatuses"]["Master"]["active"] == 1
    cluster.open_gate("end")
    until(lambda: "active" not in cluster.status()["replicaStatuses"]["Master"])
    assert cluster.job().state == "Failed"


def test_invalid_jobs_fail_by_name_and_harm_no_other(cluster):
    broken = {
        "no-name": (job(master=role(pod={"containers": [{}]})), "template.spec.containers[0].name"),
        "no-template": (job(master={"template": {}}), "has no container"),
        "bad-pod": (job(master=role(pod={"dnsPolicy": "Sometimes"})), "dnsPolicy"),
        "bad-option": (job(master=role(), annotations={"torchrelay/hang-after": "soon"}), "hang-after"),
        "a" * 54: (job(worker=role(replicas=11)), "metadata.name"),
    }
    for name, (manifest, _) in broken.items():
        manifest["metadata"]["name"] = name
        kubectl_apply(cluster, manifest)
    kubectl_apply(cluster, job(master=role()))

    cluster.cli("wait", "train")
    for name, (_, field) in broken.items():
        failed = cluster.until_state("Failed", name)
        assert field in failed.message
        assert failed.manifest["status"]["conditions"][-1]["reason"] == "InvalidPyTorchJobSpec"
    assert len(cluster.cli("list").stdout.splitlines()) == 1 + len(broken) + 1


def test_an_invalid_job_expires_too(cluster):
    kubectl_apply(cluster, job(master=role(name="trainer"), ttlSecondsAfterFinished=1))
    until(lambda: not cluster.objects("pytorchjobs"))
    until(lambda: ("Warning", "InvalidPyTorchJobSpec") in cluster.event_reasons())


def test_apply_takes_over_a_job_that_kubectl_made(idle_cluster):
    manifest = job(worker=role(), activeDeadlineSeconds=500, runPolicy={"suspend": True})
    kubectl_apply(idle_cluster, manifest)
    assert "configured" in idle_cluster.apply(job(worker=role())).stdout
    assert idle_cluster.job().manifest["spec"] == job(worker=role(), runPolicy={"suspend": True})["spec"]


def test_a_bad_edit_does_not_end_a_running_training(cluster):
    cluster.apply(job(master=cluster.role("gate end")))
    cluster.until_state("Running")
    cluster.kubectl("annotate", "pytorchjob/train", "torchrelay/hang-after=soon")
    until(lambda: ("Warning", "InvalidPyTorchJobSpec") in cluster.event_reasons())
    assert cluster.job().state == "Running"
    cluster.kubectl("annotate", "pytorchjob/train", "torchrelay/hang-after-")
    cluster.open_gate("end")
    cluster.cli("wait", "train")


def test_a_refused_pod_is_reported_and_tried_again(cluster):
    cluster.kubectl("create", "quota", "none", "--hard=pods=0")
    until(lambda: cluster.objects("resourcequotas")["none"].get("status"), "the quota to take effect")
    cluster.apply(job(master=role()))
    until(lambda: ("Warning", "FailedCreatePod") in cluster.event_reasons())
    until(lambda: len(cluster.status()["conditions"]) == 2)
    failure, state = cluster.status()["conditions"]
    assert (failure["type"], failure["status"], state["type"]) == ("ReplicaFailure", "True", "Created")
    assert failure["message"].startswith("exceeded quota: none")
    assert "the cluster refuses its pods: exceeded quota: none" in cluster.cli("get", "train").stdout
    assert "quota none" in cluster.cli("wait", "train", "--timeout=1s", code=124).stderr
    cluster.kubectl("delete", "quota", "none")
    cluster.cli("wait", "train")
    assert "ReplicaFailure" not in [each["type"] for each in cluster.status()["conditions"]]


def test_a_job_of_another_manager_or_namespace_is_left_alone(idle_cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBEFLOW_NAMESPACE")  # The flag alone must do it.
    cluster, other = idle_cluster, idle_cluster.create_namespace()
    cluster.apply(job("theirs", master=role(), runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}))
    cluster.apply(job("outside", master=role()), "-n", other)
    cluster.apply(job(master=role()))
    with OperatorProcess(tmp_path / "log", "--namespace", cluster.namespace):
        cluster.cli("wait", "train")
    assert cluster.status("theirs") == {}
    assert "status" not in cluster.client.manifest("outside", namespace=other)


@pytest.mark.own_operator
def test_a_large_job_gets_each_child_with_one_write_and_nothing_is_polled(cluster):
    def requests(method, resource):
        pattern = rf"^request: {method} \S*/{resource}(?!\S*watch=)"
        return len(re.findall(pattern, cluster.operator.log.read_text(), re.MULTILINE))

    cluster.operator.kill()
    cluster.operator.start(sys.executable, "-m", "tests.support.logging_operator")
    cluster.apply(job(worker=role(replicas=70, pod={"schedulerName": "nobody"}), runPolicy={"suspend": True}))
    until(cluster.status, "the operator to have seen the job")
    counted = [("POST", "pods"), ("POST", "services"), ("GET", "pytorchjobs")]
    before = [requests(*each) for each in counted]
    cluster.client.backend.patch(cluster.namespace, "train", {"spec": {"runPolicy": {"suspend": False}}})
    until(lambda: len(cluster.objects("pods")) == len(cluster.objects("services")) == 70)
    assert [requests(*each) - count for each, count in zip(counted, before, strict=True)] == [70, 70, 0]


@pytest.mark.own_operator
def test_sigterm_ends_the_operator_cleanly(cluster):
    until(lambda: "watching" in cluster.operator.log.read_text())
    cluster.operator.process.send_signal(signal.SIGTERM)
    assert cluster.operator.process.wait() == 0
