"""The agent's handle on one rank of one attempt: its pipes, signals and exit."""

from __future__ import annotations

import json
import os
import signal
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from torchrelay.agent import processes
from torchrelay.agent.logs.forwarder import STDERR, STDOUT, LogForwarder
from torchrelay.agent.logs.tail import OutputTail
from torchrelay.agent.rank import ExceptionInfo, RankDirectory
from torchrelay.protocol import failures
from torchrelay.protocol.log_markers import LogSource
from torchrelay.protocol.messages import MAX_KEPT_FILES, RankExit
from torchrelay.protocol.ring_buffer import LOGGED_VALUES, STEP_SPLITS, RingBuffer
from torchrelay.protocol.shared_progress import SharedProgress

_EXCEPTION_BYTES = 16 * 1024


class RankProcess:
    def __init__(self, directory: RankDirectory, attempt: int, output: LogForwarder) -> None:
        self.directory = directory
        self.pid: int | None = None
        self.exited = False
        self.rank_exit: RankExit | None = None
        self.signals_sent: set[int] = set()
        self.ungrouped = False
        self.output_tail = OutputTail()
        self._output = output
        self._terminated: list[int] = []
        self._paused: list[int] = []
        directory.path.mkdir(parents=True)
        self.shared_progress = SharedProgress.create(str(directory.progress_file))
        self.snapshot = self.shared_progress.read()
        with suppress(OSError):
            directory.exception_draft.write_bytes(b" " * _EXCEPTION_BYTES)
        self.step_splits: RingBuffer | None = None
        self.logged_values: RingBuffer | None = None
        for pipe in (directory.stdout, directory.stderr, directory.notify_pipe):
            os.mkfifo(pipe)
        source = LogSource(attempt, directory.rank)
        # Open for writing too, so that they never read as closed.
        self.stdout = output.add(os.open(directory.stdout, os.O_RDWR), STDOUT, source, self.output_tail)
        self.stderr = output.add(os.open(directory.stderr, os.O_RDWR), STDERR, source, self.output_tail)
        self.notify_pipe = os.open(directory.notify_pipe, os.O_RDWR | os.O_NONBLOCK)

    @property
    def is_winding_down(self) -> bool:
        """Whether a process that got SIGTERM still runs.

        A shell dies at once, while its trainer may be saving.
        """
        self._terminated = [pid for pid in self._terminated if not processes.is_exiting(pid)]
        return bool(self._terminated)

    @property
    def has_resumed(self) -> bool:
        """Whether it has reported a step. A Session or a callback has taken SIGTERM over by then."""
        return self.shared_progress.read().step is not None

    @property
    def is_paused(self) -> bool:
        """Whether it or one of its helpers waits for a debugger, or is in one."""
        return not (self.exited or all(map(processes.is_exiting, self._paused)))

    def kept_files(self) -> list[str]:
        with suppress(OSError, ValueError), self.directory.kept_files.open("rb") as record:
            return [json.loads(line) for line in islice(record, MAX_KEPT_FILES) if line.endswith(b"\n")]
        return []

    def create_buffers(self, world_size: int) -> None:
        """Create the buffers for its steps and, in the job's first and last rank, for logged numbers."""
        path, rank = self.directory.path, self.directory.rank
        self.step_splits = RingBuffer.create(path, STEP_SPLITS, rank)
        if rank in (0, world_size - 1):
            self.logged_values = RingBuffer.create(path, LOGGED_VALUES, rank)

    def on_start(self, pid: int) -> None:
        self.pid = pid
        with suppress(OSError):
            self.directory.running.write_text(str(pid))

    def terminate(self) -> None:
        if self.pid and self._can_be_signalled(signal.SIGTERM):
            trainer = self.directory.read_pid(self.directory.trainer)
            self._terminated = processes.signal_targets(self.pid, trainer)
            for pid in self._terminated:
                processes.send(pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.pid and self._can_be_signalled(signal.SIGKILL):
            processes.send(-self.pid, signal.SIGKILL)
            processes.send(self.pid, signal.SIGKILL)

    def read_notifications(self) -> None:
        """Drain the notification pipe, and read what the rank has reported through its files."""
        with suppress(BlockingIOError):
            os.read(self.notify_pipe, 65536)
            self.ungrouped = self.directory.ungrouped.exists()
            self._paused = self.directory.paused_pids()
            if not self.rank_exit and (raised := self._exception(only_if_certain=True)):
                self._output.catch_up(self.stdout, self.stderr)
                self.rank_exit = failures.classified(raised, self._scanned())

    def on_exit(self, code: int, *, out_of_memory: bool) -> None:
        """Record and classify the exit. `code` is minus the signal, if one killed the rank."""
        self.read_notifications()
        self.exited = True
        with suppress(OSError):
            self.directory.running.unlink()
        self._output.catch_up(self.stdout, self.stderr)
        if -code in self.signals_sent:
            return
        after_stop = bool(self.signals_sent)
        if code == 0:  # Whatever was raised, a wrapper has dealt with it.
            self.rank_exit = RankExit(self.directory.rank, exit_code=0, after_stop=after_stop)
            return
        tail = self.stderr.tail.decode(errors="replace")
        raised = self.rank_exit or self._exception(only_if_certain=False)
        rank_exit = replace(
            raised or RankExit(self.directory.rank, traceback=tail, after_stop=after_stop),
            exit_code=code if code > 0 else None,
            signal=processes.signal_name(-code) if code < 0 else "",
            out_of_memory=out_of_memory,
        )
        self.rank_exit = failures.classified(rank_exit, self._scanned())

    def close(self) -> None:
        self._output.remove(self.stdout, self.stderr)
        os.close(self.notify_pipe)
        self.shared_progress.close()
        for ring in filter(None, (self.step_splits, self.logged_values)):
            ring.close()

    def _scanned(self) -> str:
        """Return the error lines of both streams, since a wrapper's `2>&1` puts every error on stdout."""
        return f"{self.stdout.scanner.text}\n{self.stderr.scanner.text}".strip()

    def _can_be_signalled(self, number: int) -> bool:
        """Return whether to send the signal, and if so record it as sent.

        A rank that is already failing is skipped, so that its failure is not attributed to the signal.
        """
        if not self.pid or self.exited or number in self.signals_sent or processes.is_exiting(self.pid):
            return False
        self.read_notifications()
        self.signals_sent.add(number)
        return True

    def _exception(self, *, only_if_certain: bool) -> RankExit | None:
        """Return the uncaught exception that the rank recorded.

        One in a Python that a wrapper ran counts only if it ended the rank's output.
        """
        try:
            described, last_line, is_certain = json.loads(self.directory.exception.read_bytes())
        except (OSError, ValueError):
            return None
        if not (is_certain if only_if_certain else self._exception_ended_output(last_line)):
            return None
        return RankExit(
            self.directory.rank, **ExceptionInfo(*described)._asdict(), after_stop=bool(self.signals_sent)
        )

    def _exception_ended_output(self, line: str) -> bool:
        return self.directory.read_pid(self.directory.trainer) == self.pid or any(
            each.tail.rstrip().endswith(line.encode(errors="replace")) for each in (self.stderr, self.stdout)
        )
