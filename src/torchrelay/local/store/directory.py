"""One local job's directory. Files are replaced atomically, so readers need no lock."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec.structs import replace

from torchrelay.local.store.disk import Reserve, is_no_space
from torchrelay.local.store.records import FORMAT, StopRequest, StoredState, Submission, Versioned
from torchrelay.model.errors import JobNotFound, TorchrelayError

_Stored = TypeVar("_Stored", bound=Versioned)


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
        self.reserve = Reserve(path / "reserve")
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
        try:
            self.write_submission(replace(self.submission(), stop=stop))
        except OSError as error:
            if not is_no_space(error):
                raise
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

    def has_processes(self) -> bool:
        """Return whether the supervisor or one of its shims lives.

        The lock keeps this true after `kill -9`.
        """
        with suppress(FileNotFoundError), self._lock.open("rb") as lock:
            return is_held(lock)
        return False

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
        try:
            self._replace(name, data)
        except OSError as error:
            if not is_no_space(error):
                raise
            with self.reserve.borrowed(len(data)):
                self._replace(name, data)

    def _replace(self, name: str, data: bytes) -> None:
        temporary = self.path / f".{name}"
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.path / name)
