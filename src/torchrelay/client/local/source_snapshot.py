"""Copy the project's sources and config files as a local job is created. `agent.rank.sources` serves them."""

import heapq
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from torchrelay.agent.rank.sources import CONFIG_SUFFIXES, SUFFIXES, SourceSnapshot, is_installed
from torchrelay.dialects.output import declared_variables
from torchrelay.local.store.jobs import Submitter
from torchrelay.model.job import Job
from torchrelay.protocol.variables import SOURCES_VARIABLE

# A project may hold a dataset. Beyond these limits, a module is copied when the job first imports it.
MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**20
_MAX_ENTRIES_PER_DIRECTORY = 10_000
_MAX_CONFIG_BYTES = 2**20
"""A larger file is taken for data."""

_SKIPPED = {"__pycache__", "node_modules"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_TORCHRELAY = Path(__file__).resolve().parents[2]


def take_snapshot(root: Path, job: Job, caller: Submitter, home: Path) -> None:
    """Copy the sources that `job` may run into `root`. `home`, where jobs are kept, is skipped."""
    if {**os.environ, **declared_variables(job)}.get(SOURCES_VARIABLE) == "":
        return
    root.mkdir(mode=0o700)
    snapshot, room = SourceSnapshot(str(root)), MAX_BYTES
    named = list(_named_sources(job, caller))
    for file in named:
        if file.suffix == ".py" or file.stat().st_size <= _MAX_CONFIG_BYTES:
            snapshot.add(str(file))
    directories = [
        Path(caller.folder),
        *(file.resolve().parent for file in named if file.suffix == ".py"),
        *_import_path(job, caller),
    ]
    found = _sources_in(directories, {home.resolve(), _TORCHRELAY})
    for file, size in sorted(found, key=lambda each: each[0].suffix != ".py"):
        if size <= room:
            room -= size
            snapshot.add(str(file))


def _named_sources(job: Job, caller: Submitter) -> Iterator[Path]:
    """Yield each source or config file that a command names, as a word or inside one.

    Only here does JSON count as a config. Other JSON is often data, or is written by native code.
    """
    for role in job.roles.values():
        container = role.main_container
        for word in (*container.get("command", ()), *container.get("args", ())):
            for name in (word, *re.split(r"""[\s='";&|]+""", word)):
                file = Path(caller.folder, name)
                if name.endswith(SUFFIXES) and os.path.isfile(file):  # noqa: PTH113 (Path's raises)
                    yield file


def _import_path(job: Job, caller: Submitter) -> Iterator[Path]:
    """Yield the other directories that a project imports from: its repository, and those on `sys.path`."""
    above = Path(caller.folder).parents
    yield from islice((directory for directory in above if os.path.lexists(directory / ".git")), 1)
    given = declared_variables(job).get("PYTHONPATH") or os.environ.get("PYTHONPATH", "")
    # Ours has the editable installs.
    entries = [*given.split(os.pathsep), *(sys.path if caller.python == sys.executable else ())]
    yield from (Path(caller.folder, entry) for entry in entries if entry)


def _sources_in(directories: list[Path], excluded: set[Path]) -> Iterator[tuple[Path, int]]:
    """Yield each source with its size. Directories nearest to one that has a source come first."""
    waiting = [(0, 0, order, directory) for order, directory in enumerate(directories)]
    seen, entries_left = set(excluded), MAX_ENTRIES
    while waiting and entries_left > 0:
        distance, depth, order, given = heapq.heappop(waiting)
        directory = Path(os.path.realpath(given))
        if directory in seen or is_installed(str(directory)):
            continue
        seen.add(directory)
        sources, inner, count = _list(directory)
        entries_left -= count
        yield from sources
        has_code = any(file.suffix == ".py" for file, _ in sources)
        for each in inner:
            heapq.heappush(waiting, (0 if has_code else distance + 1, depth + 1, order, each))


def _list(directory: Path) -> tuple[list[tuple[Path, int]], list[Path], int]:
    """Return a directory's sources with their sizes, its subdirectories, and how many entries were read."""
    sources, inner, entries = [], [], []
    with suppress(OSError), os.scandir(directory) as listing:
        entries = list(islice(listing, _MAX_ENTRIES_PER_DIRECTORY))
    if not any(entry.name in _ENVIRONMENT_MARKS for entry in entries):
        for entry in entries:
            with suppress(OSError):
                if entry.name.endswith((".py", *CONFIG_SUFFIXES)) and entry.is_file():
                    size = entry.stat().st_size
                    if entry.name.endswith(".py") or size <= _MAX_CONFIG_BYTES:
                        sources.append((Path(entry), size))
                elif not entry.name.startswith(".") and entry.name not in _SKIPPED and entry.is_dir():
                    inner.append(Path(entry))
    return sources, inner, len(entries)
