"""Store local jobs under TORCHRELAY_HOME, each in a directory of its own.

Clients write a job's submission, and its supervisor writes the state. Files are replaced atomically, so
readers need no lock.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec.structs import replace

from torchrelay.local.store.disk import BallastFile, ignore_no_space
from torchrelay.model.errors import JobExists, JobNotFound, TorchrelayError
from torchrelay.model.meta import Files, Manifest, Record
from torchrelay.model.pod import Pod
from torchrelay.model.status import Event, JobStatus
from torchrelay.model.validation import is_dns_label

FORMAT = 1
_RECORDS = "records"

_Stored = TypeVar("_Stored", bound="Versioned")


class Versioned(Record, frozen=True):
    format: int


class Submitter(Record, frozen=True):
    """The program that submitted the job.

    Its environment may hold secrets, so it is inherited, never stored.
    """

    folder: str
    python: str
    gpus: tuple[str, ...] = ()


class StopRequest(Record, frozen=True):
    cause: str
    at_once: bool = False


class Submission(Versioned, frozen=True):
    manifest: Manifest
    caller: Submitter
    files: Files = {}
    stop: StopRequest | None = None
    output: str = ""
    """A directory or a URL."""
    evicted: tuple[str, ...] = ()
    """The UIDs of the pods that are to leave."""


class LoggedEvent(Record, frozen=True):
    time: datetime
    event: Event


class ExecEnvironment(Record, frozen=True):
    """The directory of a pod's training container, and the variables that it has beyond the caller's."""

    folder: str
    env: dict[str, str]


class StoredState(Versioned, frozen=True):
    status: JobStatus = JobStatus()
    pods: tuple[Pod, ...] = ()
    events: tuple[LoggedEvent, ...] = ()
    shells: dict[str, ExecEnvironment] = {}
    tensorboard_url: str = ""
    supervisor_pid: int | None = None
    gpus: tuple[str, ...] = ()
    """The GPUs that the job has requested and now holds."""
    gpu_wait: str = ""
    """Why it lacks some."""


class DamagedJob(TorchrelayError):
    """A job's files cannot be read."""


def is_held(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def stop_requests(data: bytes) -> list[StopRequest]:
    """Parse the stop requests in data that was read from a wakeup pipe."""
    lines = (line for line in data.splitlines() if line.startswith(b"{") and line.endswith(b"}"))
    return [msgspec.json.decode(line, type=StopRequest) for line in lines]


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.namespace, self.name = path.parent.name, path.name
        self.wakeup_pipe = path / "doorbell"
        self.supervisor_log = path / "supervisor.log"
        self.volumes = path / "volumes"
        self.agent = path / "agent"
        self.sources = path / "sources"
        self.reserve = BallastFile(path / "reserve")
        self._lock = path / "lock"

    def create(self, submission: Submission) -> int:
        """Create the directory and return its lock, held.

        The job has processes until every copy is closed.
        """
        (self.path / "logs").mkdir(parents=True)
        os.mkfifo(self.wakeup_pipe)
        self.write_submission(submission)
        self.write_state(StoredState(format=FORMAT))
        self.reserve.create()
        lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def submission(self) -> Submission:
        return self._read("job.json", Submission)

    def state(self) -> StoredState:
        return self._read("state.json", StoredState)

    def write_submission(self, submission: Submission) -> None:
        self._write("job.json", submission)
        self.wake_supervisor()

    def request_stop(self, stop: StopRequest) -> None:
        """Ask the supervisor to stop the job. On a full disk, the request goes through the wakeup pipe."""
        with ignore_no_space():
            self.write_submission(replace(self.submission(), stop=stop))
            return
        self.wake_supervisor(stop)

    def wake_supervisor(self, stop: StopRequest | None = None) -> None:
        """Make the supervisor read the submission again, and pass it `stop` if given."""
        message = b"\n%s\n" % msgspec.json.encode(stop) if stop else b"!"
        with suppress(OSError):  # A supervisor that is not listening yet reads the file when it starts.
            wakeup_pipe = os.open(self.wakeup_pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(wakeup_pipe, message)
            finally:
                os.close(wakeup_pipe)

    def write_state(self, state: StoredState) -> None:
        self._write("state.json", state)

    def log(self, pod: str, container: str) -> Path:
        return self.path / "logs" / f"{pod}.{container}.log"

    def scratch(self, pod: str) -> Path:
        """Return the scratch directory of a supervised pod's agent."""
        return self.agent / pod

    def record(self, uid: str) -> Path:
        """Return the directory of the job's record, which lies outside this one."""
        return self.path.parents[2] / _RECORDS / self.namespace / self.name / uid

    def has_processes(self) -> bool:
        """Return whether the supervisor or one of its shims lives.

        The lock keeps this true after `kill -9`.
        """
        with suppress(FileNotFoundError), self._lock.open("rb") as lock:
            return is_held(lock)
        return False

    def created_at(self) -> int:
        """Return when the job was stored, in nanoseconds."""
        return self._lock.stat().st_mtime_ns

    def open_lock(self) -> BinaryIO:
        return self._lock.open("ab")

    def has_lock(self, lock: BinaryIO) -> bool:
        """Return whether `lock` is this directory's lock, and not that of a deleted job of the same name."""
        return self._lock.exists() and os.path.samestat(self._lock.stat(), os.fstat(lock.fileno()))

    def damaged(self, name: str, problem: str) -> DamagedJob:
        return DamagedJob(f"{self.path / name} is damaged ({problem}); delete the job")

    def _read(self, name: str, kind: type[_Stored]) -> _Stored:
        file = self.path / name
        try:
            data = file.read_bytes()
            if msgspec.json.decode(data, type=Versioned).format > FORMAT:
                raise DamagedJob(f"{file} was written by a newer torchrelay; upgrade this one")
            return msgspec.json.decode(data, type=kind)
        except (
            FileNotFoundError,
            IsADirectoryError,
            PermissionError,
            RecursionError,
            UnicodeError,
            msgspec.DecodeError,
        ) as error:
            if not self.path.is_dir():
                raise JobNotFound(self.namespace, self.name) from None
            raise self.damaged(name, str(error)) from None

    def _write(self, name: str, record: Versioned) -> None:
        data = msgspec.json.encode(record)
        with ignore_no_space():
            self._replace(name, data)
            return
        with self.reserve.borrowed(len(data)):
            self._replace(name, data)

    def _replace(self, name: str, data: bytes) -> None:
        temporary = self.path / f".{name}"
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.path / name)


class JobStore:
    def __init__(self) -> None:
        if chosen := os.environ.get("TORCHRELAY_HOME"):
            self.home = Path(chosen).expanduser().absolute()
        else:
            import platformdirs

            self.home = platformdirs.user_state_path("torchrelay").absolute()
        self._jobs = self.home / "jobs"
        self._outputs = self.home / "outputs"
        self._records = self.home / _RECORDS
        self._scratch = self.home / "scratch"
        self._lock = self.home / "lock"

    def make_private(self) -> None:
        """Remove other users' permissions: what is stored may hold secrets, and they could take a lock.

        The home itself may be a directory with other uses, and a link's target is the user's own choice.
        """
        for path in (self._jobs, self._outputs, self._records, self._lock):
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
        self._records.mkdir(mode=0o700, exist_ok=True)
        staged = JobDirectory(self._new_scratch_path())
        lock = staged.create(submission)
        staged.path.rename(path)
        return JobDirectory(path), lock

    def remove(self, job_dir: JobDirectory) -> None:
        if job_dir.path.exists():
            with ignore_no_space():
                job_dir.path.rename(self._new_scratch_path())
            if job_dir.path.exists():  # There was no room to remove it atomically.
                shutil.rmtree(job_dir.path)
            with suppress(OSError):  # Only if it is empty.
                self.output(job_dir.namespace, job_dir.name).rmdir()

    def keep_deleted(self, submission: Submission) -> None:
        """Put a job's last submission in its record. With no room for that, the record is removed."""
        record = self.record(submission.manifest)
        with ignore_no_space():
            self._records.mkdir(mode=0o700, exist_ok=True)
            record.mkdir(parents=True, exist_ok=True)
            JobDirectory(record).write_submission(submission)
            return
        shutil.rmtree(record, ignore_errors=True)

    def deleted(self, namespace: str | None, name: str | None) -> Iterator[JobDirectory]:
        """Yield the records of deleted jobs. Of a job's files, each has only the submission."""
        for directory in self._named(self._records, namespace, name):
            yield from (JobDirectory(file.parent) for file in directory.glob("*/job.json"))

    def record(self, manifest: Manifest) -> Path:
        metadata = manifest["metadata"]
        return JobDirectory(self._jobs / metadata["namespace"] / metadata["name"]).record(metadata["uid"])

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
        return [JobDirectory(path) for path in self._named(self._jobs, namespace, name)]

    def _named(self, root: Path, namespace: str | None, name: str | None) -> list[Path]:
        if not all(part is None or is_dns_label(part) for part in (namespace, name)):
            return []
        return [path for path in sorted(root.glob(f"{namespace or '*'}/{name or '*'}")) if path.is_dir()]

    def _new_scratch_path(self) -> Path:
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        return self._scratch / os.urandom(8).hex()
