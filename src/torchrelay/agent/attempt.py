"""This pod's part of one attempt, from the order to start until its last process has exited."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.command.environment import attempt_environment
from torchrelay.agent.logs.forwarder import LogForwarder
from torchrelay.agent.metrics import MetricsCollector
from torchrelay.agent.progress import ProgressCollector
from torchrelay.agent.rank import GO_SIGNAL, EarlierAttempts, RankDirectory
from torchrelay.agent.rank.shared_memory import SharedMemoryTracker
from torchrelay.agent.rank_process import RankProcess
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.snapshots import SnapshotMemory
from torchrelay.agent.spawner import RankSpawner, RankSpec
from torchrelay.protocol import resources
from torchrelay.protocol.messages import MAX_KEPT_FILES, Assignment, Progress, RankExit, Tail
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE
from torchrelay.protocol.variables import SNAPSHOT_DIRECTORY_VARIABLE, SNAPSHOT_FILES_VARIABLE

_POLL_SECONDS = 0.02
_SHM_MANAGER = "torch_shm_manager"[:15]
"""Its name in /proc. It removes its clients' tensors from /dev/shm two seconds after the last has died."""
_SHM_MANAGER_SECONDS = 10
_TAIL_CHARACTERS = 4096
_HEARTBEAT_TAIL_CHARACTERS = 1024


class AttemptState(Enum):
    WAITING = auto()
    """Waiting for an older attempt's processes to die, and for the fork server."""
    RUNNING = auto()
    CLEARING = auto()
    """Killing the processes that remain."""
    OVER = auto()


class Attempt:
    """Starts, stops and reaps this pod's ranks. An attempt with no assignment never starts."""

    def __init__(
        self,
        number: int,
        assignment: Assignment | None,
        scratch: Path,
        spawner: RankSpawner,
        output: LogForwarder,
        snapshots: SnapshotMemory,
    ) -> None:
        self.number = number
        self.state = AttemptState.WAITING if assignment else AttemptState.CLEARING
        self.ranks: list[RankProcess] = []
        self.is_stop_ordered = False
        self._assignment = assignment
        self._scratch = scratch
        self._spawner = spawner
        self._output = output
        self._snapshots = snapshots
        self._has_started = False
        self._setup_failure: list[RankExit] = []
        self._collector, self._metrics = ProgressCollector(), MetricsCollector()
        self._kill_at = self._terminate_by = math.inf
        self._must_resume = bool(assignment and assignment.has_unsaved_snapshot)
        self._segments = SharedMemoryTracker(scratch)
        self._spare_until: float | None = None
        self._oom_kills = resources.oom_kills()
        self._largest_rank: int | None = None

    @property
    def stopped(self) -> bool:
        if not self._has_started:
            return self.number > 0 and self.state is not AttemptState.WAITING
        return any(process.signals_sent for process in self.ranks)

    @property
    def succeeded(self) -> bool:
        codes = [process.rank_exit and process.rank_exit.exit_code for process in self.ranks]
        return self._has_started and not self.stopped and set(codes) == {0}

    @property
    def reports_steps(self) -> bool:
        return any(process.snapshot.step is not None for process in self.ranks)

    @property
    def endings(self) -> list[RankExit]:
        return self._setup_failure or [process.rank_exit for process in self.ranks if process.rank_exit]

    @property
    def kept_files(self) -> list[str]:
        """The checkpoints saved from being overwritten.

        A rank counts after its first step: until then it may resume.
        """
        if self.number < 2:
            return []
        settled = (each for each in self.ranks if each.exited or each.snapshot.optimizer_steps)
        return list(dict.fromkeys(path for each in settled for path in each.kept_files()))[:MAX_KEPT_FILES]

    def stop(self, grace_seconds: float) -> None:
        if self.state is AttemptState.WAITING and not (grace_seconds and self._must_resume):
            self.state = AttemptState.CLEARING
        now = time.monotonic()
        self._kill_at = min(self._kill_at, now + grace_seconds)
        if grace_seconds > 0:
            self._terminate_by = min(self._terminate_by, now + grace_seconds / 2)
            self._terminate()

    def on_exit(self, pid: int, code: int) -> None:
        for process in self.ranks:
            if process.pid == pid and not process.exited:
                process.on_exit(code, out_of_memory=code != 0 and resources.oom_kills() > self._oom_kills)

    def advance(self) -> float:
        """Advance the state machine. Return the seconds after which to call again, at the latest."""
        for process in self.ranks:
            process.read_notifications()
        if self.state is AttemptState.WAITING and time.monotonic() >= self._terminate_by:
            self.state = AttemptState.CLEARING
        if self.state is AttemptState.WAITING:
            if self._spawner.forking:
                return math.inf
            if not self._clear():
                return _POLL_SECONDS
            if self._spawner.ready:
                self._start()
        if self.state is AttemptState.RUNNING:
            grace_left = self._kill_at - time.monotonic()
            if grace_left > 0 and not all(process.exited for process in self.ranks):
                return _POLL_SECONDS if self._terminate() else grace_left
            if grace_left > 0 and any(process.is_winding_down for process in self.ranks):
                return _POLL_SECONDS
            self.state = AttemptState.CLEARING
        if self.state is AttemptState.CLEARING:
            for process in self.ranks:
                process.kill()
            if not self._clear() or self._spawner.forking:
                return _POLL_SECONDS
            self.state = AttemptState.OVER
            for process in self.ranks:
                self._output.remove(process.stdout, process.stderr)
        return math.inf

    def progress(self) -> Progress:
        self._segments.forget_removed()
        progress = self._metrics.add_to(self._collector.read(self.ranks, self.endings), self.ranks)
        for process in self.ranks:
            for pipe in (process.stdout, process.stderr):
                pipe.scanner.note_progress((process.snapshot.step, process.snapshot.optimizer_steps))
        running = (each for each in self.ranks if not each.exited)
        sizes = [
            (resources.largest_process_bytes(each.pid), each.directory.rank) for each in running if each.pid
        ]
        size, rank = max(sizes, default=(0, 0))
        self._largest_rank = rank if size else None
        return replace(progress, largest_rank=self._largest_rank, largest_bytes=size)

    def tails(self, secrets: SecretMasker, *, is_suspect: bool) -> list[Tail]:
        """Return the ends of the ranks' output.

        While all is well, a little of the first rank's and of the largest's, in case the pod vanishes.
        """
        printing = [process for process in self.ranks if process.output_tail]
        characters = _TAIL_CHARACTERS
        has_failed = any(rank_exit.exit_code != 0 for rank_exit in self.endings)
        if not (is_suspect or has_failed or self.is_stop_ordered or self.stopped):
            largest = [each for each in printing[1:] if each.directory.rank == self._largest_rank]
            printing, characters = printing[:1] + largest, _HEARTBEAT_TAIL_CHARACTERS
        return [
            Tail(process.directory.rank, process.output_tail.end(characters, secrets)) for process in printing
        ]

    def close(self) -> None:
        """Kill the ranks and release their files. The next attempt waits for them to exit."""
        for process in self.ranks:
            process.kill()
            process.close()
        self.ranks, self.state = [], AttemptState.OVER
        shutil.rmtree(RankDirectory.root_in(self._scratch), ignore_errors=True)

    def _terminate(self) -> bool:
        """Send the SIGTERM of a stop. Return whether it is held back for a rank that cannot save yet."""
        if self._terminate_by == math.inf or self.state is not AttemptState.RUNNING:
            return False
        may_wait = self._must_resume and time.monotonic() < self._terminate_by
        waiting = [each for each in self.ranks if may_wait and not (each.exited or each.has_resumed)]
        for process in (each for each in self.ranks if each not in waiting):
            process.terminate()
        return bool(waiting)

    def _start(self) -> None:
        assignment = self._assignment
        assert assignment
        try:
            for local_rank in range(len(self.ranks), self._spawner.ranks):
                directory = RankDirectory.of(self._scratch, self.number, assignment.first_rank + local_rank)
                self.ranks.append(RankProcess(directory, self.number, self._output))
                if self.number > 1 and assignment.created_at:
                    since = assignment.training_since or assignment.created_at
                    took_steps = bool(assignment.training_since)
                    earlier = EarlierAttempts(since, time.time(), took_steps, assignment.reported_saves)
                    directory.earlier_attempts.write_text(json.dumps(earlier))
        except OSError as error:
            text = f"the agent cannot write to {self._scratch}: {error}"
            self._output.say(text)
            self._setup_failure = [RankExit(assignment.first_rank, exit_code=1, traceback=text)]
            self._has_started, self.state = True, AttemptState.CLEARING
            return
        specs = []
        snapshot_files = self._snapshots.paths(self._spawner.trainers) if assignment.takes_snapshots else []
        for local_rank, process in enumerate(self.ranks):
            process.create_buffers(assignment.world_size)
            process.shared_progress.timer.set_step_to_beat(assignment.step_to_beat or 0)
            variables = attempt_environment(self._spawner.command, self.number, assignment, local_rank)
            variables[PROGRESS_VARIABLE] = str(process.directory.progress_file)
            variables[SNAPSHOT_FILES_VARIABLE] = os.pathsep.join(snapshot_files)
            variables[SNAPSHOT_DIRECTORY_VARIABLE] = self._snapshots.directory
            specs.append(RankSpec(local_rank, process.directory, variables))
        if not self._spawner.cold_reason:
            self._spawner.fork(specs, self._on_forked)
            return
        self._on_started()
        for process, spec in zip(self.ranks, specs):
            try:
                process.on_start(self._spawner.spawn(spec))
            except OSError as error:
                line = f"torchrelay: cannot run {self._spawner.command.words[0]}: {error.strerror}\n"
                os.write(process.stderr.file, line.encode(errors="replace"))
                process.on_exit(127 if isinstance(error, FileNotFoundError) else 126, out_of_memory=False)

    def _on_forked(self, pids: list[int]) -> None:
        """Signal the forks to start. If the attempt was stopped meanwhile, they never run."""
        if self.state is AttemptState.WAITING:
            self._on_started()
            for process, pid in zip(self.ranks, pids):
                process.on_start(pid)
                processes.send(pid, GO_SIGNAL)

    def _on_started(self) -> None:
        self._has_started, self.state, self._spare_until = True, AttemptState.RUNNING, None
        if self._assignment and self.number > 1:
            cold = ", cold" if self._spawner.cold_reason else ""
            after = f", because {self._assignment.reason}" if self._assignment.reason else ""
            self._output.say(f"attempt {self.number} starts{cold}{after}")

    def _clear(self) -> bool:
        """Kill all descendants but the fork server, and free their shared memory. Return True once done."""
        if sys.platform != "linux":  # Orphans do not come to us there, but most keep their group.
            for process in self.ranks:
                if process.pid:
                    processes.send(-process.pid, signal.SIGKILL)
        left = [pid for pid in processes.children(os.getpid()) if pid != self._spawner.helper_pid]
        self._spare_until = self._spare_until or time.monotonic() + _SHM_MANAGER_SECONDS
        spared = _SHM_MANAGER if time.monotonic() < self._spare_until else None
        for child in left:
            for pid in processes.process_tree(child):
                if processes.status(pid).get("Name", "") != spared:
                    processes.send(pid, signal.SIGKILL)
        if not left:
            self._segments.remove_all()
            self._snapshots.remove_directory()
        return not left
