"""The processes of one run of a command."""

from __future__ import annotations

import os
import signal
import subprocess
import sys

from torchrelay.agent import processes
from torchrelay.agent.environment import rank_environment, rank_of
from torchrelay.wire import Ended, Start


class Ranks:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._started: list[subprocess.Popen[bytes]] = []
        self._running: dict[int, int] = {}
        self.failure: Ended | None = None
        """The first rank that ended badly."""

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self) -> None:
        start, group = self._start, self._start.group
        for local_rank in range(group.ranks_per_pod if group else 1):
            try:
                process = subprocess.Popen(
                    start.command,
                    env=rank_environment(start.env, group, local_rank) if group else start.env,
                    cwd=start.folder,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                    preexec_fn=processes.die_with_parent,
                )
            except (OSError, ValueError) as error:
                problem = f"cannot start {start.command[0]!r}: {error}"
                print(problem, file=sys.stderr, flush=True)
                self.failure = Ended(127 if isinstance(error, FileNotFoundError) else 126, problem)
                return
            self._started.append(process)
            self._running[process.pid] = local_rank

    def reap(self) -> None:
        """Collect every child that has ended, adopted orphans too."""
        while self._running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            local_rank = self._running.pop(pid, None)
            if local_rank is not None:
                self._started[local_rank].returncode = status
                if status and not self.failure:
                    self.failure = self._describe(local_rank, status)

    def terminate(self) -> None:
        """As a kubelet would: only the ranks, so that a rank's loader workers live on while it saves."""
        for pid in self._running:
            processes.send(pid, signal.SIGTERM)

    def kill(self) -> None:
        if sys.platform != "linux":
            # Orphans are not adopted here, so their group is the only way to them.
            for process in self._started:
                processes.send(-process.pid, signal.SIGKILL)
        processes.kill_descendants()
        if self._running and not self.failure:
            self.failure = self._describe(min(self._running.values()), signal.SIGKILL)
        self._running.clear()

    def _describe(self, local_rank: int, status: int) -> Ended:
        group = self._start.group
        who = f"rank {rank_of(group, local_rank)}" if group else ""
        if os.WIFEXITED(status):
            return Ended(os.WEXITSTATUS(status), who)
        number = os.WTERMSIG(status)
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        return Ended(128 + number, f"{who} killed by {name}".lstrip())
