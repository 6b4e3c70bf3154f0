"""A set of namespaces that stands in for one machine. When its first process ends, all in it die."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from . import tools
from .processes import LabError, spawn, wait_for_exit, wait_until

CHECKOUT = Path(__file__).resolve().parents[2]
UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")


def spawn_role(state, role, *arguments, log, owner, launcher=()):
    """Start one of `roles`. `owner` is the pidfd of the process whose death it follows, or None."""
    # Built from nothing, so that no proxy or other setting of the caller's reaches the daemons.
    env = {"PATH": tools.search_path(), "KUBECONFIG": str(state.kubeconfig), "HOME": str(state.folder)}
    env["GOGC"] = "400"  # The daemons then collect garbage a quarter as often, and leave the cores to tests.
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # Some Pythons cannot start without it.
        env["LD_LIBRARY_PATH"] = libraries
    owned = [] if owner is None else [f"--owner={owner}"]
    command = [
        *launcher,
        sys.executable,
        "-m",
        f"{__package__}.roles",
        *owned,
        state.folder,
        role,
        *arguments,
    ]
    return spawn(*command, log=log, env=env, cwd=CHECKOUT, pass_fds=[] if owner is None else [owner])


class Sandbox:
    """Found through its pid file, so a process other than the one that started it can manage it."""

    def __init__(self, state, name):
        self.name = name
        self._state = state
        self._pid_file = state / f"{name}.pid"
        self._launcher = None

    def start(self, role, *arguments, owner):
        log = self._state.log(self.name)
        self._launcher = spawn_role(self._state, role, *arguments, log=log, owner=owner, launcher=UNSHARE)
        self._pid_file.write_text(str(self._launcher.pid))
        wait_until(f"{self.name} to start", lambda: self.first_pid() or self._launcher.poll() is not None)

    def wait_until(self, what, condition):
        """Wait for `condition`, but give up as soon as the sandbox is gone."""

        def holds():
            if self._launcher_pid() is None:
                raise LabError(f"{self.name} stopped while waiting for {what}")
            return condition()

        wait_until(f"{self.name}: {what}", holds)

    def first_pid(self):
        """The process that holds the namespaces, or None if there is none."""
        if launcher := self._launcher_pid():
            with contextlib.suppress(OSError, ValueError):
                return int(Path(f"/proc/{launcher}/task/{launcher}/children").read_text())
        return None

    def kill_daemon(self, program):
        """Return once it is gone."""
        first = self.first_pid()
        for pid in Path(f"/proc/{first}/task/{first}/children").read_text().split():
            if Path(f"/proc/{pid}/comm").read_text().strip() == program:
                with os.fdopen(os.pidfd_open(int(pid)), "rb") as pidfd:
                    signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
                    wait_for_exit(pidfd)
                return
        raise LabError(f"{program} is not running in {self.name}")

    def kill(self):
        """Return once every process in the sandbox is gone."""
        if launcher := self._launcher_pid():
            with contextlib.suppress(ProcessLookupError), os.fdopen(os.pidfd_open(launcher), "rb") as pidfd:
                # The launcher outlives the namespace's last process, so its exit is the proof.
                os.kill(self.first_pid() or launcher, signal.SIGKILL)
                if not wait_for_exit(pidfd, seconds=60):
                    raise LabError(f"{self.name} is still running 60 s after SIGKILL")
        if self._launcher:
            self._launcher.kill()
            self._launcher.wait()

    def _launcher_pid(self):
        with contextlib.suppress(OSError, ValueError):
            pid = int(self._pid_file.read_text())
            # The pid may since have gone to another process.
            if bytes(self._state.folder) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                return pid
        return None
