"""The public API for the Hugging Face Trainer: `RelayCallback` and `last_checkpoint`."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.manager import ResumeOptions
from torchrelay.train.errors import SessionError
from torchrelay.train.hf.state import is_complete
from torchrelay.train.hf.training import TrainerPatch
from torchrelay.train.runtime.config import positive, seconds, share
from torchrelay.train.runtime.metrics import log_numbers_among
from torchrelay.train.runtime.patching import Patches
from torchrelay.train.runtime.reporting import phase
from torchrelay.train.storage.remote import is_url

_trainings: Counter[str] = Counter()
"""How many trainings this process has begun, by directory."""


def last_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """Return the last complete checkpoint in `folder`, by default the job's output.

    One behind a URL is fetched, and the path is that of the copy.
    """
    found = FrameworkCheckpoints(folder, is_complete, ResumeOptions.of()).last()
    return str(found) if found else None


class RelayCallback(TrainerCallback):  # type: ignore[misc]
    """Resumes the training, commits every save whole, and on SIGTERM saves and raises SystemExit(143).

    `folder` is a path or URL for the checkpoints, by default `output_dir`. `global_batch` is the samples in a
    step at every size: by default the checkpoint's, and without one what the arguments come to.
    `eval_hang_after` is `--hang-after` for evaluation and prediction. The others are as for a Session, but a
    script with save code of its own gets snapshots only if it gives `snapshot_budget`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        global_batch: int | None = None,
        eval_hang_after: str | timedelta | None = None,
        fresh: bool = False,
        resume_from: int | str | os.PathLike[str] | None = None,
        keep_every: int | None = None,
        snapshot_budget: float | None = None,
    ) -> None:
        if global_batch is not None:
            positive("global_batch", global_batch)
        if eval_hang_after is not None:
            seconds(eval_hang_after, "eval_hang_after")
        self._directory, self._global_batch, self._eval_hang_after = folder, global_batch, eval_hang_after
        self._options = ResumeOptions.of(fresh=fresh, resume_from=resume_from, keep_every=keep_every)
        self._snapshot_budget = None if snapshot_budget is None else share("snapshot_budget", snapshot_budget)
        self._is_training = False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if is_url(os.fspath(args.output_dir)):
            raise SessionError("output_dir cannot be a URL: make it a directory, and use RelayCallback(URL)")
        trainer = _calling_trainer()
        train = trainer.train

        @wraps(train)
        def relayed_train(resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
            if keywords.get("trial") is not None:
                raise SessionError("RelayCallback cannot resume a hyperparameter search: run a job per trial")
            checkpoints = self._checkpoints_for(trainer.args, resume_from_checkpoint)
            requested = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            with Patches() as patches:
                patches.set(self, _is_training=True)
                training = TrainerPatch(
                    trainer, patches, checkpoints, requested, self._global_batch, self._snapshot_budget
                )
                return training.run(train, *arguments, **keywords)

        trainer.train = relayed_train
        evaluating = phase("eval", self._eval_hang_after)
        trainer.evaluate, trainer.predict = evaluating(trainer.evaluate), evaluating(trainer.predict)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_training:
            raise SessionError("RelayCallback was added too late: pass it in Trainer(callbacks=[...])")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._is_training or state.global_step:  # Before that, the step to resume from is not known.
            log_numbers_among(state.global_step, logs or {})

    def _checkpoints_for(self, args: Any, resume_from_checkpoint: Any) -> FrameworkCheckpoints:
        """Give each later training of a script a directory of its own, unless it resumes the first."""
        options = replace(self._options, keep=max(0, args.save_total_limit or 0) or None)
        folder = os.fspath(self._directory or args.output_dir)
        first = FrameworkCheckpoints(folder, is_complete, options)
        root = str(first.store.root)
        goes_on = resume_from_checkpoint is True or first.has_offered(Path(resume_from_checkpoint or ""))
        if _trainings[root] and goes_on:
            return first
        _trainings[root] += 1
        if _trainings[root] == 1:
            return first
        options = replace(options, fresh=options.fresh or bool(options.resume_from), resume_from="")
        return FrameworkCheckpoints(f"{folder.rstrip('/')}/train-{_trainings[root]}", is_complete, options)


def _calling_trainer() -> Any:
    """Return the Trainer up the stack. Callbacks are given everything but the trainer itself."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise SessionError("RelayCallback belongs in transformers.Trainer(callbacks=[...])")
    return frame.f_locals["self"]
