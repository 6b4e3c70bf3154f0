"""Builders of TrainJobs and runtimes, and the edits that Kueue v0.19.2 was seen to make to a TrainJob."""

import copy

from tests.lab import BASE_IMAGE
from torchrelay.model.patch import merge_patch

API_VERSION = "trainer.kubeflow.org/v1alpha1"
ROLE_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
KUEUE = "kueue.x-k8s.io/manager"
TOLERATION = {"effect": "NoSchedule", "key": "pool", "operator": "Exists"}
NODE_SELECTOR = {"kubernetes.io/os": "linux"}
WORKSPACE = {"name": "initializer", "mountPath": "/workspace"}


def replicated_job(name="node", command=None, *, after=(), pod=None, batch=None, **container):
    """The names `node`, `dataset-initializer` and `model-initializer` get their roles."""
    main = {"name": name, "image": BASE_IMAGE, **({"command": list(command)} if command else {}), **container}
    template = {"spec": {"template": {"spec": {"containers": [main], **(pod or {})}}, **(batch or {})}}
    if name == "node" or name.endswith("-initializer"):
        template["metadata"] = {"labels": {ROLE_LABEL: "trainer" if name == "node" else name}}
    awaited = {"dependsOn": [{"name": each, "status": "Complete"} for each in after]} if after else {}
    return {"name": name, "template": template, **awaited}


def runtime(*jobs, name="torch", policy=None, gang=None, **jobset):
    spec = {
        "mlPolicy": {"numNodes": 1, "torch": {}} if policy is None else policy,
        "template": {"spec": {"replicatedJobs": list(jobs or [replicated_job()]), **jobset}},
    }
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainingRuntime",
        "metadata": {"name": name, "labels": {"trainer.kubeflow.org/framework": "torch"}},
        "spec": spec | ({"podGroupPolicy": gang} if gang else {}),
    }


def claim_policy(retention="Delete", **spec):
    size = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    template = {"metadata": {"name": "initializer"}, "spec": size | spec}
    return {"templates": [template], "retentionPolicy": {"whenDeleted": retention}}


def train_job(name="train", *, runtime="torch", annotations=None, trainer=None, **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainJob",
        "metadata": {"name": name, **({"annotations": annotations} if annotations else {})},
        "spec": {
            "runtimeRef": {"kind": "TrainingRuntime", "name": runtime},
            **({"trainer": trainer} if trainer else {}),
            **spec,
        },
    }


def joined(job, its_runtime=None):
    """As the operator and the client read it."""
    return job | {"spec": job["spec"] | {"runtime": (its_runtime or runtime())["spec"]}}


def pod_patch(job="node", manager="example.com/team", metadata=None, **spec):
    pod = {"spec": spec} | ({"metadata": metadata} if metadata else {})
    changed = {"name": job, "template": {"spec": {"template": pod}}}
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [changed]}}}}


def submitted(job):
    """In a queue, and suspended and with an empty patch, as by the webhook."""
    empty = {"manager": KUEUE, "trainingRuntimeSpec": {"template": {"spec": {}}}}
    spec = {"suspend": True, "runtimePatches": [*job["spec"].get("runtimePatches", ()), empty]}
    return merge_patch(job, {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}, "spec": spec})


def with_admission(job, *names):
    """The first of an admission's two updates. With no names, the update that ends an eviction."""
    job = copy.deepcopy(job)
    patches = []
    for name in names:
        marks = {"cluster-queue-name": "a", "local-queue-name": "team", "podset": name}
        metadata = {
            "labels": {f"kueue.x-k8s.io/{key}": value for key, value in marks.items()},
            "annotations": {"kueue.x-k8s.io/workload": "trainjob-train-ceeb4"},
        }
        pod = {"metadata": metadata, "spec": {"nodeSelector": NODE_SELECTOR, "tolerations": [TOLERATION]}}
        patches.append({"name": name, "template": {"spec": {"template": pod}}})
    [own] = (each for each in job["spec"]["runtimePatches"] if each["manager"] == KUEUE)
    own["trainingRuntimeSpec"]["template"]["spec"] = {"replicatedJobs": patches} if names else {}
    return job


def counted(status, state):
    """The replicated jobs that a TrainJob's status counts as being in this state."""
    return [each["name"] for each in status.get("jobsStatus", ()) if each[state]]
