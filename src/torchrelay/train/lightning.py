"""For Lightning's `Trainer`, from `lightning` or `pytorch_lightning`.

trainer = Trainer(**topology(), callbacks=[RelayCallback()])
trainer.fit(model, loader, ckpt_path=last_checkpoint())
"""

from __future__ import annotations

import os
import sys
import zipfile
from contextlib import ExitStack
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.selection import ResumeOptions
from torchrelay.train.data.batch_samplers import RestOfEpoch, install
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.arguments import seconds
from torchrelay.train.runtime.reporting import phase, progress
from torchrelay.train.runtime.save_requests import save_requested, saved
from torchrelay.train.runtime.save_schedule import SaveSchedule

# Each package takes only its own callbacks, so follow the script.
if "lightning" in sys.modules or ("pytorch_lightning" not in sys.modules and find_spec("lightning")):
    from lightning.pytorch.callbacks import Callback, Checkpoint
else:
    from pytorch_lightning.callbacks import Callback, Checkpoint

__all__ = ["RelayCallback", "last_checkpoint", "topology"]

_FILE = "lightning.ckpt"


def topology() -> dict[str, int]:
    """This attempt's `num_nodes` and `devices`, for the Trainer. Empty without a launcher."""
    if "WORLD_SIZE" not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        return {}
    size, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if size % devices:
        raise SessionError(f"{size} ranks are not {devices} a pod: Lightning needs the same number in each")
    return {"num_nodes": size // devices, "devices": devices}


def last_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """The last complete checkpoint in `folder`, by default the job's output, for `ckpt_path`.

    One behind a URL is fetched, and the path is that of the copy. In a folder where the callback has saved
    none, it is the newest whole `.ckpt` file that Lightning itself left there.
    """
    checkpoints = FrameworkCheckpoints(folder, _is_finished, ResumeOptions.of())
    if found := checkpoints.last():
        return str(found / _FILE)
    files = root.glob("*.ckpt") if isinstance(root := checkpoints.store.root, Path) else ()
    whole = filter(zipfile.is_zipfile, files)  # torch.save writes a zip's index last.
    newest = max(whole, key=lambda file: file.stat().st_mtime_ns, default=None)
    return str(newest) if newest else None


def _is_finished(checkpoint: Path) -> bool:
    return zipfile.is_zipfile(checkpoint / _FILE)


class RelayCallback(Callback):  # type: ignore[misc]
    """Reports steps and phases, saves now and then and at the end, and on SIGTERM saves and exits with 143.

    `folder` is by default the job's output. `save_every` is a duration, a count of steps or None, and `keep`
    is how many checkpoints stay. `eval_hang_after` is `--hang-after` for validation, tests and prediction.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        save_every: str | timedelta | int | None = "10m",
        keep: int = 3,
        eval_hang_after: str | timedelta | None = None,
    ) -> None:
        if eval_hang_after is not None:
            seconds(eval_hang_after, "eval_hang_after")
        self._checkpoints = FrameworkCheckpoints(folder, _is_finished, ResumeOptions.of(keep=keep))
        self._schedule, self._eval_hang_after = SaveSchedule(save_every), eval_hang_after
        self._fit, self._phase = ExitStack(), ExitStack()
        self._samples_at_a_time = 0
        """In one batch of every rank, or 0 if that is unknown."""

    def state_dict(self) -> dict[str, Any]:
        return {"samples_at_a_time": self._samples_at_a_time}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._samples_at_a_time = state_dict["samples_at_a_time"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.world_size < int(os.environ.get("WORLD_SIZE") or 1):
            launch = "" if topology() else ", and start the script with torchrun"
            raise SessionError(f"each rank would train alone: use Trainer(**topology()){launch}")
        self._enter_phase("load")
        self._fit.enter_context(self._checkpoints.opened())
        save_requested()  # Takes SIGTERM over. Lightning will call this handler after its own.
        # Its own starts a broadcast in the middle of a step, and then exits with 0.
        trainer._signal_connector._sigterm_notifier_fn = lambda *_: None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter_phase("load")
        place = Path(trainer.ckpt_path) if trainer.ckpt_path else None
        if place and place.name == _FILE:
            self._checkpoints.load(place.parent)
        loader = _plain_loader(trainer)
        before = self._samples_at_a_time
        self._samples_at_a_time = (getattr(loader, "batch_size", 0) or 0) * trainer.world_size
        if place:
            save_requested()  # Nothing has moved, so a request needs no new checkpoint.
            saved(trainer.global_step, f"{self._checkpoints.manager.last_place}/{_FILE}")
            _leave_finished_epoch(trainer.fit_loop)
            if loader is not None:
                _find_place_in_epoch(trainer, loader, before, self._samples_at_a_time)
        saver = _Saver(self._checkpoints, self._schedule, trainer.global_step)
        trainer.callbacks.append(saver)
        self._fit.callback(lambda: trainer.callbacks.remove(saver))

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._phase.close()
        progress(trainer.global_step)

    def on_validation_start(self, *_: Any) -> None:
        self._enter_phase("eval", self._eval_hang_after)

    def on_validation_end(self, *_: Any) -> None:
        self._phase.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, *_: Any, **__: Any) -> None:
        self._phase.close()
        self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._phase.close()
        self._fit.__exit__(type(exception), exception, exception.__traceback__)

    def _enter_phase(self, name: str, hang_after: str | timedelta | None = None) -> None:
        self._phase.close()
        self._phase.enter_context(phase(name, hang_after))


class _Saver(Checkpoint):  # type: ignore[misc]
    """Lightning calls a `Checkpoint` last, so a stop skips no other callback, nor the module's epoch end.

    It joins once training starts: among the script's callbacks it would displace the default ModelCheckpoint.
    """

    def __init__(self, checkpoints: FrameworkCheckpoints, schedule: SaveSchedule, step: int) -> None:
        self._checkpoints, self._schedule = checkpoints, schedule
        self._step = step
        schedule.restart(step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """Not while gradients accumulate. An epoch's last step waits for its validation."""
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        progress(self._step)
        if has_stepped and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        """A stop may still come before the script ends, and it then runs again."""
        self._save(trainer)

    def _save_if_due(self, trainer: Any) -> None:
        if save_requested() or self._schedule.is_due(trainer.global_step, self._checkpoints.manager.ranks):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        step = trainer.global_step
        with phase("save"):
            place = self._checkpoints.save(
                step, lambda draft: trainer.save_checkpoint(draft / _FILE, weights_only=False), {}
            )
        self._schedule.restart(step)
        saved(step, f"{place}/{_FILE}")


def _plain_loader(trainer: Any) -> Any:
    """The training's loader, if it has batches of indices and no state of its own."""
    loader = trainer.train_dataloader
    is_plain = (
        isinstance(loader, DataLoader)
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
        and not hasattr(loader, "load_state_dict")
    )
    return loader if is_plain else None


def _leave_finished_epoch(loop: Any) -> None:
    """With `max_steps`, Lightning would enter it again, find it empty, and count that as another epoch."""
    epochs = loop.epoch_progress
    is_over = (
        loop.epoch_loop.batch_progress.is_last_batch and epochs.current.processed == epochs.current.ready
    )
    if loop.restarting and is_over:
        if epochs.total.completed < epochs.total.processed:
            epochs.increment_completed()
        loop.epoch_loop.restarting = loop._restarting = False
        for each in (loop, loop.epoch_loop):
            each.reset_restart_stage()


def _find_place_in_epoch(trainer: Any, loader: Any, samples_before: int, samples_now: int) -> None:
    """Lightning counts on from the checkpoint, but reads from the epoch's start, and so drops its end."""
    loop = trainer.fit_loop
    batches, done = loop.epoch_loop.batch_progress, 0
    if loop.epoch_loop.restarting and not batches.is_last_batch:
        done = batches.current.ready
        if samples_before and samples_now and samples_before != samples_now:
            done = min(done * samples_before // samples_now, trainer.num_training_batches - 1)
            done -= done % trainer.accumulate_grad_batches
            batches.current.increment_by(done - batches.current.ready)
    if hasattr(loader.sampler, "set_epoch"):  # Workers read ahead before Lightning sets it.
        loader.sampler.set_epoch(loop.epoch_progress.current.processed)
    install(loader, RestOfEpoch(loader.batch_sampler, done))
    iter(loop._data_fetcher)
