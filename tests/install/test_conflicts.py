"""Which workloads count as another operator of the namespace `research`."""

import pytest

from torchrelay.install.conflicts import conflicts_in
from torchrelay.install.manifests import render
from torchrelay.install.settings import Settings

TRAINING = "ghcr.io/kubeflow/training-v1/training-operator:v1-5170a36"
OLDER = "gcr.io/kubeflow-images-public/pytorch-operator:v1.0.0"
KUBEDL = "mirror.invalid:5000/kubedl/kubedl@sha256:0f"
OWN_NAMESPACE = {"name": "KUBEFLOW_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}


def workload(image, *args, replicas=1, namespace="kubeflow", env=()):
    pod = {"containers": [{"image": image, "args": list(args), "env": list(env)}]}
    return {
        "metadata": {"name": "old", "namespace": namespace},
        "spec": {"replicas": replicas, "template": {"spec": pod}},
    }


def ours(namespace, watched):
    objects = render(Settings(image="any", watch_namespace=watched, crds=False), namespace)
    return next(each for each in objects if each["kind"] == "Deployment")


@pytest.mark.parametrize(
    ("candidate", "is_conflict"),
    [
        pytest.param(workload(TRAINING), True, id="training-operator"),
        pytest.param(workload(TRAINING, replicas=0), False, id="stopped"),
        pytest.param(workload(TRAINING, "--enable-scheme=tfjob"), False, id="kept for other kinds"),
        pytest.param(workload(TRAINING, "-enable-scheme", "PyTorchJob"), True, id="Go's other spelling"),
        pytest.param(workload(TRAINING, "--namespace=other"), False, id="of another namespace"),
        pytest.param(workload(OLDER, env=[OWN_NAMESPACE]), False, id="of its own namespace"),
        pytest.param(workload(OLDER, env=[OWN_NAMESPACE], namespace="research"), True, id="which is ours"),
        pytest.param(workload(KUBEDL, "--workloads=auto"), True, id="KubeDL from a mirror"),
        pytest.param(workload(KUBEDL, "--workloads=TFJob,MPIJob"), False, id="KubeDL for other kinds"),
        pytest.param(workload(KUBEDL, "--workloads=*,-PyTorchJob"), True, id="KubeDL ignores the minus"),
        pytest.param(workload("kubedl/dashboard:daily"), False, id="KubeDL's dashboard"),
        pytest.param(ours("ops", ""), False, id="the operator itself"),
        pytest.param(ours("elsewhere", ""), True, id="a cluster-wide torchrelay"),
        pytest.param(ours("elsewhere", "other"), False, id="a torchrelay of another namespace"),
    ],
)
def test_conflicts(candidate, is_conflict):
    assert bool(list(conflicts_in(candidate, "deployment", "ops", "research"))) is is_conflict


@pytest.mark.parametrize("trainjobs", [True, False])
def test_kubeflow_trainers_controller_conflicts_only_over_train_jobs(trainjobs):
    theirs = workload("ghcr.io/kubeflow/trainer/trainer-controller-manager:v2.3.0")
    assert len(list(conflicts_in(theirs, "deployment", "ops", "research", trainjobs=trainjobs))) == trainjobs
