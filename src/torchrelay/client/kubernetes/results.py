"""Fetch the files that a pod offers to an attached `run`, because no output has taken them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from torchrelay.client.backend import Backend, ClusterAccess, ClusterError, Write
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.kubernetes.exec import stream_output
from torchrelay.client.transfer.copy import Destination, receive
from torchrelay.dialects.registry import outline
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol.records import RESULTS_WAITING

_AT_ONCE = 16
_OFFER = f" {RESULTS_WAITING}\n".encode()


class _NothingOffered(Exception):
    """The pod is another of the same replica."""


def fetching_results(
    lines: Iterable[tuple[str, bytes]],
    backend: Backend,
    get_job: Callable[[], JobInfo],
    home: Path,
    notify: Callable[[str], None],
) -> Iterator[tuple[str, bytes]]:
    """Yield a job's lines by replica, and answer each agent's offer among them. It outlasts the copies."""

    def fetch(replica: str) -> None:
        try:
            job = get_job()
            for instance in (each for each in job.instances if each.replica == replica and each.is_running):
                with suppress(_NothingOffered):
                    copied = _fetch(backend, job, instance, home, notify)
                    notify(f"the files that {replica} wrote are in {copied}")
        except (TorchrelayError, OSError) as error:
            notify(f"the files that {replica} wrote cannot be fetched, and go with its pod: {error}")

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for replica, line in lines:
            if line.endswith(_OFFER):
                pool.submit(fetch, replica)
            else:
                yield replica, line


def _fetch(
    backend: Backend, job: JobInfo, instance: Instance, home: Path, notify: Callable[[str], None]
) -> Path:
    assert isinstance(backend, ClusterAccess)
    config, role, size = backend.api.config, outline(job.manifest).role_of(instance.replica), 0

    def send(write: Write) -> None:
        def count(data: bytes) -> None:
            nonlocal size
            size += len(data)
            write(data)

        command = backend.agent_command(instance.pod, role, "results")
        with translated_errors():
            code, errors = stream_output(config, instance.pod, instance.container, command, count)
        if code:
            raise ClusterError(errors.strip().rpartition("\n")[2][:300] or f"exit code {code}")
        if not size:
            raise _NothingOffered

    home.mkdir(exist_ok=True)
    (home / ".gitignore").write_text("*\n")  # Or the next run would ship them.
    with Destination(str(home)) as destination:
        receive(send, destination.staged, notify)
        (home / job.name).mkdir(exist_ok=True)
        copied = destination.commit(job.name)
    with suppress(TorchrelayError):  # The pod may end before it answers.
        backend.ask_agent(instance.pod, role, "results-fetched")
    return copied
