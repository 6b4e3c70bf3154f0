"""`Session`: the loops that a script trains in, which pick up where the last checkpoint left off."""

from __future__ import annotations

import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Iterator

from torch import Tensor

from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.saver import Saver
from torchrelay.train.checkpoint.selection import ResumeOptions
from torchrelay.train.checkpoint.state import State
from torchrelay.train.data.loading import Loader
from torchrelay.train.data.shares import Part
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime import reporting
from torchrelay.train.runtime.arguments import steps_and_seconds
from torchrelay.train.runtime.environment import save_grace
from torchrelay.train.runtime.rng import derive_seed
from torchrelay.train.runtime.sigterm import EXIT_CODE
from torchrelay.train.storage.factory import store_at


class Session:
    """Resumes from `folder` on entry, saves between steps, and saves once more at a normal exit.

    On SIGTERM to any rank, all ranks save at one step and raise SystemExit(143). Every rank must enter the
    Session, after `init_process_group`, and go through the same loops.

    `folder` is a path or an fsspec URL that all ranks share, and is $TORCHRELAY_OUTPUT by default.
    `save_every` is a duration, a count of steps, or None for no periodic saves. `keep` is how many
    checkpoints stay. `seed` orders the data, and is rank 0's `torch.initial_seed()` by default; a resumed
    training keeps the one it began with. Every other keyword names an object to save and restore.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        save_every: str | timedelta | int | None = "10m",
        keep: int = 3,
        keep_every: int | None = None,
        fresh: bool = False,
        resume_from: int | str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **state: object,
    ) -> None:
        options = ResumeOptions.of(fresh=fresh, resume_from=resume_from, keep=keep, keep_every=keep_every)
        self._manager = CheckpointManager(
            store_at(folder), options, lambda each: bool(each.damage or each.manifest.objects)
        )
        self._every_steps, self._every_seconds = steps_and_seconds(save_every)
        self._seed = seed
        self._state = State(state)
        self._saver: Saver | None = None
        self._open = False
        self._totals: dict[str, int] = {}
        self._in_epoch = self._in_step = self._save_wanted = False
        self._loops_in_epoch: Counter[str] = Counter()
        self._loops_outside: Counter[str] = Counter()
        self._persistent: tuple[Loader, dict[str, Any]] | None = None
        self._weight: float | None = None
        self._weighted = False
        self._parts_left = 0

    def __enter__(self) -> Session:
        if self._saver:
            raise SessionError("a Session is entered once: make a new one")
        self._saver = Saver(self._state, every_steps=self._every_steps, every_seconds=self._every_seconds)
        try:
            with reporting.phase("load"):
                self._saver.open(self._manager, seed=self._seed)
        except BaseException:
            self._saver.close()
            raise
        self._open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception nothing is saved: it may have come in the middle of a step."""
        saver = self._entered
        try:
            if kind is None:
                self._end_step()
                finished = saver.position.finished or {}
                saver.position.finished = {
                    loop: max(self._totals.get(loop, 0), finished.get(loop, 0))
                    for loop in ("epochs", "steps")
                }
                saver.boundary("end", last=True)
        finally:
            self._open, self._persistent = False, None
            saver.close()
        if kind is None and saver.signalled:  # Too late for the others to hear of it, and all is saved.
            raise SystemExit(EXIT_CODE)

    @property
    def step(self) -> int:
        """How many steps are done, over all attempts."""
        return self._saver.position.step if self._saver else 0

    def epochs(self, total: int) -> Iterator[int]:
        """The epochs that are left, counted from 0. One that was under way comes again, for its rest."""
        position = self._entered.position
        self._totals["epochs"] = max(total, self._totals.get("epochs", 0))
        loop = self._name_next_loop(f"epochs({total})/")
        self._boundary(loop)
        while position.epoch < total and not position.has_finished(loop, "epochs", total):
            self._in_epoch, self._loops_in_epoch = True, Counter()
            try:
                yield position.epoch
            except GeneratorExit:
                position.left.append(loop)
                raise
            finally:
                self._in_epoch = False
                self._end_step()
                position.end_epoch()
            self._boundary(loop)

    def steps(self, total: int) -> Iterator[int]:
        """The steps that are left until `total` are done, counted from 0."""
        position = self._entered.position
        self._totals["steps"] = max(total, self._totals.get("steps", 0))
        loop = self._name_next_loop(f"steps({total})/")
        self._boundary(loop)
        while position.step < total and not position.has_finished(loop, "steps", total):
            self._in_step = True
            try:
                yield position.step
            except GeneratorExit:
                position.left.append(loop)
                raise
            finally:
                self._end_step()
            self._after_step(loop, last=position.step >= total)

    def batches(
        self,
        dataset: Any,
        global_batch: int,
        *,
        micro_batch: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """This rank's share of each global batch that is left in the epoch. Each is one step.

        The global batches are the same at every world size. With `micro_batch`, each item is an iterator
        over pieces of at most that many samples, and DDP exchanges gradients only in the last piece.
        """
        options = dict(global_batch=global_batch, micro_batch=micro_batch, shuffle=shuffle, **loader_options)
        loader = self._loader(dataset, {**options, "drop_last": drop_last})
        return self._batches(loader, in_pieces=micro_batch is not None)

    def weighted(self, loss: Tensor) -> Tensor:
        """Scale the mean loss over the current batch or piece, so that every sample counts the same."""
        if self._weight is None:
            raise SessionError("weighted(loss) belongs in the loop over batches, or over a batch's pieces")
        self._weighted = True
        return loss if self._weight == 1 else loss * self._weight

    def save(self) -> None:
        """Save in the background now or, inside a step, at its end. Every rank must call it.

        Inside an epoch, a resume from here runs the epoch's code again from its top, without the steps that
        are done. So call it straight after `batches`, before `scheduler.step()` and the like.
        """
        self._save_wanted = True
        if not self._in_step:
            self._boundary(self._entered.position.place + "+")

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
                f"phase {name} took {took:.1f} s, and a planned stop allows {grace:g} s: "
                "raise --save-grace, or call session.save() straight after the loop of steps, before "
                "scheduler.step() and the like: a resume from there runs all the epoch's code again, "
                "with that loop empty",
            )

    @property
    def _entered(self) -> Saver:
        if not (self._open and self._saver):
            raise SessionError("use the Session inside its `with` block")
        return self._saver

    def _boundary(self, place: str) -> None:
        if self._in_step:
            raise SessionError("a Session's loop cannot begin inside a step of another")
        save, self._save_wanted = self._save_wanted, False
        self._entered.boundary(place, save=save)

    def _after_step(self, loop: str, *, last: bool) -> None:
        """An epoch's code may count on its loop having run, so no checkpoint falls just after the loop."""
        if last and self._in_epoch:
            reporting.progress(self.step)
        else:
            self._boundary(loop)

    def _end_step(self) -> None:
        """Also after `break`: the script has had the step, and is taken to have done it."""
        if self._in_step and self._open:
            self._entered.position.end_step()
        self._in_step, self._weight = False, None

    def _loader(self, dataset: Any, options: dict[str, Any]) -> Loader:
        if self._persistent and self._persistent[0].dataset is dataset and self._persistent[1] == options:
            return self._persistent[0]
        ranks = self._entered.ranks
        loader = Loader(dataset, ranks.rank, ranks.size, **options)
        if options.get("persistent_workers"):
            self._persistent = (loader, options)
        return loader

    def _name_next_loop(self, kind: str = "") -> str:
        """A resumed script comes to the same loop under the same name."""
        begun = self._loops_in_epoch if self._in_epoch else self._loops_outside
        begun[kind] += 1
        epoch = f"{self._entered.position.epoch}." if self._in_epoch else ""
        return f"{epoch}{kind}{begun[kind] - 1}"

    def _samples_done(self, loop: str, length: int) -> int:
        done, saved_length = self._entered.position.samples.get(loop, (0, length))
        if length != saved_length:
            raise SessionError(
                f"this batches loop has {length} samples, and the checkpoint's had {saved_length}: a resumed "
                "script must call batches in the same order on the same data, even for loops that are done"
            )
        if 0 < done == length and not self._in_epoch:
            self._entered.warn_once(
                "finished loop",
                "a batches loop is empty, since the checkpoint is past it, but the code around it runs "
                "again: to repeat it by epoch, use session.epochs(n) and not range(n)",
            )
        return done

    def _batches(self, loader: Loader, *, in_pieces: bool) -> Iterator[Any]:
        saver, loop = self._entered, self._name_next_loop()
        samples, length = saver.position.samples, len(loader.dataset)
        self._boundary(loop)
        for end, parts, data in loader.read(self._samples_done(loop, length), derive_seed(saver.seed, loop)):
            self._in_step, self._weighted = True, False
            self._weight, self._parts_left = (None, len(parts)) if in_pieces else (parts[0].weight, 0)
            try:
                yield self._pieces(parts, data) if in_pieces else next(data)
            except GeneratorExit:
                end = length  # The script has left this loop, and must not resume in it.
                raise
            finally:
                samples[loop] = [end, length]
                self._end_step()
            if self._parts_left:
                raise SessionError("with micro_batch, a step must go through all the pieces of its batch")
            if not self._weighted and any(part.weight != 1 for part in parts):
                saver.warn_once(
                    "unweighted",
                    "a batch is in pieces or unequal shares, so results will depend on the number of ranks: "
                    "use session.weighted(loss).backward()",
                )
            self._after_step(loop, last=end == length)

    def _pieces(self, parts: list[Part], data: Iterator[Any]) -> Iterator[Any]:
        for part in parts:
            self._weight = part.weight
            self._parts_left -= 1
            with ExitStack() as stack:
                for replica in self._state.replicas if self._parts_left else ():
                    if not replica.static_graph:  # Its first backward pass fails under no_sync.
                        stack.enter_context(replica.no_sync())
                yield next(data)
        self._weight = None
