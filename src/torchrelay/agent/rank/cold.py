"""Put the hooks into a Python that is starting by itself, before its script runs."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path
from types import TracebackType

from torchrelay.agent.rank import WATCHED_VARIABLE, modules
from torchrelay.agent.rank.watch import Watch


def watch(loaded_before: set[str]) -> None:
    is_outermost = os.environ.get(WATCHED_VARIABLE, str(os.getpid())) == str(os.getpid())
    try:
        watcher = Watch()
        if is_outermost:
            watcher.stand_for_rank()
            report_uncaught_exceptions(watcher)
        elif "TORCHELASTIC_ERROR_FILE" in os.environ:  # torchrun sets it for its workers.
            watcher.stand_for_worker()
            report_uncaught_exceptions(watcher)
    except (OSError, ValueError):
        pass  # The attempt is over, or this process runs as a user who may not write there.
    first = (getattr(sys, "argv", None) or [""])[0]
    script_folder = "" if first in ("", "-", "-c", "-m") else str(Path(first).resolve().parent)
    ours = set(sys.modules) - loaded_before
    modules.forget(["torchrelay", *modules.shadowed(ours, [script_folder, *modules.pythonpath()])])


def report_uncaught_exceptions(watcher: Watch) -> None:
    print_exception = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Others call the hook too, for exceptions that they survive. The interpreter sets this first.
        if getattr(sys, "last_value", None) is error:
            watcher.report_exception(error)
        print_exception(kind, error, trace)

    def at_exit() -> None:
        """The script may have replaced the hook. The agent then uses this, should the rank exit badly."""
        if error := getattr(sys, "last_value", None):
            watcher.report_exception(error, is_fatal=False)

    sys.excepthook = on_exception
    atexit.register(at_exit)
