"""An administrator's days with the operator, on the real cluster."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from scripts.chart import CHART
from tests.lab import NON_ROOT, OPERATOR_IMAGE
from tests.support import until
from tests.support.backends import OperatorProcess, api_path, refusal
from tests.support.deployed import NAME, DeployedOperator
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, role
from tests.support.supervised import Training
from torchrelay.dialects.kubedl import FINALIZER
from torchrelay.model.meta import controller_reference

NEWER_IMAGE = "lab.invalid/torchrelay:2"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
OURS = "deployments,services,serviceaccounts,poddisruptionbudgets,roles,rolebindings"


def doctor(cluster, *flags, code):
    return findings_in(cluster.cli("doctor", *flags, code=code).stdout)


def findings_in(output):
    """Each check's verdict and text."""
    lines = (line.split(None, 2) for line in output.splitlines())
    return {name: (status, text) for status, name, text in lines}


def verdicts(results):
    return {status for status, _ in results.values()}


def follow(cluster, advice):
    """Run each kubectl command in it, as it is written."""
    env = os.environ | cluster.lab.env
    for part in advice.split(". Also, "):
        subprocess.run(["sh", "-c", f"kubectl{part.partition(': kubectl')[2]}"], env=env, check=True)


def left_behind(cluster, *namespaces):
    listed = (
        cluster.lab.kubectl("get", OURS, "-n", each, "-l", "app.kubernetes.io/name=torchrelay", "-o", "name")
        for each in namespaces
    )
    return "".join(listed).split()


def start_elastic_job(cluster, **fields):
    """KubeDL's, whose one pod gets the operator's finalizer. It is never scheduled."""
    elastic = job(
        "elastic",
        master=role(pod={"schedulerName": "nobody"}, **fields),
        annotations={"kubedl.io/enable-elastic-training": "true"},
    )
    cluster.apply(elastic | {"apiVersion": "training.kubedl.io/v1alpha1"})
    until(lambda: FINALIZER in finalizers(cluster).get("elastic-master-0", ()), "the finalizer")


def start_other_kinds_pod(cluster):
    """As KubeDL's TFJob has."""
    owner = cluster.lab.request("GET", f"{api_path('serviceaccounts', cluster.namespace)}/default")
    reference = controller_reference("v1", "ServiceAccount", "default", owner["metadata"]["uid"])
    metadata = {
        "name": "foreign",
        "labels": {"group-name": "training.kubedl.io"},
        "finalizers": [FINALIZER],
        "ownerReferences": [reference],
    }
    pod = role(pod={"schedulerName": "nobody"}, metadata=metadata)["template"]
    cluster.lab.request("POST", api_path("pods", cluster.namespace), pod)


def finalizers(cluster):
    held = {name: pod["metadata"].get("finalizers") for name, pod in cluster.objects("pods").items()}
    return {name: each for name, each in held.items() if each}


def start_other_operator(cluster, name):
    """Its name and its flags, for this namespace alone. Its pod is never scheduled. Returns its namespace."""
    home = cluster.create_namespace()
    labels = {"app": name}
    template = role(
        None,
        image=f"lab.invalid/mirror/{name}:v1",
        args=[f"--namespace={cluster.namespace}"],
        metadata={"labels": labels},
        pod={"schedulerName": "nobody"},
    )["template"]
    deployment = {
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    cluster.lab.request("POST", api_path("deployments", home), deployment)
    return home


@contextmanager
def kubeflows_operator_in(cluster):
    """With its webhook, whose configuration is named after the namespace that this yields."""
    home = start_other_operator(cluster, "training-operator")
    webhooks = [
        {
            "name": f"validator.{kind}.training-operator.kubeflow.org",
            "clientConfig": {"service": {"namespace": home, "name": "training-operator"}},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
            "rules": [
                {
                    "apiGroups": ["kubeflow.org"],
                    "apiVersions": ["v1"],
                    "operations": ["*"],
                    "resources": [f"{kind}s"],
                }
            ],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        for kind in ("pytorchjob", "tfjob")
    ]
    cluster.lab.request("POST", WEBHOOKS, {"metadata": {"name": home}, "webhooks": webhooks})
    try:
        yield home
    finally:
        cluster.lab.request("DELETE", f"{WEBHOOKS}/{home}")


@pytest.fixture
def kubeflows_operator(idle_cluster):
    with kubeflows_operator_in(idle_cluster) as home:
        yield f"{WEBHOOKS}/{home}"


@pytest.mark.slow
def test_replace_train_upgrade_and_uninstall(idle_cluster, kubeflows_operator, blocks):
    cluster, operator = idle_cluster, DeployedOperator(idle_cluster)
    home = operator.namespace
    blocks.fill({"ml-ops": home}, research=cluster.namespace, IMAGE=OPERATOR_IMAGE, NEW_IMAGE=NEWER_IMAGE)
    refused = operator.install(f"--image={OPERATOR_IMAGE}", code=1)
    assert ("training-operator runs the same jobs" in refused.stderr, refused.stdout) == (True, "")
    before = doctor(cluster, "-n", cluster.namespace, code=1)
    assert [status for status, _ in before.values()] == ["ok", "FAIL", "FAIL"]
    follow(cluster, before["rivals"][1])
    [kept] = cluster.lab.request("GET", kubeflows_operator)["webhooks"]
    assert "tfjob" in kept["name"]

    blocks.step("torchrelay install")
    report = blocks.step("torchrelay doctor")
    blocks.shows(report)
    healthy = findings_in(report)
    assert (list(healthy), verdicts(healthy)) == (
        ["crds", "rights", "operator", "rivals", "coordinator"],
        {"ok"},
    )
    until(lambda: not cluster.objects("pods"), "the doctor's pod to go")
    training = Training(cluster, lost_after="30s")

    older = {pod["metadata"]["name"] for pod in operator.pods}
    operator.log.read_text()
    cluster.lab.image(NEWER_IMAGE, user=NON_ROOT)
    upgraded = blocks.step("torchrelay install")
    assert upgraded.endswith(f"for {cluster.namespace}.\n"), "it keeps the settings"
    until(lambda: not older & {pod["metadata"]["name"] for pod in operator.pods}, "the old replicas to go")
    assert (training.state.attempt.number, training.state.attempt.stopped_at) == (1, None)
    # Only agents that have found the new leader can be told to restart.
    training.inflict("exception")
    training.until_training(2)
    assert (training.state.last_cause.kind, training.state.retries_used) == ("Exception", 1)
    operator.check_log()

    start_elastic_job(cluster, metadata={"finalizers": ["lab.invalid/other"]})
    start_other_kinds_pod(cluster)
    blocks.step("torchrelay uninstall")
    assert finalizers(cluster) == {"elastic-master-0": ["lab.invalid/other"], "foreign": [FINALIZER]}
    cluster.kubectl("patch", "pod/elastic-master-0", "-p", '{"metadata": {"finalizers": null}}')
    assert left_behind(cluster, home, cluster.namespace) == []
    assert {pod["status"]["phase"] for pod in operator.pods} <= {"Succeeded"}
    assert cluster.job().state == "Running"
    assert "no operator is installed" in refusal("uninstall", "-n", home)

    operator.install(f"--image={OPERATOR_IMAGE}", "--replicas=1")
    cluster.open_gate("finish")
    cluster.cli("wait", "train")
    assert training.state.attempt.number == 2
    uids = {each.pod.metadata.uid for each in cluster.job().instances}
    assert uids == {each.pod.metadata.uid for each in training.pods.values()}


def test_an_install_that_cannot_work_makes_nothing(idle_cluster):
    operator, image = DeployedOperator(idle_cluster), f"--image={OPERATOR_IMAGE}"
    values = idle_cluster.folder / "values.yaml"
    values.write_text("tolerations: [{operator: Sometimes}]")
    cases = {
        "--monitoring": "install the Prometheus Operator",
        f"--values={values}": "tolerations",
        "--watch-namespace=missing": 'namespaces "missing" not found',
    }
    for flag, advice in cases.items():
        [line] = operator.install(image, "--no-crds", "--ignore-rivals", flag, code=1).stderr.splitlines()
        assert advice in line
    assert left_behind(idle_cluster, operator.namespace, idle_cluster.namespace) == []


def test_who_may_see_one_namespace_is_told_what_was_not_checked(idle_cluster):
    cluster = idle_cluster
    cluster.kubectl("create", "rolebinding", "ada", "--clusterrole=admin", "--user=ada")
    until(lambda: cluster.kubectl("auth", "can-i", "list", "pods", "--as=ada", check=False) == "yes\n")
    config = cluster.write_kubeconfig(cluster.folder / "ada", {"token": cluster.lab.token, "as": "ada"})
    results = doctor(cluster, "--config", config, code=1)
    assert [status for status, _ in results.values()] == ["skipped", "FAIL", "skipped"]
    flags = [f"--config={config}", f"--image={OPERATOR_IMAGE}", f"--watch-namespace={cluster.namespace}"]
    assert "add --no-crds" in cluster.cli("install", *flags, code=1).stderr
    assert left_behind(cluster, cluster.namespace) == []


@pytest.mark.soak
def test_doctor_names_each_fault(idle_cluster):
    cluster, operator = idle_cluster, DeployedOperator(idle_cluster)
    home = operator.namespace
    stuck = operator.install("--image=lab.invalid/missing:1", "--no-crds", "--timeout=15s", code=1)
    assert "lab.invalid/missing:1" in stuck.stderr
    results = doctor(cluster, "-n", home, code=1)
    assert (results["operator"][0], results["coordinator"][0]) == ("FAIL", "skipped")
    assert "lab.invalid/missing:1" in results["operator"][1]

    operator.install(f"--image={OPERATOR_IMAGE}")
    cluster.kubectl("patch", "role", NAME, "--type=json", "-p", '[{"op": "remove", "path": "/rules/1"}]')
    cluster.lab.request(
        "PATCH", f"{api_path('services', home)}/{NAME}", {"spec": {"selector": {"no": "pod"}}}
    )
    results = doctor(cluster, "-n", home, code=1)
    assert [name for name, (status, _) in results.items() if status == "FAIL"] == ["rights", "coordinator"]
    assert "may not update pytorchjobs.kubeflow.org/status" in results["rights"][1]
    assert "cannot reach" in results["coordinator"][1]

    cluster.cli(*results["rights"][1].split("'")[1].split()[1:])
    assert verdicts(doctor(cluster, "-n", home, code=0)) == {"ok"}


@pytest.mark.soak
@pytest.mark.exclusive
def test_cluster_wide_by_default_and_then_narrowed(idle_cluster, blocks):
    cluster = idle_cluster

    def cluster_wide():
        kinds = "clusterroles,clusterrolebindings"
        return cluster.lab.kubectl("get", kinds, "-l", "app.kubernetes.io/name=torchrelay", "-o", "name")

    def may(verb, user):
        return cluster.kubectl("auth", "can-i", verb, "pytorchjobs", f"--as={user}", check=False) == "yes\n"

    blocks.fill(IMAGE=OPERATOR_IMAGE)
    blocks.step("torchrelay install")
    try:
        assert verdicts(findings_in(blocks.step("torchrelay doctor"))) == {"ok"}
        assert "another torchrelay" in refusal(
            "install", f"--image={OPERATOR_IMAGE}", "-n", cluster.namespace
        )
        cluster.apply(job(master=role()))
        cluster.cli("wait", "train")
        for level in ("view", "edit"):
            cluster.kubectl("create", "rolebinding", level, f"--clusterrole={level}", f"--user={level}")
        until(lambda: may("create", "edit") and may("list", "view"))
        assert not may("create", "view")

        cluster.cli("install", "-n", "torchrelay-system", f"--watch-namespace={cluster.namespace}")
        assert cluster_wide() == ""
        cluster.apply(job("second", master=role()))
        cluster.cli("wait", "second")
    finally:
        cluster.cli("uninstall")
    assert left_behind(cluster, "torchrelay-system", cluster.namespace) == []


@pytest.mark.soak
@pytest.mark.exclusive
@pytest.mark.parametrize("tool", ["kubeflow", "kubedl"])
def test_moving_from(tool, idle_cluster, blocks, tmp_path):
    cluster = idle_cluster
    make_job = job if tool == "kubeflow" else kubedl_job
    with OperatorProcess(tmp_path / "log"):  # It makes the pods, as the rival's stand-in cannot.
        cluster.apply(make_job(master=cluster.role("echo started >>starts; gate finish")))
        cluster.until_state("Running")
    pod = cluster.objects("pods")["train-master-0"]["metadata"]["uid"]

    blocks.fill(IMAGE=OPERATOR_IMAGE)
    with ExitStack() as stack:
        stack.callback(cluster.cli, "uninstall", code=None)
        if tool == "kubeflow":
            home = stack.enter_context(kubeflows_operator_in(cluster))
            blocks.fill({"-n kubeflow": f"-n {home}", "validator.training-operator.kubeflow.org": home})
            status, advice = findings_in(blocks.step("torchrelay doctor", code=1))["rivals"]
            assert (status, advice.count("kubectl")) == ("FAIL", 2)
            blocks.run()
        else:
            home = start_other_operator(cluster, "kubedl")
            blocks.fill({"kubedl-system": home})
            assert f"kubectl scale -n {home} deployment/kubedl" in refusal(
                "install", f"--image={OPERATOR_IMAGE}"
            )
            blocks.step("kubectl scale")
        blocks.step("torchrelay install")
        assert verdicts(findings_in(blocks.step("torchrelay doctor"))) == {"ok"}
        cluster.open_gate("finish")
        cluster.cli("wait", "train")
    assert cluster.objects("pods")["train-master-0"]["metadata"]["uid"] == pod
    assert cluster.lines("starts") == ["started"]


@pytest.mark.soak
def test_helm_installs_upgrades_and_leaves_no_finalizer(idle_cluster, blocks):
    cluster, home = idle_cluster, DeployedOperator(idle_cluster).namespace
    Path("charts").symlink_to(CHART.parent)
    blocks.fill({"ml-ops": home}, research=cluster.namespace, IMAGE=OPERATOR_IMAGE)
    blocks.write("values.yaml")
    blocks.run()
    assert verdicts(doctor(cluster, "-n", home, code=0)) == {"ok"}
    assert "use 'helm uninstall'" in refusal("uninstall", "-n", home)
    assert "use 'helm upgrade'" in refusal("install", "-n", home, "--replicas=1")
    start_elastic_job(cluster)
    held = cluster.objects("pods")["elastic-master-0"]["metadata"]["uid"]

    blocks.step("helm upgrade")
    assert "--network-policies" in cluster.lab.kubectl("get", "deployment", NAME, "-n", home, "-o", "json")
    blocks.step("helm uninstall")
    assert finalizers(cluster) == {}
    assert cluster.objects("pods")["elastic-master-0"]["metadata"]["uid"] == held
    assert list(cluster.objects("kubedljobs")) == ["elastic"]
    assert left_behind(cluster, home, cluster.namespace) == []
