"""Installing the operator for TrainJobs, beside and in place of Kubeflow Trainer."""

import json
from contextlib import ExitStack

import pytest

from scripts.chart import CHART
from tests.install.test_chart import helm
from tests.install.test_lifecycle import doctor, findings_in, start_other_operator, verdicts
from tests.support import until
from tests.support.backends import OperatorProcess, refusal
from tests.support.deployed import OPERATOR_IMAGE, DeployedOperator
from tests.support.train_jobs import API_VERSION, WORKSPACE, claim_policy, replicated_job, runtime, train_job
from torchrelay.install.train_jobs import CRD_NAMES
from torchrelay.model.meta import controller_reference

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
STOCK = f"/apis/{API_VERSION}/clustertrainingruntimes/torch-distributed"


def create(cluster, *manifests):
    cluster.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, manifests)))


@pytest.mark.own_operator
def test_the_operator_leaves_train_jobs_alone_without_its_flag_and_while_they_have_a_jobset(
    idle_cluster, tmp_path
):
    cluster = idle_cluster
    create(
        cluster, runtime(), *(train_job(name, trainer={"command": ["true"]}) for name in ("train", "theirs"))
    )
    uid = cluster.objects("trainjobs")["theirs"]["metadata"]["uid"]
    metadata = {
        "name": "theirs",
        "ownerReferences": [controller_reference(API_VERSION, "TrainJob", "theirs", uid)],
    }
    create(cluster, {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata})
    with OperatorProcess(tmp_path / "log") as operator:
        cluster.submit("true", name="plain")
        cluster.cli("wait", "plain")
        assert list(cluster.objects("pytorchjobs")) == ["plain"]
        operator.kill()
        operator.arguments.append("--trainjobs")
        operator.start()
        cluster.cli("wait", "train")
        until(lambda: "kubectl delete jobset theirs" in operator.log.read_text(), "the advice")
        assert "theirs" not in cluster.objects("pytorchjobs")
        cluster.kubectl("delete", "jobset", "theirs")
        cluster.cli("wait", "theirs")


@pytest.mark.soak
@pytest.mark.exclusive
def test_moving_from_trainer(idle_cluster, blocks):
    cluster, request = idle_cluster, idle_cluster.lab.request
    home = start_other_operator(cluster, "trainer-controller-manager")
    for kind, name in (("Validating", "validator"), ("Mutating", "defaulter")):
        hook = {
            "name": f"{name}.trainjob.trainer.kubeflow.org",
            "clientConfig": {"service": {"namespace": home, "name": "gone"}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": f"{kind}WebhookConfiguration"}
        create(cluster, head | {"metadata": {"name": f"{name}.trainer.kubeflow.org"}, "webhooks": [hook]})
    blocks.fill(
        {"kubeflow-system": home, "kubeflow-trainer-controller": "trainer-controller"}, IMAGE=OPERATOR_IMAGE
    )
    with ExitStack() as stack:
        stack.callback(cluster.cli, "install", "--trainjobs-only")
        stack.callback(request, "DELETE", STOCK)
        stack.callback(cluster.cli, "uninstall", code=None)
        for kind, name in (("validating", "validator"), ("mutating", "defaulter")):
            stack.callback(
                cluster.kubectl,
                "delete",
                f"{kind}webhookconfiguration/{name}.trainer.kubeflow.org",
                check=False,
            )
        # One CRD is Kubeflow's own, one is missing, and the stock runtime has another image.
        theirs = {"metadata": {"annotations": {"controller-gen.kubebuilder.io/version": "v0"}}}
        version = request("PATCH", f"{CRDS}/{CRD_NAMES[0]}", theirs)["metadata"]["resourceVersion"]
        theirs = {"metadata": {"annotations": {"controller-gen.kubebuilder.io/version": None}}}
        stack.callback(request, "PATCH", f"{CRDS}/{CRD_NAMES[0]}", theirs)
        cluster.kubectl("delete", "crd", CRD_NAMES[-1])
        request("PATCH", STOCK, {"spec": {"mlPolicy": {"numNodes": 7}}})

        assert "Kubeflow Trainer's controller runs" in cluster.cli("doctor", "--trainjobs", code=1).stdout
        assert "Kubeflow Trainer's controller runs" in refusal(
            "install", f"--image={OPERATOR_IMAGE}", "--trainjobs"
        )
        cluster.cli("install", f"--image={OPERATOR_IMAGE}", "--trainjobs", "--ignore-rivals", "--no-crds")
        findings = doctor(cluster, code=1)
        assert (findings["rivals"][0], findings["rivals"][1].count("kubectl")) == ("FAIL", 3)
        assert findings["trainjobs"][1].startswith(f"{CRD_NAMES[-1]} is missing")
        cluster.cli("uninstall")

        blocks.run()
        changes = blocks.step("torchrelay install")
        assert (CRD_NAMES[0] in changes, CRD_NAMES[-1] in changes) == (False, True)
        assert request("GET", f"{CRDS}/{CRD_NAMES[0]}")["metadata"]["resourceVersion"] == version
        assert request("GET", STOCK)["spec"]["mlPolicy"]["numNodes"] == 7
        assert verdicts(findings_in(blocks.step("torchrelay doctor"))) == {"ok"}

        # The operator's own permissions do for all that it makes, and the role `edit` for a user's.
        rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
        user = ("--config", cluster.user_with(rule, cluster_role="edit"))
        jobs = (
            replicated_job("dataset-initializer", ["true"]),
            replicated_job(after=["dataset-initializer"]),
        )
        its_runtime = runtime(*jobs, volumeClaimPolicies=[claim_policy()])
        cluster.apply(
            {"kind": "List", "items": [its_runtime, train_job(trainer={"command": ["true"]})]}, *user
        )
        cluster.cli("wait", "train", *user)
        until(lambda: cluster.objects("trainjobs")["train"]["status"].get("conditions"), "its condition")
        assert list(cluster.objects("persistentvolumeclaims")) == [f"{WORKSPACE['name']}-train"]
        stock = train_job("stock", suspend=True)
        stock["spec"]["runtimeRef"] = {"name": "torch-distributed"}
        cluster.apply(stock, *user)
        cluster.until_state("Suspended", "stock")


@pytest.mark.soak
@pytest.mark.exclusive
def test_helms_hook_installs_what_train_jobs_lack(idle_cluster):
    cluster, home = idle_cluster, DeployedOperator(idle_cluster).namespace
    cluster.cli("install", "--crds-only")
    cluster.kubectl("delete", "crd", *CRD_NAMES)
    values = f"--set=image={OPERATOR_IMAGE},watchNamespace={cluster.namespace},trainjobs=true"
    try:
        installed = helm(
            "install", "torchrelay", CHART, "-n", home, values, "--take-ownership", "--wait", "--timeout=2m"
        )
        assert installed.returncode == 0, installed.stderr
        assert verdicts(doctor(cluster, "-n", home, code=0)) == {"ok"}
    finally:
        helm("uninstall", "torchrelay", "-n", home, "--wait")
        cluster.cli("install", "--crds-only", "--trainjobs")
