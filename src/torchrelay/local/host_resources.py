"""The resources of this machine that a job uses: directories for its volumes, ports and file descriptors."""

import os
import resource
import shlex
import shutil
import socket
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from torchrelay.local.store.jobs import JobDirectory, Submission
from torchrelay.model.job import Job, Replica, is_within
from torchrelay.plan.local import PodLayout, lay_out

_WANTED = 2048


class Volumes(ExitStack):
    """Maps a job's volumes to directories below its own, and answers the planner's questions about paths."""

    def __init__(self, job_dir: JobDirectory) -> None:
        super().__init__()
        self._job_dir = job_dir

    def layout(self, job: Job, replica: Replica, submission: Submission) -> PodLayout:
        cwd = submission.caller.folder
        return lay_out(job, replica, submission.files, root=self._root, cwd=cwd, disk=self)

    def exists(self, path: str) -> bool:
        return os.path.isdir(path)  # noqa: PTH112 (pathlib's raises for a directory that is out of reach)

    def can_write(self, path: str) -> bool:
        """Return whether the directory can be written or created. A new one directly under `/` never can."""
        nearest = next(each for each in (Path(path), *Path(path).parents) if self.exists(str(each)))
        return nearest != nearest.parent and os.access(nearest, os.W_OK)

    @cached_property
    def _root(self) -> str:
        """The volumes' directory, linked from /tmp if its path would need quoting in a shell, as on macOS."""
        real = self._job_dir.volumes
        real.mkdir(exist_ok=True)
        if shlex.quote(str(real)) == str(real):
            return str(real)
        link = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="torchrelay-", dir="/tmp")), "volumes"
        )
        link.symlink_to(real)
        return str(link)


def prepare_directories(layout: PodLayout, scratch: Path | None, output: str) -> None:
    """Create the directories and files that a pod needs before it starts."""
    if output.startswith("/"):
        Path(output).mkdir(parents=True, exist_ok=True)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
    if layout.code:
        shutil.rmtree(layout.code, ignore_errors=True)  # Each new pod starts with an empty one.
        Path(layout.code).mkdir(parents=True, exist_ok=True)
    # A sync needs its target empty, and TensorBoard waits for a directory that is not there yet.
    if layout.logdir.startswith("/") and not (layout.code and is_within(layout.logdir, layout.code)):
        Path(layout.logdir).mkdir(parents=True, exist_ok=True)
    for directory in layout.directories:
        Path(directory).mkdir(parents=True, exist_ok=True)
    for name, content in layout.files.items():
        path = Path(name)
        if not path.exists():  # The pods share them, and another may be reading.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def reserve_port(host: str = "127.0.0.1") -> socket.socket:
    """Reserve a port with a socket that is bound but never listens.

    While it is open, the kernel gives its port to no one who asks for a free one. torch's store, which also
    sets SO_REUSEADDR, can still listen there after each restart.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def raise_descriptor_limit() -> None:
    """Raise the limit on open files. Each pod takes several, and macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED:
        allowed = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
