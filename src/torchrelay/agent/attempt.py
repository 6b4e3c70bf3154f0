"""This pod's share of one attempt, from the order to start it until the last of its processes is dead."""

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

from torchrelay.agent import cgroup, memory, processes
from torchrelay.agent.command.environment import attempt_environment
from torchrelay.agent.logs.forwarder import Output
from torchrelay.agent.progress import Meter
from torchrelay.agent.rank import GO_SIGNAL, EarlierAttempts, RankDirectory
from torchrelay.agent.rank.shared_memory import SharedMemoryTracker
from torchrelay.agent.rank_process import Member
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.spawner import Launch, Starter
from torchrelay.protocol.messages import MAX_KEPT_FILES, Assignment, Progress, RankExit, Tail
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE

_POLL_SECONDS = 0.02
_SHM_MANAGER = "torch_shm_manager"[:15]
"""As /proc names it. Two seconds after its last client has died, it removes their tensors from /dev/shm."""
_SHM_MANAGER_SECONDS = 10
_TAIL_CHARACTERS = 4096
_HEARTBEAT_TAIL_CHARACTERS = 1024


class State(Enum):
    WAITING = auto()
    """For the remains of an older attempt to die, and for the template."""
    RUNNING = auto()
    CLEARING = auto()
    """Whatever is left gets SIGKILL."""
    OVER = auto()


class Attempt:
    def __init__(
        self, number: int, place: Assignment | None, scratch: Path, starter: Starter, output: Output
    ) -> None:
        """With no `place` it never starts."""
        self.number = number
        self.state = State.WAITING if place else State.CLEARING
        self.members: list[Member] = []
        self.is_stop_ordered = False
        self._place = place
        self._scratch = scratch
        self._starter = starter
        self._output = output
        self._has_started = False
        self._setup_failure: list[RankExit] = []
        self._meter = Meter()
        self._kill_at = math.inf
        self._segments = SharedMemoryTracker(scratch)
        self._spare_until: float | None = None
        self._oom_kills = cgroup.oom_kills()
        self._largest_rank: int | None = None

    @property
    def stopped(self) -> bool:
        if not self._has_started:
            return self.number > 0 and self.state is not State.WAITING
        return any(member.signals_sent for member in self.members)

    @property
    def succeeded(self) -> bool:
        codes = [member.ending and member.ending.exit_code for member in self.members]
        return self._has_started and not self.stopped and set(codes) == {0}

    @property
    def reports_steps(self) -> bool:
        return any(member.reading.step is not None for member in self.members)

    @property
    def endings(self) -> list[RankExit]:
        return self._setup_failure or [member.ending for member in self.members if member.ending]

    @property
    def kept_files(self) -> list[str]:
        """Leaves out what was kept before the first step, since the script may yet load a checkpoint."""
        if self.number < 2:
            return []
        settled = (each for each in self.members if each.exited or each.reading.optimizer_steps)
        return list(dict.fromkeys(path for each in settled for path in each.kept_files()))[:MAX_KEPT_FILES]

    def stop(self, grace_seconds: float) -> None:
        if self.state is State.WAITING:
            self.state = State.CLEARING
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
        if grace_seconds > 0 and self.state is State.RUNNING:
            for member in self.members:
                member.terminate()

    def on_exit(self, pid: int, code: int) -> None:
        for member in self.members:
            if member.pid == pid and not member.exited:
                member.on_exit(code, out_of_memory=code != 0 and cgroup.oom_kills() > self._oom_kills)

    def advance(self) -> float:
        """Do what is due. Returns the seconds after which to call again, if nothing happens sooner."""
        for member in self.members:
            member.answer_doorbell()
        if self.state is State.WAITING:
            if self._starter.forking:
                return math.inf
            if not self._clear():
                return _POLL_SECONDS
            if self._starter.ready:
                self._start()
        if self.state is State.RUNNING:
            grace_left = self._kill_at - time.monotonic()
            if grace_left > 0 and not all(member.exited for member in self.members):
                return grace_left
            if grace_left > 0 and any(member.is_winding_down for member in self.members):
                return _POLL_SECONDS
            self.state = State.CLEARING
        if self.state is State.CLEARING:
            for member in self.members:
                member.kill()
            if not self._clear() or self._starter.forking:
                return _POLL_SECONDS
            self.state = State.OVER
            for member in self.members:
                self._output.remove(member.stdout)
                self._output.remove(member.stderr)
        return math.inf

    def progress(self) -> Progress:
        self._segments.forget_removed()
        progress = self._meter.read(self.members, self.endings)
        for member in self.members:
            for source in (member.stdout, member.stderr):
                source.scanner.note_progress((member.reading.step, member.reading.optimizer_steps))
        running = (each for each in self.members if not each.exited)
        sizes = [(memory.largest_process_bytes(each.pid), each.folder.rank) for each in running if each.pid]
        size, rank = max(sizes, default=(0, 0))
        self._largest_rank = rank if size else None
        return replace(progress, largest_rank=self._largest_rank, largest_bytes=size)

    def tails(self, secrets: SecretMasker, *, is_suspect: bool) -> list[Tail]:
        """Return the ends of the ranks' output.

        While all is well, a little of the first rank's and of the largest's, in case the pod vanishes.
        """
        printing = [member for member in self.members if member.transcript]
        characters = _TAIL_CHARACTERS
        has_failed = any(ending.exit_code != 0 for ending in self.endings)
        if not (is_suspect or has_failed or self.is_stop_ordered or self.stopped):
            largest = [each for each in printing[1:] if each.folder.rank == self._largest_rank]
            printing, characters = printing[:1] + largest, _HEARTBEAT_TAIL_CHARACTERS
        return [Tail(member.folder.rank, member.transcript.end(characters, secrets)) for member in printing]

    def close(self) -> None:
        """Kills without waiting: the next attempt does that."""
        for member in self.members:
            member.kill()
            member.close()
        self.members, self.state = [], State.OVER
        shutil.rmtree(RankDirectory.home_in(self._scratch), ignore_errors=True)

    def _start(self) -> None:
        place = self._place
        assert place
        try:
            for local_rank in range(len(self.members), self._starter.ranks):
                folder = RankDirectory.of(self._scratch, self.number, place.first_rank + local_rank)
                self.members.append(Member(folder, self.number, self._output))
                if self.number > 1 and place.created_at:
                    since, took_steps = place.training_since or place.created_at, bool(place.training_since)
                    earlier = EarlierAttempts(since, time.time(), took_steps, place.reported_saves)
                    folder.earlier_attempts.write_text(json.dumps(earlier))
        except OSError as error:
            text = f"the agent cannot write to {self._scratch}: {error}"
            self._output.say(text)
            self._setup_failure = [RankExit(place.first_rank, exit_code=1, traceback=text)]
            self._has_started, self.state = True, State.CLEARING
            return
        launches = []
        for local_rank, member in enumerate(self.members):
            member.board.timer.set_step_to_beat(place.step_to_beat or 0)
            variables = attempt_environment(self._starter.command, self.number, place, local_rank)
            launches.append(
                Launch(local_rank, member.folder, {**variables, PROGRESS_VARIABLE: str(member.folder.board)})
            )
        if not self._starter.cold_reason:
            self._starter.fork(launches, self._on_forked)
            return
        self._on_started()
        for member, launch in zip(self.members, launches):
            try:
                member.on_start(self._starter.spawn(launch))
            except OSError as error:
                line = f"torchrelay: cannot run {self._starter.command.words[0]}: {error.strerror}\n"
                os.write(member.stderr.file, line.encode(errors="replace"))
                member.on_exit(127 if isinstance(error, FileNotFoundError) else 126, out_of_memory=False)

    def _on_forked(self, pids: list[int]) -> None:
        """Forks wait for the agent's word, so those of an attempt that was stopped meanwhile never run."""
        if self.state is State.WAITING:
            self._on_started()
            for member, pid in zip(self.members, pids):
                member.on_start(pid)
                processes.send(pid, GO_SIGNAL)

    def _on_started(self) -> None:
        self._has_started, self.state, self._spare_until = True, State.RUNNING, None
        if self._place and self.number > 1:
            cold = ", cold" if self._starter.cold_reason else ""
            after = f", because {self._place.reason}" if self._place.reason else ""
            self._output.say(f"attempt {self.number} starts{cold}{after}")

    def _clear(self) -> bool:
        """Kill all below the agent but the template, and free their shared memory. Returns True once done."""
        if sys.platform != "linux":  # Orphans do not come to us there, but most keep their group.
            for member in self.members:
                if member.pid:
                    processes.send(-member.pid, signal.SIGKILL)
        left = [pid for pid in processes.children(os.getpid()) if pid != self._starter.template_pid]
        self._spare_until = self._spare_until or time.monotonic() + _SHM_MANAGER_SECONDS
        spared = _SHM_MANAGER if time.monotonic() < self._spare_until else None
        for child in left:
            for pid in processes.family(child):
                if processes.status(pid).get("Name", "") != spared:
                    processes.send(pid, signal.SIGKILL)
        if not left:
            self._segments.remove_all()
        return not left
