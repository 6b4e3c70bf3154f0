"""Keep what the ranks wrote in a shipped working directory, which goes with its pod.

The files are copied to the job's output. If there is none, or that fails, an attached `run` fetches them.
"""

from __future__ import annotations

import json
import os
import sys
import tarfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from torchrelay.agent.storage import Storage, describe_error, storage_at
from torchrelay.protocol import records
from torchrelay.protocol.launch import DURABLE_VARIABLE
from torchrelay.protocol.stored_files import is_environment, is_never_shipped
from torchrelay.protocol.variables import OUTPUT_VARIABLE

_OFFER_FILE = "results.json"
"""In the scratch directory while files wait for `run`. It is touched as they are read."""
_FETCH_SECONDS = 20
_STALL_SECONDS = 120
_RETRY_PAUSES = (1, 4, 15)
_MOST_ERRORS = 4
"""One bad file must not keep the others out, but so many show that the output is at fault."""
_POLL_SECONDS = 0.05


class _Result(NamedTuple):
    path: str
    size: int
    changed_at: int


class ResultCollector:
    """Copies the new and changed files on a thread. Those that it has kept are not copied again."""

    def __init__(self, scratch: Path, record: str, *, is_attached: bool) -> None:
        self.problem = ""
        """Why the last files are neither in the output nor fetched."""
        self._root, self._scratch, self._ledger = Path.cwd(), scratch, record.rpartition("/")[0]
        self._output = os.environ.get(OUTPUT_VARIABLE, "") if record else ""
        self._is_attached = is_attached
        self._volumes = set(os.environ.get(DURABLE_VARIABLE, "").split(":"))
        self._since: int | None = None
        self._pod_rank = 0
        self._is_due = self._is_busy = False
        self._kept: set[_Result] = set()
        self._advanced_at = 0.0

    @property
    def is_copying(self) -> bool:
        """Whether a copy is under way. One that has stalled is not waited for."""
        if self._is_busy and time.monotonic() - self._advanced_at > _STALL_SECONDS:
            self.problem = f"the output has taken nothing for {_STALL_SECONDS} s"
            return False
        return self._is_busy

    def begin_attempt(self, pod_rank: int) -> None:
        self._pod_rank, self._is_due = pod_rank, bool(self._output or self._is_attached)
        if self._since is None:
            with suppress(OSError):  # Files' times are by a coarser clock than ours.
                (marker := self._scratch / "first-attempt").touch()
                self._since = marker.stat().st_ctime_ns

    def collect(self, say: Callable[[str], None], on_done: Callable[[], None]) -> bool:
        """Start a copy, unless no rank has run since the last one began. Return whether it did."""

        def run() -> None:
            try:
                self._collect(say)
            finally:
                self._is_busy = False
                on_done()

        if self._is_busy or not self._is_due:
            return False
        self._is_due, self._is_busy, self._advanced_at = False, True, time.monotonic()
        threading.Thread(target=run, name="results", daemon=True).start()
        return True

    def _collect(self, say: Callable[[str], None]) -> None:
        results, problem = [each for each in self._written("") if each not in self._kept], ""
        files = f"{len(results)} file{'s' * (len(results) != 1)} from the working directory"
        if results and self._output:
            say(f"copying {files} to the job's output")
            if problem := self._copy_with_retries(results, say):
                say(f"cannot copy to the job's output: {problem}")
        left = [each for each in results if each not in self._kept]
        if left and self._is_attached:
            self._offer(left, lambda: say(f"waiting for run to fetch {files} {records.RESULTS_WAITING}"))
        self.problem = "" if self._kept.issuperset(results) else problem

    def _written(self, directory: str) -> Iterator[_Result]:
        """Yield the files that are new or changed, outside volumes, environments and caches."""
        self._advance()
        try:
            entries = sorted(os.scandir(self._root / directory), key=lambda each: each.name)
        except OSError:
            return
        for entry in (each for each in entries if not is_never_shipped(each.name)):
            path = f"{directory}/{entry.name}".lstrip("/")
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    is_volume = entry.path in self._volumes or os.path.ismount(entry)
                    if not (is_volume or entry.name == ".cache" or is_environment(entry.path)):
                        yield from self._written(path)
                elif entry.is_file() and self._is_own(Path(entry).resolve()):
                    status = entry.stat()
                    if status.st_ctime_ns >= (self._since or 0):
                        yield _Result(path, status.st_size, status.st_ctime_ns)

    def _is_own(self, file: Path) -> bool:
        """Return whether a file, or a link's target, is of the working directory and may be copied."""
        if self._root not in file.parents or not self._volumes.isdisjoint(map(str, file.parents)):
            return False
        is_mounted = file.stat().st_dev != self._root.stat().st_dev
        return not (is_mounted or any(map(is_never_shipped, file.relative_to(self._root).parts)))

    def _copy_with_retries(self, results: list[_Result], say: Callable[[str], None]) -> str:
        """Return the last error, or nothing once all are copied."""
        pauses = list(_RETRY_PAUSES)
        while True:
            try:
                self._copy([each for each in results if each not in self._kept], say)
                return ""
            except Exception as error:
                if isinstance(error, ImportError) or not pauses:
                    return describe_error(error)
            time.sleep(pauses.pop(0))

    def _copy(self, results: list[_Result], say: Callable[[str], None]) -> None:
        output, own = storage_at(self._output), f"pod-{self._pod_rank}"
        free = set() if self._pod_rank else self._claim_paths(output, results)
        if not self._pod_rank and (taken := [each.path for each in results if each.path not in free]):
            say(f"the output has another {taken[0]}, so the working directory's goes to {own}/ in it")
        errors = []
        for each in sorted(results, key=lambda each: each.size):  # The grace period may run out.
            name = each.path if each.path in free else f"{own}/{each.path}"
            try:
                output.copy(self._root / each.path, name, self._advance)
                self._kept.add(each)
            except (OSError, UnicodeError) as error:
                errors.append(error)
                if len(errors) == _MOST_ERRORS:
                    break
        if errors:
            raise errors[0]

    def _claim_paths(self, output: Storage, results: list[_Result]) -> set[str]:
        """Return the paths that hold nothing in the output, or an earlier result, and note them as results.

        Any other file there is one that the script saved itself.
        """
        ledger, free = storage_at(self._ledger), set()
        sizes: dict[str, list[int]] = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            sizes = {
                path: [*each] for path, each in dict(json.loads(ledger.read(records.RESULTS_FILE))).items()
            }
        for each in results:
            self._advance()
            try:
                found = [output.size(each.path)]
            except FileNotFoundError:
                found = []
            except NotADirectoryError:
                continue
            if not found or found[0] in sizes.get(each.path, ()):
                free.add(each.path)
                sizes[each.path] = [*found, each.size]  # The copy may yet fail.
        ledger.write(records.RESULTS_FILE, json.dumps(sizes).encode())
        return free

    def _offer(self, results: list[_Result], announce: Callable[[], None]) -> None:
        """Wait for as long as `run` is reading the files. It removes the offer once it has them all."""
        offer, prefix = self._scratch / _OFFER_FILE, f"pod-{self._pod_rank}/" if self._pod_rank else ""
        offer.write_text(json.dumps([str(self._root), prefix, [each.path for each in results]]))
        announce()
        try:
            while time.time() - offer.stat().st_mtime < _FETCH_SECONDS:
                self._advance()
                time.sleep(_POLL_SECONDS)
            offer.unlink()
        except FileNotFoundError:
            self._kept.update(results)

    def _advance(self) -> None:
        self._advanced_at = time.monotonic()


def send_offered(scratch: str) -> None:
    """Write the files that wait for `run` as a tar stream, or nothing if none do."""
    offer = Path(scratch, _OFFER_FILE)
    if not offer.exists():
        return

    class Output:
        def write(self, data: bytes) -> None:
            os.utime(offer)
            sys.stdout.buffer.write(data)

    root, prefix, paths = json.loads(offer.read_text())
    with tarfile.open(fileobj=Output(), mode="w|", bufsize=1 << 16, dereference=True) as archive:  # type: ignore[call-overload]
        for path in paths:
            archive.add(Path(root, path), f"results/{prefix}{path}", recursive=False)


def confirm_fetched(scratch: str) -> None:
    Path(scratch, _OFFER_FILE).unlink()
