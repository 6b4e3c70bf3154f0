"""The agent's main loop: apply orders, reap processes and report. It makes no decisions and never blocks."""

from __future__ import annotations

import math
import signal
import socket
import threading
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchrelay.agent import processes, rank_commands
from torchrelay.agent.attempt import Attempt, AttemptState
from torchrelay.agent.connection import CoordinatorConnection, encode_within_limit
from torchrelay.agent.gpus import GpuMonitor
from torchrelay.agent.logs.forwarder import STDERR, LogForwarder
from torchrelay.agent.peers import PeerMonitor
from torchrelay.agent.rank import RankDirectory
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.snapshots import SnapshotMemory
from torchrelay.agent.spawner import RankSpawner
from torchrelay.agent.wakeup import WakeupPipe
from torchrelay.protocol.launch import SETUP_FAILED, AgentSettings
from torchrelay.protocol.log_markers import LogSource
from torchrelay.protocol.messages import VERSION, Assignment, Hello, Order, Report, Stack, started_over
from torchrelay.protocol.resources import MemoryMonitor

if TYPE_CHECKING:
    from torchrelay.agent.logs.recorder import Recorder
    from torchrelay.agent.results import ResultCollector

_TERMINATED = 128 + signal.SIGTERM
_MIN_HEARTBEAT_SECONDS = 0.01
_LINGER_ALONE_SECONDS = 25
"""How long SIGTERM is held back with no new order. It outlasts a leader election, but not a deleted job."""
_UNGROUPED = (
    "a rank is training with no process group, so each rank trains a model of its own; "
    "call torch.distributed.init_process_group and wrap the model, or run one rank"
)
_PORTS_HELD = 8
_PORTS_REMEMBERED = 512


def seconds_to_answer(grace: float, *, is_held: bool) -> float:
    """Return how long to wait after SIGTERM for the coordinator to say whether the ranks may train on.

    Ranks that save by themselves need their grace period. If something else triggers the save (`is_held`),
    forwarding the signal too early loses the checkpoint.
    """
    return min(5, grace / 2) if is_held else min(1, grace / 8)


class Agent:
    def __init__(
        self,
        settings: AgentSettings,
        pod_uid: str,
        token: str,
        scratch: Path,
        spawner: RankSpawner,
        secrets: SecretMasker,
        recorder: Recorder | None,
        results: ResultCollector | None,
    ) -> None:
        self._recorder, self._results = recorder, results
        self._secrets = secrets
        self._settings = settings
        self._scratch = scratch
        self._spawner = spawner
        self._wakeup = WakeupPipe()
        self._memory, self._gpus = MemoryMonitor(), GpuMonitor()
        self._ports = PortReserver("" if settings.fingerprint else "127.0.0.1")
        self._output = LogForwarder(secrets, recorder.add if recorder else None)
        self._output.add(spawner.helper_output, STDERR)
        hello = Hello(VERSION, settings.job_uid, pod_uid, token)
        self._connection = CoordinatorConnection(settings, hello, self._wakeup.wake, self._output.say)
        self._peers = PeerMonitor(lambda: self._connection.answered_at, self._wakeup.wake)
        self._snapshots = SnapshotMemory(self._output.say)
        self._attempt = Attempt(0, None, scratch, spawner, self._output, self._snapshots)
        self._attempt.state = AttemptState.OVER
        self._order, self._ordered_at = Order(), 0.0
        self._signalled_at: float | None = None
        self._is_leaving = False
        self._warnings: set[str] = set()
        self._dump: list[list[Stack]] | None = None
        """While stacks are asked for: where the thread that dumps them puts its result."""
        self._reported: Report | None = None
        self._reported_at = 0.0

    def run(self) -> int:
        """Run until ordered or signalled to exit, and return the exit code."""
        signal.set_wakeup_fd(self._wakeup.writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in processes.SHUTDOWN_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        while True:
            self._observe()
            self._is_leaving = self._signalled_at is not None
            while self._connection.orders:
                self._apply_order(self._connection.orders.popleft())
            lingering = self._forward_signal()
            # Ranks that are to be both dumped and killed are dumped first.
            is_dumping = self._dump == [] and self._attempt.state is AttemptState.RUNNING
            seconds = math.inf if is_dumping else self._attempt.advance()
            exit_code, is_over = self._exit_code(), self._attempt.state is AttemptState.OVER
            is_copying = bool(self._results and self._results.is_copying)
            if (
                self._results
                and is_over
                and not is_copying
                and (exit_code is not None or self._attempt.succeeded)
            ):
                is_copying = self._results.collect(self._output.say, self._wakeup.wake)
            seconds = min(seconds, self._report(is_copying=is_copying), lingering)
            if exit_code is not None and is_over and not is_copying:
                break
            channel = [self._spawner.channel.fileno()] if self._spawner.channel else []
            notify_pipes = [process.notify_pipe for process in self._attempt.ranks]
            self._wakeup.wait(seconds, channel + notify_pipes, channel if self._spawner.has_unsent else [])
        self._attempt.close()
        if self._spawner.helper_pid:
            processes.send(-self._spawner.helper_pid, signal.SIGKILL)
        if self._is_leaving:
            self._connection.wait_for_delivery()
        self._output.close()
        return exit_code

    def _on_signal(self, *_: object) -> None:
        self._signalled_at = self._signalled_at or time.monotonic()

    def _forward_signal(self) -> float:
        """Stop the ranks after SIGTERM, once the delay that the order allows is over.

        Return what is left of it.
        """
        if self._signalled_at is None:
            return math.inf
        waited, grace = time.monotonic() - self._signalled_at, self._settings.grace_seconds
        linger = min(
            self._order.linger_seconds, self._ordered_at + _LINGER_ALONE_SECONDS - self._signalled_at
        )
        is_held = self._settings.lingers and self._attempt.state is AttemptState.RUNNING
        timeout = max(linger, seconds_to_answer(grace, is_held=is_held))
        if waited < timeout and (is_held or self._attempt.reports_steps):
            return timeout - waited
        self._attempt.stop(max(grace - waited, 0))
        return math.inf

    def _observe(self) -> None:
        exits = list(processes.reap())
        self._snapshots.relieve_pressure()
        self._spawner.receive()
        for pid, code in exits:
            self._spawner.on_exit(pid, code)
            self._attempt.on_exit(pid, code)
        if self._recorder and self._spawner.is_set_up:
            self._recorder.start(self._output.say)
        while self._spawner.notes:
            self._output.say(self._spawner.notes.pop(0))

    def _exit_code(self) -> int | None:
        if self._is_leaving:
            return 0 if self._attempt.succeeded else _TERMINATED
        return SETUP_FAILED if self._spawner.setup_problem else self._order.exit_code

    def _apply_order(self, order: Order) -> None:
        if self._recorder:
            self._recorder.set_status(order.status)
        if order.attempt < self._attempt.number:
            return
        self._order, self._ordered_at = order, time.monotonic()
        if order.attempt > self._attempt.number:
            self._begin(order.attempt, None if self._is_leaving else order.assignment)
        elif order.attempt and not order.assignment:
            if not self._attempt.is_stop_ordered:
                self._ports.renew()
            self._attempt.is_stop_ordered = True
            for process in self._attempt.ranks:
                process.shared_progress.snapshot_suffices = order.snapshot_suffices
            self._attempt.stop(order.grace_seconds)
        if order.warning:
            self._warn(order.warning)
        if not order.dump_stacks:
            self._dump = None
        elif self._dump is None:
            self._dump = []
            running = [each.directory for each in self._attempt.ranks if each.pid and not each.rank_exit]
            threading.Thread(
                target=self._dump_stacks, args=(order.attempt, running, self._dump), daemon=True
            ).start()

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._output.say(text)

    def _begin(self, number: int, assignment: Assignment | None) -> None:
        self._attempt.close()
        self._output.attempt = number
        self._peers.watch(assignment.probed_pods if assignment else {})
        if assignment:
            self._snapshots.begin(number, assignment)
        if assignment and self._results:
            self._results.begin_attempt(assignment.pod_rank)
        self._attempt = Attempt(
            number, assignment, self._scratch, self._spawner, self._output, self._snapshots
        )
        self._attempt.is_stop_ordered = assignment is None
        self._ports.renew()
        self._dump = None

    def _dump_stacks(self, attempt: int, directories: list[RankDirectory], result: list[list[Stack]]) -> None:
        prefix = rank_commands.flight_recorder_prefix(self._scratch, attempt)
        saved = f"the flight recorder is saved as {prefix}RANK; torchfrtrace reads it"
        dumped = rank_commands.dump(directories, prefix, lambda: self._output.say(saved))
        for stack in dumped:
            state = stack.problem or f"is here:\n{stack.text.rstrip()}"
            self._output.say(f"rank {stack.rank} {state}", LogSource(attempt, stack.rank))
        result.append(dumped)
        self._wakeup.wake()

    def _report(self, *, is_copying: bool) -> float:
        """Send a report if the state has changed or a heartbeat is due. Return the seconds to the next."""
        attempt = self._attempt
        endings = attempt.endings
        ended = {rank_exit.rank for rank_exit in endings}
        report = Report(
            ready=self._spawner.ready,
            ranks=self._spawner.ranks,
            port=self._ports.next,
            cold_reason=self._spawner.cold_reason,
            leaving=self._is_leaving,
            attempt=attempt.number,
            # Whoever waits for the job's success then finds its results.
            running=attempt.state is not AttemptState.OVER
            or (is_copying and attempt.succeeded and not attempt.is_stop_ordered),
            stopped=attempt.stopped,
            endings=endings,
            stacks=[stack for stack in self._dump[0] if stack.rank not in ended] if self._dump else None,
            ungrouped_ranks=[process.directory.rank for process in attempt.ranks if process.ungrouped],
            kept_files=attempt.kept_files,
            paused_ranks=[process.directory.rank for process in attempt.ranks if process.is_paused],
            unreachable_nodes=self._peers.unreachable,
            is_copying_results=is_copying,
            results_problem=self._results.problem if self._results else "",
            status_digest=self._recorder.status_digest if self._recorder else None,
        )
        if report.kept_files and not (self._reported and self._reported.kept_files):
            self._output.say(f"attempt {attempt.number} {started_over(report.kept_files[:1])}")
        if report.ungrouped_ranks:
            self._warn(_UNGROUPED)
        now, interval = time.monotonic(), max(self._order.heartbeat_seconds, _MIN_HEARTBEAT_SECONDS)
        if self._memory.poll() or report != self._reported or now >= self._reported_at + interval:
            self._reported, self._reported_at = report, now
            self._memory.on_report()
            progress = self._secrets.masked(attempt.progress())
            tails = attempt.tails(self._secrets, is_suspect=self._is_leaving or self._dump is not None)
            running = [each.directory for each in attempt.ranks if each.pid and not each.exited]
            progress = replace(progress, tails=tails, gpus=self._gpus.read(running))
            self._connection.send(
                encode_within_limit(replace(self._secrets.masked(report), progress=progress))
            )
        return min(self._reported_at + interval - now, self._memory.poll_seconds)


class PortReserver:
    """Holds each port with a socket that is bound but never listens.

    The kernel then gives the port to no one who asks for a free one, yet torch's store, which also sets
    SO_REUSEADDR, can listen there. The last few stay held, since an attempt may be using one.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        self._holders: deque[socket.socket] = deque()
        self._used: deque[int] = deque(maxlen=_PORTS_REMEMBERED)
        self.renew()

    @property
    def next(self) -> int:
        return self._used[-1]

    def renew(self) -> None:
        """Reserve a port that no recent attempt used, so that none of their leftover processes connects."""
        with ExitStack() as rejected:
            while (holder := self._bind()).getsockname()[1] in self._used:
                rejected.enter_context(holder)
        self._used.append(holder.getsockname()[1])
        self._holders.append(holder)
        if len(self._holders) > _PORTS_HELD:
            self._holders.popleft().close()

    def _bind(self) -> socket.socket:
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._host, 0))
        return holder
