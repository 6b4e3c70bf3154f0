"""Fetch a large project's files into the working directory, in a child process of the agent."""

from __future__ import annotations

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Callable

from torchrelay.agent import processes
from torchrelay.agent.code_archive import new_file
from torchrelay.agent.command.parser import RankCommand
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.storage import describe_error
from torchrelay.protocol.stored_files import CHUNK_BYTES, INDEX_FILE, StoredFile

_AT_ONCE = 8
_PROBLEM_FILE = "fetch-problem"


class FileFetch:
    """A step of the pod's set-up. It runs under the ranks' Python, which has their fsspec drivers."""

    def __init__(self, store: str, bundle: Path, scratch: Path, secrets: SecretMasker) -> None:
        self.store, self._bundle, self._scratch, self._secrets = store, bundle, scratch, secrets
        (scratch / INDEX_FILE).write_bytes(Path(INDEX_FILE).read_bytes())
        Path(INDEX_FILE).unlink()

    def start(self, command: RankCommand, environment: dict[str, str], log: int) -> int:
        words = [command.python(environment), str(self._bundle), "fetch", str(self._scratch), self.store]
        return processes.spawn(words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def visible_in(self, environment: dict[str, str]) -> dict[str, str]:
        return environment

    def problem(self, code: int) -> str:
        reason = f"exit code {code}"
        with suppress(OSError):
            reason = self._secrets.masked((self._scratch / _PROBLEM_FILE).read_text())[:600]
        return f"the project's files cannot be fetched from {self.store}: {reason}" if code else ""


def fetch(scratch: str, store: str) -> None:
    """Copy each file of the index, and check its digest. Exit with 1 at the first problem."""
    files = [StoredFile(*each) for each in json.loads(Path(scratch, INDEX_FILE).read_bytes())]
    try:
        read = _opener(store)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda file: _copy(file, read), files))
    except Exception as error:  # Each driver has errors of its own.
        reason = describe_error(error)
        if isinstance(error, FileNotFoundError):
            reason = f"{reason} is missing; run the job again, which sends it anew"
        Path(scratch, _PROBLEM_FILE).write_text(reason, errors="replace")
        sys.exit(1)


def _opener(store: str) -> Callable[[str], IO[bytes]]:
    if "://" not in store:
        return lambda name: Path(store, name).open("rb")
    storage, root = import_module("fsspec.core").url_to_fs(store)
    return lambda name: storage.open(f"{root}/{name}", "rb", block_size=8 * CHUNK_BYTES)


def _copy(file: StoredFile, read: Callable[[str], IO[bytes]]) -> None:
    target, digest = new_file(Path.cwd(), file.path), hashlib.sha256()
    with read(file.digest) as source, target.open("wb") as copy:
        while copy.tell() <= file.size and (data := source.read(CHUNK_BYTES)):
            digest.update(data)
            copy.write(data)
    if digest.hexdigest() != file.digest:
        raise ValueError(f"{file.digest}, which is {file.path}, is damaged; delete it, and run the job again")
    target.chmod(0o755 if file.executable else 0o644)
