"""The fork server's main loop: preload imports, then fork ranks whenever the agent asks.

The agent sends JSON lines: first the program and what to preload, then for each attempt the arguments of
`become_rank`. The answers are `[KIND, DETAIL]`: importing, note, ready or cold, then forked or stale.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torchrelay.agent.forkserver import ColdStartRequired
from torchrelay.agent.forkserver.fork import become_rank
from torchrelay.agent.forkserver.preload import Preloader
from torchrelay.agent.rank import GO_SIGNAL, Program, modules

_GO_SECONDS = 120

_TRIAL_SECONDS = 5
_CUDA_IN_USE = "an import initialises CUDA, which a fork cannot use"
_FINE = "fine"
_REMOVALS = ("os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree")
_OUTWARD_EVENTS = {*_REMOVALS, "os.kill", "os.killpg", "os.system", "subprocess.Popen", "socket.connect"}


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


def check_fork_safety() -> None:
    """Raise ColdStartRequired if CUDA or a thread is running, or if a trial fork fails."""
    if _has_initialised_cuda():
        raise ColdStartRequired(_CUDA_IN_USE)
    if threading := sys.modules.get("threading"):
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                raise ColdStartRequired(f"an import starts the thread {thread.name}, which a fork would lack")
    _keep_torch_temporary_directory()
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            result = _try_computing()
            _try_exiting(writer)
            os.write(writer, result.encode())
        finally:
            os._exit(0)
    os.close(writer)
    result = "a trial fork hung, after the imports"
    if select.select([reader], [], [], _TRIAL_SECONDS)[0]:
        result = os.read(reader, 4096).decode(errors="replace")
    os.close(reader)
    os.kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    if result != _FINE:
        raise ColdStartRequired(result or "a trial fork crashed, after the imports")


def _has_initialised_cuda() -> bool:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(descriptor) == "/dev/nvidia-uvm":  # Opened by the driver, whoever started it.
                return True
    return False


def _try_computing() -> str:
    """Run operations large enough to use the thread pools, which hang in a fork if its parent used them."""
    if torch := sys.modules.get("torch"):
        if getattr(torch.cuda, "_is_in_bad_fork", bool)():
            return _CUDA_IN_USE
        square = torch.ones(384, 384)
        (square @ square).add(1).sum()
    if numpy := sys.modules.get("numpy"):
        numpy.ones((128, 128)) @ numpy.ones((128, 128))
    return _FINE


def _keep_torch_temporary_directory() -> None:
    """Stop forks from removing the directory that some versions of torch create for generated code."""
    if directory := getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", None):
        atexit.unregister(directory.cleanup)
        directory._finalizer.detach()


def _try_exiting(result_file: int) -> None:
    """Run the imports' exit handlers, and report the first with an effect outside the process.

    Every fork runs them, so none may destroy what the others need. The handler is stopped before it acts.
    """

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event in _OUTWARD_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            result = f"an import leaves an exit handler that forks cannot share: {event}({details[0]!r})"
            os.write(result_file, result.encode())
            os._exit(0)

    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    if weakref := sys.modules.get("weakref"):
        for finaliser, entry in list(weakref.finalize._registry.items()):
            if getattr(entry.func, "__module__", "") == "torch.library":  # Harmless, and slow.
                finaliser.detach()
    sys.dont_write_bytecode = True
    sys.addaudithook(on_event)
    atexit._run_exitfuncs()
