"""Hooks that report a rank's steps, stacks and uncaught exception to the agent, and open its debugger."""

from __future__ import annotations

import atexit
import faulthandler
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable

from torchrelay.agent.rank import (
    PROFILER_FILE,
    STACKS_SIGNAL,
    WATCHED_VARIABLE,
    EarlierAttempts,
    ExceptionInfo,
    RankDirectory,
    debugger,
    modules,
    tcp_store,
    write_to_pipe,
)
from torchrelay.agent.rank.collectives import CollectiveMonitor
from torchrelay.agent.rank.optimizers import StepDetector
from torchrelay.agent.rank.profiler import StepProfiler
from torchrelay.agent.rank.shared_memory import SharedMemoryTracker
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE, SharedProgress
from torchrelay.protocol.variables import DRILL_VARIABLE, HOLD_VARIABLE, STOP_VARIABLE

if TYPE_CHECKING:
    from torchrelay.agent.drill.probe import DrillProbe
    from torchrelay.agent.rank.overwrites import OverwriteGuard

_TEXT_CHARACTERS = 8192
# Blame goes by kind, in this order. NCCL aborts a worker whose peer has gone, and torchrun itself sends
# SIGTERM to the survivors.
_DIVERGED, _DEVICE_FAULT, _SIGNAL, _EXCEPTION, _EXIT, _ABORTED, _SECONDARY, _TERMINATED = range(8)


class RankHooks:
    """The hooks of one process. Helpers get them too: an `mp.spawn` child's steps are its rank's progress."""

    def __init__(self) -> None:
        self._directory = RankDirectory(Path(os.environ[PROGRESS_VARIABLE]).parent)
        self._progress = SharedProgress(os.environ[PROGRESS_VARIABLE])
        SharedMemoryTracker(self._directory.scratch).record_creations()
        self._steps, self._profiler = StepDetector(), StepProfiler(self._directory)
        self._is_one_of_many = os.environ.get("WORLD_SIZE", "1") != "1"
        self._rank_pid: int | None = None
        self._worker_pid: int | None = None
        self._has_stepped = False
        self._has_reported = False
        self._is_grouped: bool | None = None
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = self._on_breakpoint
        self._terminals: dict[int, debugger.DebugTerminal] = {}
        hold = os.environ.get(HOLD_VARIABLE, "")
        self._hold_seconds = int(hold) if hold.isdecimal() and not os.environ.get(STOP_VARIABLE) else 0
        if self._hold_seconds:  # By the time of an exception, this name may mean the script's own torchrelay.
            from torchrelay.protocol import failures, messages

            self._is_secondary: Callable[[ExceptionInfo], bool] = lambda raised: (
                failures.is_secondary_failure(messages.RankExit(0, **raised._asdict()))
            )
        self._probe: DrillProbe | None = None
        if first_fault := os.environ.get(DRILL_VARIABLE):
            from torchrelay.agent.drill import probe

            self._probe = probe.DrillProbe(self._directory, self._progress, first_fault)
        collectives = CollectiveMonitor(self._directory, self._progress)
        awaited: list[modules.Awaited] = [
            ("torch.optim.optimizer", "register_optimizer_step_post_hook", self._count_steps),
            ("torch.distributed.rendezvous", "TCPStore", tcp_store.patch_store_creation),
            # The module defines this name after the functions that are hooked.
            ("torch.distributed.distributed_c10d", "new_group", collectives.install),
        ]
        self._guard: OverwriteGuard | None = None
        # What a drill's own attempts have saved is not worth keeping.
        if self._directory.earlier_attempts.exists() and DRILL_VARIABLE not in os.environ:
            from torchrelay.agent.rank import overwrites

            earlier = EarlierAttempts(*json.loads(self._directory.earlier_attempts.read_bytes()))
            self._guard = overwrites.OverwriteGuard(self._directory, self._progress, earlier)
            awaited += [
                ("torch.serialization", "_open_zipfile_writer", self._guard.watch_torch),
                ("safetensors", "serialize_file", self._guard.watch_safetensors),
                ("safetensors.torch", "serialize_file", self._guard.watch_safetensors),
            ]
        watcher = modules.ImportWatcher(awaited)
        watcher.poll()
        if watcher.awaited:
            sys.meta_path.insert(0, watcher)

    def register_as_rank(self) -> None:
        self._rank_pid = os.getpid()
        os.environ[WATCHED_VARIABLE] = str(self._rank_pid)
        # A wrapper has outlived the Python that left this.
        self._directory.exception.unlink(missing_ok=True)
        self._register_stack_dump()
        self._catch_uncaught_exceptions()

    def register_as_worker(self) -> None:
        self._worker_pid = os.getpid()
        self._catch_uncaught_exceptions()

    def report_exception(self, error: BaseException, *, is_fatal: bool = True) -> None:
        """Record an uncaught exception for the agent. It never raises, so as not to hide the script's."""
        # Describing an interrupt can make the interpreter forget to die of SIGINT, which says it all.
        is_ours = os.getpid() in (self._rank_pid, self._worker_pid)
        if not is_ours or self._has_reported or isinstance(error, KeyboardInterrupt):
            return
        self._has_reported = True
        with suppress(Exception):
            if is_fatal and self._hold_seconds:
                self._hold(error)
        with suppress(Exception):
            described = describe_exception(error)
            if self._worker_pid:
                self._directory.exception_of(self._worker_pid).write_text(json.dumps(described))
                return
            last_line = described.traceback.strip().rpartition("\n")[2]
            described = root_failure(error, self._directory) or described
            is_the_rank = self._directory.read_pid(self._directory.running) == self._rank_pid
            # A wrapper also runs Pythons that may fail, such as a check whether a package is there.
            is_certain = is_fatal and (is_the_rank or self._has_stepped or _has_process_group())
            draft = self._directory.exception_draft
            with draft.open("r+" if draft.exists() else "w") as file:
                json.dump([described, last_line, is_certain], file)
                file.truncate()
            draft.replace(self._directory.exception)
            write_to_pipe(self._directory.notify_pipe, b"\0")

    def _on_breakpoint(self, *_: object, **__: object) -> None:
        debugger.stop_at(sys._getframe(1), self._terminal())

    def _hold(self, error: BaseException) -> None:
        """Wait for a debugger, unless the exception is a peer's or a worker's doing, or a wrapper's probe."""
        described = describe_exception(error)
        if self._is_secondary(described) or root_failure(error, self._directory) or sys.argv[:1] == ["-c"]:
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # There is nothing left to save.
        os.write(2, described.traceback.encode(errors="replace"))
        debugger.post_mortem(error.__traceback__, self._terminal(), self._hold_seconds)

    def _terminal(self) -> debugger.DebugTerminal:
        """Return this process's. A user who steps through the code may come to another pause."""
        return self._terminals.setdefault(
            os.getpid(), debugger.DebugTerminal(self._directory, self._progress)
        )

    def _catch_uncaught_exceptions(self) -> None:
        print_exception = sys.excepthook

        def on_exception(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            # Others call the hook too, for exceptions that they survive. The interpreter sets this first.
            if getattr(sys, "last_value", None) is error:
                self.report_exception(error)
            print_exception(kind, error, trace)

        def at_exit() -> None:
            """Record the exception even if the script replaced the hook. It counts if the rank fails."""
            if error := getattr(sys, "last_value", None):
                self.report_exception(error, is_fatal=False)

        sys.excepthook = on_exception
        atexit.register(at_exit)

    def _register_stack_dump(self) -> None:
        # faulthandler restores this as the interpreter ends, when a late signal must still do no harm.
        with suppress(ValueError):  # Only the main thread may.
            signal.signal(STACKS_SIGNAL, signal.SIG_IGN)
        file = os.open(self._directory.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(STACKS_SIGNAL, file, all_threads=True)
        self._directory.trainer.write_text(str(os.getpid()))

    def _count_steps(self, optimizer_module: Any) -> None:
        # torch.compile must call the hook and not trace it. It splits its graph at a step in any case.
        untraced = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
        optimizer_module.register_optimizer_step_post_hook(untraced(lambda own, *_: self._on_step(own)))
        if probe := self._probe:
            probe.imports.poll()
            optimizer_module.register_optimizer_step_pre_hook(untraced(lambda own, *_: probe.before(own)))
            optimizer_module.register_optimizer_step_post_hook(untraced(lambda own, *_: probe.after(own)))

    def _on_step(self, optimizer: object) -> None:
        self._progress.timer.on_optimizer_step()
        if self._steps.ends_step(optimizer):
            self._progress.count_optimizer_step()
            if self._steps.ends_cycle:
                self._profiler.on_step()
        with suppress(OSError):
            if not self._has_stepped:
                self._has_stepped = True
                if self._guard:
                    self._guard.on_first_step()
                if self._rank_pid is None:  # This process is of more interest than the launcher above it.
                    self._register_stack_dump()
            if self._is_one_of_many and not self._is_grouped and self._is_grouped != _has_process_group():
                self._is_grouped = _has_process_group()
                if self._is_grouped:
                    self._directory.ungrouped.unlink()
                else:
                    self._directory.ungrouped.touch()
                write_to_pipe(self._directory.notify_pipe, b"\0")


def _has_process_group() -> bool:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def install(loaded_before: set[str]) -> None:
    """Install the hooks in a Python that starts cold, before its script runs."""
    is_outermost = os.environ.get(WATCHED_VARIABLE, str(os.getpid())) == str(os.getpid())
    try:
        hooks = RankHooks()
        if is_outermost:
            hooks.register_as_rank()
        elif "TORCHELASTIC_ERROR_FILE" in os.environ:  # torchrun sets it for its workers.
            hooks.register_as_worker()
    except (OSError, ValueError):
        pass  # The attempt is over, or this process runs as a user who may not write there.
    first = (getattr(sys, "argv", None) or [""])[0]
    script_directory = "" if first in ("", "-", "-c", "-m") else str(Path(first).resolve().parent)
    ours = set(sys.modules) - loaded_before
    modules.forget(["torchrelay", *modules.shadowed(ours, [script_directory, *modules.pythonpath()])])


def describe_exception(error: BaseException) -> ExceptionInfo:
    described = traceback.TracebackException(type(error), error, error.__traceback__)
    # A syntax error's own lines are indented, and come before the one with its type.
    summary = "".join(line for line in described.format_exception_only() if not line.startswith("  "))
    if isinstance(error, SyntaxError) and error.filename:
        place = f"{error.filename}:{error.lineno}"
    else:
        frames = [each for each in described.stack if not each.filename.endswith(PROFILER_FILE)]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return ExceptionInfo(
        error=summary.strip()[:_TEXT_CHARACTERS],
        place=place,
        traceback="".join(described.format())[-_TEXT_CHARACTERS:],
        error_type=f"{type(error).__module__}.{type(error).__qualname__}",
    )


def root_failure(error: Any, directory: RankDirectory) -> ExceptionInfo | None:
    """Return the failure of the worker at fault, if `error` is torchrun's ChildFailedError."""
    with suppress(Exception):
        if type(error).__name__ == "ChildFailedError":
            return min(_classify(rank, failure, directory) for rank, failure in error.failures.items())[-1]
    return None


def _classify(rank: int, failure: Any, directory: RankDirectory) -> tuple[int, float, ExceptionInfo]:
    """Return the kind of failure, its time and its description."""
    # Every rank imports this module, and few get here.
    from torchrelay.protocol import failures
    from torchrelay.protocol.messages import RankExit

    with suppress(OSError, ValueError):
        file = directory.exception_of(failure.pid)
        raised = ExceptionInfo(*json.loads(file.read_bytes()))
        first_line, newline, rest = raised.error.partition("\n")
        described = raised._replace(error=f"{first_line} (in torchrun's rank {rank}){newline}{rest}")
        reason = failures.classified(RankExit(rank, **raised._asdict())).reason
        kinds = {failures.DIVERGED: _DIVERGED, failures.DEVICE_FAULT: _DEVICE_FAULT, failures.OWN: _EXCEPTION}
        return kinds.get(reason, _SECONDARY), file.stat().st_mtime, described
    # The workers share one stderr, so their peers' errors in it must not be taken for theirs.
    if failure.exitcode >= 0:
        exited = f"torchrun's rank {rank} exited with code {failure.exitcode}"
        return _EXIT, 0, ExceptionInfo(exited, reason=failures.OWN)
    killed = f"torchrun's rank {rank} was killed by {failure.signal_name()}"
    if failure.exitcode == -signal.SIGABRT:
        return _ABORTED, 0, ExceptionInfo(killed)  # Only stderr can tell why.
    kind = _TERMINATED if failure.exitcode == -signal.SIGTERM else _SIGNAL
    return kind, 0, ExceptionInfo(killed, reason=failures.OWN)
