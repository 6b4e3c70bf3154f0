"""Check that the fork server can fork safely, before a rank depends on it."""

from __future__ import annotations

import atexit
import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrelay.agent.forkserver import ColdStartRequired

_TRIAL_SECONDS = 5
_CUDA_IN_USE = "an import initialises CUDA, which a fork cannot use"
_FINE = "fine"
_REMOVALS = ("os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree")
_OUTWARD_EVENTS = {*_REMOVALS, "os.kill", "os.killpg", "os.system", "subprocess.Popen", "socket.connect"}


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
    has_answered = select.select([reader], [], [], _TRIAL_SECONDS)[0]
    result = (
        os.read(reader, 4096).decode(errors="replace")
        if has_answered
        else "a trial fork hung, after the imports"
    )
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
