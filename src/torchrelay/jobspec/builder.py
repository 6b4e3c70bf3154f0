"""`PyTorchJobBuilder`, with Arena's setters. The command line uses it too, so the two cannot differ."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from torchrelay.jobspec import checks, volumes
from torchrelay.jobspec.arena import digest
from torchrelay.jobspec.manifest import job_manifest
from torchrelay.jobspec.options import OPTIONS, ConfigFile, JobOptions, flag_of, read_output
from torchrelay.model.errors import InvalidArguments, InvalidJob
from torchrelay.model.meta import Manifest
from torchrelay.model.validation import as_job_name, with_random_suffix

NO_IMAGE = "none"
"""The placeholder image of a job that is meant only for this machine."""
WORKING_DIR = "/torchrelay/work"


class BuiltJob:
    """A checked job with its config files read, for `Client.submit`."""

    type = "pytorchjob"

    def __init__(self, args: JobOptions) -> None:
        self.args = args
        self.name = args.name
        self.files = volumes.config_files(args) | volumes.code_files(args)
        self.notes = list(checks.notes(args))

    def manifest(self, *, user: str = "", default_pull_secrets: Sequence[str] = ()) -> Manifest:
        """Return the job's PyTorchJob manifest."""
        return job_manifest(self.args, user, default_pull_secrets)


class PyTorchJobBuilder:
    """Builds a job. Setters chain and never raise; `build` reports every problem.

    An empty string or zero leaves an option as it is, except for `retry` and the supervision durations.
    Mappings and lists add to what is there.
    """

    def __init__(self) -> None:
        self._options = JobOptions()
        self._config_files: list[tuple[str, str]] = []
        self._problems: list[checks.Problem] = []

    def build(self) -> BuiltJob:
        """Return the job, or raise InvalidArguments with every problem in `.problems`."""
        options, problems = copy.deepcopy(self._options), list(self._problems)
        for source, target in self._config_files:
            try:
                options.config_file.append(_read_config_file(source, target))
            except (OSError, ValueError, TypeError) as error:
                problems.append(("--config-file", _unreadable(source, error)))
        if source := options.requirements:
            options.requirements = ""
            try:
                if options.script:  # Its job reads the file in place, with its includes.
                    options.requirements = _read_config_file(source, "").source
                else:
                    options = carrying_requirements(options, source)
            except (OSError, ValueError, TypeError) as error:
                problems.append(("--requirements", _unreadable(source, error)))
        if isinstance(options.output, str) and read_output(options.output).is_folder:
            options.output = str(absolute(options.output))
        refuse([*problems, *checks.problems(options)])
        set_twice = (name for name in options.variables if name in dict(options.env))
        refuse([("--env", f"{name} is set by another flag; keep one") for name in set_twice])
        return BuiltJob(options)

    def command(self, words: str | Iterable[str]) -> "PyTorchJobBuilder":
        """One shell command; words are joined by spaces. Required. As in Arena, the first call counts."""
        if self._options.command:
            return self
        return self.set_option("command", " ".join(map(str, _listed(words))))

    def nproc_per_node(self, count: int | str) -> "PyTorchJobBuilder":
        """Ranks in each pod: a number, `auto`, `cpu` or `gpu` (`--nproc-per-node`)."""
        return self.set_option("nproc_per_node", str(count or ""))

    def config_files(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Paths in the container by local file; an empty one means the same path (`--config-file`)."""
        return self.set_option("config_file", paths)

    def name(self, value: str) -> "PyTorchJobBuilder":
        """The name of the job (`--name`). Required."""
        return self.set_option("name", value)

    def image(self, value: str) -> "PyTorchJobBuilder":
        """The image to train in (`--image`). Required."""
        return self.set_option("image", value)

    def image_pull_policy(self, value: str) -> "PyTorchJobBuilder":
        """`Always`, which is the default, `IfNotPresent` or `Never` (`--image-pull-policy`)."""
        return self.set_option("image_pull_policy", value)

    def shell(self, value: str) -> "PyTorchJobBuilder":
        """What runs the command, by default `sh` (`--shell`)."""
        return self.set_option("shell", value)

    def working_dir(self, value: str) -> "PyTorchJobBuilder":
        """By default `/root` (`--working-dir`)."""
        return self.set_option("working_dir", value)

    def worker_count(self, count: int) -> "PyTorchJobBuilder":
        """The number of pods, the Master included (`--workers`)."""
        return self.set_option("workers", count)

    def gpu_count(self, count: int) -> "PyTorchJobBuilder":
        """GPUs for each pod (`--gpus`)."""
        return self.set_option("gpus", count)

    def cpu(self, value: str) -> "PyTorchJobBuilder":
        """Cores for each pod, such as `4` or `500m` (`--cpu`)."""
        return self.set_option("cpu", value)

    def memory(self, value: str) -> "PyTorchJobBuilder":
        """Memory for each pod, such as `8Gi` (`--memory`)."""
        return self.set_option("memory", value)

    def share_memory(self, value: str) -> "PyTorchJobBuilder":
        """The size of `/dev/shm`, by default `2Gi`, for each rank if supervised (`--share-memory`)."""
        return self.set_option("share_memory", value)

    def priority(self, value: str) -> "PyTorchJobBuilder":
        """The name of a priority class (`--priority`)."""
        return self.set_option("priority", value)

    def scheduler(self, value: str) -> "PyTorchJobBuilder":
        """The name of a scheduler (`--scheduler`)."""
        return self.set_option("scheduler", value)

    def retry(self, count: int) -> "PyTorchJobBuilder":
        """The backoff limit, by default 0, or 3 for a supervised job (`--retry`)."""
        return self.set_option("retry", count)

    def clean_pod_policy(self, value: str) -> "PyTorchJobBuilder":
        """`Running`, which is the default, `None` or `All` (`--clean-task-policy`)."""
        return self.set_option("clean_task_policy", value)

    def active_deadline_seconds(self, seconds: int) -> "PyTorchJobBuilder":
        """Fail the job after this long (`--running-timeout`)."""
        return self.set_option("running_timeout", seconds)

    def ttl_seconds_after_finished(self, seconds: int) -> "PyTorchJobBuilder":
        """Delete the job this long after it ends (`--ttl-after-finished`)."""
        return self.set_option("ttl_after_finished", seconds)

    def sync_mode(self, value: str) -> "PyTorchJobBuilder":
        """`git` or `rsync` (`--sync-mode`)."""
        return self.set_option("sync_mode", value)

    def sync_source(self, value: str) -> "PyTorchJobBuilder":
        """Where the code comes from (`--sync-source`). It goes to `<working dir>/code`."""
        return self.set_option("sync_source", value)

    def sync_image(self, value: str) -> "PyTorchJobBuilder":
        """A git-sync image, or one that has rsync (`--sync-image`)."""
        return self.set_option("sync_image", value)

    def tensorboard_image(self, value: str) -> "PyTorchJobBuilder":
        """An image that has TensorBoard (`--tensorboard-image`)."""
        return self.set_option("tensorboard_image", value)

    def log_dir(self, value: str) -> "PyTorchJobBuilder":
        """What TensorBoard shows, by default `/training_logs` (`--logdir`)."""
        return self.set_option("logdir", value)

    def envs(self, variables: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Variables of the training and sync containers (`--env`)."""
        return self.set_option("env", variables)

    def annotations(self, annotations: Mapping[str, str]) -> "PyTorchJobBuilder":
        """For the job and its pods (`--annotation`)."""
        return self.set_option("annotation", annotations)

    def labels(self, labels: Mapping[str, str]) -> "PyTorchJobBuilder":
        """For the job and its pods (`--label`)."""
        return self.set_option("label", labels)

    def devices(self, amounts: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Other resources for each pod, such as `{"amd.com/gpu": "1"}` (`--device`)."""
        return self.set_option("device", amounts)

    def node_selectors(self, labels: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Labels that a node must have (`--selector`)."""
        return self.set_option("selector", labels)

    def datas(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by the name of a PersistentVolumeClaim (`--data`)."""
        return self.set_option("data", paths)

    def data_dirs(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by a directory on the node; an empty one means the same path (`--data-dir`)."""
        return self.set_option("data_dir", paths)

    def output(self, place: str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """`PVC:/path`, a URL or a directory, in which the job gets a directory of its name (`--output`)."""
        return self.set_option("output", place)

    def fresh(self) -> "PyTorchJobBuilder":
        """Have a Session or a callback start anew, and leave older checkpoints as they are (`--fresh`)."""
        return self.set_option("fresh", True)

    def resume_from(self, source: int | str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """Where a Session or a callback starts: a step, a path, a URL or a job's name (`--resume-from`)."""
        if isinstance(source, os.PathLike):
            source = os.path.join(os.curdir, source)  # noqa: PTH118 (the slash makes it a path)
        return self.set_option("resume_from", str(source) if type(source) is int else source)

    def keep_every(self, steps: int) -> "PyTorchJobBuilder":
        """Have a Session or a callback keep a permanent checkpoint every so many steps (`--keep-every`)."""
        return self.set_option("keep_every", steps)

    def requirements(self, file: str | os.PathLike[str]) -> "PyTorchJobBuilder":
        """A local requirements file, for each pod to install. Needs `supervise` (`--requirements`)."""
        return self.set_option("requirements", file)

    def env_from_secrets(self, references: Iterable[str]) -> "PyTorchJobBuilder":
        """Each `NAME` for all of a Secret's variables, or `NAME:KEY` for one (`--env-from-secret`)."""
        return self.set_option("env_from_secret", references)

    def secrets(self, paths: Mapping[str, str]) -> "PyTorchJobBuilder":
        """Mount points by the name of a Secret (`--secret`)."""
        return self.set_option("secret", paths)

    def service_account(self, value: str) -> "PyTorchJobBuilder":
        """The pods' identity, as for a cloud's storage (`--service-account`)."""
        return self.set_option("service_account", value)

    def tolerations(self, tolerations: Iterable[str]) -> "PyTorchJobBuilder":
        """Each `key=value:effect,operator`, or `all` (`--toleration`)."""
        return self.set_option("toleration", tolerations)

    def image_pull_secrets(self, names: Iterable[str]) -> "PyTorchJobBuilder":
        """By default those of Arena's settings file (`--image-pull-secret`)."""
        return self.set_option("image_pull_secret", names)

    def enable_rdma(self) -> "PyTorchJobBuilder":
        """Request `rdma/hca` and the capability `IPC_LOCK` (`--rdma`)."""
        return self.set_option("rdma", True)

    def enable_tensorboard(self) -> "PyTorchJobBuilder":
        """Serve the log directory until the job is deleted (`--tensorboard`)."""
        return self.set_option("tensorboard", True)

    def enable_gang(self) -> "PyTorchJobBuilder":
        """Label the pods as a group for a coscheduler (`--gang`)."""
        return self.set_option("gang", True)

    def enable_queue(self) -> "PyTorchJobBuilder":
        """Hold the job until kube-queue admits it (`--queue`)."""
        return self.set_option("queue", True)

    def enable_host_network(self) -> "PyTorchJobBuilder":
        """Use the node's network (`--hostNetwork`)."""
        return self.set_option("host_network", True)

    def enable_host_ipc(self) -> "PyTorchJobBuilder":
        """Use the node's IPC namespace (`--hostIPC`)."""
        return self.set_option("host_ipc", True)

    def enable_host_pid(self) -> "PyTorchJobBuilder":
        """Use the node's process namespace (`--hostPID`)."""
        return self.set_option("host_pid", True)

    def supervise(self) -> "PyTorchJobBuilder":
        """Run the command under the agent (`--supervise`). The eight setters below need it."""
        return self.set_option("supervise", True)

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

    def hold(self, seconds: int) -> "PyTorchJobBuilder":
        """Keep a rank that raises an exception for `debug` this long (`--hold`)."""
        return self.set_option("hold", seconds)

    def spares(self, count: int) -> "PyTorchJobBuilder":
        """More pods, which stay warm and replace a lost one at once (`--spares`)."""
        return self.set_option("spares", count)

    def preload(self, modules: Iterable[str]) -> "PyTorchJobBuilder":
        """More modules to import before ranks are forked (`--preload`)."""
        return self.set_option("preload", modules)

    def no_warm_start(self) -> "PyTorchJobBuilder":
        """Start each rank in a new interpreter (`--no-warm-start`)."""
        return self.set_option("no_warm_start", True)

    def _set_duration(self, field: str, duration: str | float) -> "PyTorchJobBuilder":
        return self.set_option(field, f"{duration}s" if type(duration) in (int, float) else duration)

    def set_option(self, field: str, value: Any) -> "PyTorchJobBuilder":
        """Set any field of `JobOptions` by name, or add to it if it is a list. All setters call this."""
        current: Any = self._config_files if field == "config_file" else getattr(self._options, field)
        if not isinstance(getattr(JobOptions(), field), list):
            if isinstance(value, os.PathLike) and field in ("output", "requirements"):
                value = os.fspath(value)
            if value or (field == "retry" and value == 0):
                setattr(self._options, field, value or 0)
        elif OPTIONS[field].syntax == "text":
            current.extend(_listed(value))
        elif isinstance(value, Mapping):
            current.extend(value.items())
        else:
            self._problems.append((flag_of(field), f"is a {type(value).__name__}; give a dict"))
        return self


def refuse(problems: Sequence[checks.Problem]) -> None:
    """Raise InvalidArguments, if there is any problem."""
    if problems:
        raise InvalidArguments([InvalidJob(flag, problem) for flag, problem in problems])


def _listed(items: Iterable[str]) -> list[str]:
    """Return the items as a list. A string counts as one item."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [] if items is None else [items]
    return list(items)


def carrying_requirements(options: JobOptions, source: str) -> JobOptions:
    """Return the options with the requirements file among the config files.

    Its directory is named by its content, since a kubelet caches by name.
    """
    file = _read_config_file(source, "")
    target = f"{volumes.REQUIREMENTS_DIR}/{digest(file.content)[:10]}/requirements.txt"
    return replace(
        options, requirements=target, config_file=[*options.config_file, replace(file, target=target)]
    )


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
    """Builds `run`'s job for this machine: supervised Workers only. `ship` adapts it to a cluster."""

    def __init__(
        self,
        words: Sequence[str],
        stem: str,
        *,
        script_at: int | None = None,
        files: Sequence[ConfigFile] = (),
    ) -> None:
        """`stem` begins the job's default name."""
        super().__init__()
        # These defaults set nothing that a local job would have to report as unused.
        self._options = JobOptions(
            name=with_random_suffix(f"{as_job_name(stem)}-"),
            script=list(words),
            script_at=script_at,
            config_file=list(files),
            image=NO_IMAGE,
            image_pull_policy="",  # With Kubernetes' default, a tagged image is not pulled again.
            working_dir="",
            clean_task_policy="None",
            supervise=True,
        )

    def set_option(self, field: str, value: Any) -> PyTorchJobBuilder:
        """Also take `workers` as a minimum and a maximum. A minimum of zero means a fixed size."""
        if field == "workers" and isinstance(value, tuple):
            self._options.min_workers, value = value
        return super().set_option(field, value)
