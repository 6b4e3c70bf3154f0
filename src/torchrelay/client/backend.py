"""What the client needs from a place where jobs run."""

from collections.abc import Callable, Generator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Protocol

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Files, Manifest, Meta, Record
from torchrelay.model.node import DeviceFault
from torchrelay.model.pod import Pod

if TYPE_CHECKING:
    from torchrelay.client.info import Instance, JobInfo
    from torchrelay.jobspec.options import JobOptions

Write = Callable[[bytes], None]


class ClusterError(TorchrelayError):
    """The kubeconfig is broken, or the cluster refused a request or did not answer."""


class LogOptions(Record, frozen=True):
    follow: bool = False
    """Wait for the container to start, and go on until it ends."""
    tail: int | None = None
    """Only this many of the last lines."""
    since: datetime | None = None
    timestamps: bool = False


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
    """Manifests come normalised, with name and namespace. Every failure is a TorchrelayError."""

    default_namespace: str

    def check(self, job: Job, files: Files) -> list[str]:
        """Raise InvalidJob if the job cannot run here. Returns what its author should know."""

    def missing_references(
        self, namespace: str, arguments: "JobOptions", *, with_data: bool
    ) -> list[tuple[str, str]]:
        """Each flag that names an object which is known not to exist, with a few words on that."""

    def dry_run_create(self, manifest: Manifest, files: Files) -> None:
        """Raise what `create` would, if the job's name were free. Nothing is made."""

    def create(
        self, manifest: Manifest, files: Files | None = None, *, attached: bool = False, dry_run: bool = False
    ) -> Manifest: ...

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest: ...

    def stop(self, namespace: str, name: str, cause: str, *, at_once: bool = False) -> None: ...

    def delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        """With `uid`, a newer job of that name counts as not found. Returns a Kubernetes Status."""

    def get(self, namespace: str, name: str) -> Manifest: ...

    def jobs(self, namespace: str | None, selector: str = "") -> list[Manifest]:
        """Those whose labels do not match `selector` may be left out."""

    def watch(
        self, namespace: str, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        """ADDED for each job there is, SYNCED, then ADDED, MODIFIED and DELETED until the time is up."""

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        """May include the pods of an earlier job of the same name."""

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]: ...

    def attach(self, pod: Pod, container: str, command: Sequence[str]) -> int:
        """Run a command in the container, on this process's terminal or pipes. Returns its exit code."""

    def ask_agent(self, pod: Pod, role: Role, verb: str, *arguments: str) -> bytes:
        """Return the output of an agent's command in a supervised pod. `protocol.launch` lists them."""

    def evict(self, pod: Pod) -> None:
        """Have that very pod leave, with its grace period, as a drain would."""

    def output(self, manifest: Manifest) -> str:
        """The job's TORCHRELAY_OUTPUT, if it has one."""

    def output_for(self, job: Job) -> str:
        """The TORCHRELAY_OUTPUT that a job would get if it were created now."""

    def default_output(self, namespace: str, name: str) -> str:
        """The output of a job of that name that names none, if such a job gets one."""

    def send_files(
        self,
        job: "JobInfo",
        instance: "Instance | None",
        path: str,
        notify: Callable[[str], None],
        write: Write,
        script: str = "",
    ) -> None:
        """Write a file or folder as a tar stream, or raise NotFound. The instance need not be running.

        With `script`, write instead what that Python program prints for the path.
        """

    def events(self, job: Meta, pods: Sequence[Pod]) -> list[SeenEvent]: ...

    def tensorboards(self, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
        """URLs by their jobs' namespace and name."""

    def nodes(self) -> list[NodeInfo]: ...

    def has_node(self, labels: dict[str, str]) -> bool:
        """True also if that cannot be known."""

    def log_viewer(self, pod: Pod) -> str: ...

    def user(self) -> str: ...

    def full_disk(self) -> str:
        """Return the directory in which jobs are kept, if its disk is known to be full."""

    def close(self) -> None: ...


def identity(manifest: Manifest) -> tuple[str, str]:
    return manifest["metadata"]["namespace"], manifest["metadata"]["name"]
