"""Makes a Trainer's changed arguments take effect after a resume, where it would keep the checkpoint's."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Iterator

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.settings import SettingsMerger, is_scheduler, set_in_place
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.reporting import say_on_rank0

_OF_THE_OPTIMIZER = (
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "learning_rate",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "optim",
    "optim_args",
    "weight_decay",
)
_OTHERS = ("data_seed", "label_smoothing_factor", "max_grad_norm", "neftune_noise_alpha", "seed")


class TrainerSettings:
    """Tracks the arguments. Create it once the optimizer and scheduler exist, and before they are loaded."""

    def __init__(self, trainer: Any, checkpoints: FrameworkCheckpoints, max_steps: int) -> None:
        self._trainer, self._manager, self._saved = trainer, checkpoints.manager, checkpoints.notes
        args, objects = trainer.args, {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        # DeepSpeed loads its own optimizer earlier, and that one's state is the tensors too.
        self._settings = SettingsMerger({} if trainer.is_deepspeed_enabled else objects)
        self._arguments = {
            name: str(getattr(value, "value", value) or None)
            for name, value in ((name, getattr(args, name, None)) for name in (*_OF_THE_OPTIMIZER, *_OTHERS))
        }
        self._arguments.update(warmup_steps=str(args.get_warmup_steps(max_steps)), max_steps=str(max_steps))
        self._record = self._settings.record()

    def notes(self) -> dict[str, Any]:
        """Return what a checkpoint keeps for `apply_changes`."""
        return {"settings": self._record, "arguments": self._arguments}

    def apply_changes(self) -> bool:
        """Apply a new run's changed settings, after the load. Return whether there were any."""
        if not self._manager.is_new_run:
            self._record = self._saved.get("settings", self._record)
            return False
        before = self._saved.get("arguments", {})
        changed = [name for name, value in self._arguments.items() if before.get(name, value) != value]
        for name in changed if self._trainer.is_deepspeed_enabled else ():
            if name in _OF_THE_OPTIMIZER:
                raise FolderRefused(
                    f"{name} was {before[name]} and is now {self._arguments[name]}, which cannot take effect "
                    "under DeepSpeed: change it back, or use --fresh to start anew"
                )
        changes = self._settings.apply_changes(self._saved.get("settings"))
        for change in changes:
            say_on_rank0(change)
        if changed:  # The schedule is a function of the arguments, but the next step's rate was loaded.
            self._settings.refresh_rates()
        return bool(changes or changed)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to the rates, for hooks that had already run before the checkpoint."""
        optimizer, scheduler = self._trainer.optimizer, self._trainer.lr_scheduler
        groups = [
            (group, {key: copy.deepcopy(group[key]) for key in group if key != "params"})
            for group in optimizer.param_groups
        ]
        schedule = copy.deepcopy(scheduler.state_dict()) if is_scheduler(scheduler) else None
        yield
        if schedule is not None:
            scheduler.load_state_dict(schedule)
        for group, values in groups:
            for key, value in values.items():
                set_in_place(group, key, value)
