"""torchrelay's own commands on TrainJobs, and what becomes of a wrong one."""

import json
from pathlib import Path

import pytest
from kubeflow.trainer.backends.kubernetes import utils
from kubeflow.trainer.constants.constants import TORCH_COMMAND

from tests.lab.processes import LabError
from tests.support import kueue, train_jobs, until
from tests.support.backends import api_path, refusal
from tests.support.manifests import job, role
from tests.support.train_jobs import WORKSPACE, claim_policy, counted, replicated_job, runtime, train_job
from torchrelay import Client
from torchrelay.model.errors import JobNotFound
from torchrelay.model.patch import merge_patch, replacing_patch


def as_list(*manifests):
    return {"kind": "List", "items": list(manifests)}


def test_the_manuals_train_job(backend, blocks, request):
    if hasattr(backend, "lab"):
        request.getfixturevalue("sdk")
    blocks.write("job.yaml")
    assert "trainjob.trainer.kubeflow.org/train created" in blocks.step("torchrelay apply")
    until(lambda: "node 1 of 2" in backend.cli("logs", "train", "--all", code=None).stdout, "both nodes")
    assert "train unchanged" in backend.cli("apply", "-f", Path("job.yaml").absolute()).stdout
    assert [each["name"] for each in json.loads(backend.cli("list", "-o", "json").stdout)] == ["train"]
    assert "train-worker-1" in backend.cli("get", "train").stdout
    assert backend.cli("attach", "train", "--", "printenv", "JOB_COMPLETION_INDEX").stdout == "0\n"
    assert "train-worker-0" in backend.cli("stacks", "train", code=None).stdout

    blocks.step("torchrelay scale")
    until(lambda: "node 0 of 1" in backend.cli("logs", "train").stdout, "the resize")
    assert "node 0 of 2" in blocks.step("torchrelay logs")
    blocks.step("torchrelay suspend")
    backend.until_pods({})
    assert "it is suspended" in backend.cli("why", "train", code=None).stdout
    blocks.step("torchrelay resume")
    backend.until_state("Running")
    assert "resized from 2 to 1" in backend.cli("history", "train").stdout
    blocks.step("torchrelay delete")
    assert "not found" in refusal("get", "train")


@pytest.mark.soak
def test_the_manuals_trainer_client(sdk, cluster, blocks, monkeypatch):
    def train():
        import os

        print("rank", os.environ["RANK"])

    monkeypatch.setattr(
        "kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(cluster.folder / ".kubeconfig")
    )
    name = blocks.python(train=train)["name"]
    assert cluster.cli("logs", name, "--rank=1").stdout.endswith("rank 1\n")


def test_on_this_machine_initializers_share_a_directory_and_the_sdks_function_starts_warm(local):
    source = "def train():\n    import helper, os\n"
    source += "    print(helper.TEXT, open(os.environ['DATA']).read(), '$HOME')\ntrain()"
    command = [word.format(func_code=source, func_file="main.py") for word in TORCH_COMMAND]
    command[2] = utils.get_script_for_python_packages(["--no-index", "pytest"], ["file:///none"]) + command[2]
    for name, text in {"main.py": "# mine", "helper.py": "TEXT = 'got'"}.items():
        (local.folder / name).write_text(text)
    jobs = (
        replicated_job(
            "dataset-initializer",
            ["sh", "-c", "printf $STORAGE_URI >/workspace/data"],
            volumeMounts=[WORKSPACE],
        ),
        replicated_job(after=["dataset-initializer"], volumeMounts=[WORKSPACE]),
    )
    trainer = {"command": command, "numProcPerNode": 2, "env": [{"name": "DATA", "value": "/workspace/data"}]}
    given = train_job(trainer=trainer, initializer={"dataset": {"storageUri": "hf://a"}})
    assert "there is no TrainingRuntime 'torch'" in local.apply(given, code=1).stderr
    # pip refuses --user in a virtual environment, and then finds pytest there.
    local.apply(as_list(given, runtime(*jobs, volumeClaimPolicies=[claim_policy()])))
    local.cli("wait", "train")
    output = local.cli("logs", "train").stdout
    assert (output.count("got hf://a $HOME"), output.count("Successfully installed")) == (2, 1)
    assert local.job().supervision.attempt.cold_reason == ""
    assert local.lines("main.py") == ["# mine"]


def test_the_logs_of_a_job_whose_initializer_failed_are_the_initializers(local):
    jobs = (
        replicated_job("dataset-initializer", ["sh", "-c", "echo no such data; exit 3"]),
        replicated_job(after=["dataset-initializer"]),
    )
    local.apply(
        as_list(train_job(trainer={"command": ["true"]}), runtime(*jobs, failurePolicy={"maxRestarts": 0}))
    )
    assert not local.client.wait("train", timeout=120).succeeded
    shown = local.cli("logs", "train")
    assert shown.stdout == "no such data\n"
    assert "this is the log of pod train-dataset-initializer-0" in shown.stderr


def test_a_command_that_is_no_launcher_runs_once_in_its_pod(local):
    trainer = {
        "command": ["python", "-c", "import os; print(os.environ['PET_NPROC_PER_NODE'])"],
        "numProcPerNode": 3,
    }
    local.apply(as_list(runtime(), train_job(trainer=trainer)))
    local.cli("wait", "train")
    assert local.cli("logs", "train").stdout == "3\n"


@pytest.mark.parametrize(
    ("command", "cold_reason"),
    [
        ("torchrun --nnodes=$(PET_NNODES) --node_rank=$(PET_NODE_RANK) show.py $(PET_NNODES)", ""),
        ("python show.py $(PET_NNODES) | cat", "the command needs a shell"),
    ],
)
def test_a_command_gets_the_size_of_each_attempt(local, command, cold_reason):
    source = "import os, sys, time; print('size', sys.argv[1], os.environ['PET_NNODES']); time.sleep(600)"
    (local.folder / "show.py").write_text(source)
    trainer = {"command": ["bash", "-c", command], "numNodes": 2}
    local.apply(as_list(runtime(), train_job(trainer=trainer, annotations={"torchrelay/min-nodes": "1"})))
    until(lambda: "size 2 2" in local.cli("logs", "train", code=None).stdout, "the first size")
    local.cli("scale", "train", "--workers=1")
    until(lambda: "size 1 1" in local.cli("logs", "train").stdout, "the second size")
    assert local.job().supervision.attempt.cold_reason == cold_reason
    assert local.cli("delete", "train").stdout == "trainjob.trainer.kubeflow.org/train deleted\n"


def test_no_edit_lets_a_job_outgrow_its_quota_or_keep_it(cluster):
    cluster.apply(as_list(runtime(), train_job(trainer={"command": ["sleep", "600"]})))
    cluster.until_state("Running")
    path = f"{api_path('trainjobs', cluster.namespace)}/train"
    grown = {"spec": {"trainer": {"numNodes": 2}}}
    with pytest.raises(LabError, match="numNodes cannot be changed"):
        cluster.kubectl("patch", "trainjob", "train", "--type=merge", "-p", json.dumps(grown))
    cluster.kubectl("annotate", "trainjob", "train", "torchrelay/min-nodes=x", "torchrelay/hang-after=y")
    cluster.kubectl("patch", "trainjob", "train", "--type=merge", "-p", '{"spec": {"suspend": true}}')
    until(lambda: not cluster.lab.request("GET", path)["status"]["jobsStatus"][0]["active"], "its quota")
    until(lambda: not cluster.objects("pods"), "its pod to go")


def test_a_wrong_job_says_so_in_its_status_and_harms_no_other(cluster):
    def create(*manifests):
        cluster.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, manifests)))

    def stored(name):
        return cluster.objects("trainjobs")[name]

    command = {"command": ["true"]}
    variable = command | {"env": [{"name": "PET_NNODES", "value": "2"}]}
    wrong = {
        "TrainingRuntime mpi: spec.mlPolicy.mpi: the mpi policy is not supported; use": train_job(
            "mpi", runtime="mpi"
        ),
        "spec.runtimeRef.name: there is no TrainingRuntime 'none'; create it": train_job(
            "lost", runtime="none"
        ),
        "spec.trainer.env[0].name: PET_NNODES is set for each pod; remove it": train_job(
            "env", trainer=variable
        ),
        "metadata.name: a PyTorchJob is named taken; delete it": train_job("taken", trainer=command),
        "metadata.name: ": train_job("a" * 60),
    }
    elsewhere = train_job("elsewhere", trainer=command, managedBy="kueue.x-k8s.io/multikueue")
    create(runtime(name="mpi", policy={"mpi": {}}), job("taken", master=role()), elsewhere)
    create(train_job("good", trainer=command), runtime(), *wrong.values())
    for problem, manifest in wrong.items():
        name = manifest["metadata"]["name"]
        [condition] = until(lambda: stored(name).get("status", {}).get("conditions"), f"{name} to fail")  # noqa: B023
        assert (condition["type"], condition["reason"]) == ("Failed", "InvalidTrainJob")
        assert condition["message"].startswith(problem)
        assert "; use at most 54" in condition["message"] or len(name) < 60
        if name != "taken":
            assert problem in cluster.cli("why", name, code=None).stdout
            assert problem in refusal("apply", "-f", "-", input=json.dumps(manifest))
    for name in ("good", "taken"):
        cluster.cli("wait", name)
    assert sorted(cluster.objects("pods")) == ["good-worker-0", "taken-master-0"]
    assert "status" not in stored("elsewhere")

    # Neither the loss of its runtime nor of its state makes a finished job run again.
    until(lambda: stored("good")["status"].get("conditions"), "its condition")
    cluster.kubectl("delete", "trainingruntime/torch", "pod/good-worker-0")
    assert cluster.job("good").pod_names == ("good-worker-0",)
    cluster.kubectl("delete", "pytorchjob/good")
    create(runtime(), train_job("later", trainer=command))
    cluster.cli("wait", "later", "good")
    assert "good" not in cluster.objects("pytorchjobs")


def test_kueues_edits_admit_evict_and_admit_a_job_and_the_commands_go_through_its_workload(cluster):
    path = f"{api_path('trainjobs', cluster.namespace)}/train"

    def edit(change):
        before = cluster.lab.request("GET", path)
        cluster.lab.request("PATCH", path, replacing_patch(before, change(before)))

    def admit():
        edit(lambda stored: train_jobs.with_admission(stored, "node"))
        edit(lambda stored: merge_patch(stored, {"spec": {"suspend": False}}))
        until(lambda: counted(cluster.lab.request("GET", path)["status"], "ready"), "its pods")

    cluster.establish(kueue.WORKLOADS)
    # It takes its time to stop, as a save would.
    script = 'trap "until test -e saved; do sleep 0.1; done; exit" TERM; touch started; sleep 600 & wait'
    pod = cluster.role(script)["template"]["spec"]
    [container] = pod["containers"]
    trainers = replicated_job(
        command=container["command"], volumeMounts=container["volumeMounts"], pod={"volumes": pod["volumes"]}
    )
    cluster.apply(as_list(runtime(trainers), train_jobs.submitted(train_job())))
    workload = kueue.Workload(cluster, kind="trainjobs")
    until(lambda: cluster.until_state("Suspended").status == "QUEUING")
    admit()
    [pod] = cluster.objects("pods").values()
    assert (pod["spec"]["nodeSelector"], pod["metadata"]["labels"]["kueue.x-k8s.io/podset"]) == (
        train_jobs.NODE_SELECTOR,
        "node",
    )
    until((cluster.folder / "started").exists)

    cluster.cli("suspend", "train")
    assert not workload.is_active
    edit(lambda stored: merge_patch(stored, {"spec": {"suspend": True}}))
    status = until(lambda: (found := cluster.lab.request("GET", path)["status"]).get("conditions") and found)
    assert counted(status, "active") == ["node"]
    cluster.open_gate("saved")
    until(lambda: not counted(cluster.lab.request("GET", path)["status"], "active"), "its quota to be free")
    edit(train_jobs.with_admission)
    admit()
    assert "conditions" not in cluster.lab.request("GET", path)["status"]


def test_a_jobs_output_and_log_outlive_it_and_a_selector_finds_it(cluster):
    pod = cluster.role('echo trained; echo 7 >"$TORCHRELAY_OUTPUT/result"; gate end')["template"]["spec"]
    [container] = pod["containers"]
    trainer = {
        "command": container["command"],
        "env": [{"name": "TORCHRELAY_OUTPUT", "value": f"{cluster.folder}/out"}],
    }
    trainers = replicated_job(volumeMounts=container["volumeMounts"], pod={"volumes": pod["volumes"]})
    labelled = merge_patch(train_job(trainer=trainer), {"metadata": {"labels": {"sweep": "a"}}})
    cluster.apply(as_list(runtime(trainers), labelled))
    with cluster.client as client:
        finishing = client.wait_all(selector="sweep=a", timeout=200)
        cluster.until_state("Running")
        assert [(each.name, each.state) for each in client.list(selector="sweep=a")] == [("train", "Running")]
        cluster.open_gate("end")
        assert [each.state for each in finishing] == ["Succeeded"]
        assert "AttemptStarted" in [each.reason for each in client.events(client.get("train"))]
    with Client(api_versions=["kubeflow.org/v1"]) as older:
        assert older.list() == []
        with pytest.raises(JobNotFound):
            older.delete("train")
    assert "train" in cluster.cli("top", "job").stdout
    until(lambda: cluster.pods() == {"worker-0": "Completed"})
    cluster.cli("prune", "--since=0s")
    until(lambda: not cluster.objects("trainjobs,pytorchjobs,pods"), "the job to go")
    assert "train" in cluster.cli("list", "--deleted").stdout
    assert cluster.cli("logs", "train").stdout == "trained\n"
    cluster.cli("cp", "train:result", cluster.folder / "copy")
    assert cluster.lines("copy") == ["7"]
