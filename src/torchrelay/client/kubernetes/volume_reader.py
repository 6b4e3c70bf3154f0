"""Reach a job's files through a running pod, or else through a temporary pod that mounts its volumes."""

import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from torchrelay.client.backend import ClusterError, Feed, Write
from torchrelay.client.info import Instance
from torchrelay.client.kubernetes.errors import delete_if_there, is_missing
from torchrelay.client.kubernetes.exec import stream_output
from torchrelay.client.transfer import tar_stream
from torchrelay.dialects.hardening import NO_SIDECAR
from torchrelay.dialects.output import mount_of
from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import Api, KubeError
from torchrelay.kube.resources import CLAIMS, PODS
from torchrelay.model.errors import NotFound
from torchrelay.model.job import Job, Role, is_persistent, is_within
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import RUNNING, Pod
from torchrelay.model.validation import with_random_suffix

HELPER_CONTAINER = "reader"
_START_SECONDS = 600
"""A node may have to pull a training image first."""
_LIFE_SECONDS = 4 * 3600
"""Only matters if the client is killed, or the copy takes this long."""
_FATAL_REASONS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError"}
_INHERITED = ("securityContext", "serviceAccountName", "imagePullSecrets", "nodeSelector", "tolerations")


def run_on_path(
    api: Api,
    job: Job,
    instance: Instance | None,
    path: str,
    notify: Callable[[str], None],
    write: Write,
    script: str,
    feed: Feed | None = None,
) -> None:
    """Run one of `tar_stream.commands`. With a `feed` for its input, it may write."""
    if not job.roles:
        raise NotFound(f"job {job.name} is invalid, and has no files")
    role = job.role_of(instance.replica if instance else "")
    with ExitStack() as cleanup:
        if instance and instance.is_running:
            pod, container = instance.pod, instance.container
        else:
            path = posixpath.normpath(posixpath.join(role.main_container.get("workingDir", ""), path))
            reader = render_reader(job, role, path, instance.node if instance else "", is_writable=bool(feed))
            _require_claims(api, reader)
            pod, container = cleanup.enter_context(running(api, reader, notify)), HELPER_CONTAINER
        for command in tar_stream.commands(program_of(role), path, script):
            code, errors = stream_output(api.config, pod, container, command, write, feed() if feed else ())
            if code not in tar_stream.CANNOT_START:
                break
    if script and code in tar_stream.CANNOT_START:
        raise ClusterError(f"the job's image has no Python on its PATH, so of {path} only a download works")
    tar_stream.check_result(code, errors, path, notify, "write" if feed else "read")


def render_reader(job: Job, role: Role, path: str, node: str, *, is_writable: bool = False) -> Manifest:
    """Return a pod with the job's image and identity that mounts the volumes of `path`, by default read-only.

    The job owns it without controlling it, so it is deleted with the job and never counts as a replica. A job
    that is yet to be created, or is deleted, cannot own it.
    """
    holder = mount_of(role, path)
    if not (holder and is_persistent(holder[1])):
        raise NotFound(f"{path} is on no volume, so it can be reached only while a pod runs")
    trainer = role.main_container
    lasting = {each["name"]: each for each in role.pod_spec["volumes"] if is_persistent(each)}
    mounts = [
        each if is_writable else each | {"readOnly": True}
        for each in trainer["volumeMounts"]
        if each["name"] in lasting and (each is holder[0] or is_within(each["mountPath"], path))
    ]
    volumes = [lasting[name] for name in dict.fromkeys(each["name"] for each in mounts)]
    program = program_of(role)
    container = {
        "name": HELPER_CONTAINER,
        "image": trainer["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": [program, "-c", f"import time; time.sleep({_LIFE_SECONDS})"]
        if tar_stream.is_python(program)
        else ["sleep", str(_LIFE_SECONDS)],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {
            "requests": {"cpu": "100m", "memory": "64Mi"},
            "limits": {"cpu": "1", "memory": "512Mi"},
        },
        "securityContext": trainer.get("securityContext"),
        "volumeMounts": mounts,
    }
    owner = DIALECTS[job.api_version].owner_reference(job.name, job.metadata.uid)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": with_random_suffix(f"{job.name}-cp-"),
            "namespace": job.namespace,
            "annotations": NO_SIDECAR,
            "ownerReferences": [owner | {"controller": False, "blockOwnerDeletion": False}]
            if job.metadata.uid and not job.metadata.deleting
            else [],
        },
        "spec": {
            "containers": [container],
            "volumes": volumes,
            # A node's directory differs from node to node. A claim tells the scheduler where it is.
            "nodeName": node if any("hostPath" in each for each in volumes) else "",
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _LIFE_SECONDS,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            **{key: role.pod_spec[key] for key in _INHERITED if key in role.pod_spec},
        },
    }


def _require_claims(api: Api, reader: Manifest) -> None:
    """Raise NotFound for a claim that is gone, as the pod would wait for it."""
    namespace = reader["metadata"]["namespace"]
    for volume in reader["spec"]["volumes"]:
        name = volume.get("persistentVolumeClaim", {}).get("claimName")
        if name and is_missing(api, CLAIMS.path(namespace, name)):
            raise NotFound(f"there is no claim {name!r} in namespace {namespace}")


@contextmanager
def running(api: Api, manifest: Manifest, notify: Callable[[str], None]) -> Iterator[Pod]:
    namespace, name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
    try:
        pod = msgspec.convert(api.request("POST", PODS.path(namespace), body=manifest), Pod)
        deadline, pause = time.monotonic() + _START_SECONDS, 0.1
        reported: set[str] = set()
        while pod.phase != RUNNING:
            problems = dict(pod.problems())
            if pod.ended or problems.keys() & _FATAL_REASONS or time.monotonic() > deadline:
                why = next(iter(problems.values()), pod.status.message or f"it is {pod.phase}")
                raise ClusterError(f"the pod that was to reach the volume did not start ({why}); try again")
            for reason in problems.keys() - reported:
                reported.add(reason)
                notify(f"waiting for pod {name}, which is to reach the volume: {problems[reason]}")
            time.sleep(pause)
            pause = min(pause * 1.2, 2)
            pod = msgspec.convert(api.request("GET", PODS.path(namespace, name)), Pod)
        yield pod
    finally:
        with suppress(KubeError):
            delete_if_there(api, PODS.path(namespace, name))


def program_of(role: Role) -> str:
    return str((role.main_container.get("command") or [""])[0])
