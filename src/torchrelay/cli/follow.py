"""Follow an attached `run`: print the job's output, restarts and problems until it ends."""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from torchrelay.cli.problems import ProblemMonitor, report_result
from torchrelay.cli.render.output import PROGRAM, print_message, write_bytes
from torchrelay.client import Client
from torchrelay.dialects import registry
from torchrelay.explain import diagnosis
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.status import SUSPENDED

Notify = Callable[[str], None]


def follow_local(client: Client, name: str, *, name_pods: bool, notify: Notify) -> int:
    """Follow a local job and return the exit code. Ctrl-C stops the ranks, and a second one kills them."""
    interrupts = 0

    def stop(at_once: bool) -> None:
        print_message(
            "killing the ranks" if at_once else "stopping the ranks; press Ctrl-C again to kill them"
        )
        with suppress(TorchrelayError):
            client.stop(name, "it was interrupted with Ctrl-C", at_once=at_once)

    def interrupt(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        # Not in the handler itself: the code that it interrupted may hold the store's lock.
        threading.Thread(target=stop, args=(interrupts > 1,)).start()

    signal.signal(signal.SIGINT, interrupt)
    code = follow_job(client, name, name_pods=name_pods, notify=notify)
    return 128 + signal.SIGINT if interrupts and code else code


@contextmanager
def detaching(name: str, flags: Sequence[str]) -> Iterator[None]:
    """Say how to get back to a cluster's job after Ctrl-C, a closed pipe or a lost connection."""
    try:
        yield
    except NotFound:
        raise
    except (KeyboardInterrupt, TorchrelayError, OSError):
        job = shlex.join([name, *flags])
        print_message(
            f"job {name} is still running; follow it with '{PROGRAM} logs -f {job}', "
            f"or end it with '{PROGRAM} delete {job}'"
        )
        raise


def follow_job(client: Client, name: str, *, name_pods: bool, notify: Notify) -> int:
    """Print the job's output and problems until it ends, and return the exit code."""
    _in_background(lambda: _report_restarts(client, name, notify))
    with ProblemMonitor(client, lambda: [client.get(name)], notify, _is_not_a_restart).running():
        for pod, line in client.follow_all(name):
            write_bytes(f"[{pod.removeprefix(f'{name}-')}] ".encode() + line if name_pods else line)
        job = client.wait(name)
    return report_result(job, client)


def _is_not_a_restart(answer: Diagnosis) -> bool:
    """Return whether `_report_restarts` leaves this diagnosis unreported."""
    return answer.verdict != diagnosis.RESTARTING and answer.kind != diagnosis.SUSPENDED


def _in_background(function: Callable[[], None]) -> None:
    def quietly() -> None:
        # Whatever fails here fails in the main thread too, and is reported there.
        with suppress(TorchrelayError, OSError):
            function()

    threading.Thread(target=quietly, daemon=True).start()


def _report_restarts(client: Client, name: str, notify: Notify) -> None:
    """Report each restart and suspension from its stored cause. Its condition is too brief to see."""
    reported = None
    for manifest in client.watch(name):
        status = registry.read_status(manifest)
        if status.finished:
            return
        cause = status.supervision and status.supervision.last_cause
        if cause and cause != reported:
            suspended = f"suspended: {cause.message}" if cause.lost_steps else "suspended"
            notify(
                f"job {name} is {suspended if status.holds(SUSPENDED) else f'restarting: {cause.message}'}"
            )
        reported = cause
