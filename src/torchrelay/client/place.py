"""What the client needs from a place where jobs run."""

from collections.abc import Generator
from datetime import datetime
from typing import Protocol

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.pod import Pod


class ClusterError(TorchrelayError):
    """The kubeconfig is broken, or the cluster refused a request or did not answer."""


class LogOptions(Record, frozen=True):
    follow: bool = False
    """Wait for the container to start, and go on until it ends."""
    tail: int | None = None
    """Only this many of the last lines."""
    since: datetime | None = None
    timestamps: bool = False


class Place(Protocol):
    """Manifests come normalised, with name and namespace. Every failure is a TorchrelayError."""

    default_namespace: str

    def check(self, job: Job) -> list[str]:
        """Raise InvalidJob if the job cannot run here. Returns what its author should know."""

    def create(self, manifest: Manifest, *, attached: bool = False, dry_run: bool = False) -> Manifest: ...

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest: ...

    def stop(self, namespace: str, name: str, cause: str, *, at_once: bool = False) -> None: ...

    def delete(self, namespace: str, name: str) -> Manifest:
        """Returns a Kubernetes Status."""

    def get(self, namespace: str, name: str) -> Manifest: ...

    def jobs(self, namespace: str | None) -> list[Manifest]: ...

    def watch(
        self, namespace: str, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        """ADDED for each job there is, SYNCED, then ADDED, MODIFIED and DELETED until the time is up."""

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        """May include the pods of an earlier job of the same name."""

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]: ...

    def close(self) -> None: ...


def identity(manifest: Manifest) -> tuple[str, str]:
    return manifest["metadata"]["namespace"], manifest["metadata"]["name"]
