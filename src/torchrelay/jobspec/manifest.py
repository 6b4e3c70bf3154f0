"""Build the PyTorchJob for checked arguments. docs/guides/migrate-from-arena.md lists the differences."""

from collections.abc import Mapping, Sequence

from torchrelay.dialects import hardening, kubeflow
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.registry import normalise
from torchrelay.jobspec import arena, sync, volumes
from torchrelay.jobspec.arena import parse_toleration
from torchrelay.jobspec.options import JobOptions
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

_GANG = "pod-group.scheduling.sigs.k8s.io"
"""Arena's labels, which older coschedulers read."""


def job_manifest(
    arguments: JobOptions, *, user: str, default_pull_secrets: Sequence[str], token: str
) -> Manifest:
    labels = (
        arena.release_labels(arguments.name) | {arena.USER_LABEL: arena.digest(user)} | dict(arguments.label)
    )
    annotations = {
        arena.USER_ANNOTATION: user,
        "requestGPUsOfJobOwner": str(arguments.workers * arguments.gpus),
    }
    annotations |= dict(arguments.annotation)
    pod = _pod_spec(arguments, arguments.image_pull_secret or default_pull_secrets, token)
    fewest = arguments.min_workers or arguments.workers
    gang = {
        POD_GROUP_LABEL: arguments.name,
        f"{_GANG}/name": f"pytorchjob-{arguments.name}",
        f"{_GANG}/min-available": str(fewest),
    }

    def role(replicas: int, policy: str, own_labels: dict[str, str]) -> Manifest:
        pod_labels = labels | own_labels | (gang if arguments.gang else {}) | dict(arguments.label)
        # Istio's proxy breaks the connections between ranks, which go by pod IP to undeclared ports.
        pod_annotations = (hardening.NO_SIDECAR if arguments.script else {}) | annotations
        metadata = {"name": arguments.name, "labels": pod_labels, "annotations": pod_annotations}
        return {
            "replicas": replicas,
            "restartPolicy": "Never" if arguments.supervised else policy,
            "template": {"metadata": metadata, "spec": pod},
        }

    roles = {}
    if not arguments.script:
        # Under `Never`, a plain job's retries would not cover the Master.
        master_policy = "OnFailure" if arguments.retry else "Never"
        roles[MASTER] = role(1, master_policy, {"master-pod-name": replica_name(arguments.name, MASTER, 0)})
    if workers := arguments.workers - len(roles):
        roles[WORKER] = role(workers, "OnFailure", {})
    sizes = {"minReplicas": arguments.min_workers, "maxReplicas": arguments.workers}
    run_policy = {
        "backoffLimit": arguments.retry if arguments.supervised else arguments.retry or 0,
        "cleanPodPolicy": arguments.clean_task_policy,
        "activeDeadlineSeconds": arguments.running_timeout or None,
        "ttlSecondsAfterFinished": arguments.ttl_after_finished or None,
    }
    return normalise(
        {
            "apiVersion": kubeflow.API_VERSION,
            "kind": kubeflow.KIND,
            "metadata": {
                "name": arguments.name,
                "labels": labels,
                "annotations": annotations | _requests(arguments),
            },
            "spec": {
                "nprocPerNode": (arguments.nproc_per_node or None) if arguments.supervised else None,
                "elasticPolicy": sizes if arguments.min_workers else None,
                "pytorchReplicaSpecs": roles,
                "runPolicy": run_policy,
            },
        }
    )


def _requests(arguments: JobOptions) -> dict[str, str]:
    """The annotations that are for the job alone, and not for its pods."""
    wanted = {
        QUEUE_ANNOTATION: "true" if arguments.queue else "",
        LOGDIR_ANNOTATION: (arguments.logdir or volumes.DEFAULT_LOGDIR) if arguments.tensorboard else "",
        TENSORBOARD_IMAGE_ANNOTATION: arguments.tensorboard_image,
        OUTPUT_ANNOTATION: arguments.output,
    } | {f"torchrelay/{flag}": text for flag, text in arguments.supervision.items()}
    return {key: value for key, value in wanted.items() if value}


def _pod_spec(arguments: JobOptions, pull_secrets: Sequence[str], token: str) -> Manifest:
    mounts = volumes.mounts(arguments, token)
    command = (
        ["python", *arguments.script] if arguments.script else [arguments.shell, "-c", arguments.command]
    )
    trainer = {
        "name": MAIN_CONTAINER,
        "image": arguments.image,
        "imagePullPolicy": arguments.image_pull_policy or None,
        "command": [literal(word) for word in command],
        "workingDir": arguments.working_dir or None,
        "env": [*_env(_variables(arguments)), *_secret_keys(arguments)] or None,
        "envFrom": _whole_secrets(arguments) or None,
        "resources": _resources(_trainer_amounts(arguments)),
        "securityContext": _trainer_context(arguments) or None,
        "volumeMounts": [_volume_mount(each) for each in mounts] or None,
    }
    spec = {
        "containers": [trainer],
        "initContainers": [_sync_container(arguments)] if arguments.sync_mode else None,
        "volumes": list({each.volume["name"]: each.volume for each in mounts}.values()),
        "serviceAccountName": arguments.service_account,
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(pull_secrets)],
        "nodeSelector": dict(arguments.selector),
        "tolerations": [parse_toleration(text) for text in arguments.toleration],
        "priorityClassName": arguments.priority,
        "schedulerName": arguments.scheduler,
        "hostNetwork": arguments.host_network,
        "dnsPolicy": "ClusterFirstWithHostNet" if arguments.host_network else None,
        "hostIPC": arguments.host_ipc,
        "hostPID": arguments.host_pid,
    }
    if arguments.pod_security == hardening.RESTRICTED:
        has_claims = any("persistentVolumeClaim" in each.volume for each in mounts)
        spec["securityContext"] = hardening.restricted_pod_context(has_claims=has_claims)
    return {key: value for key, value in spec.items() if value}


def _trainer_context(arguments: JobOptions) -> Manifest:
    context = (
        hardening.restricted_container_context() if arguments.pod_security == hardening.RESTRICTED else {}
    )
    if arguments.rdma:
        context["capabilities"] = context.get("capabilities", {}) | {"add": ["IPC_LOCK"]}
    return context


def _volume_mount(mount: volumes.Mount) -> Manifest:
    return {
        "name": mount.volume["name"],
        "mountPath": mount.path,
        "readOnly": mount.read_only or None,
        "subPath": mount.sub_path or None,
    }


def _sync_container(arguments: JobOptions) -> Manifest:
    return {
        "name": arena.SYNC_CONTAINER,
        "image": sync.sync_image(arguments),
        "imagePullPolicy": arguments.image_pull_policy,
        "command": sync.sync_command(arguments),
        "env": [*_env(_variables(arguments) | sync.sync_variables(arguments)), *_secret_keys(arguments)],
        "envFrom": _whole_secrets(arguments) or None,
        "resources": _resources({"cpu": arguments.cpu, "memory": arguments.memory}),
        "volumeMounts": [{"name": arena.SYNC_VOLUME, "mountPath": arena.SYNC_ROOT}],
    }


def _variables(arguments: JobOptions) -> dict[str, str]:
    variables = {} if arguments.script else {"workers": str(arguments.workers), "gpus": str(arguments.gpus)}
    shares_a_gpu = "aliyun.com/gpu-count" in dict(arguments.label) or "aliyun.com/gpu-mem" in dict(
        arguments.device
    )
    runs_in_place = arguments.script and not arguments.code
    has_nvidia_device = any(
        name.startswith("nvidia.com/") and amount.strip("0")
        for name, amount in dict(arguments.device).items()
    )
    if not (arguments.gpus or has_nvidia_device or shares_a_gpu or runs_in_place):
        variables["NVIDIA_VISIBLE_DEVICES"] = (
            "void"  # A CUDA image would otherwise see all of the node's GPUs.
        )
    if arguments.nproc_per_node and not arguments.supervised:
        # Not spec.nprocPerNode: that would multiply WORLD_SIZE, which launch scripts pass as --nnodes.
        variables["PET_NPROC_PER_NODE"] = arguments.nproc_per_node
    # A supervised pod has no service, and any pod can hold rank 0.
    if arguments.rdma and not arguments.supervised:
        variables["MASTER_ADDR"] = replica_name(arguments.name, MASTER, 0)
    return dict(sorted((variables | dict(arguments.env)).items()))


def _env(variables: Mapping[str, str]) -> list[Manifest]:
    return [{"name": name, "value": literal(value)} for name, value in variables.items()]


def _secret_keys(arguments: JobOptions) -> list[Manifest]:
    return [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
        for name, key in arguments.secret_references
        if key
    ]


def _whole_secrets(arguments: JobOptions) -> list[Manifest]:
    return [{"secretRef": {"name": name}} for name, key in arguments.secret_references if not key]


def _trainer_amounts(arguments: JobOptions) -> dict[str, str]:
    return {
        "cpu": arguments.cpu,
        "memory": arguments.memory,
        GPU: str(arguments.gpus or ""),
        "rdma/hca": "1" if arguments.rdma else "",
    } | dict(arguments.device)


def _resources(amounts: Mapping[str, str]) -> Manifest:
    given = {name: amount for name, amount in amounts.items() if amount}
    return {"limits": given, "requests": given} if given else {}
