"""The Trainer's training loader, read so that it can begin again at any step."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack, suppress
from math import ceil
from typing import Any, Callable, Iterator

from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

from torchrelay.train.data.indexed import SamplerReader
from torchrelay.train.data.reader import BatchReader, ReaderBatch, not_reproducible
from torchrelay.train.data.sharding import ContiguousSharding, Split
from torchrelay.train.data.sources import SourceHistory, own_loader_reader
from torchrelay.train.data.streams import LoaderReader, StreamReader
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.rng import derive_seed

_STREAM_OPTIONS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
_KNOWS_THE_SIZE = ("batch_size", "num_replicas", "world_size")
"""A sampler with one of these attributes may give another order at another size, as TRL's do."""


def sharding_of(loader: Any, trainer: Any, split: Split) -> ContiguousSharding | None:
    """Return this rank's share, if the loader's global batches can be formed here, alike at every size."""
    args, size = trainer.args, trainer._train_batch_size
    config = args.accelerator_config
    if not _is_plain(loader):
        return None
    if isinstance(loader.dataset, IterableDataset):
        is_default = isinstance(loader, DataLoaderDispatcher) and config.dispatch_batches is None
        is_ours = is_default and loader.batch_size == size and split.ranks == args.world_size
        return ContiguousSharding(split, args.process_index, pads=True) if is_ours else None
    shard, batches = loader.batch_sampler, batch_sampler_of(loader)
    if not isinstance(loader, DataLoaderShard) or type(batches) is not BatchSampler:
        return None
    if batches.batch_size != size or getattr(shard, "num_processes", 1) != split.ranks:
        return None
    knows_the_size = any(hasattr(batches.sampler, name) for name in _KNOWS_THE_SIZE)
    if not config.use_seedable_sampler or (
        knows_the_size and type(batches.sampler) is not LengthGroupedSampler
    ):
        return None
    return ContiguousSharding(split, getattr(shard, "process_index", 0))


def batch_sampler_of(loader: Any) -> Any:
    """Return the loader's batch sampler, from before Accelerate sharded it."""
    shard = getattr(loader, "batch_sampler", None)
    return getattr(shard, "batch_sampler", shard)


class TrainerLoader:
    """Stands in for `loader`. With a `share` it forms the batches, and without it passes the loader's on.

    Its place is the last batch that it handed out. A resume reads that one again, which proves the place.
    """

    def __init__(self, loader: Any, share: ContiguousSharding | None, seed: int, ranks: RankGroup) -> None:
        self._loader, self.share, self._seed, self._ranks = loader, share, seed, ranks
        self._reader = _reader_of(loader, share)
        self._history, self._pass = SourceHistory(), ExitStack()
        self._batches: Iterator[ReaderBatch] = iter(())
        self._last: tuple[int, dict[str, Any] | None] | None = None
        self._is_checked = not isinstance(self._reader, StreamReader)
        self.epoch = 0
        self.weights: deque[float] = deque()
        """Of the pieces that are handed out and not yet trained on."""
        self.on_arrival: Callable[[], None] | None = None
        """Called once, when a resumed pass is back at its place."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if not self.share:
            return len(self._loader)
        split, source = self.share.split, self._reader.source
        if self.share.pads:
            steps = len(source) / split.global_batch
            return (int(steps) if self._loader.drop_last else ceil(steps)) * split.accumulation
        steps, rest = divmod(len(source.sampler), split.global_batch)
        return steps * split.accumulation + (0 if source.drop_last else split.pieces_for(rest))

    def __iter__(self) -> Iterator[Any]:
        if self.on_arrival:
            arrived, self.on_arrival = self.on_arrival, None
            self._ranks.run_on_all(self._begin_pass)
            arrived()
        else:
            self._begin_pass()
        for batch in self._batches:
            self._require_same_stream(batch)
            self._last = (batch.position, batch.state)
            for part in batch.parts:
                piece = next(batch.data)
                self.weights.append(part.weight)
                yield self._to_device(piece)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        # Whether Accelerate reaches these depends on its version and on the number of ranks.
        inner = [self._loader.dataset, getattr(self._reader.source, "sampler", None)] if self.share else []
        for each in (self._loader, *inner):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)

    def end_pass(self, *, is_at_end: bool) -> None:
        """End the pass. A sampler may have code after its last batch, which the Trainer never reaches."""
        if is_at_end:
            with suppress(StopIteration):
                next(self._batches)
        self._batches, self._last = iter(()), None
        self._pass.close()

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last, "source": self._history.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last, self._history = state["last"], SourceHistory(state["source"])

    def skip(self, batches: int) -> None:
        """Have the next pass begin after so many, for a checkpoint that has no state of the loader."""
        self._last = (batches - 1, None) if batches else None

    def _to_device(self, piece: Any) -> Any:
        """Move it as Accelerate's loader would have."""
        loader = self._loader
        if not isinstance(loader, (DataLoaderShard, DataLoaderDispatcher)):
            return piece
        device = loader.device if isinstance(loader, DataLoaderShard) else loader.state.device
        return send_to_device(piece, device, loader._non_blocking) if device else piece

    def _begin_pass(self) -> None:
        loader, (start, saved) = self._loader, self._last or (0, None)
        is_prepared = isinstance(loader, DataLoaderAdapter)
        if is_prepared:
            vars(loader.base_dataloader).update(_iterator=None)  # Persistent workers keep their random state.
        if is_prepared and getattr(loader, "synchronized_generator", None) is not None:
            synchronize_rng_states(["generator"], loader.synchronized_generator)
        source = self._reader.source
        self._pass.enter_context(
            self._history.one_pass(loader.base_dataloader if isinstance(source, _Stateless) else source)
        )
        self._batches = self._reader.read(start, derive_seed(self._seed, self.epoch), saved)
        if self._last:
            done = next(self._batches, None)
            # A reader takes position 0 for a new pass, and does not check it.
            if done is None or (saved and not start and saved["digest"] != done.state["digest"]):
                raise not_reproducible("it has another batch there, or none")
            for _ in done.parts:
                next(done.data)

    def _require_same_stream(self, batch: ReaderBatch) -> None:
        if not self._is_checked:
            self._is_checked = True
            if len(self._ranks.gather_and_broadcast(lambda: batch.state["digest"], set)) > 1:
                raise SessionError(
                    "the stream gives each rank other samples: give it one seed and no sharding by rank, or "
                    "build the loader in get_train_dataloader"
                )


class _Stateless:
    """Hides the `state_dict` of Accelerate's loader, which by default raises and else is a batch ahead."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


def _is_plain(loader: Any) -> bool:
    """Return whether Accelerate has prepared it from an ordinary DataLoader."""
    return isinstance(loader, DataLoaderAdapter) and type(loader.base_dataloader) is DataLoader


def _reader_of(loader: Any, share: ContiguousSharding | None) -> BatchReader:
    if not isinstance(loader, DataLoaderAdapter):
        return own_loader_reader(loader)
    base = loader.base_dataloader
    if share is None:
        is_indexed = isinstance(loader, DataLoaderShard) and not isinstance(base.dataset, IterableDataset)
        has_indexes = is_indexed and _is_plain(loader) and base.batch_sampler is not None
        reader = (
            SamplerReader(base, base.batch_sampler, None) if has_indexes else LoaderReader(_Stateless(loader))
        )
        reader.is_rank_local = False  # Accelerate takes each rank's share of one order, so all need one seed.
        return reader
    global_batch = share.split.global_batch
    if isinstance(base.dataset, IterableDataset):
        options = {name: getattr(base, name) for name in _STREAM_OPTIONS}
        return StreamReader(base.dataset, share, global_batch, drop_last=base.drop_last, options=options)
    batches = batch_sampler_of(loader)
    if type(batches.sampler) is LengthGroupedSampler:
        batches.sampler.batch_size = global_batch  # The Trainer gives it one rank's share.
    return SamplerReader(base, BatchSampler(batches.sampler, global_batch, batches.drop_last), share)
