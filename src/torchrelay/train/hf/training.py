"""One call of `Trainer.train`: where it resumes, and where it saves.

A checkpoint is written after every hook of its step, and at an epoch's last step after those of the epoch.
So it lies either between two steps of an epoch or between two epochs, and a resume leaves no hook out.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Callable

import torch
import transformers
import transformers.trainer
from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_utils import TrainOutput, has_length

from torchrelay.train.checkpoint.divergence import NonFiniteCheck
from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints, Write
from torchrelay.train.data.reader import not_reproducible
from torchrelay.train.errors import FolderRefused, SessionError
from torchrelay.train.hf.data import GlobalBatch, TrainerLoader
from torchrelay.train.hf.peft import BaseModelState
from torchrelay.train.hf.snapshots import leaving_no_trace, start_snapshots
from torchrelay.train.hf.state import (
    TRAINER_STATE_FILE,
    ArgumentOverrides,
    RankState,
    reload_sharded_optimizer,
)
from torchrelay.train.runtime.patching import Patches, replaced
from torchrelay.train.runtime.reporting import estimate_total, phase, progress, say_on_rank0
from torchrelay.train.runtime.rng import all_seeds, derive_seed, seeded
from torchrelay.train.runtime.save_coordinator import save_requested, saved

Method = Callable[..., Any]

_AFTER_TORCHS_OWN = 1009
_TRAINER_NAMES = (
    "_evaluate",
    "_get_num_items_in_batch",
    "_get_output_dir",
    "_load_callback_state",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_push_from_checkpoint",
    "_save_checkpoint",
    "_save_rng_state",
    "_train_batch_size",
    "get_total_train_batch_size",
    "set_initial_training_values",
)
_CONFLICTS = {
    "save_only_model": "leaves out the optimizer, which a resume needs",
    "enable_jit_checkpoint": "saves on SIGTERM without the other ranks",
    "auto_find_batch_size": "changes the global batch",
    "sync_ref_model": "changes a reference model that no checkpoint holds",
}
_CONFLICTS_WITH_URLS = dict.fromkeys(
    ("load_best_model_at_end", "push_to_hub"), "needs checkpoints in a directory"
)

# Older Trainers load the optimizer of several CPU ranks to `cpu:0`, a place that torch does not know.
torch.serialization.register_package(
    _AFTER_TORCHS_OWN, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
)
TESTED_VERSIONS = "4.57 to 5.27"


class TrainerPatch:
    """Takes a trainer over until `patches` closes. Each private method with an `original` wraps that one."""

    _loader: TrainerLoader
    _settings: ArgumentOverrides
    _base_model: BaseModelState

    def __init__(
        self,
        trainer: Any,
        patches: Patches,
        checkpoints: FrameworkCheckpoints,
        requested: str | os.PathLike[str] | None,
        global_batch: int | None,
        snapshot_budget: float | None,
    ) -> None:
        _check_trainer(trainer, is_remote=not isinstance(checkpoints.store.root, Path))
        self._trainer, self._patches, self._checkpoints = trainer, patches, checkpoints
        self._loading = patches.enter_context(ExitStack())
        self._loading.enter_context(phase("load"))
        patches.enter_context(checkpoints.opened(trainer.args.device, snapshot_budget))
        self._manager = checkpoints.manager
        self._resumed = checkpoints.load(requested)
        save_requested()  # Takes SIGTERM over, before any loader worker is forked.
        with self._manager.failing_together():
            self._batch = GlobalBatch(trainer, patches, checkpoints, self._resumed, global_batch)
        self._state = RankState(trainer, self._manager.ranks, self._resumed)
        self._save_checkpoint: Method = trainer._save_checkpoint
        self._epoch = self._steps_in_epoch = 0
        """Where the training is. The Trainer works that out from its step, which a short epoch upsets."""
        self._is_finished = self._repeats_epoch_hooks = False
        self._follows_epoch = self._has_gradients = self._is_save_due = False

    def run(self, train: Method, *arguments: Any, **keywords: Any) -> Any:
        trainer, patches = self._trainer, self._patches
        patches.set(trainer.args, save_total_limit=None)  # With 1, it would end by removing the newest.
        if self._resumed:
            patches.set(trainer.args, eval_on_start=False)
        # The loader finds its own place, and the random state is restored once it has.
        patches.set(transformers.trainer, skip_first_batches=lambda loader, *_: loader)
        patches.set(
            trainer,
            get_resumed_dataloader=lambda loader, *_: loader,
            _load_rng_state=lambda _: None,
            _load_callback_state=self._resume,
        )
        patches.wrap(
            trainer,
            get_train_dataloader=self._build_loader,
            set_initial_training_values=self._note_lengths,
            _load_optimizer_and_scheduler=self._load_optimizer,
            _maybe_log_save_evaluate=self._log_evaluate_and_save,
            _evaluate=self._evaluate,
            log=self._log,
        )
        patches.wrap(
            trainer.callback_handler,
            on_train_begin=self._begin_training,
            on_epoch_begin=self._begin_epoch,
            on_step_begin=self._begin_step,
            on_step_end=self._end_step,
            on_epoch_end=self._end_epoch,
        )
        output = train(self._resumed and str(self._resumed), *arguments, **keywords)
        if isinstance(output, TrainOutput):
            return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))
        return output

    def _build_loader(self, original: Method) -> Any:
        if hasattr(self, "_loader"):  # The script wants one for a purpose of its own.
            return original()
        with self._manager.failing_together():
            self._loader = self._batch.build_loader(original)
        return self._loader

    def _note_lengths(self, original: Method, *arguments: Any, **keywords: Any) -> Any:
        values = original(*arguments, **keywords)
        self._epochs, self._steps_per_epoch, *_, self._max_steps = values
        return values

    def _load_optimizer(self, original: Method, checkpoint: str | None) -> None:
        self._settings = ArgumentOverrides(self._trainer, self._checkpoints, self._max_steps)
        original(checkpoint)
        if checkpoint and self._trainer.is_fsdp_enabled:
            reload_sharded_optimizer(self._trainer, Path(checkpoint), self._manager.ranks)

    def _resume(self) -> None:
        """Steer the Trainer to the saved place. It calls this just after it has loaded its state."""
        state, step = self._trainer.state, self._trainer.state.global_step
        self._state.take_exported()
        with self._manager.failing_together():
            self._find_place()
            is_over = step >= self._max_steps or self._epoch >= self._epochs
            self._is_finished = is_over or self._stays_stopped()
            if self._steps_in_epoch >= self._steps_per_epoch and not self._is_finished:
                raise not_reproducible("an epoch now has fewer steps")
        state.compute_steps(self._trainer.args, self._max_steps)
        state.train_batch_size = self._batch.batch_size
        self._repeats_epoch_hooks = self._steps_in_epoch > 0 and not self._is_finished

        # The Trainer next divides the step into epochs and batches to skip, and then calls this method.
        def put_step_back(*arguments: Any) -> None:
            del state.init_training_references
            state.global_step = step
            state.init_training_references(*arguments)

        epoch, steps = (self._epochs, 0) if self._is_finished else (self._epoch, self._steps_in_epoch)
        state.global_step = epoch * self._steps_per_epoch + steps
        state.init_training_references = put_step_back

    def _find_place(self) -> None:
        args, state, loader = self._trainer.args, self._trainer.state, self._loader
        by_step = divmod(state.global_step, self._steps_per_epoch)
        self._epoch, self._steps_in_epoch = self._checkpoints.notes.get("place", by_step)
        if args.ignore_data_skip:
            self._steps_in_epoch = 0
        elif not self._state.restore_data(loader):
            step_by_epoch = (state.epoch or 0) * self._steps_per_epoch
            if has_length(loader) and abs(step_by_epoch - state.global_step) >= 1:
                raise FolderRefused(
                    f"{self._manager.last_location} was trained with another global batch or dataset, so a "
                    "resume would lose its place in the data: give its global_batch, set "
                    "ignore_data_skip=True, or use --fresh"
                )
            loader.skip(self._steps_in_epoch * (1 if loader.share else args.gradient_accumulation_steps))

    def _stays_stopped(self) -> bool:
        """Return whether a callback's decision to stop holds. For a new run only early stopping's does."""
        if not self._state.had_stopped or self._max_steps > self._trainer.state.max_steps:
            return False
        return not self._manager.is_new_run or any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )

    def _begin_training(self, original: Method, args: Any, state: Any, control: Any) -> Any:
        trainer, manager = self._trainer, self._manager
        require_names(trainer, "_total_loss_scalar", "_globalstep_last_logged")
        is_misplaced = manager.resumed and "init_training_references" in vars(state)
        if not hasattr(self, "_max_steps") or is_misplaced:
            raise unsupported("its training loop is not the standard one")
        if not hasattr(self, "_settings"):
            self._settings = ArgumentOverrides(trainer, self._checkpoints, self._max_steps)
        with manager.failing_together():
            self._base_model = BaseModelState(trainer)
        if self._resumed:
            self._base_model.restore(self._resumed)
            self._apply_changed_settings()
        self._patches.enter_context(self._state.keeping_buckets())
        self._checkpoints.divergence = NonFiniteCheck(trainer.model.named_parameters)
        start_snapshots(trainer, self._checkpoints.snapshots)
        with self._settings.preserved() if self._resumed and not manager.is_new_run else nullcontext():
            control = original(args, state, control)
        self._state.note_callbacks()
        if self._resumed:
            self._state.restore_logged_loss()
            self._patches.wrap(trainer, training_step=self._train_on)
            if self._repeats_epoch_hooks:
                self._state.restore_callbacks()
                self._loader.on_arrival = self._arrive
            else:
                self._arrive()
            self._checkpoints.report_resumed(state.global_step, manager.last_location)
        return control

    def _apply_changed_settings(self) -> None:
        with self._manager.failing_together():
            has_changes = self._settings.apply_changes()
            if self._is_finished:
                self._manager.refuse_idle_rerun(has_changes=has_changes)
                say_on_rank0(f"the training ended at step {self._trainer.state.global_step}: nothing is left")

    def _arrive(self) -> None:
        """Restore what the hooks and the loader have changed on their way to the checkpoint's place."""
        self._state.restore_callbacks()
        self._state.restore_random()

    def _begin_epoch(self, original: Method, *arguments: Any) -> Any:
        repeats, self._repeats_epoch_hooks = self._repeats_epoch_hooks, False
        with self._settings.preserved() if repeats else nullcontext():
            return original(*arguments)

    def _begin_step(self, original: Method, args: Any, state: Any, control: Any) -> Any:
        if not self._loader.weights:
            raise unsupported("it does not train on the loader of get_train_dataloader")
        self._loading.close()
        self._has_gradients, self._follows_epoch = True, False
        estimate_total(state.max_steps)
        progress(state.global_step)
        return original(args, state, control)

    def _train_on(self, original: Method, *arguments: Any, **keywords: Any) -> Any:
        """Carry the loss since the last log over. It comes first in the Trainer's sum, to round alike."""
        loss, unlogged = original(*arguments, **keywords), self._state.take_unlogged_loss()
        return loss.float() + unlogged if unlogged else loss

    def _end_step(self, original: Method, args: Any, state: Any, control: Any) -> Any:
        self._has_gradients = False
        self._steps_in_epoch += 1
        progress(state.global_step)
        return original(args, state, control)

    def _end_epoch(self, original: Method, args: Any, state: Any, control: Any) -> Any:
        self._follows_epoch = True
        # A training that ends inside an epoch goes on from there, if a later run asks for more steps.
        if self._is_at_last_step or not control.should_training_stop:
            self._loader.end_pass(is_at_end=self._is_at_last_step)
            self._epoch, self._steps_in_epoch = self._epoch + 1, 0
        return original(args, state, control)

    @property
    def _is_at_last_step(self) -> bool:
        return self._steps_in_epoch >= self._steps_per_epoch and bool(has_length(self._loader))

    def _evaluate(self, original: Method, *arguments: Any, **keywords: Any) -> Any:
        """Hide the random number that a persistent loader draws in its first pass, and so after a resume."""
        args = self._trainer.args
        seeds = all_seeds(derive_seed(args.seed, self._trainer.state.global_step))
        with seeded(seeds, args.process_index) if args.dataloader_persistent_workers else nullcontext():
            return original(*arguments, **keywords)

    def _log(self, original: Method, logs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        if "train_loss" in logs and self._resumed and self._state.has_whole_loss:
            total = trainer._total_loss_scalar + self._state.take_unlogged_loss()
            logs["train_loss"] = total / max(1, trainer.state.global_step)
        return original(logs, *arguments, **keywords)

    def _log_evaluate_and_save(
        self, original: Method, loss: Any, grad_norm: Any, model: Any, trial: Any, *rest: Any, **keywords: Any
    ) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if unlogged := self._state.take_unlogged_loss():  # The resumed epoch had no step left.
            loss += unlogged

        def postpone(*_: Any, **__: Any) -> None:
            self._is_save_due = True

        with replaced(trainer, _save_checkpoint=postpone), replaced(handler, on_save=lambda *each: each[-1]):
            original(loss, grad_norm, model, trial, *rest, **keywords)
        control, step = trainer.control, trainer.state.global_step
        control.should_save = False
        ends_epoch = control.should_training_stop or control.should_epoch_stop or self._is_at_last_step
        # Before 5, a stream that ends inside an accumulation carries its gradients into the next epoch.
        if (ends_epoch and not self._follows_epoch) or self._has_gradients:
            return
        is_last = control.should_training_stop or self._epoch >= self._epochs
        is_wanted = (is_last and trainer.args.save_strategy != "no") or self._manager.is_milestone(step)
        if save_requested() or is_wanted or self._is_save_due:
            with phase("save"):
                self._save(model, trial, float(loss))
            trainer.control = handler.on_save(trainer.args, trainer.state, control)
            saved(step, self._manager.last_location)
        elif self._checkpoints.snapshots.is_due() and not is_last:
            unlogged_loss = float(loss)  # It waits for the steps that are queued, which are not its cost.
            with phase("save"), leaving_no_trace(trainer):
                self._checkpoints.snapshot(step, self._writer(model, trial, unlogged_loss), self._notes())

    def _save(self, model: Any, trial: Any, unlogged_loss: float) -> None:
        trainer, state = self._trainer, self._trainer.state
        write = self._writer(model, trial, unlogged_loss)
        place = self._checkpoints.save(
            state.global_step, write, self._notes(), lambda: state.best_model_checkpoint
        )
        self._is_save_due = False
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(place)

    def _writer(self, model: Any, trial: Any, unlogged_loss: float) -> Write:
        trainer, state = self._trainer, self._trainer.state
        best, random = state.best_model_checkpoint, self._state.random.state_dict()

        def save_random(original: Method, directory: str) -> None:
            self._state.random.load_state_dict(random)  # Saving the model may have drawn numbers.
            original(directory)

        def write(draft: Path) -> None:
            with Patches() as patches:
                patches.wrap(trainer, _save_rng_state=save_random)
                patches.set(
                    trainer,
                    _push_from_checkpoint=lambda _: None,
                    _get_output_dir=lambda trial: str(draft.parent),
                )
                self._save_checkpoint(model, trial)
            self._base_model.write(draft)
            self._state.write(draft, self._loader, unlogged_loss)
            if state.best_model_checkpoint == str(draft):
                # An undisturbed training would not have had the others to choose from.
                committed = self._checkpoints.committed_path(draft)
                state.best_model_checkpoint = committed if self._is_save_due else best
                if trainer.args.should_save:
                    state.save_to_json(str(draft / TRAINER_STATE_FILE))

        return write

    def _notes(self) -> dict[str, Any]:
        return {**self._batch.notes(), **self._settings.notes(), "place": [self._epoch, self._steps_in_epoch]}


def _check_trainer(trainer: Any, *, is_remote: bool) -> None:
    require_names(trainer, *_TRAINER_NAMES)
    require_names(TrainerState, "compute_steps", "init_training_references")
    require_names(transformers.trainer, "skip_first_batches")
    for name, conflict in {**_CONFLICTS, **(_CONFLICTS_WITH_URLS if is_remote else {})}.items():
        if getattr(trainer.args, name, False):
            raise SessionError(f"{name} {conflict}: turn it off to use RelayCallback")
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise SessionError(
            "the Trainer cannot resume a model that was sharded as it was loaded: shard it with fsdp= in "
            "TrainingArguments, in place of distributed_config"
        )
    if trainer.args.world_size < int(os.environ.get("WORLD_SIZE") or 1):
        raise SessionError("each rank would train alone: on CPUs, set use_cpu=True in TrainingArguments")


def require_names(owner: object, *names: str) -> None:
    """Refuse a version of transformers that lacks one of the names, since patching it would do nothing."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def unsupported(reason: str) -> SessionError:
    return SessionError(
        f"RelayCallback cannot work with this Trainer on transformers {transformers.__version__}, as "
        f"{reason}: use the training loop of transformers {TESTED_VERSIONS}"
    )
