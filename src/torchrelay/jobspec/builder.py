"""Arena's job builder. `submit` goes through it too, so the two cannot differ."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from msgspec.structs import replace

from torchrelay.jobspec import checks, volumes
from torchrelay.jobspec.arena import digest
from torchrelay.jobspec.manifest import job_manifest
from torchrelay.jobspec.options import ConfigFile, JobOptions, read_output
from torchrelay.model.errors import InvalidArguments, InvalidJob
from torchrelay.model.meta import Manifest
from torchrelay.model.validation import as_job_name, with_random_suffix
from torchrelay.protocol.variables import (
    FRESH_VARIABLE,
    KEEP_EVERY_VARIABLE,
    OUTPUT_VARIABLE,
    REQUIREMENTS_VARIABLE,
    RESUME_FROM_VARIABLE,
    SECRET_PREFIX,
    SECRETS_VARIABLE,
)


class BuiltJob:
    """A checked job with its config files read, for `Client.submit`."""

    type = "pytorchjob"

    def __init__(self, args: JobOptions) -> None:
        self.args = args
        self.name = args.name
        self.files = volumes.config_files(args) | volumes.code_files(args)
        self.notes = list(checks.notes(args))

    def manifest(self, *, user: str = "", default_pull_secrets: Sequence[str] = ()) -> Manifest:
        arguments = replace(self.args, env=[*self.args.env, *_own_variables(self.args).items()])
        manifest = job_manifest(
            arguments, user=user, default_pull_secrets=default_pull_secrets, token=os.urandom(5).hex()
        )
        # The planner names a job's secrets too, but an operator that is not yet upgraded does not.
        for role in manifest["spec"]["pytorchReplicaSpecs"].values() if arguments.supervised else ():
            [trainer] = role["template"]["spec"]["containers"]
            if whole := [each for each in trainer.get("envFrom", ()) if "prefix" not in each]:
                trainer["envFrom"] = [*whole, *(each | {"prefix": SECRET_PREFIX} for each in whole)]
        return manifest


class PyTorchJobBuilder:
    """Setters chain and never raise; `build` reports all that is wrong.

    Empty text and zero leave a setting as it is, but for `retry` and the durations of supervision.
    Mappings and lists add to what is there.
    """

    def __init__(self) -> None:
        self._arguments = JobOptions()
        self._config_files: list[tuple[str, str]] = []
        self._requirements = ""
        self._problems: list[checks.Problem] = []

    def build(self) -> BuiltJob:
        """The job, or InvalidArguments with every problem in `.problems`."""
        arguments, problems = copy.deepcopy(self._arguments), list(self._problems)
        for source, target in self._config_files:
            try:
                arguments.config_file.append(_read_config_file(source, target))
            except (OSError, ValueError, TypeError) as error:
                problems.append(("--config-file", _unreadable(source, error)))
        try:
            arguments = _with_requirements(arguments, self._requirements) if self._requirements else arguments
        except (OSError, ValueError, TypeError) as error:
            problems.append(("--requirements", _unreadable(self._requirements, error)))
        if isinstance(arguments.output, str) and read_output(arguments.output).is_folder:
            arguments.output = str(absolute(arguments.output))
        refuse([*problems, *checks.problems(arguments)])
        refuse(
            [
                ("--env", f"{name} is set by another flag; keep one")
                for name in _own_variables(arguments)
                if name in dict(arguments.env)
            ]
        )
        return BuiltJob(arguments)

    def command(self, words: str | Iterable[str]) -> "PyTorchJobBuilder":
        """One shell command; words are joined by spaces. Required. As in Arena, the first call counts."""
        if self._arguments.command:
            return self
        return self._set("command", " ".join(map(str, _listed(words))))

    def nproc_per_node(self, count: int | str) -> "PyTorchJobBuilder":
        """Ranks in each pod: a number, `auto`, `cpu` or `gpu` (`--nproc-per-node`)."""
        return self._set("nproc_per_node", str(count or ""))

    def config_files(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Paths in the container by local file; an empty one means the same path (`--config-file`)."""
        self._config_files += self._pairs("config_file", paths)
        return self

    def name(self, value: str) -> "PyTorchJobBuilder":
        """The name of the job (`--name`). Required."""
        return self._set("name", value)

    def image(self, value: str) -> "PyTorchJobBuilder":
        """The image to train in (`--image`). Required."""
        return self._set("image", value)

    def image_pull_policy(self, value: str) -> "PyTorchJobBuilder":
        """`Always`, which is the default, `IfNotPresent` or `Never` (`--image-pull-policy`)."""
        return self._set("image_pull_policy", value)

    def shell(self, value: str) -> "PyTorchJobBuilder":
        """What runs the command, by default `sh` (`--shell`)."""
        return self._set("shell", value)

    def working_dir(self, value: str) -> "PyTorchJobBuilder":
        """By default `/root` (`--working-dir`)."""
        return self._set("working_dir", value)

    def worker_count(self, count: int) -> "PyTorchJobBuilder":
        """The number of pods, the Master included (`--workers`)."""
        return self._set("workers", count)

    def gpu_count(self, count: int) -> "PyTorchJobBuilder":
        """GPUs for each pod (`--gpus`)."""
        return self._set("gpus", count)

    def cpu(self, value: str) -> "PyTorchJobBuilder":
        """Cores for each pod, such as `4` or `500m` (`--cpu`)."""
        return self._set("cpu", value)

    def memory(self, value: str) -> "PyTorchJobBuilder":
        """Memory for each pod, such as `8Gi` (`--memory`)."""
        return self._set("memory", value)

    def share_memory(self, value: str) -> "PyTorchJobBuilder":
        """The size of `/dev/shm`, by default `2Gi`, for each rank if supervised (`--share-memory`)."""
        return self._set("share_memory", value)

    def priority(self, value: str) -> "PyTorchJobBuilder":
        """The name of a priority class (`--priority`)."""
        return self._set("priority", value)

    def scheduler(self, value: str) -> "PyTorchJobBuilder":
        """The name of a scheduler (`--scheduler`)."""
        return self._set("scheduler", value)

    def retry(self, count: int) -> "PyTorchJobBuilder":
        """The backoff limit, by default 0, or 3 for a supervised job (`--retry`)."""
        if count == 0:
            self._arguments.retry = 0
        return self._set("retry", count)

    def clean_pod_policy(self, value: str) -> "PyTorchJobBuilder":
        """`Running`, which is the default, `None` or `All` (`--clean-task-policy`)."""
        return self._set("clean_task_policy", value)

    def active_deadline_seconds(self, seconds: int) -> "PyTorchJobBuilder":
        """Fail the job after this long (`--running-timeout`)."""
        return self._set("running_timeout", seconds)

    def ttl_seconds_after_finished(self, seconds: int) -> "PyTorchJobBuilder":
        """Delete the job this long after it ends (`--ttl-after-finished`)."""
        return self._set("ttl_after_finished", seconds)

    def sync_mode(self, value: str) -> "PyTorchJobBuilder":
        """`git` or `rsync` (`--sync-mode`)."""
        return self._set("sync_mode", value)

    def sync_source(self, value: str) -> "PyTorchJobBuilder":
        """Where the code comes from (`--sync-source`). It goes to `<working dir>/code`."""
        return self._set("sync_source", value)

    def sync_image(self, value: str) -> "PyTorchJobBuilder":
        """A git-sync image, or one that has rsync (`--sync-image`)."""
        return self._set("sync_image", value)

    def tensorboard_image(self, value: str) -> "PyTorchJobBuilder":
        """An image that has TensorBoard (`--tensorboard-image`)."""
        return self._set("tensorboard_image", value)

    def log_dir(self, value: str) -> "PyTorchJobBuilder":
        """What TensorBoard shows, by default `/training_logs` (`--logdir`)."""
        return self._set("logdir", value)

    def envs(self, variables: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Variables of the training and sync containers (`--env`)."""
        self._arguments.env += self._pairs("env", variables)
        return self

    def annotations(self, annotations: Mapping[str, str]) -> "PyTorchJobBuilder":
        """For the job and its pods (`--annotation`)."""
        self._arguments.annotation += self._pairs("annotation", annotations)
        return self

    def labels(self, labels: Mapping[str, str]) -> "PyTorchJobBuilder":
        """For the job and its pods (`--label`)."""
        self._arguments.label += self._pairs("label", labels)
        return self

    def devices(self, amounts: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Other resources for each pod, such as `{"amd.com/gpu": "1"}` (`--device`)."""
        self._arguments.device += self._pairs("device", amounts)
        return self

    def node_selectors(self, labels: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Labels that a node must have (`--selector`)."""
        self._arguments.selector += self._pairs("selector", labels)
        return self

    def datas(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by the name of a PersistentVolumeClaim (`--data`)."""
        self._arguments.data += self._pairs("data", paths)
        return self

    def data_dirs(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by a folder on the node; an empty one means the same path (`--data-dir`)."""
        self._arguments.data_dir += self._pairs("data_dir", paths)
        return self

    def output(self, place: str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """`PVC:/path`, a URL or a folder, in which the job gets a folder of its name (`--output`)."""
        return self._set("output", os.fspath(place) if isinstance(place, os.PathLike) else place)

    def fresh(self) -> "PyTorchJobBuilder":
        """Have a Session or a callback start anew, and leave older checkpoints as they are (`--fresh`)."""
        return self._set("fresh", True)

    def resume_from(self, source: int | str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """Where a Session or a callback starts: a step, a path, a URL or a job's name (`--resume-from`)."""
        if isinstance(source, os.PathLike):
            source = os.path.join(os.curdir, source)  # noqa: PTH118 (the slash makes it a path)
        return self._set("resume_from", str(source) if type(source) is int else source)

    def keep_every(self, steps: int) -> "PyTorchJobBuilder":
        """Have a Session or a callback save at each multiple, and never prune that (`--keep-every`)."""
        return self._set("keep_every", steps)

    def requirements(self, file: str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """A local requirements file, for each pod to install. Needs `supervise` (`--requirements`)."""
        self._requirements = (
            os.fspath(file) if isinstance(file, os.PathLike) else file
        ) or self._requirements
        return self

    def env_from_secrets(self, references: Iterable[str]) -> "PyTorchJobBuilder":
        """Each `NAME` for all of a Secret's variables, or `NAME:KEY` for one (`--env-from-secret`)."""
        self._arguments.env_from_secret += _listed(references)
        return self

    def secrets(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by the name of a Secret (`--secret`)."""
        self._arguments.secret += self._pairs("secret", paths)
        return self

    def service_account(self, value: str) -> "PyTorchJobBuilder":
        """The pods' identity, as for a cloud's storage (`--service-account`)."""
        return self._set("service_account", value)

    def tolerations(self, tolerations: Iterable[str]) -> "PyTorchJobBuilder":
        """Each `key=value:effect,operator`, or `all` (`--toleration`)."""
        self._arguments.toleration += _listed(tolerations)
        return self

    def image_pull_secrets(self, names: Iterable[str]) -> "PyTorchJobBuilder":
        """By default those of Arena's settings file (`--image-pull-secret`)."""
        self._arguments.image_pull_secret += _listed(names)
        return self

    def enable_rdma(self) -> "PyTorchJobBuilder":
        """Request `rdma/hca` and the capability `IPC_LOCK` (`--rdma`)."""
        return self._set("rdma", True)

    def enable_tensorboard(self) -> "PyTorchJobBuilder":
        """Serve the log folder until the job is deleted (`--tensorboard`)."""
        return self._set("tensorboard", True)

    def enable_gang(self) -> "PyTorchJobBuilder":
        """Label the pods as a group for a coscheduler (`--gang`)."""
        return self._set("gang", True)

    def enable_queue(self) -> "PyTorchJobBuilder":
        """Hold the job until kube-queue admits it (`--queue`)."""
        return self._set("queue", True)

    def enable_host_network(self) -> "PyTorchJobBuilder":
        """Use the node's network (`--hostNetwork`)."""
        return self._set("host_network", True)

    def enable_host_ipc(self) -> "PyTorchJobBuilder":
        """Use the node's IPC namespace (`--hostIPC`)."""
        return self._set("host_ipc", True)

    def enable_host_pid(self) -> "PyTorchJobBuilder":
        """Use the node's process namespace (`--hostPID`)."""
        return self._set("host_pid", True)

    def supervise(self) -> "PyTorchJobBuilder":
        """Run the command under the agent (`--supervise`). The six setters below need it."""
        return self._set("supervise", True)

    def lost_after(self, duration: str | float) -> "PyTorchJobBuilder":
        """Replace a pod that is silent for this long: seconds, or text such as `30s` (`--lost-after`)."""
        return self._set_duration("lost_after", duration)

    def hang_after(self, duration: str | float) -> "PyTorchJobBuilder":
        """Restart after this long with no progress (`--hang-after`)."""
        return self._set_duration("hang_after", duration)

    def save_grace(self, duration: str | float) -> "PyTorchJobBuilder":
        """The time that ranks get before a planned stop (`--save-grace`)."""
        return self._set_duration("save_grace", duration)

    def start_deadline(self, duration: str | float) -> "PyTorchJobBuilder":
        """The time that the pods get to assemble (`--start-deadline`)."""
        return self._set_duration("start_deadline", duration)

    def preload(self, modules: Iterable[str]) -> "PyTorchJobBuilder":
        """More modules to import before ranks are forked (`--preload`)."""
        self._arguments.preload += _listed(modules)
        return self

    def no_warm_start(self) -> "PyTorchJobBuilder":
        """Start each rank in a new interpreter (`--no-warm-start`)."""
        return self._set("no_warm_start", True)

    def _set_duration(self, field: str, duration: str | float) -> "PyTorchJobBuilder":
        return self._set(field, f"{duration}s" if type(duration) in (int, float) else duration)

    def _set(self, field: str, value: object) -> "PyTorchJobBuilder":
        if value:
            setattr(self._arguments, field, value)
        return self

    def _pairs(self, field: str, entries: Mapping[str, str]) -> list[tuple[str, str]]:
        if isinstance(entries, Mapping):
            return list(entries.items())
        self._problems.append((checks.flag_of(field), f"is a {type(entries).__name__}; give a dict"))
        return []


def refuse(problems: Sequence[checks.Problem]) -> None:
    """Raise InvalidArguments, if there is any problem."""
    if problems:
        raise InvalidArguments([InvalidJob(flag, problem) for flag, problem in problems])


def _listed(items: Iterable[str]) -> list[str]:
    """One item stands for a list of one: text is iterable too, but never meant so."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [] if items is None else [items]
    return list(items)


def carrying_requirements(arguments: JobOptions, source: str) -> JobOptions:
    """With the file among the job's own. Its folder is named by content, as a kubelet caches by name."""
    file = _read_config_file(source, "")
    target = f"{volumes.REQUIREMENTS_FOLDER}/{digest(file.content)[:10]}/requirements.txt"
    return replace(
        arguments, requirements=target, config_file=[*arguments.config_file, replace(file, target=target)]
    )


def _with_requirements(arguments: JobOptions, source: str) -> JobOptions:
    """A script's job reads the file where it lies, beside whatever it refers to."""
    if arguments.script:
        return replace(arguments, requirements=_read_config_file(source, "").source)
    return carrying_requirements(arguments, source)


def _own_variables(arguments: JobOptions) -> dict[str, str]:
    secrets = [
        *(key for _, key in arguments.secret_references if key),
        *(path for _, path in arguments.secret),
    ]
    values = {
        OUTPUT_VARIABLE: arguments.output and read_output(arguments.output).of(arguments.name),
        FRESH_VARIABLE: "1" if arguments.fresh else "",
        RESUME_FROM_VARIABLE: arguments.resume_from,
        KEEP_EVERY_VARIABLE: str(arguments.keep_every or ""),
        REQUIREMENTS_VARIABLE: arguments.requirements,
        SECRETS_VARIABLE: ":".join(secrets) if arguments.supervised else "",
    }
    return {name: value for name, value in values.items() if value}


def _unreadable(source: str, error: Exception) -> str:
    return f"{source!r} cannot be read ({getattr(error, 'strerror', None) or error}); check the path"


def absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)


def _read_config_file(source: str, target: str) -> ConfigFile:
    path = absolute(source)
    with path.open("rb") as file:
        content = file.read(checks.MAX_CONFIG_BYTES + 1)
    target = os.fspath(target or path)
    return ConfigFile(str(path), target + path.name if target.endswith("/") else target, content)


class ScriptJobBuilder(PyTorchJobBuilder):
    """What it builds runs on this machine. `shipping.job.ship` makes that fit for a cluster."""

    def __init__(self, script: str, arguments: Sequence[str] = ()) -> None:
        super().__init__()
        self._arguments = script_arguments(script, arguments)

    def worker_range(self, sizes: tuple[int, int]) -> "ScriptJobBuilder":
        """The fewest and the most pods (`--workers MIN:MAX`). A fewest of zero means a fixed size."""
        self._arguments.min_workers, self._arguments.workers = sizes
        return self


NO_IMAGE = "none"
"""Stands where the schema wants an image, in a job that is only meant for this machine."""
WORKING_DIR = "/torchrelay/work"


def script_arguments(script: str, arguments: Sequence[str]) -> JobOptions:
    """`run`'s defaults. They hold nothing that this machine would have to call unused."""
    return JobOptions(
        name=with_random_suffix(f"{as_job_name(PurePath(script).stem)}-"),
        script=script_words(script, arguments),
        image=NO_IMAGE,
        image_pull_policy="",  # Kubernetes' default spares a tagged image the trip to its registry.
        working_dir="",
        clean_task_policy="None",
        supervise=True,
    )


def script_words(script: str, arguments: Sequence[str]) -> list[str]:
    """What follows `python`, which must not take the script for an option."""
    return [f"./{script}" if script.startswith("-") else script, *arguments]


def script_manifest(
    script: str,
    arguments: Sequence[str],
    *,
    name: str | None,
    workers: int,
    nproc_per_node: str | None,
    gpus: int,
    env: Mapping[str, str],
) -> Manifest:
    """The job for this machine, from the most common settings."""
    defaults = script_arguments(script, arguments)
    settings = replace(
        defaults,
        name=defaults.name if name is None else name,
        workers=workers,
        nproc_per_node=nproc_per_node or "",
        gpus=gpus,
        env=list(env.items()),
    )
    return job_manifest(settings, user="", default_pull_secrets=(), token="")
