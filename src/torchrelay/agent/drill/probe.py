"""Runs in a drill's ranks: log each step and the first save, and slow training down for the faults."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torchrelay.agent.drill.fingerprints import InputRecorder, WeightSample, is_idle_step
from torchrelay.agent.rank import RankDirectory, write_to_pipe
from torchrelay.agent.rank.modules import Awaited, ImportWatcher
from torchrelay.protocol.drill_markers import (
    PLANNED,
    UNDISTURBED,
    Mark,
    Save,
    Sketch,
    Start,
    Step,
    write_mark,
)
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.protocol.variables import OUTPUT_VARIABLE, SAFEGUARD_VARIABLE

_WRITERS = (("torch.serialization", "_open_zipfile_writer", 0), ("safetensors.torch", "serialize_file", 1))
"""What `torch.save` and `save_file` call, however they were imported, and which argument is the file."""
_BACKGROUND_SAVE_SECONDS = 5
"""How long another thread's save is assumed to take, since nothing signals its end."""
_SHORTEST_STEP_SECONDS, _LONGEST_STEP_SECONDS = 0.1, 1
_PLACE_CHARACTERS = 300
_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".distcp")
_PATHS_OF_EVENT = {"open": 1, "os.remove": 1, "os.rename": 2, "shutil.rmtree": 1}
"""How many of an audit event's first arguments are paths that it changes."""


class DrillProbe:
    """Writes `drill_markers` around each optimizer step.

    Once there is a checkpoint to resume from, it delays steps more and more, so that a short script outlasts
    the drill.
    """

    def __init__(self, directory: RankDirectory, progress: SharedProgress, first_fault: str) -> None:
        self._directory, self._progress, self._first_fault = directory, progress, first_fault
        self._saves: _SaveDetector | None = None
        self._rank, self._start = directory.rank, Start(directory.attempt)
        self._world_size = int(os.environ.get("WORLD_SIZE", "1"))
        self._inputs = InputRecorder()
        self._sketch_before: tuple[int, ...] = ()
        self._sketch_after: tuple[int, ...] | None = None
        self._depth = self._steps = 0
        self._initial: dict[int, int] = {}
        self._before = 0
        self._reported: int | None = None
        self._slow_since: float | None = None
        self._stepped_at = self._own_start_up = 0.0
        self._has_saved = self._is_idle = False
        awaited: list[Awaited] = [
            ("torch.nn", "Module", self._inputs.wrap_modules),
            ("torch.utils.data.dataloader", "_BaseDataLoaderIter", self._inputs.wrap_loaders),
            *((module, name, partial(self._watch, name, position)) for module, name, position in _WRITERS),
        ]
        self.imports = ImportWatcher(awaited)
        since = os.environ.get(SAFEGUARD_VARIABLE)
        self._safeguard = CheckpointSafeguard(float(since)) if since else None

    def before(self, optimizer: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # One optimizer wraps another.
            return
        # A script takes such a step before it loads, so its weights would look like a fresh start.
        self._is_idle = not self._steps and is_idle_step(optimizer)
        if self._is_idle:
            return
        self.imports.poll()
        called_at, sample = time.monotonic(), WeightSample(optimizer)
        self._before, self._reported = sample.fingerprint, self._progress.read().step
        self._sketch_before = sample.sketch
        has_moved = self._initial.setdefault(sample.layout, sample.fingerprint) != sample.fingerprint
        if self._saves is None:
            self._begin(optimizer, sample)
            self._own_start_up = time.monotonic() - called_at
        elif not self._has_saved:
            self._look_for_save(self._saves, has_moved)
        if self._steps and self._slow_since is not None and self._first_fault != UNDISTURBED:
            now = time.monotonic()
            length = min(max((now - self._slow_since) / 4, _SHORTEST_STEP_SECONDS), _LONGEST_STEP_SECONDS)
            time.sleep(max(0, self._stepped_at + length - now))

    def after(self, optimizer: Any) -> None:
        self._depth -= 1
        if self._depth or self._is_idle:
            return
        self._steps, self._stepped_at, now = self._steps + 1, time.monotonic(), time.time()
        if self._steps == 1:
            now -= self._own_start_up  # It is no part of a real pause.
        if self._rank == 0 and self._steps == 1:
            # Plain SGD has no state to lose.
            self._send(self._start if optimizer.state else self._start._replace(lacks_optimizer_state=False))
        sample, step = WeightSample(optimizer), (self._directory.attempt, self._rank, self._steps)
        before = None if self._sketch_before == self._sketch_after else self._sketch_before
        self._sketch_after = sample.sketch
        self._send(
            Sketch(*step, self._world_size, sample.shapes, before, sample.sketch, *self._inputs.end_step()),
            Step(*step, round(now, 4), self._before, sample.fingerprint, sample.layout, self._reported),
        )

    def _begin(self, optimizer: Any, sample: WeightSample) -> None:
        distributed = sys.modules["torch"].distributed
        is_grouped = distributed.is_available() and distributed.is_initialized()
        if is_grouped:  # A script may start ranks of its own.
            self._rank, self._world_size = distributed.get_rank(), distributed.get_world_size()
        # A Session, the frameworks' callbacks and `save_requested` all hold the signal through this.
        sigterm = getattr(sys.modules.get("torchrelay.train.runtime.sigterm"), "SigtermHandler", None)
        saves_on_request = bool(getattr(sigterm, "_current", None))
        self._saves = _SaveDetector(self._progress, sample.count, reports_its_own=saves_on_request)
        attempt = self._directory.attempt
        if attempt > 1 or (saves_on_request and self._first_fault == PLANNED):
            self._slow_since = time.monotonic()
        self._start = Start(attempt, saves_on_request, is_grouped, not optimizer.state, sample.is_rounded)

    def _look_for_save(self, saves: _SaveDetector, has_moved: bool) -> None:
        place = saves.take()
        # To resume from the first weights, as of a warm-up's first step, would look like starting over.
        if place is not None and has_moved:
            self._has_saved, self._slow_since = True, self._slow_since or time.monotonic()
            self._send(Save(self._directory.attempt, place[-_PLACE_CHARACTERS:], _is_outside_output(place)))

    def _watch(self, name: str, position: int, module: Any) -> None:
        write = getattr(module, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            file = arguments[position] if len(arguments) > position else None
            is_path = isinstance(file, (str, os.PathLike))
            if self._safeguard and is_path:  # These open it natively, with no audit event.
                self._safeguard.check(Path(str(file)))
            if self._saves:
                self._saves.note(str(file if is_path else getattr(file, "name", "")))
            return write(*arguments, **options)

        setattr(module, name, watched)

    def _send(self, *marks: Mark) -> None:
        """Write markers straight to the agent's pipe, since a script may have redirected its stdout."""
        with suppress(OSError):
            write_to_pipe(self._directory.stdout, b"".join(map(write_mark, marks)), flags=0)


class _SaveDetector:
    """Detects completed checkpoints. It ignores writes before the first step, and files too small."""

    def __init__(self, progress: SharedProgress, weights: int, *, reports_its_own: bool) -> None:
        self._progress, self._weights = progress, weights
        self._saved_step = progress.read().saved_step
        self._trainer = threading.current_thread()
        self._reports_its_own = reports_its_own
        self._complete_at = math.inf
        self._places: set[str] = set()

    def note(self, place: str) -> None:
        """Record that a write has begun."""
        if not self._reports_its_own:
            delay = 0 if threading.current_thread() is self._trainer else _BACKGROUND_SAVE_SECONDS
            self._complete_at = min(self._complete_at, time.monotonic() + delay)
            self._places.add(place)

    def take(self) -> str | None:
        """Return the path of a save completed since the last call, empty if unknown, or else None."""
        snapshot = self._progress.read()
        if snapshot.saved_step != self._saved_step:
            self._saved_step = snapshot.saved_step
            return snapshot.saved_place
        if self._complete_at > time.monotonic():
            return None
        places, self._places, self._complete_at = list(self._places), set(), math.inf
        largest = max(places, key=_size, default=None)
        return largest if largest is not None and _size(largest) >= self._weights else None


def _size(place: str) -> float:
    """Return a file's size, or infinity if it has been renamed or is in memory."""
    try:
        return Path(place).stat().st_size if Path(place).is_file() else math.inf
    except (OSError, ValueError):
        return math.inf


def _is_outside_output(place: str) -> bool:
    """Return whether a path is known to be outside the job's output directory."""
    output = os.environ.get(OUTPUT_VARIABLE, "")
    if not place or (output and place.startswith(output)):
        return False
    return "://" in place or not output or Path(output).resolve() not in Path(place).resolve().parents


class OlderCheckpoint(RuntimeError):
    """The script tried to change an older checkpoint. Not an OSError, which cleanup code would swallow."""


class CheckpointSafeguard:
    """Stops the script from replacing or removing checkpoints older than the Unix time `since`."""

    def __init__(self, since: float) -> None:
        self._since = since
        sys.addaudithook(self._audit)

    def check(self, file: Path) -> None:
        """Raise if the file predates the drill.

        The job's output is new, whatever its storage's clock says.
        """
        with suppress(OSError, ValueError):
            output = os.environ.get(OUTPUT_VARIABLE)
            is_own = output and Path(output).absolute() in file.absolute().parents
            # Not the time of its content, which a copy keeps.
            if not is_own and file.is_file() and file.stat().st_ctime < self._since:
                raise OlderCheckpoint(
                    f"{file} is older than this drill, and was left as it is; "
                    f"save under ${OUTPUT_VARIABLE}, or give --overwrite"
                )

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_OF_EVENT or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        for path in arguments[: _PATHS_OF_EVENT[event]]:
            if isinstance(path, (str, os.PathLike)):
                inside = (
                    Path(directory, name) for directory, _, names in os.walk(Path(path)) for name in names
                )
                for file in (Path(path), *inside):
                    if file.name.endswith(_SUFFIXES):
                        self.check(file)
