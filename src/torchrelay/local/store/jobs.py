"""The directory that holds all local jobs: TORCHRELAY_HOME."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrelay.local.store.directory import JobDirectory
from torchrelay.local.store.disk import is_no_space
from torchrelay.local.store.records import Submission
from torchrelay.model.errors import JobExists, JobNotFound
from torchrelay.model.validation import is_dns_label


class JobStore:
    def __init__(self, home: Path | None = None) -> None:
        self.home = (home or _default_home()).absolute()
        self._jobs = self.home / "jobs"
        self._outputs = self.home / "outputs"
        self._scratch = self.home / "scratch"
        self._lock = self.home / "lock"

    def make_private(self) -> None:
        """Remove other users' permissions: what is stored may hold secrets, and they could take a lock.

        The home itself may be a directory with other uses, and a link's target is the user's own choice.
        """
        for path in (self._jobs, self._outputs, self._lock):
            with suppress(OSError):
                mode = path.lstat().st_mode
                if mode & 0o077 and not stat.S_ISLNK(mode) and self._jobs.is_dir():
                    path.chmod(mode & 0o700)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store's exclusive lock. It is needed around `add`, `remove` and any read-then-write."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._jobs.mkdir(mode=0o700, exist_ok=True)
        with os.fdopen(os.open(self._lock, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def add(self, submission: Submission) -> tuple[JobDirectory, int]:
        """Create a job's directory atomically, and return it with its lock, held."""
        metadata = submission.manifest["metadata"]
        path = self._jobs / metadata["namespace"] / metadata["name"]
        if path.exists():
            raise JobExists(metadata["name"])
        path.parent.mkdir(exist_ok=True)
        self._outputs.mkdir(mode=0o700, exist_ok=True)
        staged = JobDirectory(self._new_scratch_path())
        lock = staged.create(submission)
        staged.path.rename(path)
        return JobDirectory(path), lock

    def remove(self, job_dir: JobDirectory) -> None:
        if job_dir.path.exists():
            try:
                job_dir.path.rename(self._new_scratch_path())
            except OSError as error:
                if not is_no_space(error):
                    raise
                shutil.rmtree(job_dir.path)
            with suppress(OSError):  # Only if it is empty.
                self.output(job_dir.namespace, job_dir.name).rmdir()

    def output(self, namespace: str, name: str) -> Path:
        """Return a job's default output. It lies outside the job's directory, and so outlives the job."""
        return self._outputs / namespace / name

    def find(self, namespace: str, name: str) -> JobDirectory:
        path = self._jobs / namespace / name
        if not (is_dns_label(namespace) and is_dns_label(name) and path.is_dir()):
            raise JobNotFound(namespace, name)
        return JobDirectory(path)

    def job_dirs(self, namespace: str | None, name: str | None = None) -> list[JobDirectory]:
        """List the jobs' directories. None matches any namespace or name."""
        if not all(part is None or is_dns_label(part) for part in (namespace, name)):
            return []
        paths = self._jobs.glob(f"{namespace or '*'}/{name or '*'}")
        return [JobDirectory(path) for path in sorted(paths) if path.is_dir()]

    def _new_scratch_path(self) -> Path:
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        return self._scratch / os.urandom(8).hex()


def _default_home() -> Path:
    if chosen := os.environ.get("TORCHRELAY_HOME"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_state_path("torchrelay")
