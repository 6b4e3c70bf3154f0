"""KubeDL's manifests: their defaults, what is added to their templates, and what is refused."""

import json
import re

import pytest
import yaml

from tests.support import CHECKOUT, upstream_file
from tests.support.kubedl import kubedl_job
from tests.support.manifests import env_of, role
from torchrelay.dialects import kubedl
from torchrelay.dialects.kubedl.dialect import KUBEDL
from torchrelay.dialects.registry import normalise, outline, to_job, update_patch
from torchrelay.model.errors import InvalidJob
from torchrelay.model.patch import merge_patch

SYNC = "kubedl.io/git-sync-config"
BOARD = "kubedl.io/tensorboard-config"


def test_the_public_constants_are_kubedls():
    documented = {
        "ANNOTATION_CHECKPOINT_REQUESTED_VERSION": "kubedl.io/ckpt-requested-version",
        "ANNOTATION_CHECKPOINT_COMPLETED_VERSION": "kubedl.io/ckpt-completed-version",
        "ANNOTATION_READY_TO_START_WORKER": "kubedl.io/ready-to-start-worker",
        "ANNOTATION_IMMEDIATELY_START_WORKER": "kubedl.io/immediately-start-worker",
        "ANNOTATION_WORLD_SIZE": "kubedl.io/world-size",
        "CHECKPOINT_START_REASON": "CheckpointStarted",
        "CHECKPOINT_FINISHED_REASON": "CheckpointSucceeded",
        "CHECKPOINT_FAILED_REASON": "CheckpointFailed",
    }
    assert {name: getattr(kubedl, name) for name in documented} == documented


def test_each_role_has_its_defaults_in_any_spelling_and_an_ai_master_has_no_rank():
    manifest = kubedl_job()
    manifest["spec"]["pytorchReplicaSpecs"] = {
        "worker": role(),
        "MASTER": role(),
        "AIMaster": role(name="brain"),
    }
    job = to_job(manifest)
    assert [
        (each.name, each.key, each.replicas, each.restart_policy)
        for each in (*job.roles.values(), job.ai_master)
    ] == [
        ("Master", "MASTER", 1, "ExitCode"),
        ("Worker", "worker", 1, "OnFailure"),
        ("AIMaster", "AIMaster", 1, "Always"),
    ]
    assert (job.size, job.policy.clean_pod_policy) == (2, "None")


def test_code_sync_adds_its_container_once_and_is_never_stored():
    settings = {"source": "https://example.invalid/a/code.git", "branch": "$(X)", "depth": "1", "user": "me"}
    manifest = kubedl_job(master=role(workingDir="/app"), annotations={SYNC: json.dumps(settings)})
    assert normalise(manifest) == manifest
    spec = to_job(manifest).chief.role.pod_spec
    [fetcher] = spec["initContainers"]
    assert (fetcher["name"], fetcher["image"]) == ("git-sync-code", "kubedl/git-sync:v1")
    assert env_of(fetcher) == {
        "GIT_SYNC_REPO": settings["source"],
        "GIT_SYNC_ONE_TIME": "true",
        "GIT_SYNC_ROOT": "/code",
        "GIT_SYNC_DEST": "code",
        "GIT_SYNC_BRANCH": "$$(X)",
        "GIT_SYNC_DEPTH": "1",
        "GIT_SYNC_MAX_SYNC_FAILURES": "3",
        "GIT_SYNC_USERNAME": "me",
    }
    assert spec["containers"][0]["volumeMounts"] == [
        {"name": "git-sync", "mountPath": "/app/code", "subPath": "code"}
    ]

    stored_by_kubedl = merge_patch(
        manifest, {"spec": {"pytorchReplicaSpecs": {"Master": {"template": {"spec": spec}}}}}
    )
    assert to_job(stored_by_kubedl).chief.role.pod_spec == spec


@pytest.mark.parametrize(
    ("storage", "source", "path"),
    [
        (
            {"localStorage": {"path": "/m"}},
            {"hostPath": {"path": "/m", "type": "DirectoryOrCreate"}},
            "/kubedl-model",
        ),
        (
            {"nfs": {"server": "s", "path": "/m", "mountPath": "/out"}},
            {"nfs": {"server": "s", "path": "/m"}},
            "/out",
        ),
    ],
)
def test_a_model_version_gives_the_volume_and_the_variable(storage, source, path):
    own = [{"name": "KUBEDL_MODEL_PATH", "value": "/mine"}]
    job = to_job(
        kubedl_job(master=role(), worker=role(env=own), modelVersion={"imageRepo": "r", "storage": storage})
    )
    master, worker = job.roles.values()
    assert master.pod_spec["volumes"] == [{"name": "modelvolume", **source}]
    assert master.main_container["volumeMounts"] == [{"name": "modelvolume", "mountPath": path}]
    assert (env_of(master.main_container), worker.main_container["env"]) == ({"KUBEDL_MODEL_PATH": path}, own)
    [note] = KUBEDL.advice(job)
    assert "ModelVersion controller" in note


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cronPolicy": {"schedule": "* * * * *"}}, ["spec.cronPolicy", "Cron controller", "CronJob"]),
        ({"cacheBackend": {"name": "c"}}, ["spec.cacheBackend", "CacheBackend controller", "claim"]),
        ({"modelVersion": {"storage": {"AWSEfs": {}}}}, ["AWSEfs", "use nfs"]),
        ({"runPolicy": {}}, ["spec.runPolicy", "unknown field"]),
        ({"master": role(replicas=2)}, ["Master.replicas", "one Master"]),
        ({"master": None, "ai_master": role()}, ["no pod that trains"]),
        ({"master": None, "worker": role(replicas=0)}, ["no pod that trains"]),
        ({"annotations": {SYNC: '{"password": "hunter2"'}}, [SYNC, "correct its JSON"]),
        ({"annotations": {SYNC: '{"source": "a.git", "destPath": "../x"}'}}, ["destPath"]),
        ({"annotations": {SYNC: '{"source": "a.git", "envs": [{"nme": "A"}]}'}}, ["envs[0].nme"]),
        ({"annotations": {BOARD: "{}"}}, [BOARD, "logDir"]),
        ({"annotations": {BOARD: '{"logDir": "/l", "ttlSecondsAfterJobFinished": -1}'}}, ["out of range"]),
        ({"name": "x" * 53, "ai_master": role()}, ["at most 52"]),
    ],
)
def test_what_cannot_work_is_refused_in_a_line_and_can_still_be_listed(fields, words):
    manifest = kubedl_job(**{"master": role()} | fields)
    with pytest.raises(InvalidJob) as refusal:
        normalise(manifest)
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert "hunter2" not in str(refusal.value)
    assert outline(manifest).name == manifest["metadata"]["name"]


def test_applying_the_same_manifest_again_keeps_the_generation():
    wanted = normalise(kubedl_job(master=role()))
    mark = {"template": {"metadata": {"annotations": {"kubedl.io/generation-to-increase": "4"}}}}
    stored = merge_patch(wanted, {"spec": {"pytorchReplicaSpecs": {"Master": mark}}})
    assert merge_patch(stored, update_patch(stored, wanted))["spec"] == stored["spec"]


def test_the_manual_places_every_name_that_kubedl_exports_in_a_file_that_exists():
    manual = (CHECKOUT / "docs/guides/migrate-from-kubedl.md").read_text()
    assert all(
        (CHECKOUT / "src/torchrelay" / file).exists() for file in re.findall(r"`(\w+/[\w/]+\.py)`", manual)
    )
    assert to_job(normalise(yaml.safe_load(re.search(r"(?s)```yaml.*?\n(.*?)```", manual)[1]))).size == 2
    document = upstream_file("sources/kubedl-controller.txt").read_text()
    exported = re.findall(r"^(?:func (?:\(.*?\) )?|type |\t(?=\w+ += ))(\w+)", document, re.M)
    assert len(set(exported)) > 35
    assert [name for name in exported if f"`{name}`" not in manual] == []
