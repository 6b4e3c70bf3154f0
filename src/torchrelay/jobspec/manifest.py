"""Render checked `JobOptions` as a PyTorchJob, much as Arena's Helm chart does."""

import os
from collections.abc import Mapping, Sequence

from torchrelay.dialects import hardening, kubeflow
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.registry import normalise
from torchrelay.jobspec import arena, sync, volumes
from torchrelay.jobspec.options import OUTPUT_REFERENCE, JobOptions
from torchrelay.model import left_out
from torchrelay.model.job import (
    GPU,
    LOGDIR_ANNOTATION,
    MAIN_CONTAINER,
    MASTER,
    OUTPUT_ANNOTATION,
    POD_GROUP_LABEL,
    QUEUE_ANNOTATION,
    TENSORBOARD_IMAGE_ANNOTATION,
    WORKER,
    replica_name,
)
from torchrelay.model.meta import Manifest
from torchrelay.protocol.variables import SECRET_PREFIX

_GANG = "pod-group.scheduling.sigs.k8s.io"
"""Arena's labels, which older coschedulers read."""


def job_manifest(options: JobOptions, user: str, default_pull_secrets: Sequence[str]) -> Manifest:
    labels = arena.release_labels(options.name) | {arena.USER_LABEL: arena.digest(user)} | dict(options.label)
    pods = options.workers + options.spares
    annotations = {arena.USER_ANNOTATION: user, "requestGPUsOfJobOwner": str(pods * options.gpus)}
    annotations |= dict(options.annotation)
    pod = _pod_spec(options, options.image_pull_secret or default_pull_secrets)
    fewest = options.min_workers or options.workers
    gang = {
        POD_GROUP_LABEL: options.name,
        f"{_GANG}/name": f"pytorchjob-{options.name}",
        f"{_GANG}/min-available": str(fewest),
    }

    def role(replicas: int, policy: str, own_labels: dict[str, str]) -> Manifest:
        pod_labels = labels | own_labels | (gang if options.gang else {}) | dict(options.label)
        # Istio's proxy breaks the connections between ranks, which go by pod IP to undeclared ports.
        pod_annotations = (hardening.NO_SIDECAR if options.script else {}) | annotations
        metadata = {"name": options.name, "labels": pod_labels, "annotations": pod_annotations}
        return {
            "replicas": replicas,
            "restartPolicy": "Never" if options.supervised else policy,
            "template": {"metadata": metadata, "spec": pod},
        }

    roles = {}
    if not options.script:
        # Under `Never`, a plain job's retries would not cover the Master.
        master_policy = "OnFailure" if options.retry else "Never"
        roles[MASTER] = role(1, master_policy, {"master-pod-name": replica_name(options.name, MASTER, 0)})
    if workers := pods - len(roles):
        roles[WORKER] = role(workers, "OnFailure", {})
    sizes = {"minReplicas": options.min_workers, "maxReplicas": pods}
    run_policy = {
        "backoffLimit": options.retry if options.supervised else options.retry or 0,
        "cleanPodPolicy": options.clean_task_policy,
        "activeDeadlineSeconds": options.running_timeout or None,
        "ttlSecondsAfterFinished": options.ttl_after_finished or None,
    }
    return normalise(
        {
            "apiVersion": kubeflow.API_VERSION,
            "kind": kubeflow.KIND,
            "metadata": {
                "name": options.name,
                "labels": labels,
                "annotations": annotations | _job_annotations(options),
            },
            "spec": {
                "nprocPerNode": (options.nproc_per_node or None) if options.supervised else None,
                "elasticPolicy": sizes if options.min_workers else None,
                "pytorchReplicaSpecs": roles,
                "runPolicy": run_policy,
            },
        }
    )


def _job_annotations(options: JobOptions) -> dict[str, str]:
    """Return the annotations that go on the job only, and not on its pods."""
    wanted = {
        QUEUE_ANNOTATION: "true" if options.queue else "",
        LOGDIR_ANNOTATION: (options.logdir or volumes.DEFAULT_LOGDIR) if options.tensorboard else "",
        TENSORBOARD_IMAGE_ANNOTATION: options.tensorboard_image,
        OUTPUT_ANNOTATION: options.output,
        left_out.ANNOTATION: left_out.encode(options.left_out),
    } | {f"torchrelay/{flag}": text for flag, text in options.supervision.items()}
    return {key: value for key, value in wanted.items() if value}


def _pod_spec(options: JobOptions, pull_secrets: Sequence[str]) -> Manifest:
    mounts = volumes.mounts(options, token=os.urandom(5).hex())
    command = [*map(_expanding_output, options.script)] or [
        literal(options.shell),
        "-c",
        literal(options.command),
    ]
    devices = {GPU: str(options.gpus or ""), "rdma/hca": "1" if options.rdma else ""}
    secrets = _whole_secrets(options)
    if options.supervised:  # The planner adds these too, but an operator that is not yet upgraded does not.
        secrets += [each | {"prefix": SECRET_PREFIX} for each in secrets]
    trainer = {
        "name": MAIN_CONTAINER,
        "image": options.image,
        "imagePullPolicy": options.image_pull_policy or None,
        "command": command,
        "workingDir": options.working_dir or None,
        "env": [*_env(_variables(options)), *_secret_keys(options)] or None,
        "envFrom": secrets or None,
        "resources": _resources(options, devices | dict(options.device)),
        "securityContext": _trainer_context(options) or None,
        "volumeMounts": [_volume_mount(each) for each in mounts] or None,
    }
    spec = {
        "containers": [trainer],
        "initContainers": [_sync_container(options)] if options.sync_mode else None,
        "volumes": list({each.volume["name"]: each.volume for each in mounts}.values()),
        "serviceAccountName": options.service_account,
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(pull_secrets)],
        "nodeSelector": dict(options.selector),
        "tolerations": [arena.parse_toleration(text) for text in options.toleration],
        "priorityClassName": options.priority,
        "schedulerName": options.scheduler,
        "hostNetwork": options.host_network,
        "dnsPolicy": "ClusterFirstWithHostNet" if options.host_network else None,
        "hostIPC": options.host_ipc,
        "hostPID": options.host_pid,
    }
    if options.pod_security == hardening.RESTRICTED:
        has_claims = any("persistentVolumeClaim" in each.volume for each in mounts)
        spec["securityContext"] = hardening.restricted_pod_context(has_claims=has_claims)
    return {key: value for key, value in spec.items() if value}


def _expanding_output(word: str) -> str:
    """Escape all of a word but its references to the job's output."""
    if OUTPUT_REFERENCE not in word:
        return literal(word)
    return OUTPUT_REFERENCE.join(each.replace("$", "$$") for each in word.split(OUTPUT_REFERENCE))


def _trainer_context(options: JobOptions) -> Manifest:
    context = hardening.restricted_container_context() if options.pod_security == hardening.RESTRICTED else {}
    if options.rdma:
        context["capabilities"] = context.get("capabilities", {}) | {"add": ["IPC_LOCK"]}
    return context


def _volume_mount(mount: volumes.Mount) -> Manifest:
    return {
        "name": mount.volume["name"],
        "mountPath": mount.path,
        "readOnly": mount.read_only or None,
        "subPath": mount.sub_path or None,
    }


def _sync_container(options: JobOptions) -> Manifest:
    return {
        "name": arena.SYNC_CONTAINER,
        "image": options.sync_image or (sync.GIT_IMAGE if options.sync_mode == "git" else sync.RSYNC_IMAGE),
        "imagePullPolicy": options.image_pull_policy,
        "command": sync.sync_command(options),
        "env": [*_env(_variables(options) | sync.sync_variables(options)), *_secret_keys(options)],
        "envFrom": _whole_secrets(options) or None,
        "resources": _resources(options, {}),
        "volumeMounts": [{"name": arena.SYNC_VOLUME, "mountPath": arena.SYNC_ROOT}],
    }


def _variables(options: JobOptions) -> dict[str, str]:
    variables = {} if options.script else {"workers": str(options.workers), "gpus": str(options.gpus)}
    devices = dict(options.device)
    shares_a_gpu = "aliyun.com/gpu-count" in dict(options.label) or "aliyun.com/gpu-mem" in devices
    runs_in_place = options.script and not options.code
    has_nvidia_device = any(
        name.startswith("nvidia.com/") and amount.strip("0") for name, amount in devices.items()
    )
    if not (options.gpus or has_nvidia_device or shares_a_gpu or runs_in_place):
        # A CUDA image would otherwise see all of the node's GPUs.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    if options.nproc_per_node and not options.supervised:
        # Not spec.nprocPerNode: that would multiply WORLD_SIZE, which launch scripts pass as --nnodes.
        variables["PET_NPROC_PER_NODE"] = options.nproc_per_node
    # A supervised pod has no service, and any pod can hold rank 0.
    if options.rdma and not options.supervised:
        variables["MASTER_ADDR"] = replica_name(options.name, MASTER, 0)
    return dict(sorted((variables | dict(options.env) | options.variables).items()))


def _env(variables: Mapping[str, str]) -> list[Manifest]:
    return [{"name": name, "value": literal(value)} for name, value in variables.items()]


def _secret_keys(options: JobOptions) -> list[Manifest]:
    return [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
        for name, key in options.secret_references
        if key
    ]


def _whole_secrets(options: JobOptions) -> list[Manifest]:
    return [{"secretRef": {"name": name}} for name, key in options.secret_references if not key]


def _resources(options: JobOptions, devices: dict[str, str]) -> Manifest:
    amounts = {"cpu": options.cpu, "memory": options.memory} | devices
    given = {name: amount for name, amount in amounts.items() if amount}
    return {"limits": given, "requests": given} if given else {}
