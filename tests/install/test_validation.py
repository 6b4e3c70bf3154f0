"""What the API server itself refuses, and what it must go on accepting."""

import copy
import json
import uuid
from types import SimpleNamespace

import pytest

from tests.lab import LabError
from tests.support import until
from tests.support.backends import api_path
from tests.support.manifests import job, role
from torchrelay.dialects.registry import normalise
from torchrelay.install.crds import as_replacement, crds_for, render_crds
from torchrelay.install.lifecycle import apply, path_of, read
from torchrelay.kube import Api, find_config
from torchrelay.model.errors import InvalidJob

KUBEDL = "training.kubedl.io/v1alpha1"
MULTIKUEUE = "kueue.x-k8s.io/multikueue"
ROLES = "spec.pytorchReplicaSpecs"


def with_roles(*, api_version="kubeflow.org/v1", name="train", spec=None, **roles):
    return job(name) | {"apiVersion": api_version, "spec": {"pytorchReplicaSpecs": roles, **(spec or {})}}


def kubedl(**fields):
    return with_roles(api_version=KUBEDL, **fields)


ACCEPTED = [
    job(master=role(), worker=role()),
    job("a" * 54, master=role(replicas=1)),
    job(worker=role(), nprocPerNode="auto", elasticPolicy={"minReplicas": 2, "maxReplicas": 2}),
    job(worker=role(resources={"limits": {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": 1}})),
    job(worker=role(securityContext={"runAsUser": 2**31}, livenessProbe={"tcpSocket": {"port": "web"}})),
    job(worker=role(replicas=9), elasticPolicy={"maxReplicas": 3, "nProcPerNode": 2}),
    job(master=role(), backoffLimit=2, cleanPodPolicy="All", runPolicy={"backoffLimit": 2}),
    job(master=role()) | {"metadata": {"generateName": "train-"}},
    kubedl(AIMaster=role(), master=role(), Worker=role(replicas=0)),
]
CORRECTED = [
    (job(worker=role(), nprocPerNode=8), "spec.nprocPerNode"),
    (with_roles(Master=role(), worker=role()), ROLES),
    (with_roles(master=role(), WORKER=role(), spec={"elasticPolicy": {}}), ROLES),
]
TRAINER = f"{ROLES}.Worker.template.spec.containers[0]"
REFUSED = [
    (job(worker=role(env=[{"name": "A", "value": 10}])), f"{TRAINER}.env[0].value"),
    (job(worker=role(args="--fast")), f"{TRAINER}.args"),
    (job(worker=role(ports=[{"containerPort": 2**31}])), f"{TRAINER}.ports[0].containerPort"),
    *(
        (job(worker=role(resources={"limits": {"cpu": amount}})), f"{TRAINER}.resources.limits.cpu")
        for amount in ("2 cores", [1], [], {})
    ),
    (job(worker=role(metadata={"labels": {"a": 1}})), f"{ROLES}.Worker.template.metadata.labels.a"),
    (job(worker=role(), runPolicy={"backoffLimit": 2**31}), "spec.runPolicy.backoffLimit"),
    (kubedl(Worker=role(env=[{"name": "A", "value": True}])), f"{TRAINER}.env[0].value"),
    (job("1st", master=role()), "metadata.name"),
    (job("a.b", master=role()), "metadata.name"),
    (job("a" * 55, master=role()), "metadata.name"),
    (job(), ROLES),
    (with_roles(Master=role(), Chief=role()), ROLES),
    (with_roles(Master=role(), AIMaster=role()), ROLES),
    (with_roles(Worker=role(), worker=role()), ROLES),
    (with_roles(master=role(replicas=2)), ROLES),
    (job(worker=role(replicas=0)), f"{ROLES}.Worker.replicas"),
    (job(worker=role(policy="Sometimes")), f"{ROLES}.Worker.restartPolicy"),
    (job(master=role(), elasticPolicy={}), "spec.elasticPolicy"),
    (
        job(worker=role(), elasticPolicy={"minReplicas": 3, "maxReplicas": 2}),
        "spec.elasticPolicy.minReplicas",
    ),
    (
        job(worker=role(), elasticPolicy={"nProcPerNode": 2}, nprocPerNode="2"),
        "spec.elasticPolicy.nProcPerNode",
    ),
    (job(worker=role(), nprocPerNode="many"), "spec.nprocPerNode"),
    (job(worker=role(), nprocPerNode=0), "spec.nprocPerNode"),
    (job(master=role(), backoffLimit=1, runPolicy={"backoffLimit": 2}), "spec.backoffLimit"),
    (job(master=role(), cleanPodPolicy="All", runPolicy={"cleanPodPolicy": "None"}), "spec.cleanPodPolicy"),
    (job(master=role(), runPolicy={"managedBy": "someone"}), "spec.runPolicy.managedBy"),
    (kubedl(name="1st", Master=role()), "metadata.name"),
    (kubedl(AIMaster=role()), ROLES),
    (kubedl(AIMaster=role(replicas=2), Master=role()), ROLES),
    (kubedl(Master=role(), PS=role()), ROLES),
]


def refused_fields(lab, method, path, body, **params):
    try:
        lab.request(method, path, body, **params)
    except LabError as error:
        status = json.loads(str(error).partition(": ")[2])
        return {cause["field"]: cause["message"] for cause in status["details"]["causes"]}
    return {}


def jobs_path(cluster, manifest):
    return api_path("kubedljobs" if manifest["apiVersion"] == KUBEDL else "pytorchjobs", cluster.namespace)


def test_the_server_refuses_what_the_reader_does_and_names_the_field(idle_cluster):
    def refusals(manifest):
        path = jobs_path(idle_cluster, manifest)
        return refused_fields(idle_cluster.lab, "POST", path, manifest, dryRun="All")

    for manifest in ACCEPTED:
        normalise(manifest)
        assert refusals(manifest) == {}
    for manifest, field in REFUSED:
        with pytest.raises(InvalidJob):
            normalise(manifest)
        assert field in refusals(manifest), manifest
    for manifest, field in CORRECTED:
        assert field in refusals(manifest), manifest
        assert refusals(normalise(manifest)) == {}
    assert refusals(job(worker=role(resources={"limits": {"cpu": True}})))


def test_the_server_keeps_a_templates_unknown_fields(idle_cluster):
    novel = {"novel": {"a": [1]}}
    manifest = job(worker=role(pod=novel, metadata=novel, env=[{"name": "A", **novel}], resources=novel))
    path = jobs_path(idle_cluster, manifest)
    stored = idle_cluster.lab.request("POST", path, manifest, dryRun="All", fieldValidation="Strict")
    assert stored["spec"]["pytorchReplicaSpecs"] == manifest["spec"]["pytorchReplicaSpecs"]


def test_kubectl_apply_can_record_each_crd_in_an_annotation():
    assert all(len(json.dumps(crd)) < 256 * 1024 for crd in render_crds())


@pytest.mark.parametrize(("release", "is_strict"), [("v1.29.8-eks-1", False), ("v1.30.0", True)])
def test_only_a_server_that_spares_stored_jobs_gets_the_strict_crd(release, is_strict):
    text = json.dumps(crds_for(SimpleNamespace(request=lambda *_: {"gitVersion": release})))
    assert ("optionalOldSelf" in text, "nodeSelector" in text) == (is_strict, is_strict)


def test_the_manager_and_the_queue_are_fixed(idle_cluster):
    def refusal(manifest, spec):
        path = f"{jobs_path(idle_cluster, manifest)}/{manifest['metadata']['name']}"
        return " ".join(
            refused_fields(idle_cluster.lab, "PATCH", path, {"spec": spec}, dryRun="All").values()
        )

    queue, other = ({"schedulingPolicy": {"queue": name}} for name in ("night", "day"))
    plain, dls = job(master=role()), kubedl(Master=role(), spec=queue)
    queued = job("queued", master=role(), runPolicy={"managedBy": MULTIKUEUE, **queue})
    for manifest in (plain, queued, dls):
        idle_cluster.lab.request("POST", jobs_path(idle_cluster, manifest), manifest)

    assert not refusal(plain, {"runPolicy": {"managedBy": "kubeflow.org/training-operator", **queue}})
    assert not refusal(queued, {"runPolicy": {"suspend": True}})
    assert "managedBy cannot be changed" in refusal(plain, {"runPolicy": {"managedBy": MULTIKUEUE}})
    assert "managedBy cannot be changed" in refusal(queued, {"runPolicy": {"managedBy": None}})
    assert "queue cannot be changed" in refusal(queued, {"runPolicy": other})
    assert "queue cannot be changed" in refusal(queued, {"runPolicy": {"schedulingPolicy": None}})
    assert "queue cannot be changed" in refusal(dls, other)
    assert "spec.runPolicy.backoffLimit" in refusal(
        plain, {"backoffLimit": 1, "runPolicy": {"backoffLimit": 2}}
    )


def test_scaling_keeps_to_the_elastic_range(idle_cluster):
    idle_cluster.apply(job(worker=role(replicas=2), elasticPolicy={"minReplicas": 1, "maxReplicas": 3}))
    idle_cluster.kubectl("scale", "pytorchjob/train", "--replicas=3")
    with pytest.raises(LabError, match="to maxReplicas"):
        idle_cluster.kubectl("scale", "pytorchjob/train", "--replicas=4")


@pytest.mark.parametrize("ours", render_crds(), ids=lambda crd: crd["spec"]["group"])
def test_over_a_lax_crd_stored_jobs_take_a_status_an_edit_and_deletion(idle_cluster, ours):
    """On a copy in a group of its own, so that the cluster's real CRDs stay as they are."""
    lab, api, group = idle_cluster.lab, Api(find_config(None, None)), f"x{uuid.uuid4().hex[:8]}.invalid"
    [version] = ours["spec"]["versions"]
    real = f"{ours['spec']['group']}/{version['name']}"
    ours = copy.deepcopy(ours)
    ours["metadata"]["name"] = f"copies.{group}"
    ours["spec"] |= {"group": group, "names": {"kind": "Copy", "plural": "copies"}}
    path = f"/apis/{group}/{version['name']}/namespaces/{idle_cluster.namespace}/copies"

    def lax(stored):
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        return [
            {"name": name, "served": True, "storage": name == stored, "schema": anything}
            for name in ("v1beta2", version["name"])
        ]

    def as_copy(manifest, number):
        name = manifest["metadata"].get("name", "train")
        metadata = {"name": f"{name}{number}", "finalizers": ["lab.invalid/held"]}
        return manifest | {"apiVersion": f"{group}/{version['name']}", "kind": "Copy", "metadata": metadata}

    manifests = [*ACCEPTED, *(each for each, _ in (*CORRECTED, *REFUSED))]
    copies = [as_copy(each, number) for number, each in enumerate(manifests) if each["apiVersion"] == real]
    hollow = [as_copy({"metadata": {}} | rest, f"-hollow{len(rest)}") for rest in ({}, {"spec": {}})]
    for each in hollow:
        del each["metadata"]["finalizers"]
    theirs = ours | {"spec": ours["spec"] | {"versions": lax("v1beta2")}}
    lab.request("POST", path_of(ours).rpartition("/")[0], theirs)
    try:
        until(lambda: lab.request("GET", path, check=False))
        for each in (*copies, *hollow):
            lab.request("POST", path, each)
        lab.request("PATCH", path_of(ours), {"spec": {"versions": lax(version["name"])}})

        apply(api, as_replacement(read(api, ours), ours))
        until(lambda: not lab.request("POST", path, as_copy(job(), "new"), check=False, dryRun="All"))
        conditions = [{"type": "Failed", "status": "True"}]
        for each in (*copies, *hollow):
            one = f"{path}/{each['metadata']['name']}"
            lab.request(
                "PUT", f"{one}/status", lab.request("GET", one) | {"status": {"conditions": conditions}}
            )
            if each in hollow:
                lab.request("DELETE", one)
                continue
            edited = lab.request("PATCH", one, {"spec": {"ttlSecondsAfterFinished": 5}})
            assert edited["status"]["conditions"] == conditions
            assert edited["spec"]["pytorchReplicaSpecs"] == each["spec"]["pytorchReplicaSpecs"]
            lab.request("DELETE", one)
            lab.request("PATCH", one, {"metadata": {"finalizers": None}})
        assert lab.request("GET", path)["items"] == []
    finally:
        lab.request("DELETE", path_of(ours))
        api.close()


@pytest.mark.exclusive
def test_jobs_that_an_earlier_release_stored_are_run_suspended_scaled_and_deleted(cluster):
    lab, api, [ours, _] = cluster.lab, Api(find_config(None, None)), render_crds()
    earlier = render_crds(typed_templates=False)[0]
    del earlier["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"]
    trainer = cluster.role("echo >>starts; gate finish", resources={"requests": {"cpu": 0.01}})
    loose = with_roles(master=trainer, worker=trainer, spec={"nprocPerNode": 1})
    mistyped = job("mistyped", worker=role(env=[{"name": "A", "value": 10}]))
    path = jobs_path(cluster, loose)
    cluster.operator.kill()
    try:
        apply(api, earlier)
        for each in (loose, mistyped):
            until(lambda each=each: lab.request("POST", path, each, check=False), "the earlier CRD")
    finally:
        apply(api, ours)
        api.close()
    probe = mistyped | {"metadata": {"name": "probe"}}
    until(lambda: not lab.request("POST", path, probe, check=False, dryRun="All"), "today's CRD")

    cluster.operator.start()
    until(lambda: len(cluster.lines("starts")) == 2, "both roles to run")
    cluster.cli("suspend", "train")
    cluster.until_pods({})
    cluster.cli("scale", "train", "--workers=3")
    cluster.cli("resume", "train")
    cluster.until_pods(dict.fromkeys(("master-0", "worker-0", "worker-1"), "Running"))

    assert "put it in quotes" in cluster.until_state("Failed", "mistyped").message
    assert "has no checkpoints" in cluster.cli("checkpoints", "mistyped", code=1).stderr
    lab.request("PATCH", f"{path}/mistyped", {"spec": {"runPolicy": {"suspend": True}}})
    cluster.kubectl("scale", "pytorchjob/mistyped", "--replicas=2")
    cluster.cli("delete", "train", "mistyped")
    until(lambda: not cluster.objects("pytorchjobs"), "both to go")


def test_kubectl_explains_every_field(idle_cluster):
    def undescribed(schema, path):
        for name, field in schema.get("properties", {}).items():
            if name != "metadata" and not field.get("description"):
                yield f"{path}.{name}"
            if name not in ("metadata", "template", "metrics"):  # kubectl explains those types itself.
                yield from undescribed(field.get("items") or field.get("additionalProperties") or field, name)

    for crd in render_crds():
        assert not list(undescribed(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))
    assert "runPolicy.backoffLimit" in " ".join(idle_cluster.kubectl("explain", "pytorchjobs.spec").split())
