"""`FitPatch`: saves and resumes one call of `Trainer.fit`, by wrapping methods of its loops.

No hook of Lightning's comes after all of a step's work: validation, a plateau scheduler and other callbacks
may follow. So a checkpoint is saved just before a batch is fetched, or else after the training's last hook.

A resume runs `on_train_start`, and the start of the saved epoch, again for what they set up. Then it loads
the checkpoint once more, to undo what they changed a second time.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from torchrelay.train.checkpoint.divergence import NonFiniteCheck
from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints, Write
from torchrelay.train.checkpoint.plain_state import PlainState
from torchrelay.train.lightning.checkpoint import (
    FILE,
    SavedCheckpoint,
    require_resizable,
    start_snapshots,
    write_checkpoint,
)
from torchrelay.train.lightning.data import TrainingData
from torchrelay.train.lightning.internals import pl, unsaved_objects
from torchrelay.train.lightning.state import CallbackState, OptimizerChanges, RunningMetrics
from torchrelay.train.runtime.gradients import GradientTracker
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.reporting import estimate_total, phase, progress, say_on_rank0
from torchrelay.train.runtime.rng import RandomState, derive_seed, draw_seeds, seeded
from torchrelay.train.runtime.save_coordinator import SaveSchedule, save_requested, saved
from torchrelay.train.snapshots.tier import UNSAVED_SECONDS

Method = Callable[..., Any]


class FitPatch:
    """Patches the Trainer until `stack` closes. Create it in the callback's `setup`. It is a collective."""

    _optimization: OptimizerChanges
    """Once the strategy is set up."""

    def __init__(
        self,
        callback: Any,
        trainer: Any,
        checkpoints: FrameworkCheckpoints,
        schedule: SaveSchedule,
        source: SavedCheckpoint | None,
        stack: ExitStack,
    ) -> None:
        self._callback, self._trainer, self._checkpoints = callback, trainer, checkpoints
        self._schedule, self._source, self._stack = schedule, source, stack
        self._manager = manager = checkpoints.manager
        self._saved = state = source.state if source else {}
        self._saved_ranks = source.saved_ranks if source else None
        self._is_new_run = source is not None and (manager.is_new_run or manager.resumed is None)
        self._random = RandomState(trainer.strategy.root_device)
        drawn = draw_seeds()["torch"]
        self._seed = state["seed"] if state else manager.ranks.run_on_rank0(lambda: drawn)
        self.data = TrainingData(
            trainer, self._seed, state.get("data"), saved_ranks=self._saved_ranks, is_new_run=self._is_new_run
        )
        self._random_at_epoch_start = self._random.state_dict()
        self._metrics, self._monitors = RunningMetrics(trainer), CallbackState(trainer)
        self._gradients: GradientTracker | None = None
        self._resume: LoopProgress | None = None
        """From the start of a resumed loop until it is back at the checkpoint's place."""
        self._weights_only: bool | None = None
        self._batches_waited = 0
        self._has_unsaved_work = False
        stack.callback(self.data.close)
        self._wrap()

    def _wrap(self) -> None:
        trainer = self._trainer
        loop, connector = trainer.fit_loop, trainer._checkpoint_connector
        wrappers: list[tuple[Any, str, Method]] = [
            (trainer.strategy, "setup", self._set_up_strategy),
            (connector, "_restore_modules_and_callbacks", self._restore_modules),
            (connector, "restore_training_state", self._restore_training_state),
            (loop, "setup_data", self.data.setup),
            (loop, "on_run_start", self._start_training),
            (loop, "on_advance_start", self._start_epoch),
            (loop.epoch_loop, "on_run_start", self._start_reading),
            (loop.epoch_loop, "advance", self._train_batch),
            (loop.epoch_loop.val_loop, "run", self._validate),
            (loop, "on_advance_end", self._end_epoch),
            (loop, "on_run_end", self._end_training),
        ]
        patches = self._stack.enter_context(Patches())
        for owner, name, wrapper in wrappers:
            patches.wrap(owner, **{name: partial(self._unless_tuning, wrapper)})
        patches.wrap(loop, run=self._run)

    @property
    def _is_tuning(self) -> bool:
        """Whether a finder of a learning rate or batch size runs the loops. Those set the callbacks aside."""
        return self._callback not in self._trainer.callbacks

    def _unless_tuning(self, wrapper: Method, method: Method, *arguments: Any, **options: Any) -> Any:
        return method(*arguments, **options) if self._is_tuning else wrapper(method, *arguments, **options)

    def _set_up_strategy(self, setup: Method, trainer: Any) -> None:
        with self._manager.failing_together():
            require_resizable(trainer, self._saved_ranks, self._saved.get("own_parameters", []))
        setup(trainer)
        self._attributes = PlainState(unsaved_objects(trainer))
        saved_state = self._saved.get("optimization")
        self._optimization = OptimizerChanges(
            trainer, self._manager, saved_state, is_new_run=self._is_new_run
        )

    def _restore_modules(self, _: Method, __: Any = None, weights_only: bool | None = None) -> None:
        """Load the checkpoint that was chosen, in place of `ckpt_path`."""
        connector = self._trainer._checkpoint_connector
        if self._source:
            self._weights_only = weights_only
            self._load_modules()
            if not self._source.is_committed:  # The manager announces its own.
                step = connector._loaded_checkpoint["global_step"]
                say_on_rank0(f"resuming from step {step}: {self._source.path}")

    def _load_modules(self) -> None:
        assert self._source
        connector, manager = self._trainer._checkpoint_connector, self._manager
        if hasattr(self, "_optimization"):  # A sharded strategy loads its optimizers with the model.
            self._optimization.add_groups()
        self._source.load(connector, self._weights_only)
        # A branch of another training must not replace that one's best models.
        if manager.resumed and not (self._is_new_run and manager.options.resume_from):
            self._monitors.keep_directories(connector._loaded_checkpoint, even_if_given=not self._is_new_run)
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()

    def _restore_training_state(self, restore: Method) -> None:
        trainer = self._trainer
        is_loaded = trainer._checkpoint_connector._loaded_checkpoint
        # A finder may have loaded a checkpoint of its own.
        if self._source and not (is_loaded and trainer.ckpt_path == self._source.path):
            self._load_modules()
        self._optimization.add_groups()
        restore()
        if self._source:
            trainer.fit_loop.epoch_loop.val_loop._restarting = True  # It has had its sanity check.

    def _run(self, run: Method) -> None:
        trainer, loop, source = self._trainer, self._trainer.fit_loop, self._source
        if self.data.is_in_use == self._is_tuning:
            loop._combined_loader = None
        if self._is_tuning:
            run()
            return
        self._callback.enter_phase("load")
        self._schedule.restart(trainer.global_step, self._checkpoints.notes.get(UNSAVED_SECONDS, 0))
        if source and self._saved:
            self._monitors.load_decision(self._saved["monitors"])
            self._metrics.load_last_values(self._saved["metrics"])
            self._manager.ranks.run_on_all(lambda: self._monitors.restore_best(source.directory))
        if source:
            reopens = self._saved.get("is_cut_short", False) and not _must_stop(trainer)
            self._resume = LoopProgress(loop, reopens=reopens)
        with self._manager.failing_together():
            loop.setup_data()
        run()
        if self._resume:  # Nothing was left to train.
            self._arrive(has_run_hooks=False)
            with self._manager.failing_together():
                self._manager.refuse_idle_rerun(has_changes=self._optimization.has_changes)

    def _start_training(self, run_hooks: Method) -> None:
        module = self._trainer.lightning_module
        with self._optimization.noting_assignments(), self._running_again():
            run_hooks()
        if self._resume and not self._resume.is_in_epoch:
            self._arrive(has_run_hooks=bool(self._saved))
        self._checkpoints.divergence = NonFiniteCheck(module.named_parameters)
        start_snapshots(self._trainer, self._checkpoints.snapshots)
        if not module.automatic_optimization:
            self._gradients = GradientTracker(
                self._trainer.optimizers, lambda: dict(module.named_parameters())
            )
            self._gradients.start()
            self._stack.callback(self._gradients.stop)

    def _start_epoch(self, run_hooks: Method) -> None:
        now = self._random_at_epoch_start = self._random.state_dict()
        if self._resume and self._saved:
            self._random_at_epoch_start = self._saved["random_at_epoch_start"]
            self._random.load_state_dict(self._random_at_epoch_start)
        with self._running_again():
            run_hooks()
        if self._resume and self._saved:  # A resize goes by how the script has seeded each rank.
            self._random.load_state_dict(now)

    def _running_again(self) -> Any:
        return self._optimization.keeping_groups() if self._resume else nullcontext()

    def _start_reading(self, start: Method, fetcher: Any) -> None:
        start(fetcher)
        estimate_total(_total_steps(self._trainer))
        if (resume := self._resume) is None:
            self.data.begin_epoch()
            return
        before = self._callback.loaded_samples_at_a_time
        with self._manager.failing_together():
            self._manager.ranks.run_on_all(
                lambda: resume.restore(self.data.begin_epoch(resume.batches_done, before))
            )
        self._arrive(has_run_hooks=True)

    def _arrive(self, *, has_run_hooks: bool) -> None:
        """End a resume, at the place where its checkpoint was saved. It is a collective."""
        assert self._source
        trainer, source, ranks, self._resume = self._trainer, self._source, self._manager.ranks, None
        # DDP has given every rank the weights of rank 0.
        has_own_weights = any(path[0] == "state_dict" for path in self._saved.get("entries", ()))
        if ranks.gather_and_broadcast(
            lambda: has_own_weights or (has_run_hooks and _has_start_hooks(trainer)), any
        ):
            self._load_modules()
            trainer._checkpoint_connector.restore_precision_plugin_state()
            trainer._checkpoint_connector.restore_optimizers_and_schedulers()
            trainer._checkpoint_connector.resume_end()
        with self._manager.failing_together():
            ranks.run_on_all(self._optimization.restore)
        if self._saved:
            self._monitors.load_state_dict(self._saved["monitors"])
            self._attributes.load_state_dict(
                self._saved["attributes"], has_new_arguments=self._manager.has_new_arguments
            )
        if self._saved_ranks:
            metrics = source.of_all_ranks("metrics")
            self._metrics.load(metrics[ranks.rank :: ranks.size], metrics[0])
            seed = derive_seed(self._seed, trainer.global_step)
            self._random.load_resized(source.of_all_ranks("random"), ranks, seed, self.data.rank)
        elif self._saved:
            self._metrics.load([self._saved["metrics"]], self._saved["metrics"])
            self._random.load_state_dict(self._saved["random"])
        self._checkpoints.report_resumed(trainer.global_step, source.place)

    def _train_batch(self, advance: Method, fetcher: Any) -> None:
        self._metrics.add_carried()
        if self._has_unsaved_work:
            self._save_if_due()
        if self._gradients:
            self._gradients.begin_step()
        advance(fetcher)
        if self._gradients:
            self._gradients.end_step()
        self._has_unsaved_work = True
        progress(self._trainer.global_step)
        if not self._trainer.lightning_module.automatic_optimization:
            estimate_total(_total_steps(self._trainer))

    def _validate(self, run: Method) -> Any:
        """Run it under seeds of its own: a loader with persistent workers draws only in its first pass."""
        with seeded(draw_seeds(), 0):
            return run()

    def _end_epoch(self, run_hooks: Method) -> None:
        self.data.end_epoch()
        with self._metrics.completed():
            run_hooks()

    def _end_training(self, run_hooks: Method) -> None:
        """Save, since a stop may still come before the script ends, and it then runs again."""
        run_hooks()
        save_requested()
        self._save(is_last=True)

    def _save_if_due(self) -> None:
        """Save or take a snapshot, if one is wanted here and no gradient is pending. It is a collective."""
        inner, step, manager = self._trainer.fit_loop.epoch_loop, self._trainer.global_step, self._manager
        if not (inner._accumulated_batches_reached() and self.data.is_settled(inner.batch_idx + 1)):
            return
        is_save = save_requested() or manager.is_milestone(step) or self._schedule.is_due(step, manager.ranks)
        if not (is_save or self._checkpoints.snapshots.is_due()):
            return
        gradients, waited = self._gradients, self._batches_waited
        self._batches_waited += 1
        if gradients and not manager.ranks.gather_and_broadcast(lambda: gradients.is_settled(waited), all):
            return
        self._batches_waited = 0
        if is_save:
            self._save(is_last=False)
        else:
            with self._writer(is_last=False) as write:
                self._checkpoints.snapshot(step, write, {UNSAVED_SECONDS: self._schedule.unsaved_seconds})

    def _save(self, *, is_last: bool) -> None:
        step = self._trainer.global_step
        with self._writer(is_last=is_last) as write:
            place = self._checkpoints.save(step, write, {})
        self._has_unsaved_work = False
        self._schedule.restart(step)
        saved(step, f"{place}/{FILE}")

    @contextmanager
    def _writer(self, *, is_last: bool) -> Iterator[Write]:
        """Yield what writes a checkpoint of this place."""
        trainer, ranks, random = self._trainer, self._manager.ranks, self._random.state_dict()
        has_batches_left = not trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        is_cut_short = is_last and has_batches_left and _must_stop(trainer)

        def write(draft: Path) -> None:
            state = {
                "monitors": self._monitors.state_dict(),  # First, as it uses the training's own group.
                "seed": self._seed,
                "random": random,
                "random_at_epoch_start": self._random_at_epoch_start,
                "data": self.data.state_dict(in_epoch=is_cut_short or not is_last),
                "is_cut_short": is_cut_short,
                "attributes": self._attributes.state_dict(),
                "metrics": self._metrics.state_dict(),
                "optimization": self._optimization.state_dict(),
            }
            write_checkpoint(trainer, draft, state, ranks)
            ranks.run_on_all(lambda: self._monitors.save_best(draft))

        with phase("save"):
            yield write
        self._random.load_state_dict(random)  # A hook of the save may have drawn numbers.


def _total_steps(trainer: Any) -> float:
    """Estimate the last `global_step`. With manual optimization, a batch adds any number of steps to it."""
    total: float = trainer.estimated_stepping_batches
    done = trainer.fit_loop.epoch_loop.batch_progress.total.completed
    if done and trainer.max_epochs > 0 and not trainer.lightning_module.automatic_optimization:
        total = trainer.num_training_batches * trainer.max_epochs * max(trainer.global_step, 1) / done
    return min(total, trainer.max_steps) if trainer.max_steps > 0 else total


def _must_stop(trainer: Any) -> bool:
    return bool(trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)


def _has_start_hooks(trainer: Any) -> bool:
    """Return whether any hook that a resume runs again may have changed what the checkpoint holds."""
    kinds = pl.callbacks
    passive = (
        kinds.ProgressBar,
        kinds.ModelCheckpoint,
        kinds.Timer,
        kinds.LearningRateMonitor,
        kinds.ModelSummary,
    )
    owners = [(each, pl.Callback) for each in trainer.callbacks if not isinstance(each, passive)]
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
        for owner, base in (*owners, (trainer.lightning_module, pl.LightningModule))
        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start")
    )


class LoopProgress:
    """Sets Lightning's loop counters to a checkpoint's position. Create it once the loops' state is loaded.

    Lightning's own restart guesses that position, and then skips or repeats hooks, validation and scheduler
    steps. So it is off: the loops enter the saved epoch as a new one, and get their counts back. `reopens`
    continues an epoch that the training's end had cut short.
    """

    def __init__(self, loop: Any, *, reopens: bool) -> None:
        inner, epochs = loop.epoch_loop, loop.epoch_progress
        self._batches = batches = inner.batch_progress
        if reopens:
            epochs.total.processed -= 1
            epochs.current.processed -= 1
        self.is_in_epoch = epochs.current.ready > epochs.current.processed
        has_begun = epochs.current.started == epochs.current.ready
        # Only a checkpoint that was saved from inside a hook has counters that disagree.
        if self.is_in_epoch and has_begun and batches.is_last_batch:
            self.is_in_epoch = False
            epochs.increment_processed()
        if batches.total.completed < batches.total.processed:
            inner._batches_that_stepped += 1
        for each in (epochs.total, epochs.current, batches.total, batches.current):
            each.ready = each.started = each.completed = each.processed
        if not has_begun:
            batches.reset_on_run()
        self.batches_done: int = batches.current.ready
        optimizer, validation = inner.automatic_optimization.optim_progress, inner.val_loop.batch_progress
        self._counts = [
            (each, each.state_dict()) for each in (batches, inner.scheduler_progress, optimizer, validation)
        ]
        for each in (loop, inner, inner.val_loop):
            each.on_iteration_done()

    def restore(self, batches_done: int) -> None:
        """Undo the reset at an epoch's start. `batches_done` is another if the batch size has changed."""
        for tracker, state in self._counts:
            tracker.load_state_dict(state)
        self._batches.current.increment_by(batches_done - self.batches_done)
