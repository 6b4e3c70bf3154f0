"""Jobs that do not start, each for a real reason."""

import json
import subprocess

import pytest

from tests.explain.asking import (
    SUPERVISED,
    TRAINEE,
    counting_requests,
    create,
    expect,
    newcomers_kubeconfig,
    set_limit,
    submit,
)
from tests.lab import SPARE
from tests.support import kueue, pod_groups, until
from tests.support.backends import TORCHRELAY, OperatorProcess, api_path
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, on_spare, role
from torchrelay import Client

pytestmark = pytest.mark.slow

SLEEP = ["sleep", "600"]


def mounting(name, **source):
    volumes, mounts = [{"name": "data", **source}], [{"name": "data", "mountPath": "/data"}]
    return job(name, worker=role(SLEEP, pod={"volumes": volumes}, volumeMounts=mounts))


def test_pods_that_find_no_node(cluster, blocks):
    """Beside the plain nodes is a tainted one with two GPUs, so the scheduler has two objections."""
    client, lab = cluster.client, cluster.lab
    with lab.spare_node() as node:
        gpus = {"nvidia.com/gpu": "2"}
        lab.request(
            "PATCH", f"/api/v1/nodes/{node}/status", {"status": {"capacity": gpus, "allocatable": gpus}}
        )
        taint = f"{SPARE}={node}:NoSchedule"
        there = [f"--selector={SPARE}={node}", f"--toleration={taint}"]
        submit("hog", "--gpus=2", *there)
        expect(client, "hog", "Running", "is running: 1 of 1 pod is up", verdict="healthy")
        submit("mnist", "--workers=2", "--selector=kubernetes.io/os=linus")
        submit("untolerant", there[0])
        submit("any-gpu", "--gpus=1")
        submit("late", "--gpus=1", *there)
        submit("wide", "--gpus=1", "--workers=3", *there)
        submit("tall", "--gpus=8", *there)
        submit("cpu", "--cpu=999")
        submit("memory", "--memory=900Ti")
        submit("nobody", "--scheduler=absent")

        expect(client, "mnist", "Selector", "cannot start: no node has the label kubernetes.io/os=linus")
        blocks.shows(blocks.run(), varying=r"(?<=The scheduler:).*")
        expect(client, "untolerant", "Taint", f"the taint {taint}", f"--toleration {taint}")
        expect(client, "any-gpu", "Taint", f"the taint {taint}", "Insufficient nvidia.com/gpu", node)
        expect(client, "late", "TooFewGPUs", "no node that it may use has 1 GPU free", "top node")
        expect(
            client, "wide", "TooFewGPUs", "3 pods of 1 GPU, and its nodes have room for only 2", "--workers 2"
        )
        expect(client, "tall", "TooFewGPUs", "8 GPUs, and the largest node that it may use has 2 GPUs")
        expect(client, "cpu", "TooFewResources", "each pod asks for 999 CPUs", "--cpu")
        expect(client, "memory", "TooFewResources", "of memory, and the largest node", "--memory")

        newcomer = Client(kubeconfig=newcomers_kubeconfig(cluster))
        expect(newcomer, "mnist", "Selector", "kubernetes.io/os=linus", "Could not read: nodes, events")
        expect(newcomer, "late", "TooFewGPUs", "1 GPU free")
        expect(newcomer, "untolerant", "Selector", "unless it is tainted", "--toleration")
        expect(newcomer, "hog", "Running", "is running", "Could not read: logs")

        lab.request("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})
        submit("drained", *there)
        expect(client, "drained", "Cordoned", "are cordoned", f"kubectl uncordon {node}")
        expect(client, "nobody", "NoScheduler", "no scheduler named absent", "--scheduler")

    several = cluster.cli("wait", "cpu", "nobody", "--timeout=0s", code=124).stderr
    assert "job cpu cannot start: each pod asks" in several
    assert "job nobody cannot start: no scheduler" in several
    assert "error: 2 of 2 jobs had not finished" in several.splitlines()[-1]
    line = client.why("mnist").summary
    assert f"\nWhy:         {line}\n" in cluster.arena("get", "mnist").stdout
    assert json.loads(cluster.cli("get", "mnist", "-o", "json").stdout)["why"] == line
    with subprocess.Popen([TORCHRELAY, "wait", "mnist"], stderr=subprocess.PIPE, text=True) as waiting:
        try:
            assert waiting.stderr.readline() == f"torchrelay: {line}\n"
        finally:
            waiting.kill()


def test_pods_that_lack_something_and_jobs_that_are_not_let_in(cluster):
    client, namespace = cluster.client, cluster.namespace
    create(cluster, "resourcequotas", "team", spec={"hard": {"requests.example.com/widget": "1"}})
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "7Pi"}}}
    create(cluster, "persistentvolumeclaims", "unbound", spec=claim)
    until(lambda: cluster.objects("resourcequotas")["team"].get("status", {}).get("used"))
    missing = "lab.invalid/missing:1"
    for manifest in (
        mounting("files", secret={"secretName": "keys"}),
        mounting("settings", configMap={"name": "settings"}),
        mounting("no-claim", persistentVolumeClaim={"claimName": "corpus"}),
        mounting("unbound", persistentVolumeClaim={"claimName": "unbound"}),
        mounting("no-folder", hostPath={"path": "/no/such/folder", "type": "Directory"}),
        job("variables", worker=role(SLEEP, envFrom=[{"secretRef": {"name": "wandb"}}])),
        job("account", worker=role(SLEEP, pod={"serviceAccountName": "trainer"})),
        job("paused", worker=role(SLEEP), runPolicy={"suspend": True}),
        kubedl_job("kubedl", master=role(image=missing), worker=role(SLEEP)),
        kubedl_job("overseen", ai_master=role(SLEEP), master=role(SLEEP)),
    ):
        client.create(manifest)
    submit("image", "--workers=2", "--supervise", f"--image={missing}")
    submit("impatient", "--supervise", "--start-deadline=1h", "--retry=0", "--cpu=999")
    submit("quota", "--device=example.com/widget=2")
    submit("sync", "--sync-mode=git", "--sync-source=/missing/app.git")
    submit("resync", "--sync-mode=git", "--sync-source=/missing/app.git", "--supervise", "--retry=0")
    submit("queued", "--queue")
    invalid = job("invalid", worker=role(), annotations=SUPERVISED | {"torchrelay/hang-after": "soon"})
    cluster.lab.request("POST", api_path("pytorchjobs", namespace), invalid)

    expect(client, "impatient", "TooFewResources", "999 CPUs", "Insufficient cpu")
    expect(client, "paused", "Suspended", "is waiting: it is suspended", "torchrelay resume paused")
    expect(client, "queued", "Queue", "kube-queue has not admitted it", verdict="waiting")
    expect(client, "invalid", "InvalidSpec", "'soon' is not a duration", verdict="failed")
    expect(client, "account", "Refused", "there is no service account trainer")
    expect(client, "overseen", "AIMaster", "its AIMaster has not let the trainers start")
    expect(client, "no-claim", "Volume", "claim corpus does not exist")
    expect(client, "unbound", "Volume", "claim unbound is not bound", f"describe pvc unbound -n {namespace}")
    set_limit(client, "impatient", "start-deadline", "2s")
    expect(
        client, "impatient", "StartDeadline", "has failed: only 0 of 1 pods were ready", "Insufficient cpu"
    )
    for name in ("image", "kubedl"):
        expect(
            client,
            name,
            "ImagePull",
            f"cannot start: image {missing} cannot be pulled: the node cannot reach",
            "--image",
        )
    expect(client, "variables", "MissingSecret", f"Secret wandb does not exist in namespace {namespace}")
    expect(client, "files", "MissingSecret", "Secret keys does not exist", "create secret generic keys")
    expect(client, "settings", "MissingConfigMap", "ConfigMap settings does not exist")
    expect(client, "no-folder", "Volume", "volume data cannot be mounted", "/no/such/folder")
    expect(
        client, "sync", "CodeSync", "has failed: its code could not be fetched", "| fatal:", "-c init-code"
    )

    expect(client, "resync", "CodeSync", "has failed: its code could not be fetched", "| fatal:")

    figures = "limited: requests.example.com/widget=1"
    by_event = expect(client, "quota", "Quota", "quota team", figures, "describe resourcequota team")
    selector = "involvedObject.name=quota"
    cluster.lab.request("DELETE", api_path("events", namespace), fieldSelector=selector)  # As after an hour.
    assert expect(client, "quota", "Quota", "quota team", figures).summary == by_event.summary

    create(cluster, "secrets", "wandb")
    expect(client, "variables", "Running", "is running", verdict="healthy")


def test_no_operator_then_a_gang_and_a_queue(idle_cluster, tmp_path):
    """No Volcano or Kueue runs here. The operator makes the PodGroup, and the test says what they would."""
    cluster, client, request = idle_cluster, idle_cluster.client, idle_cluster.lab.request
    client.create(job("gang", worker=role(SLEEP, 2), runPolicy={"schedulingPolicy": {"queue": "research"}}))
    manager = "kueue.x-k8s.io/multikueue"
    remote = job("remote", worker=role(SLEEP), runPolicy={"managedBy": manager})
    request("POST", api_path("pytorchjobs", cluster.namespace), remote)
    cluster.establish(pod_groups.VOLCANO)
    cluster.establish(kueue.WORKLOADS)
    expect(client, "gang", "NoOperator", "cannot start: no operator has taken it up", "torchrelay doctor")
    expect(client, "remote", "NoOperator", f"it is left to {manager}", "runPolicy.managedBy")

    with OperatorProcess(tmp_path / "log", "--gang-scheduler-name=volcano"):
        expect(client, "gang", "Gang", "its gang of 2 pods to queue research", "whether Volcano runs")
        group = f"/apis/scheduling.volcano.sh/v1beta1/namespaces/{cluster.namespace}/podgroups/gang"
        request("PATCH", group, {"status": {"phase": "Pending"}})
        expect(client, "gang", "Gang", "is waiting: Volcano has not admitted", "PodGroup gang is Pending")
        request("PATCH", group, {"status": {"phase": "Inqueue"}})

        client.create(kueue.submitted(job("queued", worker=role(SLEEP))))
        expect(client, "queued", "Queue", "Kueue has not admitted it to queue team", "It has no Workload")
        workload = kueue.Workload(cluster, "queued")
        expect(client, "queued", "Queue", "Kueue has not admitted it", kueue.SHORTAGE, workload.name)

        expect(client, "gang", "Gang", "its gang of 2 pods has not been placed", "PodGroup gang is Inqueue")


@pytest.mark.own_operator
def test_an_operator_that_goes_away(cluster):
    client = cluster.client
    waiter = cluster.role("gate start")["template"]["spec"]
    slow = {"volumes": waiter["volumes"], "initContainers": [waiter["containers"][0] | {"name": "download"}]}
    client.create(job(worker=role(["python", TRAINEE, "train"], pod=slow), annotations=SUPERVISED))
    client.create(job("plain", master=cluster.role("gate start", policy="Never")))
    expect(client, "train", "Starting", "is starting: 0 of 1 pods run", "runs its init container download")
    cluster.until_state("Running", "plain")
    cluster.operator.kill()
    cluster.open_gate("start")
    expect(client, "train", "CoordinatorUnreachable", "cannot reach the coordinator at", "--advertise")
    expect(client, "plain", "NoOperator", "is stuck: its pods have ended, and no operator has noticed")

    cluster.operator.start()
    expect(client, "plain", "Succeeded", "has succeeded")
    answer = expect(client, "train", "Training", "is training: step", "Attempt 1: 1 rank in 1 pod")
    until(lambda: client.why("train").step > answer.step, "a later step")
    newcomer = Client(kubeconfig=newcomers_kubeconfig(cluster))
    expect(newcomer, "train", "Training", "as recorded", "Could not read: the live step")


@pytest.mark.parametrize("size", [24, pytest.param(512, marks=pytest.mark.soak)])
def test_a_large_job_takes_no_more_requests_or_lines(cluster, size):
    client, counts = cluster.client, []
    for name, pods in (("small", 1), ("large", size)):
        client.create(job(name, worker=role(SLEEP, pods, pod=on_spare("nowhere")), annotations=SUPERVISED))
        expect(client, name, "Selector", "nowhere", f"Pods with no node: {pods} of {pods}")
        with counting_requests() as paths:
            answer = client.why(name)
        counts.append((len(paths), len(answer.evidence)))
    assert counts[0] == counts[1]
    assert counts[0][0] <= 12


def test_jobs_that_are_in_other_hands(cluster):
    client, request = cluster.client, cluster.lab.request
    jobs, manager = api_path("pytorchjobs", cluster.namespace), "kueue.x-k8s.io/multikueue"
    held = role(
        SLEEP, 2, pod={"terminationGracePeriodSeconds": 1}, metadata={"finalizers": ["example.com/hold"]}
    )
    client.create(job("held", worker=held))
    cluster.until_state("Running", "held")
    request("DELETE", f"{api_path('pods', cluster.namespace)}/held-worker-1")

    client.create(job("gated", worker=role(SLEEP, pod={"schedulingGates": [{"name": "example.com/turn"}]})))
    expect(client, "gated", "Queue", "is waiting: its pods are held back by example.com/turn")

    request("POST", jobs, job("remote", worker=role(SLEEP), runPolicy={"managedBy": manager}))
    request(
        "PATCH", f"{jobs}/remote/status", {"status": {"conditions": [{"type": "Running", "status": "True"}]}}
    )
    expect(client, "remote", "Running", f"{manager} runs it", "the cluster that has its pods")

    request("PATCH", f"{jobs}/remote", {"metadata": {"finalizers": ["example.com/hold"]}})
    try:
        request("DELETE", f"{jobs}/remote")
        expect(client, "remote", "Stopped", "it is being deleted", "Finalizers hold it: example.com/hold")
    finally:
        request("PATCH", f"{jobs}/remote", {"metadata": {"finalizers": None}})

    expect(client, "held", "Evicted", "held-worker-1 was deleted and has not gone", "example.com/hold")
    assert not cluster.job("held").seems_well
