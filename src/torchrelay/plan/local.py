"""How a job runs on this machine: its containers, its ignored fields, its share of the GPUs, and its paths.

Nothing can be mounted here, so a pod's synced code, config files and logs get other paths, and its command
and variables are rewritten.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torchrelay.dialects.config_maps import mounted_source, value_from
from torchrelay.jobspec.arena import SYNC_CONTAINER, SYNC_ROOT, SYNC_VOLUME
from torchrelay.jobspec.builder import NO_IMAGE
from torchrelay.jobspec.sync import git_command
from torchrelay.jobspec.volumes import LOGS_VOLUME
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import GPU, Job, Replica, Role, is_within, requested_gpus
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.safe_text import short_list
from torchrelay.plan.hooks import hooks_for
from torchrelay.protocol.launch import ranks_per_pod

MAX_PROCESSES = 256

_USED_POD_FIELDS = {
    "containers",
    "initContainers",
    "restartPolicy",
    "terminationGracePeriodSeconds",
    "volumes",
}
_USED_CONTAINER_FIELDS = {"name", "command", "args", "env", "resources"}
# These belong to the image and the volumes, which are reported themselves.
_IMPLIED_CONTAINER_FIELDS = {"imagePullPolicy", "volumeMounts"}
# Not inside another path, but right after `${X:-` or a short option such as `-c` will do.
_PATH_START = r"(?:(?<![\w./~-])|(?<=:-)|(?<=\s-[A-Za-z])|(?<=^-[A-Za-z]))"
_PATH_END = r"(?![\w-]|\.\w)"


def containers_to_run(pod_spec: Manifest, main_name: str) -> list[Manifest]:
    """Return the init containers in order, then the main container. Sidecars do not run."""
    steps = [each for each in pod_spec.get("initContainers", ()) if each.get("restartPolicy") != "Always"]
    main = [each for each in pod_spec["containers"] if each["name"] == main_name]
    # A git-sync image cannot run here, but our own script takes the same variables.
    return [each | {"command": git_command()} if _is_git_sync(each) else each for each in steps] + main


def _is_git_sync(container: Manifest) -> bool:
    variables = {each["name"] for each in container.get("env", ())}
    return container["name"] == SYNC_CONTAINER and "command" not in container and "GIT_SYNC_REPO" in variables


def check_runnable(job: Job, gpus: Sequence[str], cores: int) -> None:
    """Raise InvalidJob if the job cannot run on this machine."""
    hooks_for(job).check_local(job)
    for role in job.all_roles:
        for container in containers_to_run(role.pod_spec, role.main_name):
            if not container.get("command"):
                raise InvalidJob(
                    job.field_of(role),
                    f"container {container['name']!r} has no command, and its image's entry point cannot run "
                    "on this machine; add 'command', or use a cluster",
                )
    requested = gpus_wanted(job)
    if gpus and requested > len(gpus):
        raise InvalidJob(
            "", f"the job asks for {requested} GPUs and this machine has {len(gpus)}; ask for fewer"
        )
    if job.supervised and job.nproc_per_node == "gpu" and not gpus:
        raise InvalidJob("spec.nprocPerNode", "is 'gpu' and this machine has none; give a number")
    processes = job.size
    if job.supervised:
        devices = len(gpus_of(job, job.chief, gpus) or ())
        processes *= ranks_per_pod(job.nproc_per_node or "", devices=devices, cores=cores_per_pod(job, cores))
    if processes > MAX_PROCESSES:
        raise InvalidJob("", f"{processes} ranks are too many for one machine; use at most {MAX_PROCESSES}")


def gpus_of(job: Job, replica: Replica, gpus: Sequence[str]) -> Sequence[str] | None:
    """Return a pod's GPUs: those it requests, or else an equal share.

    None means all, as there are too few.
    """
    if gpus and any(map(_requested_gpus, job.roles.values())):
        first = sum(
            _requested_gpus(earlier.role) for earlier in job.replicas() if earlier.rank < replica.rank
        )
        return gpus[first : first + _requested_gpus(replica.role)]
    share = len(gpus) // job.size
    return gpus[replica.rank * share : (replica.rank + 1) * share] if share else None


def gpus_wanted(job: Job) -> int:
    return sum(_requested_gpus(role) * role.replicas for role in job.roles.values())


def gpus_wanted_now(job: Job) -> int:
    return 0 if job.suspended or job.status.finished else gpus_wanted(job)


def has_gpus(job: Job, replica: Replica, gpus: Sequence[str]) -> bool:
    """Return whether the job's `gpus` cover this pod's request."""
    return len(gpus_of(job, replica, gpus) or ()) >= _requested_gpus(replica.role)


class GpuClaim(NamedTuple):
    """A live local job's part in the queue for GPUs."""

    job: str
    visible: Sequence[str]
    held: Sequence[str]
    wanted: int
    is_earlier: bool = False


def grant_gpus(own: GpuClaim, others: Iterable[GpuClaim]) -> tuple[tuple[str, ...], str]:
    """Return a job's GPUs, and what it waits for if they are too few.

    It gets all that it lacks or none, and only when no earlier job waits for any of the same.
    """
    holders: dict[str, str] = {}
    for other in others:
        if (
            other.is_earlier
            and other.wanted > len(other.held)
            and not {*own.visible}.isdisjoint(other.visible)
        ):
            return tuple(own.held), f"job {other.job} is ahead of it"
        holders |= {gpu: other.job for gpu in other.held if gpu in own.visible}
    free = [gpu for gpu in own.visible if gpu not in holders and gpu not in own.held]
    if len(free) >= (lacking := own.wanted - len(own.held)):
        return (*own.held, *free[:lacking]), ""
    users = short_list(sorted(set(holders.values())))
    reason = f"it needs {lacking} and {len(free)} of {len(own.visible)} are free; in use by {users}"
    return tuple(own.held), reason


def cores_per_pod(job: Job, cores: int) -> int:
    return max(1, cores // job.size)


def _requested_gpus(role: Role) -> int:
    """Return the main container's request, since sidecars do not run here."""
    return requested_gpus({"containers": [role.main_container]})


def unused_fields(job: Job, gpus: Sequence[str], files: Files) -> list[str]:
    """Return the names of the fields that have no effect on this machine, in the manifest's order."""
    names = (name for role in job.all_roles for name in _unused(job, role, gpus, files))
    for_clusters = {
        "elasticPolicy.metrics": job.elastic and job.elastic.metrics,
        "schedulingPolicy": job.policy.scheduling_policy,
    }
    return [*dict.fromkeys(names), *(name for name, value in for_clusters.items() if value)]


def _unused(job: Job, role: Role, gpus: Sequence[str], files: Files) -> Iterator[str]:
    pod_spec = role.pod_spec
    used = {each["name"] for each in containers_to_run(pod_spec, role.main_name)}
    volumes = {volume["name"]: volume for volume in pod_spec.get("volumes", ())}
    # Synced code gets a working directory of its own.
    unreported = (
        _USED_CONTAINER_FIELDS
        | _IMPLIED_CONTAINER_FIELDS
        | ({"workingDir"} if SYNC_VOLUME in volumes else set())
    )
    for container in (*pod_spec.get("initContainers", ()), *pod_spec["containers"]):
        if container["name"] not in used:
            yield f"sidecar {container['name']}"
            continue
        sources = container.get("envFrom", ())
        lacking = [each for each in sources if each.get("configMapRef", {}).get("name") not in files]
        fields = container | {"envFrom": lacking}
        yield from (
            key for key, value in fields.items() if value and key not in unreported and value != NO_IMAGE
        )
        resources = container.get("resources", {})
        amounts = resources.get("requests", {}) | resources.get("limits", {})
        yield from (f"resource {name}" for name in amounts if not (name == GPU and gpus))
        for variable in container.get("env", ()):
            if set(variable.get("valueFrom", ())) - {"fieldRef"} and value_from(variable, files) is None:
                yield f"env {variable['name']}"
    for name, volume in volumes.items():
        # This machine has shared memory of its own.
        is_mapped = name in (SYNC_VOLUME, LOGS_VOLUME, "dshm", *hooks_for(job).own_claims(job))
        if not is_mapped and mounted_source(volume).get("name") not in files:
            yield f"volume {name}"
    yield from (key for key, value in pod_spec.items() if value and key not in _USED_POD_FIELDS)


class HostFileSystem(Protocol):
    def exists(self, path: str) -> bool: ...

    def can_write(self, path: str) -> bool: ...


@dataclass
class PodLayout:
    workdir: str
    """The pod's working directory."""
    code: str = ""
    logdir: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config files to write, by path."""
    directories: list[str] = field(default_factory=list)
    """Those that stand for the job's own claims, which its pods share."""
    moved: dict[str, str] = field(default_factory=dict)
    """The local path for each path in the container. Paths below it move with it."""

    def relocate(self, text: str, container: str) -> str:
        """Return the text with the container's paths replaced by the local ones."""
        if container == SYNC_CONTAINER:
            return self.code if text == SYNC_ROOT else text  # A sync source may hold any path.
        paths = "|".join(map(re.escape, sorted(self.moved, key=len, reverse=True)))
        if not paths:
            return text
        return re.sub(f"{_PATH_START}(?:{paths}){_PATH_END}", lambda found: self.moved[found[0]], text)


def lay_out(
    job: Job, replica: Replica, files: Files, *, root: str, cwd: str, disk: HostFileSystem
) -> PodLayout:
    """Return a pod's layout below `root`, the job's directory.

    A directory that exists here keeps its path.
    """
    layout = PodLayout(cwd)
    volumes = {volume["name"]: volume for volume in replica.role.pod_spec.get("volumes", ())}
    for mount in replica.role.main_container.get("volumeMounts", ()):
        path, source = posixpath.normpath(mount["mountPath"]), mounted_source(volumes[mount["name"]])
        if mount["name"] == SYNC_VOLUME:
            layout.workdir = f"{root}/{replica.name}"
            layout.code = layout.moved[path] = f"{layout.workdir}/code"
        elif mount["name"] in hooks_for(job).own_claims(job):
            subdirectory = posixpath.normpath(f"/{mount.get('subPath', '')}").rstrip("/")
            layout.moved[path] = f"{root}/claim.{mount['name']}{subdirectory}"
            layout.directories.append(layout.moved[path])
        elif source.get("name") in files:
            directory = f"{root}/{source['name']}"
            for name, content in _named_files(source, files[source["name"]]).items():
                layout.files[f"{directory}/{name}"] = content
            mounted = posixpath.normpath(f"{directory}/{mount.get('subPath', '')}")
            for file in layout.files:
                if is_within(file, mounted):
                    layout.moved[path + file.removeprefix(mounted)] = file
            if not disk.exists(path):
                layout.moved[path] = mounted

    logdir = job.logdir or ""
    if any(is_within(logdir, path) for path in layout.moved):
        layout.logdir = layout.relocate(logdir, replica.role.main_name)
    elif logdir.startswith("/") and not disk.can_write(logdir):
        layout.logdir = layout.moved[posixpath.normpath(logdir)] = f"{root}/logs"
    elif logdir:
        layout.logdir = logdir if "://" in logdir else posixpath.join(layout.workdir, logdir)
    return layout


def _named_files(source: Manifest, contents: dict[str, bytes]) -> dict[str, bytes]:
    if "items" not in source:
        return contents
    return {
        posixpath.normpath(f"/{item['path']}").lstrip("/"): contents[item["key"]]  # Never outside the volume.
        for item in source["items"]
        if item["key"] in contents
    }
