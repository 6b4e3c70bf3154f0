"""`RelayCallback`, and the two functions that a script uses with it."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.manager import ResumeOptions
from torchrelay.train.errors import SessionError
from torchrelay.train.lightning.checkpoint import FILE, SavedCheckpoint, is_finished, newest_file_in
from torchrelay.train.lightning.fit import FitPatch
from torchrelay.train.lightning.internals import pl, requested_checkpoint, require_private_names
from torchrelay.train.runtime.config import default_directory, seconds, share
from torchrelay.train.runtime.metrics import log_numbers_among
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.reporting import phase, progress
from torchrelay.train.runtime.save_coordinator import SaveSchedule, save_requested

_finished_fits: Counter[str] = Counter()
"""How many calls of `fit` this process has finished, by directory."""


def topology() -> dict[str, int]:
    """Return this attempt's `num_nodes` and `devices`, for the Trainer. Empty without a launcher."""
    if "WORLD_SIZE" not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        return {}
    size, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if size % devices:
        raise SessionError(f"{size} ranks are not {devices} a pod: Lightning needs the same number in each")
    return {"num_nodes": size // devices, "devices": devices}


def last_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """Return the last complete checkpoint in `folder`, by default the job's output, for a `ckpt_path`.

    One behind a URL is fetched, and the path is that of the copy. In a directory where the callback has saved
    none, it is the newest whole `.ckpt` file that Lightning itself left there.
    """
    checkpoints = FrameworkCheckpoints(folder, is_finished, ResumeOptions.of())
    if (finished := _finished_fits[str(checkpoints.store.root)]) > 1:
        checkpoints = FrameworkCheckpoints(_directory_of_fit(folder, finished), is_finished, ResumeOptions())
    if found := checkpoints.last():
        return str(found / FILE)
    return newest_file_in(root) if isinstance(root := checkpoints.store.root, Path) else None


class RelayCallback(pl.Callback):  # type: ignore[misc]
    """Resumes `fit`, saves now and then and at the end, and on SIGTERM saves and exits with 143.

    `folder` is by default the job's output. `save_every` is a duration, a count of steps or None. `keep`,
    `keep_every`, `fresh`, `resume_from` and `snapshot_budget` are as for a Session, but a script with save
    code of its own gets snapshots only if it gives that budget. `eval_hang_after` is `--hang-after` for
    validation, tests and prediction.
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
        eval_hang_after: str | timedelta | None = None,
        snapshot_budget: float | None = None,
    ) -> None:
        if eval_hang_after is not None:
            seconds(eval_hang_after, "eval_hang_after")
        self._directory = default_directory() if folder is None else os.fspath(folder)
        self._options = ResumeOptions.of(
            fresh=fresh, resume_from=resume_from, keep=keep, keep_every=keep_every
        )
        self._root = str(FrameworkCheckpoints(self._directory, is_finished, self._options).store.root)
        self._schedule, self._eval_hang_after = SaveSchedule(save_every), eval_hang_after
        self._snapshot_budget = None if snapshot_budget is None else share("snapshot_budget", snapshot_budget)
        self._stack, self._phase = ExitStack(), ExitStack()
        self._fit: FitPatch | None = None
        self.loaded_samples_at_a_time = 0

    def state_dict(self) -> dict[str, Any]:
        """Return what keeps the place in the data for a checkpoint that `ModelCheckpoint` writes."""
        return {"samples_at_a_time": self._fit.data.samples_at_a_time if self._fit else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loaded_samples_at_a_time = state_dict["samples_at_a_time"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        is_tuner = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage == "predict" or is_tuner:
            return
        require_private_names(trainer)
        patches = self._stack.enter_context(Patches())
        patches.wrap(trainer._logger_connector, log_metrics=partial(self._log, trainer))
        if stage != "fit":
            return
        _require_supported(trainer)
        self.enter_phase("load")
        checkpoints = self._checkpoints_of_this_fit()
        self._stack.enter_context(checkpoints.opened(trainer.strategy.root_device, self._snapshot_budget))
        save_requested()  # Takes SIGTERM over. Lightning will call this handler after its own.
        # Its own starts a broadcast in the middle of a step, and then exits with 0.
        trainer._signal_connector._sigterm_notifier_fn = lambda *_: None
        source = SavedCheckpoint.choose(
            checkpoints, requested_checkpoint(trainer), trainer.strategy.root_device
        )
        self._fit = FitPatch(self, trainer, checkpoints, self._schedule, source, self._stack)

    def _log(self, trainer: Any, log_metrics: Any, metrics: Any, *arguments: Any, **options: Any) -> None:
        # A test may load an earlier checkpoint, whose step would cut the training's series back.
        log_numbers_among(trainer.global_step if self._fit else None, metrics)
        log_metrics(metrics, *arguments, **options)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._phase.close()
        progress(trainer.global_step)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit and (weight := self._fit.data.weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_validation_start(self, *_: Any) -> None:
        self.enter_phase("eval", self._eval_hang_after)

    def on_validation_end(self, *_: Any) -> None:
        self._phase.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, *_: Any, **__: Any) -> None:
        _finished_fits[self._root] += self._fit is not None
        self._fit = None
        self._phase.close()
        self._stack.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._fit = None
        self._phase.close()
        self._stack.__exit__(type(exception), exception, exception.__traceback__)

    def enter_phase(self, name: str, hang_after: str | timedelta | None = None) -> None:
        """Report a phase that lasts until the next one, or the next batch."""
        self._phase.close()
        self._phase.enter_context(phase(name, hang_after))

    def _checkpoints_of_this_fit(self) -> FrameworkCheckpoints:
        """Give each later `fit` a directory of its own, so that a restart finds each as it was."""
        folder, options = self._directory, self._options
        if earlier := _finished_fits[self._root]:
            folder = _directory_of_fit(folder, earlier + 1)
            options = replace(options, fresh=options.fresh or bool(options.resume_from), resume_from="")
        return FrameworkCheckpoints(folder, is_finished, options)


def _directory_of_fit(folder: str | os.PathLike[str] | None, number: int) -> str:
    return f"{(default_directory() if folder is None else os.fspath(folder)).rstrip('/')}/fit-{number}"


def _require_supported(trainer: Any) -> None:
    if trainer.world_size < int(os.environ.get("WORLD_SIZE") or 1):
        launch = "" if topology() else ", and start the script with torchrun"
        raise SessionError(f"each rank would train alone: use Trainer(**topology()){launch}")
    if isinstance(trainer.strategy.launcher, pl.strategies.launchers._MultiProcessingLauncher):
        raise SessionError('ranks that Lightning spawns or forks do not receive SIGTERM: use strategy="ddp"')
    if isinstance(trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
        raise SessionError(
            "AsyncCheckpointIO does not tell when a checkpoint is whole: leave that plugin out"
        )
