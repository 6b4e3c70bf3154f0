"""The interfaces that the client needs from a backend, and the types that they exchange.

Every backend implements `Backend`. Callers test for `ClusterAccess` and `LocalControl` with `isinstance`.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from torchrelay.client.info import Instance, JobInfo
from torchrelay.kube import Api
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Files, Manifest, Record
from torchrelay.model.node import DeviceFault
from torchrelay.model.pod import Pod

Write = Callable[[bytes], None]
Feed = Callable[[], Iterable[bytes]]
"""Gives a program's input, anew at each call."""


class ClusterError(TorchrelayError):
    """The kubeconfig is broken, or the cluster refused a request or did not answer."""


class LogOptions(Record, frozen=True):
    follow: bool = False
    """Wait for the container to start, and go on until it ends."""
    tail: int | None = None
    """Only this many of the last lines."""
    since: datetime | None = None
    timestamps: bool = False


class Applied(NamedTuple):
    outcome: Literal["created", "configured", "unchanged"]
    manifest: Manifest


class SeenEvent(Record, frozen=True):
    source: str
    """Such as `pod/train-master-0`."""
    type: str
    reason: str
    message: str
    time: datetime


class GpuUser(Record, frozen=True):
    """A pod that holds some of a node's GPUs."""

    name: str
    namespace: str
    status: str
    gpus: int


class NodeInfo(Record, frozen=True):
    name: str
    ip: str
    role: str = "<none>"
    status: str = "Ready"
    total_gpus: int = 0
    unhealthy_gpus: int = 0
    users: tuple[GpuUser, ...] = ()
    device_fault: DeviceFault | None = None
    """Its last one, for as long as jobs keep off it."""

    @property
    def allocated_gpus(self) -> int:
        return sum(user.gpus for user in self.users)


class Backend(Protocol):
    """Stores jobs, and reaches into their pods. Every failure is a TorchrelayError.

    Manifests arrive normalised, with a name and a namespace.
    """

    default_namespace: str

    def check(self, job: Job, files: Files) -> list[str]:
        """Return warnings about the job, or raise InvalidJob if it cannot run here."""

    def create(
        self, manifest: Manifest, files: Files | None = None, *, attached: bool = False, dry_run: bool = False
    ) -> Manifest: ...

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest: ...

    def delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        """Delete a job and return a Kubernetes Status. With `uid`, a newer job of that name is not found."""

    def get(self, namespace: str, name: str) -> Manifest: ...

    def jobs(self, namespace: str | None, selector: str = "") -> list[Manifest]:
        """List jobs. Those that do not match `selector` may or may not be left out."""

    def watch(
        self, namespace: str | None, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        """Yield ADDED for each job, SYNCED, and then ADDED, MODIFIED and DELETED until the timeout."""

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        """List pods. They may include those of an earlier job of the same name."""

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]: ...

    def attach(self, pod: Pod, container: str, command: Sequence[str]) -> int:
        """Run a command in the container, on this process's terminal or pipes, and return its exit code."""

    def agent_command(self, pod: Pod, role: Role, verb: str, *arguments: str) -> list[str]:
        """Return the words that run an agent's command in a supervised pod. `protocol.launch` lists them."""

    def ask_agent(self, pod: Pod, role: Role, verb: str, *arguments: str) -> bytes:
        """Return the output of such a command."""

    def evict(self, pod: Pod) -> None:
        """Evict the pod of that UID with its grace period, as a drain would."""

    def send_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        write: Write,
        script: str = "",
    ) -> None:
        """Write a file or directory as a tar stream, or raise NotFound. The instance need not be running.

        With `script`, write instead what that Python program prints for the path.
        """

    def write_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        script: str,
        feed: Feed,
    ) -> bytes:
        """Run a Python program on a path that it may change, and return what it prints."""

    def past_jobs(self, namespace: str | None, name: str | None) -> list[Manifest]:
        """Return what `model.deleted` keeps of the deleted jobs. Some live jobs may be among them."""

    def forget(self, manifest: Manifest) -> None:
        """Remove one of `past_jobs`."""

    def record(self, manifest: Manifest) -> str:
        """Return the directory or URL of a stored or deleted job's record, or an empty string."""

    def output(self, manifest: Manifest) -> str:
        """Return a stored or deleted job's TORCHRELAY_OUTPUT, or an empty string."""

    def output_for(self, job: Job) -> str:
        """Return the TORCHRELAY_OUTPUT that a job would get if it were created now."""

    def events(self, job: JobInfo) -> list[SeenEvent]: ...

    def tensorboards(self, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
        """Return TensorBoard URLs by their jobs' namespace and name."""

    def nodes(self) -> list[NodeInfo]: ...

    def user(self) -> str: ...

    def close(self) -> None: ...


@runtime_checkable
class ClusterAccess(Protocol):
    """The optional capability of a backend that has a Kubernetes API server."""

    api: Api

    def dry_run_create(self, manifest: Manifest, files: Files) -> None:
        """Raise what `create` would if the job's name were free, and create nothing."""


@runtime_checkable
class LocalControl(Protocol):
    """The optional capability of a backend that runs jobs as processes, and keeps them on this disk."""

    def stop(self, namespace: str, name: str, cause: str, *, at_once: bool = False) -> None:
        """Ask the job's processes to end. Its record stays."""

    def default_output(self, namespace: str, name: str) -> str:
        """Return the output directory of a job of that name that declares none."""

    def gpu_wait(self, namespace: str, name: str) -> str:
        """Return why the job waits for GPUs, or else an empty string."""

    def full_disk(self) -> str:
        """Return the directory in which jobs are kept if its disk is full, or else an empty string."""


def identity(manifest: Manifest) -> tuple[str, str]:
    """Return a manifest's namespace and name."""
    return manifest["metadata"]["namespace"], manifest["metadata"]["name"]
