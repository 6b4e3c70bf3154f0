"""kubeflow 0.5.0, as it is published, against the operator."""

import json

import pytest
from kubeflow.trainer import (
    CustomTrainerContainer,
    HuggingFaceDatasetInitializer,
    HuggingFaceModelInitializer,
    Initializer,
    options,
)

from tests.e2e.trainer.training import SdkTraining
from tests.support import until
from tests.support.backends import api_path
from tests.support.train_jobs import WORKSPACE, claim_policy, counted, replicated_job, runtime

QUICKLY = {"polling_interval": 1, "timeout": 200}


def create(cluster, *manifests):
    cluster.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, manifests)))


@pytest.mark.slow
def test_a_function_trains_on_two_nodes_and_reads_running_through_a_kill_a_resume_and_a_new_pod(sdk, cluster):
    training = SdkTraining(sdk, cluster, options.Labels({"team": "a"}), options.ActiveDeadlineSeconds(900))

    def running():
        job = sdk.get_job("train")
        assert (job.status, job.num_nodes) == ("Running", 2)
        return {step.name: step.pod_name for step in job.steps}

    sdk.wait_for_job_status("train", {"Running"}, **QUICKLY)
    training.until_steps(1, 12)
    assert running() == {"node-0": "train-worker-0", "node-1": "train-worker-1"}
    assert [(job.name, job.steps[0].device_count) for job in sdk.list_jobs()] == [("train", "1")]
    said = "rank 1 of 2 keeps $HOME, $(PET_NNODES), $$, `id` and a\\\\b"
    assert any(line.endswith(said) for line in sdk.get_job_logs("train", step="node-1"))

    training.kill_rank(1)
    training.until_steps(2)
    running()
    assert training.lost_by(1) <= 1
    assert cluster.job().supervision.attempt.cold_reason == ""

    cluster.kubectl("patch", "trainjob", "train", "--type=merge", '-p={"spec": {"suspend": true}}')
    until(lambda: not counted(training.stored["status"], "active"), "the pods to save and go")
    assert [each["type"] for each in training.stored["status"]["conditions"]] == ["Suspended"]
    cluster.cli("resume", "train")
    training.until_steps(3)
    running()
    assert training.lost_by(2) == 0

    # The old pod stays, as on a lost node.
    old = running()["node-0"]
    cluster.kubectl("patch", "pod", old, '-p={"metadata": {"finalizers": ["example.com/stuck"]}}')
    cluster.evict(old)
    training.until_steps(4)
    assert running()["node-0"] != old

    progress = until(lambda: training.stored["status"].get("trainerStatus"), "its progress")
    assert {"step", "loss"} <= {each["name"] for each in progress["metrics"]}
    cluster.open_gate("end")
    assert sdk.wait_for_job_status("train", **QUICKLY).status == "Complete"
    assert training.stored["status"]["trainerStatus"]["progressPercentage"] == 100
    reasons = {(each.involved_object_kind, each.reason) for each in sdk.get_job_events("train")}
    assert {("TrainJob", "AttemptStarted"), ("TrainJob", "Signal"), ("Pod", "Started")} <= reasons

    cluster.kubectl("patch", "pod", old, "--type=merge", '-p={"metadata": {"finalizers": null}}')
    sdk.delete_job("train")
    assert sdk.list_jobs() == []
    until(
        lambda: not cluster.objects("pods,services,secrets,networkpolicies,pytorchjobs"), "its children to go"
    )


def test_runtimes_are_listed_and_read_and_a_job_prints_their_packages(sdk, cluster, capsys):
    create(cluster, runtime(name="plain", policy={"numNodes": 3}))
    assert {each.name: each.trainer.num_nodes for each in sdk.list_runtimes()}.items() >= {
        ("plain", 3),
        ("torch-distributed", 1),
    }
    sdk.get_runtime_packages(sdk.get_runtime("torch-distributed"))
    assert "Python: 3." in capsys.readouterr().out
    assert sdk.list_jobs() == []


@pytest.mark.slow
def test_initializers_run_in_order_on_a_shared_claim_and_then_the_job_trains(sdk, cluster):
    def step(name, script, **fields):
        return replicated_job(name, ["sh", "-c", script], volumeMounts=[WORKSPACE], **fields)

    # The dataset's first try fails.
    fetch = 'cd /workspace; test -e tried || { touch tried; exit 1; }; echo "$STORAGE_URI" | tee -a order'
    wait = 'cd /workspace; until test -e go; do sleep 0.1; done; echo "$STORAGE_URI $ACCESS_TOKEN" >> order'
    jobs = (
        step("dataset-initializer", fetch),
        step("model-initializer", wait, after=["dataset-initializer"]),
        step("node", "cat /workspace/order", after=["dataset-initializer", "model-initializer"]),
    )
    volume = {
        "metadata": {"name": cluster.namespace},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteMany"],
            "storageClassName": cluster.namespace,
            "hostPath": {"path": str(cluster.folder)},
        },
    }
    cluster.lab.request("POST", api_path("persistentvolumes"), volume)
    create(cluster, runtime(*jobs, volumeClaimPolicies=[claim_policy(storageClassName=cluster.namespace)]))
    initializer = Initializer(
        dataset=HuggingFaceDatasetInitializer("hf://a/data"),
        model=HuggingFaceModelInitializer("hf://a/model", access_token="token"),
    )
    sdk.train(sdk.get_runtime("torch"), initializer, options=[options.Name("train")])

    def steps():
        return {each.name: each.status for each in sdk.get_job("train").steps}

    until(
        lambda: steps() == {"dataset-initializer": "Succeeded", "model-initializer": "Running"}, "the model"
    )
    assert "its trainers wait for model-initializer" in cluster.cli("why", "train").stdout
    assert cluster.cli("logs", "train", "-i", "dataset-initializer-0").stdout == "hf://a/data\n"
    cluster.open_gate("go")
    sdk.wait_for_job_status("train", **QUICKLY)
    assert list(sdk.get_job_logs("train", step="dataset-initializer")) == ["hf://a/data"]
    assert cluster.cli("logs", "train").stdout == "hf://a/data\nhf://a/model token\n"
    status = cluster.objects("trainjobs")["train"]["status"]
    assert counted(status, "succeeded") == [each["name"] for each in jobs]

    assert list(cluster.objects("persistentvolumeclaims")) == ["initializer-train"]
    sdk.delete_job("train")
    until(lambda: not cluster.objects("persistentvolumeclaims"), "the claim to go")


def test_an_images_entry_point_runs_unsupervised_with_torchruns_variables_and_finds_node_0(sdk, cluster):
    image = f"example.com/{cluster.namespace}:1"
    script = 'until nslookup "$PET_MASTER_ADDR.$SUFFIX" >/dev/null; do sleep 0.2; done'
    script += "; env | grep PET_ | sort; hostname"
    cluster.lab.image(image, "sh", "-c", script)
    variables = {"SUFFIX": f"{cluster.namespace}.svc.cluster.local"}
    sdk.train(
        trainer=CustomTrainerContainer(image, num_nodes=2, env=variables), options=[options.Name("train")]
    )
    sdk.wait_for_job_status("train", **QUICKLY)
    assert list(sdk.get_job_logs("train", step="node-1")) == [
        "PET_MASTER_ADDR=train-node-0-0.train",
        "PET_MASTER_PORT=29500",
        "PET_NNODES=2",
        "PET_NODE_RANK=1",
        "PET_NPROC_PER_NODE=1",
        "train-node-0-1",
    ]
    assert not cluster.job().supervised


def test_a_command_that_runs_past_its_deadline_fails(sdk, cluster):
    given = [
        options.TrainerCommand(["sleep"]),
        options.TrainerArgs(["600"]),
        options.ActiveDeadlineSeconds(2),
    ]
    name = sdk.train(options=given)
    with pytest.raises(RuntimeError, match="is Failed"):
        sdk.wait_for_job_status(name, **QUICKLY)
    [condition] = cluster.objects("trainjobs")[name]["status"]["conditions"]
    assert (condition["type"], condition["reason"]) == ("Failed", "DeadlineExceeded")
    until(lambda: not counted(cluster.objects("trainjobs")[name]["status"], "active"), "its pods to end")
