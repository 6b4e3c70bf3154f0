"""The agent's `debug` subcommand: connect its input and output to the pdb of a paused rank."""

from __future__ import annotations

import fcntl
import os
import select
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from torchrelay.agent import processes
from torchrelay.agent.rank import RankDirectory

_POLL_SECONDS = 0.5


def relay(scratch: str, rank: str) -> None:
    """Run until the rank leaves the debugger or lets go of this client. The end of the input detaches."""
    paused = [
        (directory, pid)
        for directory in RankDirectory.all_in(Path(scratch))
        if str(directory.rank) == rank
        for pid in directory.paused_pids()
        if not processes.is_exiting(pid)
    ]
    if not paused:
        sys.exit(f"torchrelay: rank {rank} no longer waits for a debugger")
    directory, pid = paused[0]
    to_rank, from_rank = directory.debug_pipes(pid)
    with ExitStack() as stack, suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            fcntl.flock(
                stack.enter_context((directory.path / "debug.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
            # In this order, as the rank reads once its output has a reader.
            writer = os.open(to_rank, os.O_WRONLY | os.O_NONBLOCK)
            reader = os.open(from_rank, os.O_RDONLY | os.O_NONBLOCK)
        except BlockingIOError:
            sys.exit(f"torchrelay: another debugger is attached to rank {rank}; close that one first")
        except OSError:
            sys.exit(f"torchrelay: rank {rank} no longer waits for a debugger")
        os.set_blocking(writer, True)
        print(f"torchrelay: opening pdb in rank {rank}", file=sys.stderr, flush=True)
        _copy(writer, reader, pid)
        if processes.is_exiting(pid):
            print(f"\ntorchrelay: rank {rank} has ended", file=sys.stderr)


def _copy(writer: int, reader: int, pid: int) -> None:
    sources, has_answered = [0, reader], False
    while has_answered or not processes.is_exiting(pid):
        for source in select.select(sources, [], [], _POLL_SECONDS)[0]:
            data = os.read(source, 4096)
            if source == reader and data:
                has_answered = True
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            elif source == reader and has_answered:
                return
            elif source == 0 and data:
                os.write(writer, data)
            elif source == 0:
                sources.remove(0)
                os.close(writer)
