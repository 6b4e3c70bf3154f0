"""The Trainer's training data: one global batch at every number of ranks, and a loader that can resume."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack, suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import recursively_apply, send_to_device, synchronize_rng_states
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.data.attributes import SourceHistory
from torchrelay.train.data.factory import own_loader_reader
from torchrelay.train.data.indexed import SamplerReader
from torchrelay.train.data.reader import BatchReader, ReaderBatch, not_reproducible
from torchrelay.train.data.sharding import BatchSplit, ContiguousSharding
from torchrelay.train.data.streams import LoaderReader, StreamReader
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.runtime.config import is_elastic
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import say_on_rank0
from torchrelay.train.runtime.rng import derive_seed

_IGNORED_LABEL = -100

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


class GlobalBatch:
    """Fits the Trainer's batch size and accumulation to the global batch, and builds its loader."""

    def __init__(
        self,
        trainer: Any,
        patches: Patches,
        checkpoints: FrameworkCheckpoints,
        resumed: Path | None,
        wanted: int | None,
    ) -> None:
        self._trainer, self._patches, args = trainer, patches, trainer.args
        self._manager, self._saved, self._wanted = checkpoints.manager, checkpoints.notes, wanted
        self._old_size = (len(list(resumed.glob("rng_state*.pth"))) or None) if resumed else None
        self._keeps_place = resumed is not None and not args.ignore_data_skip
        piece, accumulation = trainer._train_batch_size, args.gradient_accumulation_steps
        # Ranks that share their samples, as in tensor parallelism, count as one.
        ranks = trainer.get_total_train_batch_size(args) // (piece * accumulation)
        scale = ranks if args.accelerator_config.split_batches else 1
        piece = max(1, piece // scale)
        self._given, kept = piece * accumulation * ranks, self._saved.get("global_batch")
        if wanted and kept and wanted != kept and self._keeps_place:
            raise FolderRefused(
                f"global_batch={wanted}, but {self._manager.last_location} was trained with {kept}, so a "
                "resume would lose its place in the data: keep that, set ignore_data_skip=True, "
                "or use --fresh"
            )
        self.split = BatchSplit.of(wanted or kept or self._given, ranks, largest_piece=piece)
        self.batch_size = self.split.piece * scale
        if trainer.is_deepspeed_enabled:
            self._check_deepspeed()
        patches.set(trainer, _train_batch_size=self.batch_size)
        patches.set(
            args,
            per_device_train_batch_size=max(1, self.batch_size // max(1, args.n_gpu)),
            gradient_accumulation_steps=self.split.accumulation,
        )

    def notes(self) -> dict[str, Any]:
        """Return what a checkpoint records, so that a resume keeps the global batch."""
        return {"global_batch": self.split.global_batch, "own_split": self._own_split}

    def build_loader(self, build: Callable[[], Any]) -> TrainerLoader:
        trainer, split = self._trainer, self.split
        trainer._train_batch_size = self.batch_size  # Up to 5.1, `train` has put the checkpoint's there.
        loader = build()
        share = None if self._began_with_own_order(loader) else sharding_of(loader, trainer, split)
        self._own_split = None if share else list(split)
        if share is None:
            self._check_own_loader(loader)
        if split.global_batch != self._given:
            say_on_rank0(
                f"keeping the global batch at {split.global_batch}: {split.ranks} ranks, "
                f"up to {split.piece} samples at a time, accumulation {split.accumulation}"
            )
        resumable = TrainerLoader(loader, share, trainer.args.seed, self._manager.ranks)
        losses = _WeightedLosses(trainer, resumable.weights)
        self._patches.wrap(trainer, _get_num_items_in_batch=losses.count_items, training_step=losses.train_on)
        return resumable

    def _began_with_own_order(self, loader: Any) -> bool:
        """Return whether the checkpoint's place is one in the batches that the loader forms itself."""
        if not self._keeps_place or "own_split" in self._saved:
            return self._keeps_place and self._saved["own_split"] is not None
        # Without the callback's reader, each of a stream's workers formed batches of one rank's size.
        return isinstance(getattr(loader, "dataset", None), IterableDataset) and (
            getattr(loader, "num_workers", 0) > 1
        )

    def _check_own_loader(self, loader: Any) -> None:
        split, args = self.split, self._trainer.args
        reason = "this loader shares the samples out by the number of ranks"
        self._require_fixed_size(reason)
        if self._keeps_place and self._saved.get("own_split", list(split)) != list(split):
            raise FolderRefused(
                f"{self._manager.last_location} was trained with another loader or batch size, so a resume "
                "would lose its place in the data: change it back, set ignore_data_skip=True, or use --fresh"
            )
        if not split.is_even:
            raise SessionError(
                f"this loader cannot split a global batch of {split.global_batch} among {split.ranks} ranks: "
                "use a number of ranks that divides it"
            )
        # TRL loads the prompts of several steps at once.
        expected = self.batch_size * (getattr(args, "steps_per_generation", None) or 1)
        actual = getattr(batch_sampler_of(loader), "batch_size", None)
        if (self._wanted or split.global_batch != self._given) and actual not in (None, expected):
            raise SessionError(
                f"a global batch of {split.global_batch} needs batches of {expected}, but this loader's have "
                f"{actual}: take its batch_size from args.train_batch_size, or leave out global_batch"
            )

    def _check_deepspeed(self) -> None:
        self._require_fixed_size("DeepSpeed cannot load a checkpoint at another size", has_shards=True)
        if self.split.global_batch != self._given:
            raise SessionError(
                f"DeepSpeed is configured for a global batch of {self._given}, and not "
                f"{self.split.global_batch}: derive gradient_accumulation_steps from WORLD_SIZE"
            )

    def _require_fixed_size(self, reason: str, *, has_shards: bool = False) -> None:
        args = self._trainer.args
        if args.ignore_data_skip and not has_shards:
            return
        if is_elastic():
            raise FolderRefused(f"{reason}, so this job cannot be elastic: give it a fixed number of workers")
        if self._old_size not in (None, args.world_size):
            raise FolderRefused(
                f"{reason}, and {self._manager.last_location} was saved by {self._old_size}: resume with "
                "that many ranks, or use --fresh to start anew"
            )


class _WeightedLosses:
    """Makes every sample of a step count the same, in pieces of any size. A repeated piece has weight 0."""

    def __init__(self, trainer: Any, weights: deque[float]) -> None:
        self._trainer, self._weights, self._rank_weight = trainer, weights, 1.0
        self._is_equal = True
        """Whether the present step's pieces are of one size. Every rank finds the same."""

    def count_items(self, count: Callable[..., Any], pieces: list[Any], device: Any) -> Any:
        weights, is_global = self._weights, self._trainer.args.average_tokens_across_devices
        self._is_equal = all(weight == 1 for weight in weights)
        self._rank_weight = 1.0 if is_global else sum(weights) / max(1, len(weights))
        if 0 in weights and self._rank_weight:
            pieces = [piece if weight else _without_labels(piece) for piece, weight in zip(pieces, weights)]
        return count(pieces, device)

    def train_on(self, step: Callable[..., Any], model: Any, inputs: Any, items: Any = None) -> Any:
        weight, accelerator = self._weights.popleft() if self._weights else 1.0, self._trainer.accelerator
        if self._is_equal:
            return step(model, inputs, items)
        if weight and self._is_summed(items):
            weight = self._rank_weight
        with Patches() as patches:
            patches.wrap(
                accelerator,
                backward=lambda original, loss, **options: original(loss * weight, **options),
                gather=lambda original, data: recursively_apply(partial(_gather_unequal, original), data),
            )
            return step(model, inputs, items) * weight

    def _is_summed(self, items: Any) -> bool:
        """Return whether the Trainer takes a piece's loss for a sum over `items`, and not for a mean."""
        trainer = self._trainer
        if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return bool(declared)
        return trainer.compute_loss_func is not None or (
            trainer.model_accepts_loss_kwargs and items is not None
        )


def _gather_unequal(gather: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Gather tensors of different lengths, such as the reward of each sample that TRL's DPO logs."""
    rows = tensor.reshape(1) if tensor.ndim == 0 else tensor
    lengths = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
    return torch.cat([each[:length] for each, length in zip(gather(padded).chunk(len(lengths)), lengths)])


def _without_labels(piece: Any) -> Any:
    names = [name for name in ("labels", "shift_labels") if name in piece and torch.is_tensor(piece[name])]
    masks = {name: torch.full_like(piece[name], _IGNORED_LABEL, dtype=torch.long) for name in names}
    return {**piece, **masks} if masks else piece


def sharding_of(loader: Any, trainer: Any, split: BatchSplit) -> ContiguousSharding | None:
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
        """The loss weights of the micro-batches that are yielded and not yet trained on."""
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
            self._history.one_pass(loader.base_dataloader if isinstance(source, _StatelessLoader) else source)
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


class _StatelessLoader:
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
            SamplerReader(base, base.batch_sampler, None)
            if has_indexes
            else LoaderReader(_StatelessLoader(loader))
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
