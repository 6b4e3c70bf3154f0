"""Run commands in containers, attached to this process's terminal or with their output captured."""

import asyncio
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile

from torchrelay.kube import Config, KubeError
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.exec import STDERR, STDOUT, ExecSession, execute
from torchrelay.kube.resources import PODS
from torchrelay.model.pod import Pod

_INPUT = 0
_CAPTURE_SECONDS = 15
_KEPT_ERROR_BYTES = 1 << 20


def attach(config: Config, pod: Pod, container: str, command: Sequence[str]) -> int:
    tty = os.isatty(_INPUT) and sys.platform != "win32"
    path = PODS.path(pod.metadata.namespace, pod.name, "exec")

    async def run_command() -> int:
        loop = asyncio.get_running_loop()
        async with AsyncApi(config) as api, execute(api, path, container, command, tty=tty) as execution:
            with _raw_terminal(execution) if tty else nullcontext():
                # A thread, because an event loop cannot wait on input that is a plain file.
                threading.Thread(target=_forward_input, args=(execution, loop), daemon=True).start()
                return await execution.result(_show)

    return asyncio.run(run_command())


def capture(config: Config, pod: Pod, container: str, command: Sequence[str]) -> bytes:
    """Run a short command with no input, and return its output."""
    path = PODS.path(pod.metadata.namespace, pod.name, "exec")
    output = {STDOUT: bytearray(), STDERR: bytearray()}

    async def run_command() -> int:
        async with AsyncApi(config) as api, execute(api, path, container, command, tty=False) as execution:
            return await execution.result(lambda channel, data: output[channel].extend(data))

    try:
        code = asyncio.run(asyncio.wait_for(run_command(), _CAPTURE_SECONDS))
    except asyncio.TimeoutError:
        raise KubeError(f"no answer in {_CAPTURE_SECONDS} s") from None
    if code:
        raise KubeError(
            output[STDERR].decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {code}"
        )
    return bytes(output[STDOUT])


def stream_output(
    config: Config,
    pod: Pod,
    container: str,
    command: Sequence[str],
    write: Callable[[bytes], None],
    chunks: Iterable[bytes] = (),
) -> tuple[int, str]:
    """Run a command with no timeout on the input `chunks`, and return its exit code and stderr.

    Its output goes to `write`.
    """
    path = PODS.path(pod.metadata.namespace, pod.name, "exec")
    errors = bytearray()

    def take(channel: int, data: bytes) -> None:
        if channel == STDOUT:
            write(data)
        elif len(errors) < _KEPT_ERROR_BYTES:
            errors.extend(data)

    async def run_command() -> int:
        async with AsyncApi(config) as api, execute(api, path, container, command, tty=False) as execution:
            result = asyncio.create_task(execution.result(take))
            try:
                for chunk in takewhile(lambda _: not result.done(), chunks):
                    await execution.write(chunk)
                    await asyncio.sleep(0)  # A write that is not held up does not yield.
                return await result
            except KubeError as error:
                if not re.search("executable file|no such file", str(error), re.IGNORECASE):
                    raise
                return 127  # Runtimes say that a program is missing only in words.

    return asyncio.run(run_command()), errors.decode(errors="replace")


@contextmanager
def _raw_terminal(execution: ExecSession) -> Iterator[None]:
    """Put the terminal in raw mode, so that every key, Ctrl-C too, and every resize reaches the container."""
    import termios
    import tty

    loop = asyncio.get_running_loop()

    def send_size() -> None:
        size = os.get_terminal_size(_INPUT)
        asyncio.run_coroutine_threadsafe(execution.resize(size.columns, size.lines), loop)

    saved = termios.tcgetattr(_INPUT)
    # What was typed ahead is kept.
    tty.setraw(_INPUT, termios.TCSADRAIN)
    try:
        loop.add_signal_handler(signal.SIGWINCH, send_size)
        loop.add_signal_handler(signal.SIGTERM, sys.exit, 128 + signal.SIGTERM)
        send_size()
        yield
    finally:
        termios.tcsetattr(_INPUT, termios.TCSADRAIN, saved)


def _forward_input(execution: ExecSession, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(CancelledError, RuntimeError):  # The command has ended, and the loop with it.
        with suppress(OSError):
            while data := os.read(_INPUT, 1 << 15):
                asyncio.run_coroutine_threadsafe(execution.write(data), loop).result()
        asyncio.run_coroutine_threadsafe(execution.close_input(), loop).result()


def _show(channel: int, data: bytes) -> None:
    stream = (sys.stderr if channel == STDERR else sys.stdout).buffer
    stream.write(data)
    stream.flush()
