"""Several logs as one."""

import queue
import re
import threading
from collections.abc import Iterator, Mapping

from torchrelay.model.errors import NotFound

_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


def lines_of(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Whole lines with their endings. A carriage return ends one too, so that progress bars move."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        yield from _LINE.findall(rest[:end])
        rest = rest[end:]
        if len(rest) > _LONGEST_LINE:
            yield rest + b"\n"
            rest = b""
    if rest:
        yield rest + b"\n"


def merge(logs: Mapping[str, Iterator[bytes]]) -> Iterator[tuple[str, bytes]]:
    """Each log's lines as they come, with its name. A log that never comes to be is left out."""
    arrivals: queue.Queue[tuple[str, bytes] | Exception | None] = queue.Queue(1024)

    def pump(name: str) -> None:
        try:
            for line in lines_of(logs[name]):
                arrivals.put((name, line))
        except NotFound:
            pass
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    for name in logs:
        threading.Thread(target=pump, args=(name,), daemon=True).start()
    for _ in logs:
        while (arrival := arrivals.get()) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
