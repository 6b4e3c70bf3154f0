"""A local container's log."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone

from torchrelay.client.backend import LogOptions
from torchrelay.model.errors import JobNotFound
from torchrelay.model.pod import Pod
from torchrelay.store import JobFolder, logs


def read_log(folder: JobFolder, pod: Pod, container: str, options: LogOptions) -> Iterator[bytes]:
    def more_may_come() -> bool:
        try:
            pods = folder.state().pods if options.follow and folder.has_processes() else ()
        except JobNotFound:
            return False
        return any(each.name == pod.name and not (each.ended or each.exit_of(container)) for each in pods)

    since = options.since.timestamp() if options.since else 0
    starts_line = True
    log = folder.log(pod.name, container)
    with suppress(FileNotFoundError):  # It has just been replaced.
        for piece in logs.read(log, tail=options.tail, since=since, more_may_come=more_may_come):
            yield _stamped(piece, starts_line=starts_line) if options.timestamps else piece.text
            starts_line = piece.text.endswith(b"\n")


def _stamped(piece: logs.Piece, *, starts_line: bool) -> bytes:
    stamp = datetime.fromtimestamp(piece.time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode()
    return stamp * starts_line + piece.text[:-1].replace(b"\n", b"\n" + stamp) + piece.text[-1:]
