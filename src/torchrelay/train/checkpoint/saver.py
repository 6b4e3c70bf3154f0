"""Decide when a Session saves, run the save, and handle its success or failure."""

from __future__ import annotations

import math
import time
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any, Callable, NamedTuple

import torch

from torchrelay.protocol.checkpoints import Manifest
from torchrelay.train.checkpoint.divergence import NonFiniteCheck
from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.planned_stop import PlannedStop, StopAction
from torchrelay.train.checkpoint.resume import ENTRY, SETTINGS, RandomSnapshots, Resume, StateRestorer
from torchrelay.train.checkpoint.state import RANDOM, TrainingState
from torchrelay.train.checkpoint.tensor_payload import FrozenParameterWriter, TensorPayload
from torchrelay.train.data.position import END, Position, is_in_epoch
from torchrelay.train.errors import CheckpointFailed, FolderRefused, SessionError
from torchrelay.train.runtime.config import is_elastic, save_grace
from torchrelay.train.runtime.ranks import DataParallel, RankGroup, collectives_started
from torchrelay.train.runtime.reporting import phase, progress, report_saved, say_on_rank0
from torchrelay.train.runtime.save_coordinator import SaveCoordinator
from torchrelay.train.runtime.sigterm import EXIT_CODE, SigtermHandler
from torchrelay.train.snapshots.session import COLLECTIVE_STATE, SessionSnapshots, SnapshotContent
from torchrelay.train.snapshots.tier import UNSAVED_SECONDS, MemoryTier
from torchrelay.train.storage.remote import redacted

_DATA, _BUCKETS, _MARKS = "torchrelay/data", "torchrelay/buckets", "torchrelay/marks"
_LOOP_EDGES_TO_WAIT = 3
"""An epoch's end, the next loop's start and that epoch's end: by then no step is going to suit a save."""


@dataclass
class _PendingSave:
    """A save that the ranks have agreed on, and that waits for a boundary with no pending gradient."""

    since_step: int
    is_asked_for: bool = False
    is_exact: bool = False
    """Whether the script wants a checkpoint of this very step, and not merely a recent one."""
    loop_edges: int = 0


class _Vote(NamedTuple):
    is_ready: bool
    stop: bool
    action: StopAction
    is_last: bool
    step: int
    epoch: int


class Saver:
    """Loads and saves a Session's state, from the start of its `with` block to the end."""

    position: Position
    seed: int
    saved_data: Any = None
    """What `data_state` gave for the checkpoint that was loaded."""
    is_resized = False
    _resume: Resume
    _committed: Position | None
    """The position that storage is known to have."""

    def __init__(
        self,
        state: TrainingState,
        manager: CheckpointManager,
        data_state: Callable[[], Any],
        every_steps: int | None,
        every_seconds: float,
        snapshot_budget: float,
    ) -> None:
        self._state, self._manager, self._data_state = state, manager, data_state
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._intervals = [each for each in (every_steps, manager.options.keep_every) if each]
        self._frozen_files = {
            name: FrozenParameterWriter(number, manager.options.keep)
            for number, name in enumerate(state.module_names)
        }
        self._coordinator: SaveCoordinator | None = None
        self._pending: _PendingSave | None = None
        self._snapshot_budget = snapshot_budget
        self._memory: MemoryTier | None = None
        self._boundaries = 0
        self._unsaved_before = self._unsaved_since = 0.0
        self._is_writing_exact_save = self._is_saved = False
        self._marks = RandomSnapshots(state.random)
        self._warned: set[str] = set()
        self.stopped = False
        self._sigterm = SigtermHandler()

    def open(self, seed: int | None, data_parallel: Any) -> None:
        """Connect to the other ranks, take the lease, and resume if there is a checkpoint."""
        state, manager = self._state, self._manager
        self.ranks = manager.ranks = RankGroup(state.device)
        try:
            with manager.failing_together():
                self.layout = DataParallel.of(data_parallel, self.ranks)
                collectives = collectives_started()
                self.comparison = state.compare_ranks(self.ranks, self.layout.partitions)
                obstacle = "" if collectives_started() == collectives else COLLECTIVE_STATE
                self._memory = MemoryTier(self.ranks, is_wanted=self._snapshot_budget > 0, obstacle=obstacle)
                self._require_resizable()
                self._divergence = NonFiniteCheck(lambda: state.named_parameters().items())
                self._resume = Resume(state, manager)
                manager.open(self.ranks)
                self._start(seed)
        except SessionError:
            self.ranks.close()
            raise
        self._tried_step = self.position.step
        self._snapshot_place = (self.position.step, self.position.epoch)
        parameters = list(state.named_parameters().values())
        self._snapshots = SessionSnapshots(self._memory, self.ranks, self._snapshot_budget, parameters)
        self._stop = PlannedStop(self._sigterm, self._snapshots)
        self.mark_random(ENTRY)
        state.start_watching()

    def boundary(
        self,
        place: str,
        *,
        is_settled: bool = True,
        is_loop_edge: bool = False,
        save: bool = False,
        now: bool = False,
    ) -> None:
        """Between steps: report, and save if that is due or asked for. A request ends in SystemExit.

        A save waits for a boundary at which the data `is_settled` and no gradient is pending, unless `now`.
        """
        if self.stopped:  # The script has caught the SystemExit.
            raise SystemExit(EXIT_CODE)
        step, self.position.place = self.position.step, place
        progress(step)
        self._resume.at_boundary()
        self.arrive(place)
        if self._resume.is_under_way:  # What the script has run again must not be saved.
            return
        self._boundaries += 1
        is_scheduled = any(step // each > self._tried_step // each for each in self._intervals)
        if self._pending is None and self._is_agreed(save or is_scheduled or place == END, place == END):
            self._pending = _PendingSave(step)
        if pending := self._pending:
            pending.is_asked_for |= save
            pending.is_exact |= save or is_scheduled
            pending.loop_edges += is_loop_edge
            now = now or (is_loop_edge and pending.loop_edges >= _LOOP_EDGES_TO_WAIT)
            with phase("save"):
                self._save_if_ready(pending, is_settled=is_settled, now=now, last=place == END)
        if place != END:
            self._snapshots.at_boundary(
                lambda waited: is_settled and self._suits_snapshot(waited), self._snapshot, self._state.device
            )

    def mark_random(self, place: str) -> None:
        """Record the random state here, or during a resume, restore the recorded one."""
        (self._marks.replay if self._resume.is_under_way else self._marks.record)(place)

    def arrive(self, place: str) -> None:
        """End a resume if its checkpoint was saved at this place."""
        if self._resume.is_under_way and (place == END or (place, self.position.step) == self._resume_at):
            with self._manager.failing_together():
                self._resume.finish()

    def begin_work(self, *, is_epoch: bool) -> None:
        """End a resume before a new step or epoch, if the script has passed its place under another name."""
        if self._resume.is_under_way and not (is_epoch and is_in_epoch(self._resume_at[0])):
            with self._manager.failing_together():
                # Format 1 saved wherever the script called `save`, which may be anywhere behind us.
                self._resume.finish(restores=not self._resume_at[0].endswith("+"))

    def finish(self, totals: dict[str, int]) -> None:
        """Write the final checkpoint. `totals` are those of the script's loops, if it had any."""
        position, manager = self.position, self._manager
        if self._resume.is_under_way and not totals:  # It only wanted the objects, as for an evaluation.
            self._resume.finish(restores=False)
        elif self._resume.is_under_way and position.finished is not None:
            manager.refuse_idle_rerun(has_changes=self._resume.has_changes)
        finished = position.finished or {}
        position.finished = {
            loop: max(totals.get(loop, 0), finished.get(loop, 0)) for loop in ("epochs", "steps")
        }
        self.boundary(END)

    def close(self) -> None:
        try:
            self._state.stop_watching()
            if hasattr(self, "_snapshots"):
                self._snapshots.close()
            if self._memory:
                self._memory.close(is_saved=self._is_saved)
            if hasattr(self, "_resume"):
                self._resume.close()
            if self._coordinator:
                self._coordinator.close()
            elif hasattr(self, "ranks"):
                self.ranks.close()
            for each in self._frozen_files.values():
                each.close()
            self._manager.close()
        finally:
            self._sigterm.restore(exiting=self.stopped)

    @property
    def signalled(self) -> bool:
        return self._sigterm.received

    def warn_once(self, topic: str, line: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            say_on_rank0(line)

    def _require_resizable(self) -> None:
        if is_elastic() and self.comparison.rank_local:
            name = self.comparison.rank_local[0]
            fix = f", or give Session reshard={{{name!r}: function}}" if name in self._state.objects else ""
            raise FolderRefused(
                f"each rank has its own {name}, which cannot be shared out at another size, and this job is "
                f"elastic: give it a fixed number of workers{fix}"
            )

    def _start(self, seed: int | None) -> None:
        manager = self._manager
        assert self._memory
        found, snapshot = manager.load(memory=self._memory), self._memory.reader()
        reader = snapshot and (snapshot.resharding(self._memory.hosts) or snapshot)
        if found is None:
            self.ranks.run_on_all(self._state.check_round_trip)
            self.position, self._committed = Position(), Position()
            self.seed = self.ranks.run_on_rank0(lambda: torch.initial_seed() if seed is None else seed)
            return
        self.position, self.seed = Position.of(found.manifest), found.manifest.seed
        self._committed = None if reader else deepcopy(self.position)
        self._unsaved_before = found.manifest.notes.get(UNSAVED_SECONDS, 0)
        if manager.has_new_arguments and self.ranks.run_on_rank0(lambda: seed) not in (None, self.seed):
            raise FolderRefused(
                f"{found.path} began with seed={self.seed}, and another would lose its place in the data: "
                "change it back, or use --fresh to start anew"
            )
        restorer = StateRestorer(self._state, found, self.ranks, self.layout, self.comparison, reader)
        if not restorer.is_resized:
            for order, passes in zip(self._state.bucket_orders, restorer.extra(_BUCKETS) or ()):
                order.load_state_dict(passes)
        self._resume.begin(restorer)
        self.saved_data, self.is_resized = restorer.extra(_DATA), restorer.is_resized
        self._resume_at, self.position.place = (self.position.place, self.position.step), ""
        self._marks.load(
            restorer.extra(_MARKS) or {}, restorer.extra(_MARKS, -1) if self.is_resized else None
        )
        if self._resume_at[0].rstrip("+") in ("", END) and not (self.position.step or self.position.epoch):
            self._resume.finish(restores=False)  # The script may have loops of its own, and none of ours.
        if manager.last_location:
            report_saved(manager.last_step, redacted(manager.last_location))

    def _is_agreed(self, save: bool, last: bool) -> bool:
        """Return whether all ranks have agreed here to save."""
        # Its thread uses the ranks' group, which a resume needs until now.
        if self._coordinator is None:
            self._unsaved_since = time.monotonic() - self._unsaved_before
            self._coordinator = SaveCoordinator(
                self.ranks, self._sigterm, self._every_seconds, self._unsaved_before
            )
        if save:
            with phase("save"):  # The last save may still be writing.
                return self._coordinator.reach(save=True, last=last)
        return self._coordinator.reach(may_train_on=self._stop.may_train_on())

    def _save_if_ready(self, pending: _PendingSave, *, is_settled: bool, now: bool, last: bool) -> None:
        position, gradients = self.position, self._state.gradients
        is_needed = pending.is_asked_for or position != self._committed
        is_overdue = now and not gradients.hides_gradients
        is_ready = last or not is_needed or is_overdue
        is_ready = is_ready or (is_settled and gradients.is_settled(position.step - pending.since_step))
        own = _Vote(is_ready, self.signalled, self._stop.choose(), last, position.step, position.epoch)
        with self._manager.failing_together():
            vote = self.ranks.gather_and_broadcast(lambda: own, _combine_votes)
            if not vote.is_ready:
                return
            began, self._pending, self._tried_step = time.monotonic(), None, position.step
            action = vote.action if is_needed and not last else StopAction.SAVE_AND_EXIT
            may_skip_save = action is StopAction.SNAPSHOT_AND_EXIT and not pending.is_exact
            is_in_memory = may_skip_save and self._snapshots.take_last(self._snapshot)
            payload = self._stage() if is_needed and not is_in_memory else None
        self._is_writing_exact_save = pending.is_exact
        stops = vote.stop and action is not StopAction.SAVE_AND_TRAIN_ON
        self._write(payload, began, blocking=last or stops)
        self._is_saved = (last or stops) and not is_in_memory
        if stops or (last and self._any_signalled()):
            self.stopped = True
            where = "in memory" if is_in_memory else "saved"
            say_on_rank0(f"stopping on request, with step {position.step} {where}")
            raise SystemExit(EXIT_CODE)

    def _stage(self) -> TensorPayload:
        self._divergence.require_finite(self.position.step, self.ranks)
        staged = self._state.stage(self.ranks, self.layout.partitions, self._extras(), self._frozen_files)
        return TensorPayload(staged, asdict(self.position), self.seed, self._notes())

    def _suits_snapshot(self, waited: int) -> bool:
        """Return whether a resume from here would be exact, and would skip no save that the script wants."""
        owes_save = self._is_writing_exact_save or bool(self._pending and self._pending.is_exact)
        is_new = (self.position.step, self.position.epoch) != self._snapshot_place
        return is_new and not owes_save and self._state.gradients.is_settled(waited)

    def _snapshot(self) -> SnapshotContent:
        position, extras = self.position, self._extras()
        self._snapshot_place = (position.step, position.epoch)
        parts, pickles = self._state.split(extras)
        self._state.random.load_state_dict(extras[RANDOM])  # Whatever a `state_dict` has drawn.
        manifest = Manifest(
            seed=self.seed,
            position=asdict(position),
            objects={name: [name] * self.ranks.size for name in pickles},
            notes={**self._notes(), UNSAVED_SECONDS: time.monotonic() - self._unsaved_since},
        )
        tensors = {key: each for part in parts.values() for key, each in part.tensors.items()}
        checkpoint = self._manager.describe_snapshot(self._boundaries, position.step, manifest)
        return SnapshotContent(checkpoint, pickles, tensors, self._state.trained_keys(parts))

    def _extras(self) -> dict[str, Any]:
        """Return what the Session saves for itself."""
        state = self._state
        return {
            RANDOM: state.random.state_dict(),
            SETTINGS: self._resume.settings,
            _DATA: self._data_state(),
            _MARKS: self._marks.states,
            _BUCKETS: [each.state_dict() for each in state.bucket_orders],
        }

    def _notes(self) -> dict[str, Any]:
        return {
            "partitions": self.layout.partitions if self.layout.is_given else [],
            "read_by_batches": sorted(self._state.read_by_batches),
        }

    def _write(self, payload: TensorPayload | None, began: float, *, blocking: bool) -> None:
        assert self._coordinator
        position = deepcopy(self.position)

        def write() -> None:
            try:
                if payload is None:
                    return
                place = self._manager.save(position.step, payload)
            except CheckpointFailed as error:
                if blocking:
                    raise
                self._stop.note_save(succeeded=False)
                say_on_rank0(f"{error}; training goes on, and the last checkpoint stands")
                return
            finally:
                self._is_writing_exact_save = False
            self._committed, self._unsaved_since = position, began
            self._stop.note_save(succeeded=True)
            report_saved(position.step, redacted(place))
            self._check_duration(time.monotonic() - began, blocking=blocking)

        self._coordinator.submit(write, last=blocking)

    def _any_signalled(self) -> bool:
        """Ask again after the final save, during which a signal may have come to one rank alone."""
        signalled = self.ranks.gather_and_broadcast(lambda: self.signalled, any)
        self.ranks.exit_barrier()
        return signalled

    def _check_duration(self, took: float, *, blocking: bool) -> None:
        """Warn if the grace is too short. A request waits for a save in the background, and makes its own."""
        twice = not blocking or self._every_steps or self._every_seconds < math.inf
        grace, needed = save_grace(), 2 * took if twice else took
        if grace is not None and needed > grace:
            self.warn_once(
                "slow save",
                f"a save took {took:.1f} s, so a planned stop may need {needed:.1f} s, "
                f"and it is allowed {grace:g} s: raise --save-grace",
            )


def _combine_votes(votes: list[_Vote]) -> _Vote:
    is_ready = all(each.is_ready for each in votes)
    if len({each.is_last for each in votes}) > 1 or (
        is_ready and len({(each.step, each.epoch) for each in votes}) > 1
    ):
        raise SessionError("the ranks must go through the same loops, and take the same steps")
    stop, action = any(each.stop for each in votes), max(each.action for each in votes)
    return votes[0]._replace(is_ready=is_ready, stop=stop, action=action)
