"""Protect the checkpoints of earlier attempts from a script that starts over instead of resuming.

An attempt has resumed if it reads such a checkpoint before it trains. Otherwise each one that it is about to
overwrite or remove first gets a second name. A file's attempt is told by its modification time, which needs
no record and outlasts the pod.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from torchrelay.agent.rank import SET_UP_STEPS, EarlierAttempts, RankDirectory
from torchrelay.protocol.shared_progress import SharedProgress

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin", ".pkl", ".msgpack")
_MAGIC = re.compile(rb'PK\x03\x04|\x80[\x02-\x05]|\x89HDF|.{4}\0{4}\{"', re.DOTALL)
"""How a zip file (torch.save, npz), a pickle, HDF5 and safetensors begin."""
_CACHES = re.compile(r"/\.cache/(huggingface|torch)/|/torchinductor_")
_KEPT_NAME = re.compile(r"(^|\.)attempt-\d+(-\d+)?(\.|$)")
_CALLBACKS = ("torchrelay.train.hf", "torchrelay.train.lightning")
_MAX_SKEW_SECONDS = 600
_COARSEST_MTIME_SECONDS = 2


class OverwriteGuard:
    """Intercepts one process's writes and removals. Its own errors never reach the script."""

    def __init__(self, directory: RankDirectory, progress: SharedProgress, earlier: EarlierAttempts) -> None:
        self._directory, self._progress, self._earlier = directory, progress, earlier
        self._is_watching = self._has_resumed = False
        self._may_resume = True
        self._kept_in_set_up: list[Path] = []
        self._clock_offsets: dict[int, float] = {}
        self._thread = threading.local()
        if not earlier.reported_saves:
            self._watch()

    def on_first_step(self) -> None:
        """Start to watch a script that reports its saves, unless it shows that it has resumed.

        An audit hook cannot be removed, so a Session never gets one.
        """
        snapshot = self._progress.read()
        if not (
            self._is_watching or snapshot.phase or snapshot.saved_step is not None or self._reports_resume()
        ):
            self._watch()

    def watch_torch(self, serialization: Any) -> None:
        self._watch_writer(serialization, "_open_zipfile_writer", position=0)

    def watch_safetensors(self, module: Any) -> None:
        self._watch_writer(module, "serialize_file", position=1)
        # Others have imported the class by name, so it is changed in place. Its `__new__` opens the file.
        with suppress(AttributeError, TypeError):
            module.safe_open.__init__ = lambda _, filename, *__, **___: self._guarded(self._on_read, filename)

    def _watch_writer(self, module: Any, name: str, position: int) -> None:
        """Wrap a function that opens its file natively, and so raises no audit event."""
        write = getattr(module, name)

        @functools.wraps(write)
        def watched(*arguments: Any, **options: Any) -> Any:
            if len(arguments) > position:
                self._guarded(self._on_truncate, arguments[position])
            return write(*arguments, **options)

        setattr(module, name, watched)

    def _watch(self) -> None:
        self._is_watching = True
        handlers: dict[str, Callable[..., None]] = {
            "open": self._audit_open,
            "os.rename": lambda _, target, __, dir_fd: self._audit_removal(target, dir_fd),
            "os.remove": self._audit_removal,
            "os.rmdir": lambda path, dir_fd: self._audit_removal(path, dir_fd, self._on_rmdir),
            "shutil.rmtree": self._audit_removal,
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not self._has_resumed:
                handlers[event](*arguments)

        sys.addaudithook(audit)

    def _audit_open(self, path: object, _: object, flags: int) -> None:
        if flags & os.O_TRUNC:
            self._guarded(self._on_truncate, path)
        elif self._may_resume and not flags & os.O_WRONLY:
            self._guarded(self._on_read, path)

    def _audit_removal(
        self, path: object, dir_fd: int | None = None, handle: Callable[[str], None] | None = None
    ) -> None:
        if dir_fd in (None, -1):  # The others are rmtree's, which has had an event of its own.
            self._guarded(handle or self._on_remove, path)

    def _guarded(self, handle: Callable[[str], None], path: object) -> None:
        """Call `handle` for a path, but not for the files that it uses itself."""
        is_idle = self._is_watching and not (self._has_resumed or vars(self._thread))
        if is_idle and isinstance(path, (str, bytes, os.PathLike)):
            self._thread.is_busy = True
            try:
                with suppress(OSError, ValueError):
                    handle(os.fsdecode(path))
            finally:
                del self._thread.is_busy

    def _on_read(self, path: str) -> None:
        if not self._may_resume or path.endswith((".py", ".pyc")):
            return
        steps = self._progress.read().optimizer_steps
        if steps > SET_UP_STEPS or _is_data_loader_worker():
            self._may_resume = False
        # Once it steps, a pickle with no telling suffix is more likely a compiler's cache.
        elif (not steps or path.endswith(_SUFFIXES)) and self._is_earlier_checkpoint(Path(path)):
            self._has_resumed = True
            self._directory.resumed.touch()
            # What it wrote before it loaded, such as its arguments, was no sign of starting over.
            for kept in self._kept_in_set_up:
                _remove(kept)
            self._directory.kept_files.unlink(missing_ok=True)

    def _on_truncate(self, path: str) -> None:
        if self._is_earlier_checkpoint(Path(path)) and self._has_started_over():
            file = Path(path).resolve()  # A write goes through a symbolic link.
            self._note(self._keep(file, self._name_to_keep(file), is_truncated=True))

    def _on_remove(self, path: str) -> None:
        doomed = Path(path)
        if doomed.is_symlink():
            return
        if not doomed.is_dir():
            if self._is_earlier_checkpoint(doomed) and self._has_started_over():
                self._note(self._keep(doomed, self._name_to_keep(doomed)))
            return
        files = [Path(directory, name) for directory, _, names in os.walk(doomed) for name in names]
        earlier = [file for file in files if not file.is_symlink() and self._is_earlier(file)]
        if any(map(_is_checkpoint, earlier)) and self._has_started_over():
            home = self._name_to_keep(doomed)
            for file in earlier:
                self._keep(file, home / file.relative_to(doomed))
            self._note(home)

    def _on_rmdir(self, path: str) -> None:
        """Move what was kept out of a directory that the script has emptied file by file."""
        directory = Path(os.path.abspath(path))  # noqa: PTH100
        entries = list(directory.iterdir())
        if entries and all(_KEPT_NAME.search(each.name) for each in entries):
            home = directory.rename(self._name_to_keep(directory))
            directory.mkdir()
            noted = map(json.loads, self._directory.kept_files.read_text().splitlines())
            moved = (each.replace(f"{directory}/", f"{home}/", 1) for each in noted)
            self._directory.kept_files.write_text("".join(f"{json.dumps(each)}\n" for each in moved))

    def _has_started_over(self) -> bool:
        """Return whether the script did not resume. A Session and the callbacks know what they may remove."""
        self._has_resumed = self._directory.resumed.exists() or self._reports_resume()
        return not (self._has_resumed or any(map(sys.modules.get, _CALLBACKS)) or _is_called_by_session())

    def _reports_resume(self) -> bool:
        return self._progress.timer.read().first_step > 1

    def _is_earlier_checkpoint(self, file: Path) -> bool:
        return self._is_earlier(file) and _is_checkpoint(file)

    def _is_earlier(self, file: Path) -> bool:
        """Return whether it was written after the job had begun to train, and before this attempt."""
        found, since, until = file.stat(), self._earlier.since, self._earlier.until
        is_near = since - _MAX_SKEW_SECONDS < found.st_mtime < until + _MAX_SKEW_SECONDS
        if not (is_near and stat.S_ISREG(found.st_mode) and found.st_size):
            return False
        if found.st_dev not in self._clock_offsets:
            self._clock_offsets[found.st_dev] = _clock_offset(file.parent)
        return since <= found.st_mtime - self._clock_offsets[found.st_dev] < until

    def _name_to_keep(self, path: Path) -> Path:
        """Return an unused name, or the one that another rank has just given the same file.

        A script finds numbered checkpoints by a pattern and parses their names, so those go in a directory.
        """
        path = Path(os.path.abspath(path))  # noqa: PTH100 (this one resolves `..`)
        for repeat in itertools.count(1):
            label = f"attempt-{self._directory.attempt - 1}{f'-{repeat}' if repeat > 1 else ''}"
            if re.search(r"\d", path.stem):
                kept = path.parent / label / path.name
            else:
                kept = path.with_name(f"{path.stem}.{label}{path.suffix}")
            if not os.path.lexists(kept) or kept.samefile(path):
                break
        return kept

    def _keep(self, file: Path, kept: Path, *, is_truncated: bool = False) -> Path:
        """Give the file's content the name `kept`, so that the script's operation can go ahead."""
        before = file.stat()
        if not self._is_earlier(file):
            raise FileNotFoundError(file)  # Another rank has kept it, and is writing the new one.
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(FileExistsError):  # Ranks may all save to one path.
                os.link(file, kept)
        except OSError:  # Object stores and SMB shares have no hard links.
            file.rename(kept)
            file.touch()
            return kept
        with suppress(FileNotFoundError):
            if is_truncated and os.path.samestat(file.stat(), before):
                file.unlink()
        return kept

    def _note(self, kept: Path) -> None:
        if self._earlier.took_steps and not self._progress.read().optimizer_steps:
            self._kept_in_set_up.append(kept)
        else:
            self._may_resume = False
        with self._directory.kept_files.open("a") as record:
            record.write(json.dumps(str(kept)) + "\n")


def _is_checkpoint(file: Path) -> bool:
    if _CACHES.search(str(file)):
        return False
    if file.name.endswith(_SUFFIXES):
        return True
    with file.open("rb") as content:
        return bool(_MAGIC.match(content.read(16)))


def _clock_offset(directory: Path) -> float:
    """Return how far the file system's clock is ahead of ours, as an NFS server's may be."""
    with suppress(OSError), tempfile.TemporaryFile(dir=directory) as probe:
        offset = os.fstat(probe.fileno()).st_mtime - time.time()
        return 0 if -_COARSEST_MTIME_SECONDS < offset < 0 else offset
    return 0


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    if path.parent.name.startswith("attempt-"):
        with suppress(OSError):
            path.parent.rmdir()


def _is_data_loader_worker() -> bool:
    """Return whether this is a DataLoader worker. What one reads is data, even if `torch.save` wrote it."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(worker_info and worker_info())


def _is_called_by_session() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(str(name).startswith("torchrelay.train.") for name in modules)
