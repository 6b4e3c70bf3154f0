"""How a TrainJob and its runtime become a job, and how a wrong one is refused."""

import copy
import json

import pytest

from tests.support import train_jobs
from tests.support.manifests import env_of
from tests.support.train_jobs import claim_policy, joined, pod_patch, replicated_job, runtime, train_job
from torchrelay.dialects import registry
from torchrelay.dialects.files import read_manifests
from torchrelay.dialects.registry import outline, to_job
from torchrelay.dialects.trainer import backing
from torchrelay.model.errors import InvalidJob
from torchrelay.model.patch import merge_patch, three_way_merge

DATASET = "dataset-initializer"
JOBS = "TrainingRuntime torch: spec.template.spec.replicatedJobs"
PATCHED = "spec.runtimePatches[0].trainingRuntimeSpec.template.spec.replicatedJobs[0]"


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def worker(job, its_runtime=None):
    return to_job(joined(job, its_runtime)).roles["Worker"]


def test_the_trainer_replaces_the_runtimes_fields_one_by_one_and_leaves_the_runtime_as_it_was():
    own = {
        "args": ["--lr=1"],
        "env": variables(A="1", B="1"),
        "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
    }
    its_runtime = runtime(replicated_job(command=["old"], **own))
    before = copy.deepcopy(its_runtime)
    from_field = {"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    trainer = {
        "image": "mine",
        "command": ["new"],
        "env": [*variables(C="2"), from_field],
        "numNodes": 3,
        "resourcesPerNode": {"limits": {"cpu": 2.0}},
    }
    role = worker(train_job(trainer=trainer), its_runtime)
    assert (role.replicas, its_runtime) == (3, before)
    assert role.main_container == {
        "name": "node",
        "image": "mine",
        "command": ["new"],
        "args": ["--lr=1"],
        "env": [from_field, *variables(B="1", C="2")],
        "resources": {"limits": {"cpu": 2.0, "memory": "1Gi"}},
    }


def test_patches_apply_in_order_each_field_in_its_own_way():
    def mount(name, path):
        return {"name": name, "mountPath": path}

    pod = {
        "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "emptyDir": {}}],
        "nodeSelector": {"zone": "1", "disk": "slow"},
        "tolerations": [{"key": "old"}],
        "securityContext": {"runAsUser": 1, "fsGroup": 1},
    }
    first = pod_patch(
        metadata={"labels": {"team": "a"}},
        volumes=[{"name": "b", "hostPath": {"path": "/b"}}],
        containers=[{"name": "node", "volumeMounts": [mount("b", "/x"), mount("a", "/y")]}],
        nodeSelector={"disk": "fast"},
        tolerations=[{"key": "first"}],
        securityContext={"runAsUser": 2},
    )
    second = pod_patch(tolerations=[{"key": "second"}], serviceAccountName="mine")
    its_runtime = runtime(replicated_job(pod=pod, volumeMounts=[mount("a", "/x")]))
    role = worker(train_job(runtimePatches=[first, second]), its_runtime)
    assert role.template["metadata"]["labels"]["team"] == "a"
    assert role.main_container["volumeMounts"] == [mount("b", "/x"), mount("a", "/y")]
    assert role.pod_spec | {"containers": []} == {
        "containers": [],
        "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {"path": "/b"}}],
        "nodeSelector": {"zone": "1", "disk": "fast"},
        "tolerations": [{"key": "second"}],
        "securityContext": {"runAsUser": 2, "fsGroup": 1},
        "serviceAccountName": "mine",
    }


def test_an_initializer_gets_its_uri_its_variables_and_its_secret():
    its_runtime = runtime(replicated_job(DATASET, env=variables(STORAGE_URI="hf://old")), replicated_job())
    settings = {"storageUri": "s3://a/$(b)", "env": variables(REGION="x"), "secretRef": {"name": "keys"}}
    job = to_job(joined(train_job(initializer={"dataset": settings}), its_runtime))
    container = job.auxiliary_roles[DATASET].main_container
    assert env_of(container) == {"STORAGE_URI": "s3://a/$$(b)", "REGION": "x"}
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]


@pytest.mark.parametrize(
    ("of_runtime", "trainer", "ranks"),
    [
        pytest.param({}, {}, "1", id="nothing"),
        pytest.param({"limits": {"nvidia.com/gpu": 8}}, {"numProcPerNode": 2}, "2", id="given"),
        pytest.param(
            {}, {"resourcesPerNode": {"limits": {"cpu": 4}, "requests": {"cpu": "2500m"}}}, "3", id="request"
        ),
        pytest.param({"limits": {"cpu": 4, "nvidia.com/gpu": 0}}, {}, "4", id="limit"),
        pytest.param(
            {"limits": {"amd.com/gpu": 2}}, {"resourcesPerNode": {"limits": {"cpu": 16}}}, "auto", id="GPUs"
        ),
    ],
)
def test_ranks_per_node(of_runtime, trainer, ranks):
    assert (
        to_job(
            joined(train_job(trainer=trainer), runtime(replicated_job(resources=of_runtime)))
        ).nproc_per_node
        == ranks
    )


@pytest.mark.parametrize(
    ("command", "annotations", "batch", "restarts", "is_supervised", "limit"),
    [
        (["x"], None, None, 0, True, None),
        (["x"], None, {"backoffLimit": 1}, 2, True, 5),
        (["x"], {"torchrelay/supervise": "false"}, None, 0, False, 6),
        (None, None, None, 1, False, 13),
    ],
)
def test_a_job_with_a_command_is_supervised_and_keeps_its_tries(
    command, annotations, batch, restarts, is_supervised, limit
):
    its_runtime = runtime(
        replicated_job(command=command, batch=batch), failurePolicy={"maxRestarts": restarts}
    )
    job = to_job(joined(train_job(annotations=annotations), its_runtime))
    assert (job.supervised, job.policy.backoff_limit) == (is_supervised, limit)


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ({}, "full_finetune_single_device --config llama3_2/1B_full_single_device"),
        (
            {"args": ["model.quantize_base=True"]},
            "lora_finetune_single_device --config llama3_2/1B_qlora_single_device",
        ),
        (
            {"numProcPerNode": 2, "args": ["model.lora_attn_modules=[q_proj]"]},
            "--rdzv_endpoint=train-node-0-0.train:29500 lora_finetune_distributed --config llama3_2/1B_lora",
        ),
        (
            {"numNodes": 2},
            "--rdzv_endpoint=train-node-0-0.train:29500 "
            "full_finetune_distributed --config llama3_2/1B_full_multinode",
        ),
    ],
)
def test_torchtunes_command_gets_its_recipe_and_the_runtimes_paths(trainer, expected):
    its_runtime = runtime(replicated_job(command=["tune", "run", "recipe", "epochs=1", "output_dir=/out"]))
    job = train_job(runtime="torchtune-llama3.2-1b", trainer={"command": ["tune", "run"], **trainer})
    for _ in range(2):
        assert (
            " ".join(worker(job, its_runtime).main_container["command"])
            == f"tune run {expected} output_dir=/out"
        )


def sized(**annotations):
    given = {f"torchrelay/{name.replace('_', '-')}": value for name, value in annotations.items()}
    return train_job(annotations=given, trainer={"command": ["x"], "numNodes": 2})


WRONG_JOBS = [
    (train_job(trainer={"numNodes": 0}), "spec.trainer.numNodes: 0 is too small; use 1 or more"),
    (train_job(trainer={"numNode": 2}), "spec.trainer.numNode: unknown field; did you mean 'numNodes'?"),
    (
        train_job(trainer={"numProcPerNode": "auto"}),
        "spec.trainer.numProcPerNode: is 'auto'; write a whole number",
    ),
    (
        train_job(trainer={"env": variables(PET_NNODES="2")}),
        "spec.trainer.env[0].name: PET_NNODES is set for each pod",
    ),
    (train_job(podTemplateOverrides=[]), "spec.podTemplateOverrides: is from before Trainer 2.2; move it to"),
    (
        train_job(initializer={"model": {}}),
        "spec.initializer.model: the runtime has no model-initializer; remove",
    ),
    (
        train_job(runtimePatches=[pod_patch("nodes")]),
        f"{PATCHED}.name: the runtime has no job 'nodes' there; did you",
    ),
    (
        train_job(runtimePatches=[pod_patch(containers=[{"name": "node", "env": variables(A="1")}])]),
        f"{PATCHED}.template.spec.template.spec.containers[0].env: cannot be patched here; set it",
    ),
    (train_job("a" * 55), "metadata.name: has 55 characters, too many for its pods' names; use at most 54"),
    (train_job("1st"), "metadata.name: '1st' cannot work as a job's name"),
    (
        train_job() | {"apiVersion": "kubeflow.org/v1"},
        "apiVersion: is 'kubeflow.org/v1', not 'trainer.kubeflow.org/",
    ),
    (train_job() | {"kind": "Trainjob"}, "kind: is 'Trainjob', not 'TrainJob'; write that"),
    (
        train_job(annotations={"torchrelay/min-nodes": "1"}),
        "spec.trainer.command: is missing, and an image's entry",
    ),
    (
        sized(min_nodes="3"),
        "metadata.annotations.torchrelay/min-nodes: leaves out the job's size of 2; use 2 or less",
    ),
    (sized(nodes="two"), "metadata.annotations.torchrelay/nodes: is 'two'; use a number of pods"),
    (
        train_jobs.submitted(sized(max_nodes="3")),
        "metadata.annotations.torchrelay/max-nodes: is 3, but Kueue admits",
    ),
]
WRONG_RUNTIMES = [
    *(
        (
            runtime(policy={name: {}}),
            f"TrainingRuntime torch: spec.mlPolicy.{name}: the {name} policy is not supported",
        )
        for name in ("mpi", "jax", "xgboost", "flux")
    ),
    (runtime(replicated_job("other")), f"{JOBS}: none trains; give one's template.metadata the label"),
    (runtime(replicated_job() | {"replicas": 2}), f"{JOBS}[0].replicas: is 2; use 1"),
    (
        runtime(replicated_job(after=[DATASET]), replicated_job(DATASET)),
        f"{JOBS}[0].dependsOn[0].name: no job",
    ),
    (
        runtime(replicated_job(), replicated_job("export", after=["node"])),
        f"{JOBS}[1].dependsOn[0]: nothing can run",
    ),
    (
        runtime(replicated_job(), replicated_job("worker")),
        f"{JOBS}[1].name: 'worker' is taken; choose another",
    ),
    (
        runtime(replicated_job(volumeMounts=[train_jobs.WORKSPACE])),
        f"{JOBS}[0].template.spec.template.spec.containers[0].volumeMounts[0].name: no volume is named",
    ),
    (
        runtime(replicated_job(DATASET), replicated_job(), successPolicy={"operator": "Any"}),
        "TrainingRuntime torch: spec.template.spec.successPolicy: lets the job succeed without its trainer",
    ),
    (
        runtime(volumeClaimPolicies=[claim_policy(accessModes=[])]),
        "TrainingRuntime torch: spec.template.spec.volumeClaimPolicies[0].templates[0].spec.accessModes: is",
    ),
]


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        *((joined(job), problem) for job, problem in WRONG_JOBS),
        *((joined(train_job(), wrong), problem) for wrong, problem in WRONG_RUNTIMES),
    ],
    ids=lambda each: each[-60:] if isinstance(each, str) else "",
)
def test_a_wrong_job_or_runtime_gets_one_line_with_the_field_and_the_fix(manifest, problem):
    with pytest.raises(InvalidJob) as refusal:
        read_manifests(json.dumps(manifest).encode(), "job.json")
    assert str(refusal.value).startswith(f"job.json: {problem}")
    assert ("\n" not in str(refusal.value), "; " in str(refusal.value)) == (True, True)
    assert outline(manifest).name == manifest["metadata"]["name"]


def mutations(value):
    """The value with one part removed or of another type, for each of its parts."""
    yield from (each for each in (None, 0, "", [], {}) if each != value)
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: each} for each in mutations(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in mutations(item))


def test_no_mistyped_part_of_a_stored_job_raises_anything_but_invalid_job():
    its_runtime = runtime(
        replicated_job(DATASET, volumeMounts=[train_jobs.WORKSPACE]),
        replicated_job(after=[DATASET], resources={"limits": {"cpu": 1}}),
        gang={"volcano": {}},
        volumeClaimPolicies=[claim_policy()],
    )
    given = train_job(
        trainer={"command": ["x"], "env": variables(A="1")},
        initializer={"dataset": {"storageUri": "hf://a"}},
        runtimePatches=[pod_patch(containers=[{"name": "node", "volumeMounts": [train_jobs.WORKSPACE]}])],
    )
    outcomes = set()
    for spec in mutations(joined(given, its_runtime)["spec"]):
        assert outline(given | {"spec": spec}).name == "train"
        try:
            outcomes.add(to_job(given | {"spec": spec}).name)
        except InvalidJob:
            outcomes.add("refused")
    assert outcomes == {"train", "refused"}


def test_applying_the_file_again_keeps_kueues_patch_and_its_suspension():
    file = merge_patch(
        train_job(suspend=True), {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}}
    )
    stored = joined(
        merge_patch(
            train_jobs.with_admission(train_jobs.submitted(file), "node"), {"spec": {"suspend": False}}
        )
    )
    wanted = three_way_merge(stored, outline(stored), file, registry.dialect_of(stored).SUSPEND_PATH)
    assert registry.update_patch(stored, wanted)["spec"] == {}


def test_a_job_keeps_its_snapshot_and_never_reads_the_state_of_an_earlier_job_of_its_name():
    job = merge_patch(train_job(), {"metadata": {"namespace": "a", "uid": "new"}})
    state = backing.render(job, runtime(policy={"numNodes": 4})) | {"status": {"codeCommit": "abc"}}
    assert not registry.dialect_of(state).is_ours(state)
    read = to_job(backing.joined(job, state))
    assert (read.size, read.status.code_commit) == (4, "abc")
    ended = {"metadata": {"uid": "newer"}, "status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    read = outline(backing.joined(merge_patch(job, ended), state))
    assert (read.size, read.status.code_commit, read.status.state) == (0, "", "Succeeded")


def test_a_runtime_with_an_empty_name_is_refused():
    with pytest.raises(InvalidJob, match=r"metadata\.name: is empty; give"):
        read_manifests(json.dumps(runtime(name="")).encode(), "job.json")
