"""What a PyTorchJob may hold, and its defaults."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.manifests import job, role
from torchrelay import InvalidJob
from torchrelay.dialects.files import read_manifests, require_job
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.dialects.registry import normalise, to_job
from torchrelay.plan.render import render_pod, render_service

MASTER = "spec.pytorchReplicaSpecs.Master"
POD = f"{MASTER}.template.spec"
MAIN = f"{POD}.containers[0]"


def with_roles(**roles):
    return job() | {"spec": {"pytorchReplicaSpecs": roles}}


def with_metadata(**metadata):
    return job(master=role()) | {"metadata": metadata}


WRONG = [
    (job(master=role(), backofLimit=1), "spec.backofLimit", "did you mean 'backoffLimit'?"),
    (job(master=role(), suspend=True), "spec.suspend", "move it under 'runPolicy'"),
    (
        job(master=role(imagePullPolicey="Never")),
        f"{MAIN}.imagePullPolicey",
        "did you mean 'imagePullPolicy'?",
    ),
    (job(master=role(pod={"image": "x"})), f"{POD}.image", "move it under 'containers'"),
    (job(master=role(resources={"gpu": 1})), f"{MAIN}.resources.gpu", "use one of claims, limits, requests"),
    (job(master=role()) | {"sepc": {}}, "sepc", "did you mean 'spec'?"),
    (job(master=role(replicas="1")), f"{MASTER}.replicas", "remove the quotes"),
    (job(master=role(replicas=True)), f"{MASTER}.replicas", "write a whole number"),
    (job(master=role(replicas=2)), f"{MASTER}.replicas", "use 1, and add Workers"),
    (job(worker=role(replicas=0)), "spec.pytorchReplicaSpecs.Worker.replicas", "use 1 or more"),
    (job(worker=role(replicas=10**9)), "spec.pytorchReplicaSpecs.Worker.replicas", "use 10000 or less"),
    (job(master=role(policy="onfailure")), f"{MASTER}.restartPolicy", "did you mean 'OnFailure'?"),
    (job(master=role(args=["--lr", 0.1])), f"{MAIN}.args[1]", "put it in quotes"),
    (job(master=role(args="--lr 0.1")), f"{MAIN}.args", "write a list"),
    (job(master=role(env=[{"name": "A", "value": True}])), f"{MAIN}.env[0].value", "put it in quotes"),
    (job(master=role(env=[{"value": "1"}])), f"{MAIN}.env[0].name", "is missing"),
    (job(master=role(env=[{"name": "A=1"}])), f"{MAIN}.env[0].name", "without '='"),
    (job(master=role(resources={"limits": {"memory": "4GB"}})), f"{MAIN}.resources.limits.memory", "4Gi"),
    (job(master=role(pod={"containers": []})), f"{POD}.containers", "add one named 'pytorch'"),
    (job(master=role(name="trainer")), f"{POD}.containers", "give the training container that name"),
    (job(master=role(imagePullPolicy="always")), f"{MAIN}.imagePullPolicy", "did you mean 'Always'?"),
    (job(master=role(ports=[{"containerPort": 99999}])), f"{MAIN}.ports[0].containerPort", "65535 or less"),
    (job(master=role(image=None)), f"{MAIN}.image", "name the image"),
    (
        job(master=role(volumeMounts=[{"name": "d", "mountPath": "/d"}])),
        f"{MAIN}.volumeMounts[0].name",
        "'volumes'",
    ),
    (
        job(master=role(pod={"initContainers": [{"name": "pytorch", "image": "x"}]})),
        f"{MAIN}.name",
        "rename one",
    ),
    (job(master={"replicas": 1}), f"{MASTER}.template", "is missing"),
    (with_roles(), "spec.pytorchReplicaSpecs", "add a Master, a Worker or both"),
    (with_roles(Workers=role()), "spec.pytorchReplicaSpecs.Workers", "did you mean 'Worker'?"),
    (with_roles(Worker=role(), worker=role()), "spec.pytorchReplicaSpecs.worker", "keep one"),
    (
        job(master=role(), runPolicy={"activeDeadlineSeconds": -1}),
        "spec.runPolicy.activeDeadlineSeconds",
        "0 or more",
    ),
    (job(master=role(), ttlSecondsAfterFinished=-1), "spec.ttlSecondsAfterFinished", "0 or more"),
    (job(master=role(), backoffLimit=1, runPolicy={"backoffLimit": 2}), "spec.backoffLimit", "keep one"),
    (job(master=role(), nprocPerNode=0), "spec.nprocPerNode", "auto, cpu or gpu"),
    (job(master=role(), elasticPolicy={}), "spec.elasticPolicy", "needs a Worker"),
    (
        job(worker=role(), elasticPolicy={"minReplicas": 3, "maxReplicas": 2}),
        "spec.elasticPolicy.minReplicas",
        "2 or less",
    ),
    (
        job(worker=role(), nprocPerNode="2", elasticPolicy={"nProcPerNode": 2}),
        "spec.elasticPolicy.nProcPerNode",
        "keep only",
    ),
    (with_metadata(), "metadata.name", "give the job a name"),
    (with_metadata(name="My_Job"), "metadata.name", "such as 'my-job'"),
    (with_metadata(name="1st"), "metadata.name", "start with a letter"),
    (with_metadata(name="a.b"), "metadata.name", "such as 'a-b'"),
    (with_metadata(name="a\n"), "metadata.name", "such as 'a'"),
    (with_metadata(name="a" * 55), "metadata.name", "use at most 54"),
    (job("a" * 54, worker=role(replicas=11)), "metadata.name", "use at most 53"),
    (with_metadata(name="a", namespace="../b"), "metadata.namespace", "such as 'b'"),
    (with_metadata(name="a", labels={"team": "ml ops"}), "metadata.labels.team", "at most 63 letters"),
    (with_metadata(name="a", creationTimestamp="now", nmae="b"), "metadata.nmae", "did you mean 'name'?"),
    (job(master=role()) | {"kind": "PytorchJob"}, "kind", "not 'PyTorchJob'; write that"),
    (job(master=role()) | {"kind": "ConfigMap"}, "kind", "apply other kinds with kubectl"),
    (job(master=role()) | {"apiVersion": "kubeflow.org/v1beta2"}, "apiVersion", "not 'kubeflow.org/v1'"),
]


@pytest.mark.parametrize(
    ("manifest", "field", "fix"), WRONG, ids=[f"{field}: {fix}" for _, field, fix in WRONG]
)
def test_a_wrong_manifest_names_the_file_the_field_and_the_fix(manifest, field, fix):
    with pytest.raises(InvalidJob) as caught:
        require_job(read_manifests(json.dumps(manifest).encode(), "job.json"))
    [line] = str(caught.value).splitlines()
    assert line.startswith(f"job.json: {field}: ")
    assert fix in line


def test_defaults_are_filled_in_and_never_stored():
    manifest = job(master=role(), worker=role())
    assert normalise(manifest) == manifest
    found = to_job(manifest)
    assert [(each.replicas, each.restart_policy) for each in found.roles.values()] == [(1, "OnFailure")] * 2
    assert (found.policy.clean_pod_policy, found.policy.backoff_limit) == ("None", None)


def test_both_operators_policy_fields_mean_the_same():
    fields = {
        "cleanPodPolicy": "All",
        "backoffLimit": 0,
        "activeDeadlineSeconds": 5,
        "ttlSecondsAfterFinished": 0,
    }
    forms = [
        job(master=role(), **fields),
        job(master=role(), runPolicy=fields),
        job(master=role(), runPolicy=fields, **fields),
    ]
    older, newer, both = (to_job(each).policy for each in forms)
    assert older == newer == both
    assert (older.clean_pod_policy, older.backoff_limit, older.ttl_seconds_after_finished) == ("All", 0, 0)


@pytest.mark.parametrize(
    ("policy", "bounds"), [({}, (3, 3)), ({"minReplicas": 2}, (2, 2)), ({"maxReplicas": 4}, (4, 4))]
)
def test_elastic_bounds_copy_each_other_or_the_workers(policy, bounds):
    elastic = to_job(job(worker=role(replicas=3), elasticPolicy=policy)).elastic
    assert (elastic.min_replicas, elastic.max_replicas) == bounds


def test_a_stored_jobs_unknown_template_fields_reach_its_pods():
    found = to_job(job(master=role(pod={"fromTheFuture": {"a": 1}})))
    assert render_pod(found, found.chief)["spec"]["fromTheFuture"] == {"a": 1}


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (job(master=role(env=[{"name": "MASTER_PORT", "value": "1"}])), ["MASTER_PORT: set for each pod"]),
        (job(worker=role(replicas=2)), ["no rank or address"]),
        (job(master=role(["python", "train.py"]), nprocPerNode="2"), ["RANK counts pods"]),
        (job(master=role(["sh", "-c", "torchrun train.py"]), nprocPerNode="2"), []),
    ],
)
def test_advice(manifest, words):
    notes = list(KUBEFLOW.advice(to_job(manifest)))
    assert len(notes) == len(words)
    assert all(word in note for word, note in zip(words, notes, strict=True))


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


FULL = job(
    master=role(
        env=[{"name": "A", "value": "1"}], ports=[{"containerPort": 1}], metadata={"labels": {"a": "b"}}
    ),
    worker=role(replicas=2, policy="ExitCode", resources={"limits": {"nvidia.com/gpu": 1}}),
    runPolicy={"backoffLimit": 1, "schedulingPolicy": {"minResources": {"cpu": 1}}},
    elasticPolicy={"minReplicas": 1, "rdzvConf": [{"key": "a", "value": "b"}]},
    nprocPerNode="2",
) | {
    "metadata": {
        "name": "a",
        "labels": {"a": "b"},
        "creationTimestamp": "2026-01-02T03:04:05Z",
        "generateName": "a",
    }
}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.data(), JSON_VALUES)
def test_any_value_anywhere_is_refused_in_one_line_or_gives_pods(data, value):
    manifest = copy.deepcopy(FULL)
    parent, key = data.draw(st.sampled_from(list(places_in(manifest))))
    parent[key] = value
    try:
        found = to_job(normalise(manifest))
    except InvalidJob as error:
        line = str(error)
    else:
        line = render_pod(found, found.chief)["kind"] + render_service(found, found.chief)["kind"]
    assert line.isprintable()
