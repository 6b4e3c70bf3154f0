"""`BatchLoops`: the loops of `Session.batches`, which keep the position in the data exact."""

from __future__ import annotations

import signal
import sys
import threading
from collections import deque
from contextlib import ExitStack, closing, nullcontext
from itertools import chain
from typing import Any, Callable, Generator, Iterator, NamedTuple

from torch.utils.data import BatchSampler

from torchrelay.train.checkpoint.saver import Saver
from torchrelay.train.checkpoint.state import TrainingState
from torchrelay.train.data.attributes import SourceHistory
from torchrelay.train.data.position import is_in_epoch
from torchrelay.train.data.reader import BatchReader, ReaderBatch, not_reproducible
from torchrelay.train.data.sharding import MicroBatch
from torchrelay.train.data.wrappers import (
    MAX_DEPTH,
    Counts,
    ReadAhead,
    require_no_zip,
    restore_counts,
    waiting_counts,
)
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.runtime.reporting import phase, progress
from torchrelay.train.runtime.rng import derive_seed


class _IssuedBatch(NamedTuple):
    """A batch that the script has been given, without its data."""

    position: int
    parts: list[MicroBatch]
    state: dict[str, Any]
    random: dict[str, Any] | None
    """The random state just before, if a resume may have to issue it again to fill a wrapper's buffer."""


class _LoopPass:
    """One loop, and which of its batches the script is training on."""

    def __init__(self, loop: str, reader: BatchReader, read_ahead: ReadAhead) -> None:
        self.loop, self.reader, self.read_ahead = loop, reader, read_ahead
        self.issued: deque[_IssuedBatch] = deque(maxlen=MAX_DEPTH + 2)
        self.count = self.parts_left = self.weighings = 0
        self.upcoming: ReaderBatch | None = None
        self.drain_began_at: int | None = None
        """The count of optimizer steps when the data ended, if a wrapper still held batches then."""
        self.recent_weighings = 0
        self._may_be_counted = True

    @property
    def held(self) -> list[_IssuedBatch]:
        """The batches that were issued and are not done."""
        return [self.issued[index] for index in range(self.read_ahead.done - self.count, 0)]

    def counts(self) -> Counts:
        """Return the counts of the `enumerate` and `islice` around the loop.

        The slow search stops if none exist.
        """
        counts = waiting_counts() if self._may_be_counted else {}
        self._may_be_counted = bool(counts) or self.count <= self.read_ahead.depth
        return counts

    def weigh(self) -> float:
        """Return the weight of the batch in training. Where no request marks the next, the calls do."""
        done, offset = self.read_ahead.done, 0
        if self.read_ahead.burst or self.drain_began_at is not None:
            calls_a_batch = round((self.weighings - self.recent_weighings) / done) if done else 1
            offset = self.recent_weighings // max(1, calls_a_batch)
        self.weighings, self.recent_weighings = self.weighings + 1, self.recent_weighings + 1
        return self.issued[min(done + offset - self.count, -1)].parts[0].weight


class BatchLoops:
    """Runs the loops. `boundary` is the Session's, and `on_step` tells it whether a step is under way."""

    def __init__(
        self,
        saver: Saver,
        state: TrainingState,
        boundary: Callable[..., None],
        on_step: Callable[[bool], None],
    ) -> None:
        self._saver, self._state, self._boundary, self._on_step = saver, state, boundary, on_step
        saved = saver.saved_data or {"pass": None, "sources": {}}
        self._saved_pass = saved["pass"]
        self._histories = {name: SourceHistory(each) for name, each in saved["sources"].items()}
        self._sources: dict[str, object] = {}
        self._last_history: SourceHistory | None = None
        self._pass: _LoopPass | None = None
        self._piece_weight: float | None = None
        self._is_in_pieces = False
        self.failure: SessionError | None = None
        """One that was raised in another thread than the script's."""

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank needs, beside the position, to go on with its data."""
        current, saved_pass = self._pass, self._saved_pass
        if current and current.upcoming:
            held = current.held
            saved_pass = {
                "loop": current.loop,
                "reader": type(current.reader).__name__,
                "state": (held[0] if held else current.upcoming).state,
                "read_ahead": current.read_ahead.shape,
                "random": [each.random for each in held],
                "counts": current.counts(),
            }
        sources = {name: each.state_dict() for name, each in self._histories.items()}
        return {"pass": saved_pass, "sources": sources}

    @property
    def undrained(self) -> int:
        """How many batches of a loop that has ended the script has yet to train on."""
        current = self._pass
        if current is None or current.drain_began_at is None:
            return 0
        stepped = self._state.gradients.optimizer_steps - current.drain_began_at
        return max(0, current.count - current.read_ahead.done - stepped)

    @property
    def is_settled(self) -> bool:
        """Whether a checkpoint between two loops would hold all that the next pass depends on."""
        return not (self._last_history and self._last_history.is_unsettled)

    def leave(self) -> None:
        """Forget a loop that has ended."""
        self._pass = None

    def weight(self) -> float | None:
        """Return the loss weight of the batch or piece in training, or None outside one."""
        weight = self._pass.weigh() if self._pass and self._pass.issued else None
        return self._piece_weight if self._is_in_pieces else weight

    def run(self, loop: str, reader: BatchReader, *, in_pieces: bool) -> Generator[Any, None, None]:
        """Yield what is left of a loop. Its last step is followed by no boundary."""
        self._require_main_thread()
        require_no_zip()
        saver, position, self._pass = self._saver, self._saver.position, None
        start, history = self._start_of(loop, reader), self._history_of(loop, reader)
        if start is None:
            self._boundary(loop, is_loop_edge=True)
            return
        saved = self._take_saved_pass(loop, reader, start)
        parameters = self._state.named_parameters().values()
        is_training = bool(self._state.optimizers) or any(each.requires_grad for each in parameters)
        read_ahead = ReadAhead(self._state.gradients, saved.get("read_ahead"), is_training=is_training)
        read_ahead.note_call_site(sys._getframe())
        batches = reader.read(start, derive_seed(saver.seed, loop), saved.get("state"))
        self._is_in_pieces, self._last_history = in_pieces, history
        with history.one_pass(reader.source) if history else nullcontext(), closing(batches):
            with phase("load") if start else nullcontext():  # Skipping what is done may take long.
                first = next(batches, None)
            self._require_same_order(loop, reader, first)
            self._pass = _LoopPass(loop, reader, read_ahead)
            try:
                if first is None:
                    self._boundary(loop, is_loop_edge=True)
                else:
                    yield from self._issue(self._pass, chain([first], batches), saved)
            finally:  # Also after `break`: the script has left this loop, and must not resume in it.
                position.samples[loop] = [reader.length, reader.length]

    def _issue(
        self, current: _LoopPass, batches: Iterator[ReaderBatch], saved: dict[str, Any]
    ) -> Iterator[Any]:
        replayed = saved.get("random", [])  # The random state for each batch that a wrapper held.
        counts = saved.get("counts", {})
        saver, state, read_ahead = self._saver, self._state, current.read_ahead
        position, first_step, length = saver.position, saver.position.step, current.reader.length
        for batch in batches:
            if current.count >= len(replayed):
                held, current.upcoming = current.held, batch
                if start := (held[0] if held else batch).position:
                    position.samples[current.loop] = [start, length]
                self._boundary(current.loop, is_settled=read_ahead.is_settled, is_loop_edge=not current.count)
                saver.begin_work(is_epoch=False)
                current.upcoming = None
            elif replayed[current.count] and not saver.is_resized:
                state.random.load_state_dict(replayed[current.count])
            if counts and current.count <= read_ahead.depth:  # A wrapper may read before it is enumerated.
                counts = restore_counts(counts)
            random = state.random.state_dict() if read_ahead.is_filling or read_ahead.depth else None
            current.issued.append(_IssuedBatch(batch.position, batch.parts, batch.state, random))
            current.count += 1
            current.parts_left += len(batch.parts) * self._is_in_pieces
            item = self._pieces(current, batch) if self._is_in_pieces else next(batch.data)
            self._on_step(True)
            state.gradients.begin_step()
            try:
                yield item
            except GeneratorExit:  # The script has had the step, and is taken to have done it.
                position.advance_to(first_step + read_ahead.done + 1)
                self._pass = None
                raise
            finally:
                self._on_step(False)
                activity = state.gradients.end_step()
            self._require_main_thread()
            read_ahead.on_request(sys._getframe(), activity)
            current.recent_weighings = 0
            position.advance_to(first_step + read_ahead.done)
            progress(position.step)
            if not read_ahead.depth:
                self._check_step(current, batch)
        position.advance_to(first_step + current.count)
        if read_ahead.done < current.count:
            current.drain_began_at = state.gradients.optimizer_steps
        else:
            self._pass = None

    def _pieces(self, current: _LoopPass, batch: ReaderBatch) -> Iterator[Any]:
        for number, part in enumerate(batch.parts, 1):
            self._piece_weight = part.weight
            current.parts_left -= 1
            with ExitStack() as stack:
                for replica in self._state.replicas if number < len(batch.parts) else ():
                    if not replica.static_graph:  # Its first backward pass fails under no_sync.
                        stack.enter_context(replica.no_sync())
                yield next(batch.data)
        self._piece_weight = None

    def _check_step(self, current: _LoopPass, batch: ReaderBatch) -> None:
        if current.parts_left:
            raise SessionError("with micro_batch, a step must go through all the pieces of its batch")
        is_unweighted = not (current.weighings or current.read_ahead.is_filling)
        if is_unweighted and any(part.weight != 1 for part in batch.parts):
            self._saver.warn_once(
                "unweighted",
                "a batch is in pieces or unequal shares: use session.weighted(loss).backward(), so that "
                "every sample counts the same",
            )

    def _start_of(self, loop: str, reader: BatchReader) -> int | None:
        """Return the position to read from, or None if the loop has ended."""
        start, length = self._saver.position.samples.get(loop, (0, reader.length))
        if length != reader.length:
            now, before = (
                f"{each} samples" if each is not None else "no length" for each in (reader.length, length)
            )
            raise SessionError(
                f"this batches loop has {now}, and the checkpoint's had {before}: a resumed script must call "
                "batches in the same order on the same data, even for loops that are done"
            )
        return None if start == length else int(start)

    def _take_saved_pass(self, loop: str, reader: BatchReader, start: int) -> dict[str, Any]:
        saved, self._saved_pass = self._saved_pass, None
        if not saved or saved["loop"] != loop:
            return {}
        if saved["reader"] != type(reader).__name__:
            if start:
                raise not_reproducible("it is of another kind")
            return {}
        if reader.is_rank_local and self._saver.is_resized:
            if start:
                raise FolderRefused(
                    "the script's own loader was saved in the middle of its data, and shares that out by "
                    "rank, so it cannot go on at another size: run it as it was saved until the epoch ends"
                )
            return {}
        return dict(saved)

    def _history_of(self, loop: str, reader: BatchReader) -> SourceHistory | None:
        """Return a source's history, keyed by the first loop that read it, which a resumed script repeats."""
        source = reader.source.sampler if type(reader.source) is BatchSampler else reader.source
        if source is None:
            return None
        name = next((name for name, each in self._sources.items() if each is source), None)
        if name and isinstance(source, Iterator):
            raise SessionError("an iterator can be resumed in one batches loop only: give each a new one")
        name = name or (f"epoch.{loop.partition('.')[2]}" if is_in_epoch(loop) else loop)
        if name not in self._sources and reader.is_rank_local and self._saver.is_resized:
            self._histories.pop(name, None)
        self._sources[name] = source
        return self._histories.setdefault(name, SourceHistory())

    def _require_same_order(self, loop: str, reader: BatchReader, first: ReaderBatch | None) -> None:
        """Refuse a sampler or stream that differs by rank, since each takes only a share of what it gives."""
        is_shared = reader.source is not None and not reader.is_rank_local
        if is_shared and not self._saver.ranks.is_same_on_all(
            f"order/{loop}", str(first and first.state["digest"])
        ):
            raise SessionError(
                "the ranks get different samples from this stream or sampler, and batches shares those out: "
                "have it give all the data, in one seeded order, or give batches your own DataLoader over it"
            )

    def _require_main_thread(self) -> None:
        main = threading.main_thread()
        if threading.current_thread() is not main:
            self.failure = SessionError(
                "batches is read by another thread, so it cannot tell which batch is done: use num_workers, "
                "or give batches the loader that has the thread inside it"
            )
            signal.pthread_kill(main.ident or 0, signal.SIGINT)  # It may be waiting for this one.
            raise self.failure
