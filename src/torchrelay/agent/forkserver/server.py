"""The fork server's main loop: preload imports, then fork ranks whenever the agent asks.

The agent sends JSON lines: first the program and what to preload, then for each attempt the arguments of
`become_rank`. The answers are `[KIND, DETAIL]`: importing, note, ready or cold, then forked or stale.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from torchrelay.agent.forkserver import ColdStartRequired
from torchrelay.agent.forkserver.fork import become_rank
from torchrelay.agent.forkserver.preload import Preloader
from torchrelay.agent.forkserver.safety import check_fork_safety
from torchrelay.agent.rank import GO_SIGNAL, Program, modules

_GO_SECONDS = 120


def serve(channel_file: int, usual_path: list[str]) -> NoReturn:
    channel = socket.socket(fileno=channel_file)
    channel.set_inheritable(False)
    requests = channel.makefile("rb")

    def send(kind: str, detail: object = None) -> None:
        channel.sendall(json.dumps([kind, detail]).encode() + b"\n")

    described, preload = json.loads(requests.readline())
    program = Program(*described)
    sys.path[:] = usual_path
    sys.argv[:] = ["-m" if program.is_module else program.target, *program.arguments]
    own_modules = modules.forget(["torchrelay"])
    gc.disable()  # Imports make little garbage, and looking for it takes a tenth of their time.
    try:
        preloader = Preloader(program, preload, send)
        # Collections in a fork then pass these objects by, and so copy none of their pages.
        gc.freeze()
        gc.enable()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        check_fork_safety()
    except ColdStartRequired as reason:
        send("cold", str(reason))
        os._exit(0)
    send("ready")

    for request in requests:
        if change := preloader.what_changed():
            send("stale", change)
            break
        launches = json.loads(request)
        forked = _fork_orphans(len(launches))
        if isinstance(forked, int):
            requests.close()
            channel.close()
            become_rank(program, own_modules, *launches[forked])
        send("forked", forked)
    os._exit(0)


def _fork_orphans(count: int) -> list[int] | int:
    """Fork `count` ranks. Return their pids here, and in each fork its index, after GO_SIGNAL.

    They are forked through a process that exits at once, which makes them the agent's own children.
    """
    reader, writer = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, [GO_SIGNAL])
    if not (intermediate := os.fork()):
        os.close(reader)
        for index in range(count):
            if not (pid := os.fork()):
                os.close(writer)
                if not signal.sigtimedwait([GO_SIGNAL], _GO_SECONDS):
                    os._exit(1)  # The agent is gone.
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [GO_SIGNAL])
                return index
            os.write(writer, b"%d " % pid)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as listed:
        pids = [int(pid) for pid in listed.read().split()]
    with suppress(ChildProcessError):
        os.waitpid(intermediate, 0)
    if len(pids) < count:
        os._exit(1)
    return pids
