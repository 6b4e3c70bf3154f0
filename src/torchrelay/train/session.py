"""`Session`: the loops that a script trains in, which pick up where the last checkpoint left off."""

from __future__ import annotations

import os
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, Generator, Iterator, Mapping

from torch import Tensor

from torchrelay.train.checkpoint.manager import CheckpointManager, ResumeOptions
from torchrelay.train.checkpoint.resume import EPOCH
from torchrelay.train.checkpoint.saver import Saver
from torchrelay.train.checkpoint.state import Reshard, TrainingState
from torchrelay.train.checkpoint.tensor_payload import holds_tensors
from torchrelay.train.data.batch_loop import BatchLoops
from torchrelay.train.data.factory import reader_for
from torchrelay.train.data.position import BEFORE_LOOPS
from torchrelay.train.data.reader import BatchReader
from torchrelay.train.data.sharding import StridedSharding
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.runtime import metrics, reporting
from torchrelay.train.runtime.config import (
    AttemptInfo,
    is_elastic,
    save_grace,
    share,
    steps_and_seconds,
    this_attempt,
)
from torchrelay.train.runtime.ranks import is_data_parallel, members_of
from torchrelay.train.runtime.sigterm import EXIT_CODE
from torchrelay.train.snapshots.schedule import DEFAULT_BUDGET
from torchrelay.train.storage.factory import store_at

_finished: set[tuple[AttemptInfo, str]] = set()
"""Where this process has finished a training, as a rank of a job."""


class Session:
    """Resumes from `folder` on entry, saves between steps, and saves once more at a normal exit.

    On SIGTERM to any rank, all ranks save at one step and raise SystemExit(143). Every rank must enter the
    Session, after `init_process_group`, and go through the same loops.

    `folder` is a path or an fsspec URL that all ranks share, and is $TORCHRELAY_OUTPUT by default.
    `save_every` is a duration, a count of steps, or None for no periodic saves. `keep` is how many
    checkpoints stay, besides one for every `keep_every` steps. `snapshot_budget` is the share of the time
    that a supervised job may spend on snapshots in memory, or 0 for none. `fresh` starts anew, and
    `resume_from` starts from a step, a path or another job; a restart ignores both. `seed` orders the data,
    and is rank 0's `torch.initial_seed()` by default. `data_parallel` is the mesh or group whose ranks take
    different samples. `reshard` has, by name, a function from all old ranks' states of an object to this
    rank's after a resize. Every other keyword names an object to save and restore.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        save_every: str | timedelta | int | None = "10m",
        keep: int = 3,
        keep_every: int | None = None,
        snapshot_budget: float = DEFAULT_BUDGET,
        fresh: bool = False,
        resume_from: int | str | os.PathLike[str] | None = None,
        seed: int | None = None,
        data_parallel: Any = None,
        reshard: Mapping[str, Reshard] | None = None,
        **state: object,
    ) -> None:
        options = ResumeOptions.of(fresh=fresh, resume_from=resume_from, keep=keep, keep_every=keep_every)
        self._manager = CheckpointManager(store_at(folder), options, holds_tensors)
        self._save_every = steps_and_seconds(save_every)
        self._snapshot_budget = share("snapshot_budget", snapshot_budget)
        self._identity = (this_attempt(), str(self._manager.store.root))
        self._seed, self._data_parallel = seed, data_parallel
        self._state = TrainingState(state, reshard)
        self._saver: Saver | None = None
        self._open = False
        self._totals: dict[str, int] = {}
        self._in_epoch = self._in_step = self._is_save_deferred = False
        self._loops_in_epoch: Counter[str] = Counter()
        self._loops_outside: Counter[str] = Counter()
        self._persistent: tuple[Any, dict[str, Any], BatchReader] | None = None
        self._loop_end: tuple[str, object] | None = None
        """The place just after the last loop, and a signature of the objects there."""
        self._has_called_save = self._has_ended_epoch = False
        self._step_loop: Generator[Any, None, None] | None = None
        """The `steps` or `batches` loop that was last begun."""

    def __enter__(self) -> Session:
        if self._saver:
            raise SessionError("a Session is entered once: make a new one")
        self._saver = Saver(
            self._state,
            self._manager,
            lambda: self._batch_loops.state_dict(),
            *self._save_every,
            self._snapshot_budget,
        )
        try:
            with reporting.phase("load"):
                self._saver.open(self._seed, self._data_parallel)
        except BaseException:
            self._saver.close()
            raise
        self._batch_loops = BatchLoops(self._saver, self._state, self._boundary, self._set_in_step)
        self._open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Save the final checkpoint, except after an exception, which may have come in mid-step."""
        saver = self._entered
        try:
            if self._batch_loops.failure:
                raise self._batch_loops.failure from None
            if kind is None:
                self._leave_step_loop()
                saver.finish(self._totals)
                if self._totals and this_attempt().name:
                    _finished.add(self._identity)
        finally:
            self._open, self._persistent = False, None
            self._batch_loops.leave()
            saver.close()
        if kind is None and saver.signalled:  # Too late for the others to hear of it, and all is saved.
            raise SystemExit(EXIT_CODE)

    @property
    def step(self) -> int:
        """How many steps are done, over all attempts."""
        if self._saver is None or not hasattr(self, "_batch_loops"):
            return 0
        return self._saver.position.step - self._batch_loops.undrained

    def epochs(self, total: int) -> Iterator[int]:
        """Yield the epochs that are left, counted from 0. One that was under way comes again."""
        saver, position = self._entered, self._entered.position
        loop = self._begin_loop("epochs", total)
        while position.epoch < total and not position.has_finished(loop, "epochs", total):
            saver.begin_work(is_epoch=True)
            saver.mark_random(EPOCH)
            self._in_epoch, self._loops_in_epoch = True, Counter()
            try:
                yield position.epoch
            except GeneratorExit:
                position.left.append(loop)
                saver.mark_random(f"{loop}+")
                raise
            finally:
                self._leave_step_loop()
                self._in_epoch, self._has_ended_epoch = False, True
                position.end_epoch()
            self._boundary_between_loops(loop)
        saver.mark_random(f"{loop}+")

    def steps(self, total: int) -> Iterator[int]:
        """Yield the steps that are left until `total` are done, counted from 0."""
        return self._tracked(self._steps(total))

    def batches(
        self,
        dataset: Any,
        global_batch: int | None = None,
        *,
        micro_batch: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        data_parallel: Any = None,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """Yield this rank's share of each global batch that is left in the epoch. Each is one step.

        `dataset` has a length, and is then shuffled by default, or is a stream. The global batches are the
        same at every world size. With `micro_batch`, each item is an iterator over pieces of at most that
        many samples, and DDP exchanges gradients only in the last piece. With no `global_batch`, `dataset` is
        a loader of this rank's own batches, which resumes at one size.
        """
        options = dict(global_batch=global_batch, shuffle=shuffle, drop_last=drop_last, **loader_options)
        is_own = global_batch is None and "batch_sampler" not in options
        rank, size = (0, 1) if is_own else self._share(data_parallel)
        options["sharding"] = StridedSharding(rank, size, micro_batch)
        if self._persistent and self._persistent[0] is dataset and self._persistent[1] == options:
            reader = self._persistent[2]
        else:
            reader = reader_for(dataset, as_table=self._entered.position.has_order_tables, **options)
        if options.get("persistent_workers") or getattr(dataset, "persistent_workers", False):
            self._persistent = (dataset, options, reader)
        if reader.is_rank_local and is_elastic():
            raise FolderRefused(
                "the script's own loader cannot go on at another size, and this job is elastic: give batches "
                "the dataset and a global_batch, or give the job a fixed number of workers"
            )
        for source in (dataset, *loader_options.values()):
            self._state.leave_to_batches(source)
        return self._tracked(self._batches(reader, in_pieces=micro_batch is not None))

    def weighted(self, loss: Tensor) -> Tensor:
        """Scale the mean loss over the current batch or piece, so that every sample counts the same."""
        weight = self._batch_loops.weight() if self._open else None
        if weight is None:
            raise SessionError("weighted(loss) belongs in the loop over batches, or over a batch's pieces")
        return loss if weight == 1 else loss * weight

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers of this step, such as `loss=loss`, as `torchrelay.train.log` does."""
        has_only_epochs = not self.step and self._totals.keys() == {"epochs"}
        step = reporting.optimizer_steps() if has_only_epochs else self.step + self._in_step
        metrics.log_at(step, {**(values or {}), **named})

    def save(self) -> None:
        """Save in the background, at the first place that a resume can return to. Every rank must call it.

        That is at once before any loop, and if nothing saved has changed since a loop of steps ended.
        Otherwise it is the end of the step or the epoch, or the start of the next loop.
        """
        saver = self._entered
        self._has_called_save = True
        self._is_save_deferred = bool(self._totals) and (self._in_step or not self._loop_end)
        if self._is_save_deferred:
            return
        if self._loop_end:
            place, signature = self._loop_end
            is_unchanged = signature == self._state.signatures(by_content=False)
            saver.boundary(place, is_settled=False, save=True, now=is_unchanged)
        else:
            saver.boundary(BEFORE_LOOPS, save=True, now=True)

    @contextmanager
    def phase(self, name: str, hang_after: str | float | timedelta | None = None) -> Iterator[None]:
        """Declare work that takes no steps, such as evaluation. A request to save waits for its end."""
        saver, began = self._entered, time.monotonic()
        with reporting.phase(name, hang_after):
            yield
        took, grace = time.monotonic() - began, save_grace()
        if grace is not None and took > grace:
            saver.warn_once(
                f"slow phase {name}",
                f"phase {name} took {took:.1f} s, and a planned stop allows {grace:g} s: raise --save-grace, "
                "or call session.save() straight after the loop, before scheduler.step() and the like",
            )

    @property
    def _entered(self) -> Saver:
        if not (self._open and self._saver):
            raise SessionError("use the Session inside its `with` block")
        return self._saver

    def _share(self, data_parallel: Any) -> tuple[int, int]:
        """Return this rank's number among those that take different samples, and how many they are."""
        if data_parallel is None:
            return self._default_share
        members = members_of(data_parallel)
        return members.index(self._entered.ranks.rank), len(members)

    @cached_property
    def _default_share(self) -> tuple[int, int]:
        saver, state = self._entered, self._state
        if not saver.layout.is_given and saver.ranks.size > 1:
            is_replicated = is_data_parallel(
                state.modules, state.named_parameters().values(), saver.ranks.size
            )
            if not (saver.comparison.has_one_model if is_replicated is None else is_replicated):
                raise SessionError(
                    "the ranks are not DDP or FSDP2 replicas of one model, so batches cannot tell which "
                    'need the same samples: give Session data_parallel=, such as mesh["dp"] or a group'
                )
        return saver.layout.rank, saver.layout.size

    def _steps(self, total: int) -> Generator[int, None, None]:
        saver, position, gradients = self._entered, self._entered.position, self._state.gradients
        reporting.estimate_total(total)
        loop = self._begin_loop("steps", total)
        while position.step < total and not position.has_finished(loop, "steps", total):
            saver.begin_work(is_epoch=False)
            self._in_step = True
            gradients.begin_step()
            try:
                yield position.step
            except GeneratorExit:
                position.left.append(loop)
                self._end_step()
                self._end_loop(loop, is_cut_short=True)
                raise
            self._end_step()
            if position.step < total or not self._in_epoch:
                self._boundary(loop)
        self._end_loop(loop)

    def _batches(self, reader: BatchReader, *, in_pieces: bool) -> Generator[Any, None, None]:
        loop, loops = self._name_next_loop(), self._batch_loops
        self._totals.setdefault("batches", 0)
        if self._in_epoch:
            self._estimate_total(loop, reader)
        try:
            yield from loops.run(loop, reader, in_pieces=in_pieces)
        except GeneratorExit:
            self._end_loop(loop, is_cut_short=True)
            raise
        if not loops.undrained:
            if not self._in_epoch:
                self._boundary_between_loops(loop)
            self._end_loop(loop)

    def _estimate_total(self, loop: str, reader: BatchReader) -> None:
        """Report the last step, if every epoch that is left has one such loop."""
        position = self._entered.position
        start, _ = position.samples.get(loop, (0, None))
        if start is not None and (whole := reader.batches_from(0)):
            later_epochs = self._totals["epochs"] - position.epoch - 1
            reporting.estimate_total(position.step + (reader.batches_from(start) or 0) + later_epochs * whole)

    def _tracked(self, loop: Generator[Any, None, None]) -> Iterator[Any]:
        """Yield a loop's items, and close it with its epoch, even if the script kept it after a `break`."""
        self._require_between_steps()
        self._step_loop = loop
        yield from loop
        if self._step_loop is not loop:
            raise SessionError("a loop of steps ends with its epoch: call batches or steps in each epoch")

    def _leave_step_loop(self) -> None:
        loop, self._step_loop = self._step_loop, None
        if loop:
            loop.close()

    def _begin_loop(self, kind: str, total: int) -> str:
        self._totals[kind] = max(total, self._totals.get(kind, 0))
        loop = self._name_next_loop(f"{kind}({total})/")
        self._boundary_between_loops(loop)
        return loop

    def _end_loop(self, loop: str, *, is_cut_short: bool = False) -> None:
        """Mark a loop's end. The code after it may count on its having run, so only `save` saves here."""
        if self._open and self._saver:
            if not is_cut_short:  # An exception looks like `break`, so the next boundary reports that step.
                reporting.progress(self._saver.position.step)
            self._saver.arrive(f"{loop}+")
            self._saver.mark_random(f"{loop}+")
            # A signature takes time, so a script that got through an epoch with no `save` gets none.
            if self._has_called_save or not self._has_ended_epoch:
                self._loop_end = (f"{loop}+", self._state.signatures(by_content=False))

    def _boundary_between_loops(self, place: str) -> None:
        self._batch_loops.leave()
        self._boundary(place, is_settled=self._batch_loops.is_settled, is_loop_edge=True)

    def _boundary(self, place: str, *, is_settled: bool = True, is_loop_edge: bool = False) -> None:
        self._require_between_steps()
        save, self._is_save_deferred, self._loop_end = self._is_save_deferred, False, None
        self._entered.boundary(place, is_settled=is_settled, is_loop_edge=is_loop_edge, save=save)

    def _require_between_steps(self) -> None:
        if self._in_step:
            raise SessionError("a Session's loop cannot begin inside a step of another")

    def _set_in_step(self, in_step: bool) -> None:
        self._in_step = in_step

    def _end_step(self) -> None:
        """Count a step that is under way. After `break` too: the script is taken to have done it."""
        if self._in_step and self._open and self._saver:
            self._state.gradients.end_step()
            self._saver.position.advance_to(self._saver.position.step + 1)
        self._in_step = False

    def _name_next_loop(self, kind: str = "") -> str:
        """Return a name under which a resumed script comes to the same loop."""
        if self._identity in _finished:
            raise FolderRefused(
                f"this script has already finished a training in {self._manager.store.root}, which this one "
                "would resume: give each Session its own directory"
            )
        begun = self._loops_in_epoch if self._in_epoch else self._loops_outside
        begun[kind] += 1
        epoch = f"{self._entered.position.epoch}." if self._in_epoch else ""
        return f"{epoch}{kind}{begun[kind] - 1}"
