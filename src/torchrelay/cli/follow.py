"""An attached `run`: show the job's output and its troubles until it ends."""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from torchrelay.cli.commands.wait import report
from torchrelay.cli.problems import Lookout
from torchrelay.cli.render.output import PROGRAM, complain, write_bytes
from torchrelay.client import Client
from torchrelay.dialects import registry
from torchrelay.explain import diagnosis
from torchrelay.explain.diagnosis import Diagnosis
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.status import SUSPENDED

Note = Callable[[str], None]


def stay_here(client: Client, name: str, *, name_pods: bool, note: Note) -> int:
    """Ctrl-C asks the ranks to stop, and a second one kills them."""
    interrupts = 0

    def stop(at_once: bool) -> None:
        complain("killing the ranks" if at_once else "stopping the ranks; press Ctrl-C again to kill them")
        with suppress(TorchrelayError):
            client.stop(name, "it was interrupted with Ctrl-C", at_once=at_once)

    def interrupt(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        # Not in the handler itself: the code that it interrupted may hold the store's lock.
        threading.Thread(target=stop, args=(interrupts > 1,)).start()

    signal.signal(signal.SIGINT, interrupt)
    code = _follow(client, name, name_pods, note)
    return 128 + signal.SIGINT if interrupts and code else code


def stay_on_cluster(client: Client, name: str, *, name_pods: bool, note: Note) -> int:
    return _follow(client, name, name_pods, note)


@contextmanager
def detaching(name: str, flags: Sequence[str]) -> Iterator[None]:
    """Ctrl-C, a closed pipe or a lost connection leaves a cluster's job running. `flags` lead back to it."""
    try:
        yield
    except NotFound:
        raise
    except (KeyboardInterrupt, TorchrelayError, OSError):
        job = shlex.join([name, *flags])
        complain(
            f"job {name} goes on; follow it with '{PROGRAM} logs -f {job}', "
            f"or end it with '{PROGRAM} delete {job}'"
        )
        raise


def _follow(client: Client, name: str, name_pods: bool, note: Note) -> int:
    _in_background(lambda: _tell_restarts(client, name, note))
    with Lookout(client, lambda: [client.get(name)], note, _is_untold).keeping_watch():
        for pod, line in client.follow_all(name):
            write_bytes(f"[{pod.removeprefix(f'{name}-')}] ".encode() + line if name_pods else line)
        job = client.wait(name)
    return report(job, client)


def _is_untold(answer: Diagnosis) -> bool:
    """By `_tell_restarts`."""
    return answer.verdict != diagnosis.RESTARTING and answer.kind != diagnosis.SUSPENDED


def _in_background(tell: Callable[[], None]) -> None:
    def quietly() -> None:
        # Whatever fails here fails in the main thread too, and is reported there.
        with suppress(TorchrelayError, OSError):
            tell()

    threading.Thread(target=quietly, daemon=True).start()


def _tell_restarts(client: Client, name: str, note: Note) -> None:
    """By the recorded cause: a restart is over too soon for its condition to be seen."""
    told = None
    for manifest in client.watch(name):
        status = registry.read_status(manifest)
        if status.finished:
            return
        cause = status.supervision and status.supervision.last_cause
        if cause and cause != told:
            suspended = f"suspended: {cause.message}" if cause.lost_steps else "suspended"
            note(f"job {name} is {suspended if status.holds(SUSPENDED) else f'restarting: {cause.message}'}")
        told = cause
