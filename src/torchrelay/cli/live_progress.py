"""Keep a line of progress at the bottom of the terminal, for `run` and `wait`."""

import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from torchrelay.cli.render.output import status_line
from torchrelay.cli.render.progress import logged_values, summary
from torchrelay.client import Client, Progress
from torchrelay.client.progress import progress_of
from torchrelay.dialects.registry import read_status
from torchrelay.model.errors import TorchrelayError


@contextmanager
def showing_progress(client: Client, names: Callable[[], list[str]]) -> Iterator[None]:
    """Show the progress of the jobs that `names` returns during the block, if stderr is a terminal."""
    if not _has_terminal():
        yield
        return
    with status_line.enabled():
        threading.Thread(target=_follow, args=(client, names), daemon=True).start()
        yield


def _has_terminal() -> bool:
    """Return False also if stdout is a pipe, as whatever reads that may print over the line."""
    if not (sys.stderr.isatty() and os.environ.get("TERM") != "dumb"):
        return False
    return not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)


def _follow(client: Client, get_names: Callable[[], list[str]]) -> None:
    # Whatever fails here fails in the main thread too, and is reported there.
    with suppress(TorchrelayError, OSError):
        names = get_names()
        jobs = dict.fromkeys(names, Progress())
        only = names[0] if len(names) == 1 else None
        with closing(client.backend.watch(client.namespace, only, None)) as changes:
            for change, manifest in changes:
                if (name := manifest.get("metadata", {}).get("name")) not in jobs:
                    continue
                status = read_status(manifest)
                jobs[name] = progress_of(status.supervision_state, status.state) or Progress()
                if change == "DELETED" or status.finished:
                    del jobs[name]
                status_line.show(line_for(jobs, len(names)))


def line_for(unfinished: dict[str, Progress], total: int) -> str:
    """Return the line for one job or, of several, for the one with the most time left."""
    if not unfinished:
        return ""
    name, progress = max(unfinished.items(), key=lambda each: (each[1].seconds_left or 0, each[1].step or 0))
    figures = ", ".join(filter(None, (summary(progress), logged_values(progress))))
    parts = (
        total > 1 and f"{total - len(unfinished)} of {total} jobs finished",
        figures and f"{name}: {figures}",
    )
    return "; ".join(part for part in parts if part)
