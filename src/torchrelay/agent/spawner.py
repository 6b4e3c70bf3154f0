"""Start ranks: warm, from the fork server, when that is safe, and otherwise cold, as new processes."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Callable, NamedTuple, Protocol, Sequence

from torchrelay.agent import processes
from torchrelay.agent.command.environment import (
    needs_device_count,
    pod_environment,
    ranks_to_start,
    start_device_count,
    training_processes,
)
from torchrelay.agent.command.parser import RankCommand
from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.launch import TORCHRUN_VARIABLES, AgentSettings, placeholder

_FORK_SECONDS = 60
_SLOW_IMPORT_SECONDS = 30
_IMPORT_SECONDS = 600
"""Imports from a cold network file system can take minutes."""
_MAX_STARTS_WITHOUT_FORK = 3


class RankSpec(NamedTuple):
    local_rank: int
    directory: RankDirectory
    variables: dict[str, str]


class SetupStep(Protocol):
    """Work that a child process does before the pod is ready."""

    def start(self, command: RankCommand, environment: dict[str, str], log: int, /) -> int:
        """Start it and return its pid. `environment` is the ranks', and `log` takes its output."""

    def problem(self, code: int) -> str:
        """Return the error message for its exit code, or an empty string if it succeeded."""

    def visible_in(self, environment: dict[str, str], /) -> dict[str, str]:
        """Return the ranks' environment with what they need to find its result."""


class RankSpawner:
    """Prepares the pod and starts its ranks.

    It runs one helper process at a time: the set-up steps, the device counter, then the fork server. It
    never blocks on them: `fork` sends a request, and `receive` handles the reply.
    """

    def __init__(
        self,
        command: RankCommand,
        bundle: Path,
        settings: AgentSettings,
        steps: Sequence[SetupStep] = (),
    ) -> None:
        self.command = command
        self.cold_reason = command.cold_reason
        self.ready = True
        self.helper_pid: int | None = None
        self.setup_problem = ""
        """Why this pod will never be ready."""
        self.channel: socket.socket | None = None
        self.notes: list[str] = []
        """Lines for the log. The main loop empties it."""
        # All helpers write their output to this pipe.
        self.helper_output, self._output_writer = os.pipe()
        self._settings = settings
        self._all_steps, self._steps = steps, list(steps)
        self._is_counting = False
        self._devices_file = Path(settings.scratch, "devices").absolute()
        self._bundle = bundle
        self._size_for(settings.gpus)
        self._received = b""
        self._unsent = b""
        self._starts_without_fork = 0
        self._on_forked: Callable[[list[int]], None] | None = None
        self._fork_deadline = 0.0
        self._awaited = ""
        self._note_at = self._import_deadline = math.inf
        if not settings.warm_start:
            self.cold_reason = "warm start is turned off"
        elif sys.platform != "linux":
            self.cold_reason = "warm start needs Linux"
        self._set_up()

    @property
    def forking(self) -> bool:
        return self._on_forked is not None

    @property
    def is_set_up(self) -> bool:
        return not (self._steps or self.setup_problem)

    def spawn(self, spec: RankSpec) -> int:
        """Start a rank cold, and return its pid."""
        with spec.directory.stdout.open("wb") as stdout, spec.directory.stderr.open("wb") as stderr:
            return processes.spawn(
                self._substitute(self.command.words_for(spec.local_rank), spec.variables),
                env={**self._environment, **spec.variables},
                cwd=self.command.directory or None,
                stdout=stdout,
                stderr=stderr,
            )

    def fork(self, specs: list[RankSpec], on_forked: Callable[[list[int]], None]) -> None:
        """Request warm ranks.

        `on_forked` gets their pids, unless the fork server restarts: then ask again.
        """
        self._on_forked, self._fork_deadline = on_forked, time.monotonic() + _FORK_SECONDS
        launches = []
        for local_rank, _, variables in specs:
            words = self._substitute(self.command.words_for(local_rank), variables)
            arguments = self._substitute(self.command.arguments_for(local_rank), variables)
            launches.append([words, arguments, variables])
        self._send(launches)

    def _substitute(self, words: list[str], variables: dict[str, str]) -> list[str]:
        for name, value in variables.items() if self._settings.expands else ():
            words = [word.replace(f"$({name})", value) for word in words]
        for name, source in TORCHRUN_VARIABLES.items():
            words = [word.replace(placeholder(name), variables[source]) for word in words]
        return words

    def receive(self) -> None:
        """Handle the fork server's messages. Call it before handling the ranks' exits."""
        if self._is_counting and self.helper_pid and time.monotonic() > self._import_deadline:
            processes.send(self.helper_pid, signal.SIGKILL)
        if self._steps or self._is_counting:
            return
        self._flush()
        with suppress(OSError):
            while self.channel and (data := self.channel.recv(65536)):
                *lines, self._received = (self._received + data).split(b"\n")
                for line in lines:
                    self._handle(*json.loads(line))
            self._disconnect()
        if self.forking and time.monotonic() > self._fork_deadline:
            self._disconnect()
        if self.channel and not self.ready:
            self._check_slow_imports()

    def on_exit(self, pid: int, code: int) -> None:
        if pid != self.helper_pid:
            return
        self.helper_pid = None
        if self._steps:
            self.setup_problem = self._steps.pop(0).problem(code)
            if not self.setup_problem:
                self._set_up()
        elif self._is_counting:
            self._on_counted()
        elif self._starts_without_fork < _MAX_STARTS_WITHOUT_FORK:
            self._start_fork_server()
        else:
            how = f"of {processes.signal_name(-code)}" if code < 0 else f"with exit code {code}"
            self._fall_back_to_cold(f"the fork server keeps dying, last {how}")

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent and self.channel)

    def _size_for(self, devices: int) -> None:
        """Set the number of ranks, and the environment that follows from it."""
        settings = replace(self._settings, gpus=devices)
        self.ranks: int = ranks_to_start(self.command, settings)
        self.trainers: int = training_processes(self.command, settings)
        self._environment: dict[str, str] = pod_environment(self.command, settings, self.ranks, self._bundle)
        for step in self._all_steps:
            self._environment = step.visible_in(self._environment)

    def _set_up(self) -> None:
        if self._steps:
            self.ready = False
            self.helper_pid = self._steps[0].start(self.command, self._environment, self._output_writer)
        else:
            self._count_devices()

    def _count_devices(self) -> None:
        """Start the device counter, if needed. It follows the installation, which may provide torch."""
        if not needs_device_count(self.command, self._settings):
            self._get_ready()
            return
        self.ready, self._is_counting = False, True
        self._import_deadline = time.monotonic() + _IMPORT_SECONDS
        try:
            self.helper_pid = start_device_count(
                self.command, self._environment, self._devices_file, self._output_writer
            )
        except OSError:
            self._on_counted()

    def _on_counted(self) -> None:
        try:
            devices = int(self._devices_file.read_text())
        except (OSError, ValueError):
            devices = 0
            self.notes.append(
                "torch could not count this pod's devices, so it runs one rank; set --nproc-per-node"
            )
        self._is_counting = False
        self._size_for(devices)
        self._get_ready()

    def _get_ready(self) -> None:
        if self.cold_reason:
            self.ready = True
        else:
            self._start_fork_server()

    def _check_slow_imports(self) -> None:
        if time.monotonic() > self._import_deadline:
            reason = f"the fork server was still waiting for {self._awaited} after {_IMPORT_SECONDS} s"
            self.notes.append(f"{reason}, so ranks start cold")
            self._fall_back_to_cold(reason)
        elif time.monotonic() > self._note_at:
            self._note_at = math.inf
            self.notes.append(
                f"the fork server is still waiting for {self._awaited}; "
                f"ranks start cold unless it is ready within {_IMPORT_SECONDS} s"
            )

    def _handle(self, kind: str, detail: object) -> None:
        if kind == "ready":
            self.ready = True
        elif kind == "importing":
            self._awaited = f"the import of {detail}"
        elif kind == "note":
            self.notes.append(str(detail))
        elif kind == "cold":
            self._fall_back_to_cold(str(detail))
        elif kind == "stale":
            self.notes.append(f"{detail}, so the fork server restarts")
            self._starts_without_fork = 0
            self._start_fork_server()
        elif kind == "forked" and isinstance(detail, list) and self._on_forked:
            on_forked, self._on_forked, self._starts_without_fork = self._on_forked, None, 0
            on_forked(detail)

    def _start_fork_server(self) -> None:
        self._drop_fork_server()
        program = self.command.program
        assert program
        self.ready = False
        self._starts_without_fork += 1
        self._awaited = "Python to start"
        self._note_at = time.monotonic() + _SLOW_IMPORT_SECONDS
        self._import_deadline = time.monotonic() + _IMPORT_SECONDS
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        # The last word is only for `ps`, where forks keep the fork server's command line.
        words = [*program.interpreter, str(self._bundle), "template", str(theirs.fileno()), program.target]
        with theirs:
            try:
                self.helper_pid = processes.spawn(
                    words,
                    env=self._environment,
                    cwd=self.command.directory or None,
                    pass_fds=[theirs.fileno()],
                    stdout=self._output_writer,
                    stderr=self._output_writer,
                )
            except OSError as error:
                self._fall_back_to_cold(f"{program.interpreter[0]} cannot be started: {error.strerror}")
                return
        self._send([program, self._settings.preload])

    def _fall_back_to_cold(self, reason: str) -> None:
        self._drop_fork_server()
        self.ready, self.cold_reason = True, reason

    def _drop_fork_server(self) -> None:
        self._disconnect()
        self.helper_pid, self._on_forked = None, None

    def _disconnect(self) -> None:
        if self.helper_pid:
            processes.send(self.helper_pid, signal.SIGKILL)
            self.ready = False
        if self.channel:
            self.channel.close()
        self.channel, self._received, self._unsent = None, b"", b""

    def _send(self, message: object) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"
        self._flush()

    def _flush(self) -> None:
        with suppress(OSError):
            if self.channel and self._unsent:
                self._unsent = self._unsent[self.channel.send(self._unsent) :]
