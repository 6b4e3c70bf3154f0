"""When a Session saves, and what follows from a save that succeeds or fails."""

from __future__ import annotations

import math
import time
from copy import deepcopy
from dataclasses import asdict

import torch

from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.state import RANDOM, Snapshot, State, require_alike
from torchrelay.train.checkpoint.tensor_payload import TensorPayload, reader_of
from torchrelay.train.data.position import Position
from torchrelay.train.errors import CheckpointFailed, FolderRefused, SessionError
from torchrelay.train.runtime.environment import save_grace
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import phase, progress, report_saved, say
from torchrelay.train.runtime.rng import all_seeds, derive_seed, seed_globally
from torchrelay.train.runtime.save_coordinator import SaveCoordinator
from torchrelay.train.runtime.sigterm import EXIT_CODE, Sigterm
from torchrelay.wire.checkpoints import CheckpointInfo


class Saver:
    """Lives from the start of a `with Session` block to its end."""

    position: Position
    seed: int

    def __init__(self, state: State, *, every_steps: int | None, every_seconds: float = math.inf) -> None:
        self._state = state
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._checkpoints: CheckpointManager | None = None
        self._coordinator: SaveCoordinator | None = None
        self._warned: set[str] = set()
        self._resumed: tuple[str, int, object] | None = None
        self.stopped = False
        self._sigterm = Sigterm()

    def open(self, manager: CheckpointManager, *, seed: int | None) -> None:
        """Meet the other ranks, take the folder and resume from it."""
        self.ranks = RankGroup(self._state.device)
        self._checkpoints = manager
        try:
            self.ranks.gather_and_broadcast(
                lambda: derive_seed(sorted(self._state.rehearse().items())), require_alike
            )
            manager.open(self.ranks)
            found = manager.load()
            manifest = found.manifest if found else None
            if found:
                self.ranks.run_on_all(lambda: self._restore(found))
        except SessionError:
            self.ranks.exit_barrier()
            self.ranks.close()
            raise
        if manifest:
            self.position, self.seed = Position(**manifest.position), manifest.seed
            report_saved(self.position.step, self._checkpoints.last_place)
            self._resumed = (self.position.place, self.position.step, self._state.random.get())
            self.position.place = ""
        else:
            self.position = Position()
            self.seed = self.ranks.run_on_rank0(lambda: torch.initial_seed() if seed is None else seed)
        self._committed = deepcopy(self.position)
        self._tried_step = self.position.step
        self._coordinator = SaveCoordinator(self.ranks, self._sigterm, self._every_seconds)

    def boundary(self, place: str, *, save: bool = False, last: bool = False) -> None:
        """Between steps: report, and save if it is due or asked for. A request ends in SystemExit."""
        assert self._coordinator
        if self.stopped:  # The script has caught the SystemExit.
            raise SystemExit(EXIT_CODE)
        step, self.position.place = self.position.step, place
        if self._resumed and self._resumed[:2] == (place, step):
            self._state.random.set(self._resumed[2])  # The code that led here has drawn a second time.
            self._resumed = None
        progress(step)
        due = bool(self._every_steps and step % self._every_steps == 0 and step != self._tried_step)
        if save or due or last:
            with phase("save"):  # The last save may still be writing.
                decision = self._coordinator.reach(save=True, last=last)
        else:
            decision = self._coordinator.reach()
        if decision:
            with phase("save"):
                self._save(blocking=last or decision.stop, even_if_unmoved=save)
            if decision.stop or (last and self._any_signalled()):
                self.stopped = True
                self._say(f"stopping on request, with step {step} saved")
                raise SystemExit(EXIT_CODE)

    def close(self) -> None:
        try:
            if self._coordinator:
                self._coordinator.close()
            if self._checkpoints:
                self._checkpoints.close()
        finally:
            self._sigterm.restore(exiting=self.stopped)

    @property
    def signalled(self) -> bool:
        return self._sigterm.received

    def warn_once(self, topic: str, line: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._say(line)

    def _restore(self, found: CheckpointInfo) -> None:
        checkpoint, manifest, state, rank = found.path, found.manifest, self._state, self.ranks.rank
        reader, resized = reader_of(checkpoint), manifest.world_size != self.ranks.size
        for name in state.names:
            if name not in manifest.objects:
                raise FolderRefused(f"{checkpoint} holds no {name}: leave that out, or use another folder")
        for name in manifest.objects.keys() - state.names:
            self._say(f"the checkpoint's {name} is not restored, and will not be saved again")
        for name in state.names:
            keys = manifest.objects[name]
            if resized and name == RANDOM:
                seed_globally(all_seeds(derive_seed(manifest.seed, manifest.position["step"], rank)))
                continue
            if resized and len(set(keys)) > 1:
                self._say(f"{name} differed between ranks; at this new size, every rank gets rank 0's")
            try:
                state.restore(name, reader.read_bytes(keys[0 if resized else rank]), reader)
            except (RuntimeError, ValueError, KeyError) as error:
                reason = " ".join(str(error).split())
                raise FolderRefused(f"{name} does not fit the one in {checkpoint}: {reason}") from error

    def _any_signalled(self) -> bool:
        """After the final save, during which a signal may have come to one rank alone."""
        with phase("save"):
            signalled = self.ranks.gather_and_broadcast(lambda: self.signalled, any)
            self.ranks.exit_barrier()
        return signalled

    def _save(self, *, blocking: bool, even_if_unmoved: bool) -> None:
        assert self._coordinator
        began, position = time.monotonic(), deepcopy(self.position)
        self._tried_step = self.position.step
        snapshot: Snapshot | None = None
        if even_if_unmoved or position != self._committed:
            snapshot = self._state.snapshot(self.ranks.rank, self.ranks.size)

        def write() -> None:
            assert self._checkpoints
            if snapshot is None:
                return
            try:
                self._checkpoints.save(position.step, TensorPayload(snapshot, asdict(position), self.seed))
            except CheckpointFailed as error:
                if blocking:
                    raise
                self._say(f"{error}; training goes on, and the last checkpoint stands")
                return
            self._committed = position
            report_saved(position.step, self._checkpoints.last_place)
            self._check_duration(time.monotonic() - began, blocking=blocking)

        if blocking:
            self._coordinator.finish(write)
        else:
            self._coordinator.begin(write)

    def _check_duration(self, took: float, *, blocking: bool) -> None:
        """A request waits for a save in the background, and then makes its own."""
        twice = not blocking or self._every_steps or self._every_seconds < math.inf
        grace, needed = save_grace(), 2 * took if twice else took
        if grace is not None and needed > grace:
            self.warn_once(
                "slow save",
                f"a save took {took:.1f} s, so a planned stop may need {needed:.1f} s, "
                f"and it is allowed {grace:g} s: raise --save-grace",
            )

    def _say(self, line: str) -> None:
        if self.ranks.rank == 0:
            say(line)
