"""The commands, on a job that Kueue manages. The tests play Kueue's part."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.explain.asking import SUPERVISED, expect
from tests.lab import BASE_IMAGE
from tests.support import kueue, until
from tests.support.manifests import job, role
from torchrelay import Client, PyTorchJobBuilder, TorchrelayError

MINE = {"key": "mine", "operator": "Exists"}
UNPLACED = {"schedulerName": "none"}


@pytest.fixture
def notes():
    return []


@pytest.fixture
def client(idle_cluster, notes):
    idle_cluster.establish(kueue.WORKLOADS)
    with Client(notify=notes.append) as client:
        yield client


def pod_spec(manifest):
    return manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]


def apply(cluster, client, manifest):
    file = cluster.folder / "job.json"
    file.write_text(json.dumps(manifest))
    [applied] = client.apply(file)
    return applied


@pytest.mark.parametrize("creator", ["apply", "kubectl", "a client that keeps no record"])
def test_apply_of_the_unchanged_file_leaves_an_admitted_job_alone(idle_cluster, client, creator):
    manifest = kueue.submitted(job(worker=role(pod={"tolerations": [MINE]})))
    if creator == "apply":
        apply(idle_cluster, client, manifest)
    elif creator == "kubectl":
        idle_cluster.kubectl("apply", "-f", "-", input=json.dumps(manifest))
    else:
        client.create(manifest)
    kueue.Workload(idle_cluster).admit()
    before = client.manifest("train")
    outcome, after = apply(idle_cluster, client, manifest)
    assert (outcome, after["spec"]) == ("unchanged", before["spec"])
    assert pod_spec(after)["tolerations"] == [MINE, kueue.TOLERATION]


def test_apply_removes_what_the_file_dropped_and_keeps_what_others_added(idle_cluster, client):
    own = {"tolerations": [MINE], "nodeSelector": {"disk": "fast"}, "hostIPC": True}
    variables = [{"name": name, "value": "1"} for name in "AB"]
    first = job(master=role(), worker=role(pod=own, env=variables), annotations={"old": "1"}, backoffLimit=1)
    apply(idle_cluster, client, kueue.submitted(first))
    kueue.Workload(idle_cluster).admit()
    theirs, containers = {"name": "PROXY", "value": "x"}, pod_spec(client.manifest("train"))["containers"]
    containers[0]["env"].append(theirs)
    roles = {"Worker": {"template": {"spec": {"containers": containers}}}}
    client.patch(
        "train", {"metadata": {"annotations": {"theirs": "1"}}, "spec": {"pytorchReplicaSpecs": roles}}
    )

    changed = {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    outcome, after = apply(idle_cluster, client, kueue.submitted(job(worker=role(env=[changed]))))
    expected = kueue.admitted(job(worker=role(env=[changed, theirs])))
    assert (outcome, after["spec"]) == ("configured", expected["spec"])
    assert after["metadata"]["annotations"].keys() & {"old", "theirs"} == {"theirs"}


def test_apply_takes_a_job_that_is_too_large_for_the_record(idle_cluster, client):
    variables = [{"name": name, "value": "x" * 100_000} for name in "ABC"]
    for env in (variables[:1], variables, variables[:2], variables[1:2]):
        assert (
            pod_spec(apply(idle_cluster, client, job(worker=role(env=env))).manifest)["containers"][0]["env"]
            == env
        )


def test_suspend_resume_and_scale_go_through_the_workload(cluster, client, notes):
    sizes = {"minReplicas": 1, "maxReplicas": 3}
    worker = role(replicas=2, pod=UNPLACED)
    client.create(kueue.submitted(job(worker=worker, annotations=SUPERVISED, elasticPolicy=sizes)))
    assert "Kueue admits it only when all 2 pods fit" in notes[-1]
    with pytest.raises(TorchrelayError, match="no Workload"):
        client.resume("train")
    workload = kueue.Workload(cluster)
    assert cluster.until_state("Suspended").status == client.list()[0].status == "QUEUING"
    expect(client, "train", "Queue", "Kueue has not admitted it", kueue.SHORTAGE, "admits all 2 or none")
    client.resume("train")
    assert client.manifest("train")["spec"]["runPolicy"]["suspend"], "only Kueue starts it"

    workload.admit()
    until(lambda: len(cluster.pods()) == 2, "its pods")
    admitted = client.manifest("train")["spec"]
    with pytest.raises(TorchrelayError, match="suspend it, scale it and resume it"):
        client.scale("train", 3)
    client.suspend("train")
    with ThreadPoolExecutor() as pool:
        scaling = pool.submit(client.scale, "train", 3)
        until(lambda: "release its quota" in notes[-1], "scale to wait")
        assert (workload.is_active, cluster.job().manifest["spec"]) == (False, admitted)
        workload.stop()
        workload.release("Deactivated", "The workload is deactivated")
    assert scaling.result()["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] == 3
    assert cluster.until_state("Suspended").status == client.list()[0].status == "SUSPENDED"
    expect(client, "train", "Suspended", "out of Kueue's queue team", "torchrelay resume train")
    client.resume("train")
    assert (workload.is_active, cluster.job().status, cluster.pods()) == (True, "QUEUING", {})


def test_a_user_who_may_not_change_workloads_is_told_how(idle_cluster, client):
    cluster = idle_cluster
    client.create(kueue.submitted(job(worker=role())))
    client.create(job("free", worker=role()))
    workload = kueue.Workload(cluster)
    workload.admit()
    config = cluster.write_kubeconfig(cluster.folder / "ada", {"token": cluster.lab.token, "as": "ada"})

    def refusal(name):
        try:
            with Client(kubeconfig=str(config)) as ada:
                ada.suspend(name)
        except TorchrelayError as error:
            return str(error)
        return ""

    for name, rule, advice in (
        ("jobs", ("--verb=*", "--resource=pytorchjobs.kubeflow.org"), "'list' and 'patch' on workloads"),
        ("view", ("--verb=list", "--resource=workloads"), f"kueuectl stop workload {workload.name}"),
    ):
        cluster.kubectl("create", "role", name, *rule)
        cluster.kubectl("create", "rolebinding", name, f"--role={name}", "--user=ada")
        until(lambda advice=advice: advice in refusal("train"), advice)
        assert refusal("free") == ""
    assert [client.manifest(name)["spec"]["runPolicy"]["suspend"] for name in ("train", "free")] == [
        False,
        True,
    ]


def test_replace_stops_the_old_job_through_its_workload(idle_cluster, client):
    client.create(kueue.submitted(job(worker=role())))
    workload = kueue.Workload(idle_cluster)
    workload.admit()
    built = PyTorchJobBuilder().name("train").image(BASE_IMAGE).command("true").build()
    client.submit(built, replace=True)
    assert not workload.is_active


def test_why_names_the_image_after_a_pods_ready_timeout(cluster, client):
    client.create(kueue.submitted(job(worker=role(image="lab.invalid/missing:1"))))
    workload = kueue.Workload(cluster)
    workload.admit()
    until(lambda: any(each.problems for each in cluster.job().instances), "the pull to fail")
    until(lambda: any("Image" in reason for _, reason in cluster.event_reasons()), "the operator to see it")
    workload.stop()
    cluster.until_pods({})
    workload.release("PodsReadyTimeout", "Exceeded the PodsReady timeout")
    expect(client, "train", "Queue", "lab.invalid/missing:1", "not ready in time", "Kueue tries it again")
    workload.deactivate()
    workload.release("DeactivatedDueToRequeuingLimitExceeded", "The workload is deactivated")
    expect(client, "train", "Queue", "lab.invalid/missing:1", "then resume it", verdict="stuck")
