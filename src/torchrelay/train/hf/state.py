"""What a training has that the Trainer's own checkpoint leaves out, or holds but does not restore."""

from __future__ import annotations

import copy
import inspect
import json
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.plain_state import Owners, PlainState
from torchrelay.train.checkpoint.settings import SettingsMerger, is_scheduler, set_in_place
from torchrelay.train.errors import FolderRefused
from torchrelay.train.hf.data import TrainerLoader
from torchrelay.train.runtime.ddp_buckets import BucketOrder
from torchrelay.train.runtime.ranks import RankGroup
from torchrelay.train.runtime.reporting import say_on_rank0
from torchrelay.train.runtime.rng import RandomState, derive_seed

TRAINER_STATE_FILE = "trainer_state.json"
_RANK_FILE = "torchrelay_state_{}.pt"
_GENERATED = ("_step", "_buffered_inputs")
"""Where TRL's online trainers keep the completions that serve several steps."""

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


def is_complete(checkpoint: Path) -> bool:
    """Return whether a checkpoint written without the callback has the last file that rank 0 writes."""
    try:
        json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def reload_sharded_optimizer(trainer: Any, checkpoint: Path, ranks: RankGroup) -> None:
    """Load FSDP's optimizer if that has come back empty. It is a collective.

    Older versions of Accelerate ask a sharded checkpoint only for the state that a new optimizer has.
    """
    shards, optimizer = checkpoint / "optimizer_0", trainer.optimizer.optimizer
    if shards.is_dir() and not ranks.gather_and_broadcast(lambda: bool(optimizer.state), any):
        state = {"optimizer": get_optimizer_state_dict(trainer.model, optimizer)}
        load(state, checkpoint_id=shards)
        set_optimizer_state_dict(trainer.model, optimizer, state["optimizer"])


class RankState:
    """One file for each rank: its place in the data, random state, running loss and callbacks' attributes."""

    def __init__(self, trainer: Any, ranks: RankGroup, checkpoint: Path | None) -> None:
        self._trainer, self._ranks, self._checkpoint = trainer, ranks, checkpoint
        self.random = RandomState(trainer.args.device)
        self._load_trainers_random_state: Callable[[str], None] = trainer._load_rng_state
        size = len(list(checkpoint.glob(_RANK_FILE.format("*")))) if checkpoint else 0
        self._is_resized = size not in (0, ranks.size)
        numbers = [ranks.rank] if size == ranks.size else range(size)
        self._saved = [self._read(number) for number in numbers]
        self._unlogged_loss = sum(each["unlogged_loss"] for each in self._saved) / max(1, len(self._saved))
        self._exported: dict[str, Any] = {}
        self._buckets: list[BucketOrder] = []
        self._attributes = PlainState({})

    @property
    def has_whole_loss(self) -> bool:
        """Whether the running loss covers every step since the first."""
        return bool(self._saved and self._saved[0]["has_whole_loss"]) or not self._checkpoint

    def write(self, draft: Path, loader: TrainerLoader, unlogged_loss: float) -> None:
        trainer = self._trainer
        generated = {name: vars(trainer)[name] for name in _GENERATED if name in vars(trainer)}
        state = {
            "loader": loader.state_dict(),
            "random": self.random.state_dict(),
            "buckets": [each.state_dict() for each in self._buckets],
            "unlogged_loss": unlogged_loss,
            "logged_loss": (trainer._total_loss_scalar, trainer._globalstep_last_logged),
            "has_whole_loss": self.has_whole_loss,
            "attributes": self._attributes.state_dict(),
            "generated": generated if len(generated) == len(_GENERATED) else {},
        }
        torch.save(state, draft / _RANK_FILE.format(self._ranks.rank))

    def restore_data(self, loader: TrainerLoader) -> bool:
        """Restore the loader's position. Return False if the checkpoint has none."""
        if self._saved:
            loader.load_state_dict(self._saved[0]["loader"])
            vars(self._trainer).update(self._saved[0].pop("generated"))
        return bool(self._saved)

    @contextmanager
    def keeping_buckets(self) -> Iterator[None]:
        """Restore DDP's gradient buckets, and record them during the block. It is a collective."""
        modules = self._trainer.model_wrapped.modules()
        self._buckets = [BucketOrder(each) for each in modules if isinstance(each, DistributedDataParallel)]
        saved = self._saved[0]["buckets"] if self._saved and not self._is_resized else ()
        for order, passes in zip(self._buckets, saved):
            order.load_state_dict(passes)
        for order in self._buckets:
            order.start()
        try:
            yield
        finally:
            for order in self._buckets:
                order.stop()

    def restore_logged_loss(self) -> None:
        if self._saved:
            trainer = self._trainer
            trainer._total_loss_scalar, trainer._globalstep_last_logged = self._saved[0]["logged_loss"]

    def take_unlogged_loss(self) -> float:
        """Return the sum of the losses between the last log and the checkpoint, and from then on zero."""
        loss, self._unlogged_loss = self._unlogged_loss, 0.0
        return float(loss)

    def restore_random(self) -> None:
        """Restore the random state. It is a collective."""
        if self._is_resized:
            seed = derive_seed(self._trainer.args.seed, self._trainer.state.global_step)
            self.random.load_resized([each["random"] for each in self._saved], self._ranks, seed)
        else:
            self._load_trainers_random_state(str(self._checkpoint))

    def take_exported(self) -> None:
        """Restore the exportable callbacks in place. Their settings stay as this script gives them."""
        state, trainer = self._trainer.state, self._trainer
        self._exported = state.stateful_callbacks
        self._restore_exported()
        live = [*trainer.callback_handler.callbacks, trainer.control]
        exportable = [each for each in live if isinstance(each, ExportableState)]
        state.stateful_callbacks = type(state)(stateful_callbacks=exportable).stateful_callbacks

    @property
    def had_stopped(self) -> bool:
        """Whether the training was to end at the checkpoint."""
        return bool(self._exported.get("TrainerControl", {}).get("args", {}).get("should_training_stop"))

    def note_callbacks(self) -> None:
        """Record the callbacks' attributes as the baseline.

        Call it after `on_train_begin` has set them up.
        """
        owners: Owners = {name: (each, bool) for name, each in self._plain_callbacks().items()}
        self._attributes = PlainState({**owners, "": (self._trainer, _own_names(self._trainer).__contains__)})

    def restore_callbacks(self) -> None:
        self._restore_exported()
        if self._saved:
            self._attributes.load_state_dict(self._saved[0]["attributes"], has_new_arguments=False)

    def _restore_exported(self) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        for name, states in self._exported.items():
            same_class = [each for each in callbacks if type(each).__name__ == name]
            # With several of one class, every save appends their states to the list.
            latest = states[-len(same_class) :] if isinstance(states, list) else [states]
            for callback, state in zip(same_class, latest):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _plain_callbacks(self) -> dict[str, TrainerCallback]:
        """Return the script's own callbacks that export no state, by a stable name."""
        found: dict[str, TrainerCallback] = {}
        for each in self._trainer.callback_handler.callbacks:
            classes = [kind for kind in type(each).__mro__ if kind not in (TrainerCallback, object)]
            if not any(kind.__module__.startswith(("transformers.", "torchrelay.")) for kind in classes):
                name = type(each).__name__
                found[f"{name}/{sum(key.startswith(f'{name}/') for key in found)}"] = each
        return found

    def _read(self, rank: int) -> dict[str, Any]:
        assert self._checkpoint

        def place(storage: Any, device: str) -> Any:
            return storage if device == "cpu" else storage.to(device=self._trainer.args.device)

        return dict(torch.load(self._checkpoint / _RANK_FILE.format(rank), place, weights_only=False))


def _own_names(trainer: Any) -> set[str]:
    """Return the names that the script's subclass of a Trainer uses, and the libraries' classes do not."""
    own: set[str] = set()
    libraries: set[str] = set()
    for kind in type(trainer).__mro__:
        functions = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
        names = {name for each in functions if inspect.isfunction(each) for name in each.__code__.co_names}
        (libraries if kind.__module__.startswith(("transformers.", "trl.")) else own).update(names)
    return own - libraries


class ArgumentOverrides:
    """Applies changed arguments after a resume. Create it once the optimizer exists, before it is loaded."""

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
