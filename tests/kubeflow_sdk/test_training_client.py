"""kubeflow-training 1.9.4, as it is published, against the operator."""

import os

import pytest
from kubeflow.training import (
    KubeflowOrgV1PyTorchJob,
    KubeflowOrgV1PyTorchJobSpec,
    KubeflowOrgV1ReplicaSpec,
    KubeflowOrgV1RunPolicy,
    TrainingClient,
)
from kubernetes.client import V1ObjectMeta

from kubeflow.pytorchjob import PyTorchJobClient
from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.manifests import job, role

QUICKLY = {"polling_interval": 1, "wait_timeout": 200}


@pytest.fixture
def sdk(cluster):
    return TrainingClient(config_file=os.environ["KUBECONFIG"], namespace=cluster.namespace)


def test_a_job_from_a_model_is_created_listed_read_updated_and_deleted(sdk, cluster):
    def replicas(script):
        return KubeflowOrgV1ReplicaSpec(replicas=1, template=cluster.role(script)["template"])

    roles = {
        "Master": replicas("echo rank $RANK; gate end"),
        "Worker": replicas("echo rank $RANK; gate end"),
    }
    model = KubeflowOrgV1PyTorchJob(
        api_version="kubeflow.org/v1",
        kind="PyTorchJob",
        metadata=V1ObjectMeta(name="train", namespace=cluster.namespace),
        spec=KubeflowOrgV1PyTorchJobSpec(
            run_policy=KubeflowOrgV1RunPolicy(clean_pod_policy="None"), pytorch_replica_specs=roles
        ),
    )
    sdk.create_job(model)
    sdk.wait_for_job_conditions("train", expected_conditions={"Running"}, **QUICKLY)
    assert (sdk.is_job_created("train"), sdk.is_job_running("train")) == (True, True)

    roles["Worker"].replicas = 2
    sdk.update_job(model, "train")
    cluster.until_pods(dict.fromkeys(("master-0", "worker-0", "worker-1"), "Running"))
    assert sdk.get_job_pod_names("train", is_master=True) == ["train-master-0"]
    second = {"is_master": False, "replica_type": "worker", "replica_index": 1}
    until(lambda: sdk.get_job_logs("train", **second)[0] == {"train-worker-1": "rank 2\n"})

    cluster.open_gate("end")
    finished = sdk.wait_for_job_conditions("train", **QUICKLY)
    assert finished.status.replica_statuses["Master"].succeeded == 1
    assert (sdk.is_job_succeeded("train"), sdk.is_job_running("train")) == (True, False)
    logs, events = sdk.get_job_logs("train", verbose=True)
    assert logs == {"train-master-0": "rank 0\n"}
    assert "Created pod" in " ".join(events["pytorchjob/train"])

    # The older SDK's jobs have no runPolicy, which this one's models require.
    older = PyTorchJobClient()
    older.create(job("older", master=role(["false"], policy="Never"), backoffLimit=0), cluster.namespace)
    assert older.is_job_succeeded("train", cluster.namespace)
    assert sorted(each.metadata.name for each in sdk.list_jobs()) == ["older", "train"]
    with pytest.raises(RuntimeError, match="is Failed"):
        sdk.wait_for_job_conditions("older", **QUICKLY)

    for name in ("train", "older"):
        sdk.delete_job(name)
    assert sdk.list_jobs() == []
    until(lambda: not cluster.objects("pods,services"))


@pytest.mark.slow
def test_a_job_from_a_function_runs_on_two_pods_under_flagless_torchrun(sdk):
    def train(parameters):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(parameters["share"] + dist.get_rank())
        dist.all_reduce(total)
        print(f"{dist.get_world_size()} ranks sum to {total.item()}", flush=True)
        dist.destroy_process_group()

    sdk.create_job(
        name="train",
        train_func=train,
        parameters={"share": 10},
        base_image=BASE_IMAGE,
        num_workers=2,
        num_procs_per_worker=1,
    )
    sdk.wait_for_job_conditions("train", **QUICKLY)
    assert "2 ranks sum to 21" in sdk.get_job_logs("train")[0]["train-master-0"]
