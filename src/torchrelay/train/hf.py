"""For the Hugging Face `Trainer`.

trainer = Trainer(model, args, ..., callbacks=[RelayCallback()])
trainer.train(resume_from_checkpoint=last_checkpoint(args.output_dir))
"""

from __future__ import annotations

import inspect
import json
import os
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any, Callable, Iterator

from torch.utils.data import BatchSampler, IterableDataset
from transformers import Trainer, TrainerCallback

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.selection import ResumeOptions
from torchrelay.train.data.batch_samplers import GlobalBatches, Split, install
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.arguments import positive, seconds
from torchrelay.train.runtime.reporting import phase, progress, say_on_rank0
from torchrelay.train.runtime.save_requests import save_requested, saved
from torchrelay.train.storage.urls import is_url

__all__ = ["RelayCallback", "last_checkpoint"]

_STATE_FILE = "trainer_state.json"
_CONFLICTS = {
    "save_only_model": "leaves out the optimizer, which a resume needs",
    "enable_jit_checkpoint": "saves on SIGTERM without the other ranks",
    "auto_find_batch_size": "changes the global batch",
}
_CONFLICTS_WITH_URLS = dict.fromkeys(
    ("load_best_model_at_end", "push_to_hub"), "needs checkpoints in a folder"
)


def last_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """The last complete checkpoint in `folder`, by default the job's output, for `resume_from_checkpoint`.

    One behind a URL is fetched, and the path is that of the copy.
    """
    found = FrameworkCheckpoints(folder, _is_finished, ResumeOptions.of()).last()
    return str(found) if found else None


def _is_finished(checkpoint: Path) -> bool:
    """For one that a Trainer wrote without the callback. This file is the last that rank 0 writes."""
    try:
        json.loads((checkpoint / _STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


class RelayCallback(TrainerCallback):  # type: ignore[misc]
    """Reports steps and phases, commits every save whole, and on SIGTERM saves and raises SystemExit(143).

    `folder` is a path or URL for the checkpoints, by default `output_dir`. `global_batch` is the samples in a
    step at every size: by default the checkpoint's, and without one what the arguments come to.
    `eval_hang_after` is `--hang-after` for evaluation and prediction.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        global_batch: int | None = None,
        eval_hang_after: str | timedelta | None = None,
    ) -> None:
        if global_batch is not None:
            positive("global_batch", global_batch)
        if eval_hang_after is not None:
            seconds(eval_hang_after, "eval_hang_after")
        self._folder, self._global_batch, self._eval_hang_after = folder, global_batch, eval_hang_after
        self._run: _Run | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """No event comes before the loader is built or around a save, so those methods are wrapped."""
        if is_url(os.fspath(args.output_dir)):
            raise SessionError("output_dir cannot be a URL: make it a folder, and use RelayCallback(URL)")
        trainer = _calling_trainer()
        train = trainer.train

        @wraps(train)
        def relayed_train(resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
            if keywords.get("trial") is not None:
                raise SessionError("RelayCallback cannot resume a hyperparameter search: run a job per trial")
            folder = self._folder or trainer.args.output_dir
            requested = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            with ExitStack() as stack:
                self._run = _Run(trainer, stack, folder, requested, self._global_batch)
                stack.callback(setattr, self, "_run", None)
                return train(self._run.resumed and str(self._run.resumed), *arguments, **keywords)

        trainer.train = relayed_train
        evaluating = phase("eval", self._eval_hang_after)
        trainer.evaluate, trainer.predict = evaluating(trainer.evaluate), evaluating(trainer.predict)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._running
        if run.place:
            save_requested()  # Nothing has moved, so a request needs no new checkpoint.
            saved(state.global_step, run.place)
            if state.global_step >= state.max_steps:
                run.take_no_step()
                control.should_training_stop = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._running.loading.close()
        progress(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress(state.global_step)
        # A resume from an epoch's last step would leave out the epoch's evaluation.
        if not float(state.epoch).is_integer():
            self._save_if_requested(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_if_requested(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved(state.global_step, self._running.place)

    def _save_if_requested(self, control: Any) -> None:
        if save_requested():
            control.should_save = True

    @property
    def _running(self) -> _Run:
        if self._run is None:
            raise SessionError("RelayCallback was added too late: pass it in Trainer(callbacks=[...])")
        return self._run


class _Run:
    """One call of `train`. Closing `stack` leaves the trainer as it was."""

    def __init__(
        self, trainer: Any, stack: ExitStack, folder: Any, requested: Any, global_batch: int | None
    ) -> None:
        self._trainer, self._stack, args = trainer, stack, trainer.args
        options = ResumeOptions.of(keep=max(0, args.save_total_limit or 0) or None)
        self._checkpoints = FrameworkCheckpoints(folder, _is_finished, options)
        is_remote = not isinstance(self._checkpoints.store.root, Path)
        conflicts = {**_CONFLICTS, **(_CONFLICTS_WITH_URLS if is_remote else {})}
        for name, conflict in conflicts.items():
            if getattr(args, name, False):
                raise SessionError(f"{name} {conflict}: turn it off to use RelayCallback")
        if args.world_size < int(os.environ.get("WORLD_SIZE") or 1):
            raise SessionError("each rank would train alone: on CPUs, set use_cpu=True in TrainingArguments")
        self.loading = stack.enter_context(ExitStack())
        self.loading.enter_context(phase("load"))
        stack.enter_context(self._checkpoints.opened())
        self.resumed = self._checkpoints.load(requested)
        self.place = self._checkpoints.manager.last_place
        """Of the last checkpoint."""
        save_requested()  # Takes SIGTERM over, before any loader worker is forked.
        self._split = self._choose_split(global_batch)
        scale = self._split.ranks if args.accelerator_config.split_batches else 1
        piece = self._split.piece * scale
        self._replace(
            args,
            per_device_train_batch_size=max(1, piece // max(1, args.n_gpu)),
            gradient_accumulation_steps=self._split.accumulation,
        )
        self._replace(
            trainer,
            _train_batch_size=piece,
            get_train_dataloader=partial(self._deal, trainer.get_train_dataloader),
            _save_checkpoint=partial(self._save, trainer._save_checkpoint),
        )

    def take_no_step(self) -> None:
        """Resumed at `max_steps` in the middle of an epoch, the Trainer would take one more."""
        self._replace(self._trainer, get_batch_samples=lambda *_: ([], None))

    def _choose_split(self, wanted: int | None) -> Split:
        trainer, args = self._trainer, self._trainer.args
        piece, accumulation = trainer._train_batch_size, args.gradient_accumulation_steps
        # Ranks that share their samples, as in tensor parallelism, count as one.
        ranks = trainer.get_total_train_batch_size(args) // (piece * accumulation)
        if args.accelerator_config.split_batches:
            piece = max(1, piece // ranks)
        given = piece * accumulation * ranks
        kept = self._checkpoints.notes.get("global_batch")
        if wanted and kept and wanted != kept and not args.ignore_data_skip:
            raise SessionError(
                f"global_batch={wanted}, but {self.place} was trained with {kept}, so a resume would lose "
                "its place in the data: keep that, or set ignore_data_skip=True"
            )
        split = Split.of(wanted or kept or given, ranks, largest_piece=piece)
        if split.global_batch != given:
            if trainer.is_deepspeed_enabled:
                raise SessionError(
                    f"DeepSpeed is configured for a global batch of {given}, and not {split.global_batch}: "
                    "derive gradient_accumulation_steps from WORLD_SIZE"
                )
            say_on_rank0(
                f"keeping the global batch at {split.global_batch}: {ranks} ranks, "
                f"up to {split.piece} samples at a time, accumulation {split.accumulation}"
            )
        return split

    def _deal(self, build: Callable[[], Any]) -> Any:
        """Accelerate pads and drops by the number of ranks, which would move the ends of the epochs."""
        loader, split = build(), self._split
        shard = getattr(loader, "batch_sampler", None)
        plain = getattr(shard, "batch_sampler", shard)
        if (
            type(plain) is BatchSampler
            and plain.batch_size == split.piece
            and getattr(shard, "num_processes", 1) == split.ranks
            and not isinstance(loader.dataset, IterableDataset)
        ):
            rank = getattr(shard, "process_index", 0)
            batches = GlobalBatches(plain.sampler, split, rank, drop_last=plain.drop_last)
            install(getattr(loader, "base_dataloader", loader), batches)
        elif not split.is_even:
            raise SessionError(
                f"this loader cannot split a global batch of {split.global_batch} among {split.ranks} ranks: "
                "use a number of ranks that divides it"
            )
        return loader

    def _save(self, save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state

        def write(draft: Path) -> None:
            elsewhere = {"_get_output_dir": lambda trial: str(draft.parent)}
            with _replaced(trainer, _push_from_checkpoint=lambda _: None, **elsewhere):
                save(*arguments, **keywords)
            if state.best_model_checkpoint == str(draft):
                state.best_model_checkpoint = self._checkpoints.lasting_path(draft)
                if args.should_save:
                    state.save_to_json(str(draft / _STATE_FILE))

        with phase("save"):
            notes = {"global_batch": self._split.global_batch}
            self.place = self._checkpoints.save(
                state.global_step, write, notes, lambda: state.best_model_checkpoint
            )
            if args.push_to_hub:
                trainer._push_from_checkpoint(self.place)

    def _replace(self, owner: object, **attributes: object) -> None:
        self._stack.enter_context(_replaced(owner, **attributes))


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _calling_trainer() -> Any:
    """Callbacks are given everything but the trainer itself."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise SessionError("RelayCallback belongs in transformers.Trainer(callbacks=[...])")
    return frame.f_locals["self"]
