"""Keeps a step's samples and its gradient the same at every number of ranks, or refuses the other size."""

from __future__ import annotations

from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.data.sharding import Split
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.hf.loader import TrainerLoader, batch_sampler_of, sharding_of
from torchrelay.train.hf.state import world_size_of
from torchrelay.train.runtime.environment import is_elastic
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.reporting import say_on_rank0

_IGNORED_LABEL = -100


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
        self._old_size = world_size_of(resumed) if resumed else None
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
        self.split = Split.of(wanted or kept or self._given, ranks, largest_piece=piece)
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
        """Return what a checkpoint keeps for the next one of these."""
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
