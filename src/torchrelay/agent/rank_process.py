"""One rank of one attempt, as its agent sees it."""

from __future__ import annotations

import json
import os
import signal
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from torchrelay.agent import processes
from torchrelay.agent.logs.forwarder import STDERR, STDOUT, Output
from torchrelay.agent.logs.tail import Transcript
from torchrelay.agent.rank import Failure, RankDirectory
from torchrelay.protocol import failures
from torchrelay.protocol.log_markers import LogSource
from torchrelay.protocol.messages import MAX_KEPT_FILES, RankExit
from torchrelay.protocol.shared_progress import SharedProgress


class Member:
    def __init__(self, folder: RankDirectory, attempt: int, output: Output) -> None:
        self.folder = folder
        self.pid: int | None = None
        self.exited = False
        self.ending: RankExit | None = None
        self.signals_sent: set[int] = set()
        self.ungrouped = False
        self.transcript = Transcript()
        self._output = output
        self._terminated: list[int] = []
        folder.path.mkdir(parents=True)
        self.board = SharedProgress.create(str(folder.board))
        self.reading = self.board.read()
        for pipe in (folder.stdout, folder.stderr, folder.doorbell):
            os.mkfifo(pipe)
        author = LogSource(attempt, folder.rank)
        # Open for writing too, so that they never read as closed.
        self.stdout = output.add(os.open(folder.stdout, os.O_RDWR), STDOUT, author, self.transcript)
        self.stderr = output.add(os.open(folder.stderr, os.O_RDWR), STDERR, author, self.transcript)
        self.doorbell = os.open(folder.doorbell, os.O_RDWR | os.O_NONBLOCK)

    @property
    def is_winding_down(self) -> bool:
        """A shell dies of SIGTERM at once, while the trainer behind it may still be saving."""
        self._terminated = [pid for pid in self._terminated if not processes.is_ending(pid)]
        return bool(self._terminated)

    def kept_files(self) -> list[str]:
        with suppress(OSError, ValueError), self.folder.kept_files.open("rb") as record:
            return [json.loads(line) for line in islice(record, MAX_KEPT_FILES) if line.endswith(b"\n")]
        return []

    def on_start(self, pid: int) -> None:
        self.pid = pid
        with suppress(OSError):
            self.folder.running.write_text(str(pid))

    def terminate(self) -> None:
        if self.pid and self._can_be_signalled(signal.SIGTERM):
            self._terminated = processes.behind_shells(self.pid, self.folder.read_pid(self.folder.trainer))
            for pid in self._terminated:
                processes.send(pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.pid and self._can_be_signalled(signal.SIGKILL):
            processes.send(-self.pid, signal.SIGKILL)
            processes.send(self.pid, signal.SIGKILL)

    def answer_doorbell(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.doorbell, 65536)
            self.ungrouped = self.folder.ungrouped.exists()
            if not self.ending and (raised := self._exception(only_if_certain=True)):
                self._output.catch_up(self.stdout)
                self._output.catch_up(self.stderr)
                self.ending = failures.classified(raised, self._scanned())

    def on_exit(self, code: int, *, out_of_memory: bool) -> None:
        """`code` is minus the signal if one killed it."""
        self.answer_doorbell()
        self.exited = True
        with suppress(OSError):
            self.folder.running.unlink()
        self._output.catch_up(self.stdout)
        self._output.catch_up(self.stderr)
        if -code in self.signals_sent:
            return
        after_stop = bool(self.signals_sent)
        if code == 0:  # Whatever was raised, a wrapper has dealt with it.
            self.ending = RankExit(self.folder.rank, exit_code=0, after_stop=after_stop)
            return
        tail = self.stderr.tail.decode(errors="replace")
        raised = self.ending or self._exception(only_if_certain=False)
        ending = replace(
            raised or RankExit(self.folder.rank, traceback=tail, after_stop=after_stop),
            exit_code=code if code > 0 else None,
            signal=processes.signal_name(-code) if code < 0 else "",
            out_of_memory=out_of_memory,
        )
        self.ending = failures.classified(ending, self._scanned())

    def close(self) -> None:
        self._output.remove(self.stdout)
        self._output.remove(self.stderr)
        os.close(self.doorbell)
        self.board.close()

    def _scanned(self) -> str:
        """Return the telling lines of both streams: a wrapper's `2>&1` puts every error on stdout."""
        return f"{self.stdout.scanner.text}\n{self.stderr.scanner.text}".strip()

    def _can_be_signalled(self, number: int) -> bool:
        """Notes the signal as sent if so. What had already befallen the rank must not be put down to it."""
        if not self.pid or self.exited or number in self.signals_sent or processes.is_ending(self.pid):
            return False
        self.answer_doorbell()
        self.signals_sent.add(number)
        return True

    def _exception(self, *, only_if_certain: bool) -> RankExit | None:
        """A wrapper's Python is taken to have failed the rank only if its exception was the last word."""
        try:
            described, last_line, is_certain = json.loads(self.folder.exception.read_bytes())
        except (OSError, ValueError):
            return None
        if not (is_certain if only_if_certain else self._had_the_last_word(last_line)):
            return None
        return RankExit(self.folder.rank, **Failure(*described)._asdict(), after_stop=bool(self.signals_sent))

    def _had_the_last_word(self, line: str) -> bool:
        return self.folder.read_pid(self.folder.trainer) == self.pid or any(
            each.tail.rstrip().endswith(line.encode(errors="replace")) for each in (self.stderr, self.stdout)
        )
