"""What Lightning's checkpoints leave out: running metrics, its callbacks' state and optimizer changes.

Early stopping, a plateau scheduler or `ModelCheckpoint` may go by the metrics, which so decide the ending.
"""

from __future__ import annotations

import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.settings import (
    SettingsMerger,
    adding_only_new_groups,
    is_scheduler,
)
from torchrelay.train.lightning.internals import pl
from torchrelay.train.runtime.reporting import say_on_rank0

_UNSAVED = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)


class RunningMetrics:
    """What `self.log(on_epoch=True)` has summed, the module's TorchMetrics, and the last logged values."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._carried: dict[str, dict[str, Any]] = {}
        """Sums from before the resume, each until its name is logged again."""

    def state_dict(self) -> dict[str, Any]:
        sums = {
            key: _sum_of(each)
            for key, each in self._results.items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        objects = {
            name: {key: getattr(each, key) for key in (*each._defaults, "_update_count")}
            for name, each in self._trainer.lightning_module.named_modules()
            if isinstance(each, Metric) and each._update_count
        }
        last = dict(self._trainer._logger_connector._callback_metrics)
        return {"sums": {**self._carried, **sums}, "objects": objects, "last": last}

    def load_last_values(self, state: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        last = {name: value.to(device) for name, value in state["last"].items()}
        self._trainer._logger_connector._callback_metrics.update(last)

    def load(self, states: Sequence[dict[str, Any]], first: dict[str, Any]) -> None:
        """Take over the states of some ranks, which after a resize may be several or none.

        `first` is rank 0's. Every rank must have each name, since to compute one may be a collective.
        """
        for key in {key: None for each in (first, *states) for key in each["sums"]}:
            if key not in self._results:  # Otherwise a hook has just logged it again.
                sums = [each["sums"][key] for each in states if key in each["sums"]]
                self._carried[key] = reduce(_add, sums) if sums else _emptied(first["sums"][key])
        for name, metric in self._trainer.lightning_module.named_modules():
            if parts := [each["objects"][name] for each in states if name in each["objects"]]:
                _load_metric(metric, parts)

    def add_carried(self) -> None:
        """Add the sums whose names have been logged again. Lightning resets each when it first is."""
        for key in [key for key in self._carried if key in self._results]:
            result = self._results[key]
            _set_sum(result, _add(_sum_of(result), self._carried.pop(key)))

    @contextmanager
    def completed(self) -> Iterator[None]:
        """For an epoch's end, also supply the sums whose names were not logged since the resume."""
        self.add_carried()
        module, carried, self._carried = pl.trainer.connectors.logger_connector.result, self._carried, {}
        for key, saved in carried.items():
            meta = module._Metadata(**saved["meta"])
            meta.sync = module._Sync(self._trainer.strategy.reduce, **saved["sync"])
            self._results[key] = module._ResultMetric(meta, True).to(self._trainer.strategy.root_device)
            _set_sum(self._results[key], saved)
        for each in self._results.values():
            # Lightning averages the ranks' counts in their own type, and an integer would be rounded down.
            if each.is_tensor and each.meta.is_mean_reduction:
                each.cumulated_batch_size = each.cumulated_batch_size.to(each.value.dtype)
        yield
        for key in carried:
            del self._results[key]


def _sum_of(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "meta": {each.name: getattr(meta, each.name) for each in fields(meta) if each.name != "_sync"},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "value": result.value.detach(),
        "count": int(result.cumulated_batch_size) if meta.is_mean_reduction else 0,
    }


def _set_sum(result: Any, total: dict[str, Any]) -> None:
    result.value, result._computed = total["value"].to(result.value.device), None
    result._update_count += 1
    if result.meta.is_mean_reduction:
        result.cumulated_batch_size = torch.tensor(total["count"], device=result.value.device)


def _add(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    combine = {"max": torch.maximum, "min": torch.minimum}.get(one["meta"]["reduce_fx"].__name__, torch.add)
    value = combine(one["value"], other["value"].to(one["value"].device))
    return {**one, "value": value, "count": one["count"] + other["count"]}


def _emptied(total: dict[str, Any]) -> dict[str, Any]:
    """Return a sum that changes no other. An extreme of the same epoch does not."""
    is_extreme = total["meta"]["reduce_fx"].__name__ in ("max", "min")
    return total if is_extreme else {**total, "value": torch.zeros_like(total["value"]), "count": 0}


def _load_metric(metric: Any, parts: list[dict[str, Any]]) -> None:
    for key, combine in metric._reductions.items():
        values = [each[key] for each in parts]
        if isinstance(values[0], list):
            items = [item for each in values for item in each]
            value: Any = [each.to(metric.device) if torch.is_tensor(each) else each for each in items]
        elif len(values) == 1 or combine is None:
            value = values[0].to(metric.device)
        else:
            value = combine(values if combine is dim_zero_cat else torch.stack(values)).to(metric.device)
        setattr(metric, key, value)
    metric._update_count, metric._computed = sum(each["_update_count"] for each in parts), None


class CallbackState:
    """Saves the state of `ModelCheckpoint`, `EarlyStopping` and `Timer` that their `state_dict` leaves out.

    Create it before `ModelCheckpoint.setup` gives each a default `dirpath`.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._savers = self._of_kind(pl.callbacks.ModelCheckpoint)
        self._without_dirpath = [each for each in self._savers if each.dirpath is None]
        self._patience = [(each, each.patience) for each in self._of_kind(pl.callbacks.EarlyStopping)]

    def state_dict(self) -> dict[str, Any]:
        savers = {
            each.state_key: {name: getattr(each, name) for name in _UNSAVED if hasattr(each, name)}
            for each in self._savers
        }
        return {"savers": savers, "should_stop": self._trainer.should_stop, "is_out_of_time": self._is_late()}

    def load_decision(self, state: dict[str, Any]) -> None:
        """Stop if that had been decided, unless for a `max_time` that has been raised since."""
        self._trainer.should_stop = state["should_stop"] and (not state["is_out_of_time"] or self._is_late())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state, after the callbacks have loaded their own."""
        for each in self._savers:
            vars(each).update(state["savers"].get(each.state_key, {}))
        for each, patience in self._patience:  # A setting, which its state overwrites.
            each.patience = patience

    def keep_directories(self, checkpoint: dict[str, Any], *, even_if_given: bool) -> None:
        """Go on in the saved `dirpath`, since in another `ModelCheckpoint` forgets its best.

        By default it has the logger's version in it, which is another in every attempt.
        """
        for each in self._savers if even_if_given else self._without_dirpath:
            saved = checkpoint.get("callbacks", {}).get(each.state_key, {})
            each.dirpath = saved.get("dirpath", each.dirpath)

    def save_best(self, draft: Path) -> None:
        """Copy each best model into a checkpoint. Its file may die with the pod, or be replaced later."""
        for best, copy in self._best_files(draft):
            if best.is_file():
                shutil.copyfile(best, copy)

    def restore_best(self, checkpoint: Path) -> None:
        for best, copy in self._best_files(checkpoint):
            if copy.is_file() and not best.exists():
                best.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, partial := best.with_name(f".{best.name}.partial"))
                partial.rename(best)

    def _best_files(self, checkpoint: Path) -> list[tuple[Path, Path]]:
        return [
            (Path(each.best_model_path), checkpoint / f"best-{number}.ckpt")
            for number, each in enumerate(self._savers if self._trainer.is_global_zero else ())
            if each.monitor and each.best_model_path and "://" not in each.best_model_path
        ]

    def _is_late(self) -> bool:
        left = [each.time_remaining() for each in self._of_kind(pl.callbacks.Timer)]
        return bool(self._trainer.strategy.broadcast(any(each is not None and each <= 0 for each in left)))

    def _of_kind(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, kind)]


class OptimizerChanges:
    """Tracks the optimizers. Create it once they are configured, and before their state is loaded.

    `saved` is a checkpoint's `state_dict`, if it has one.
    """

    def __init__(
        self, trainer: Any, manager: CheckpointManager, saved: dict[str, Any] | None, *, is_new_run: bool
    ) -> None:
        self._module, self._manager, self._is_new_run = trainer.lightning_module, manager, is_new_run
        inner = [getattr(each, "optimizer", each) for each in trainer.optimizers]  # DeepSpeed wraps them.
        optimizers = _named("optimizer", [each for each in inner if isinstance(each, Optimizer)])
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs if is_scheduler(each.scheduler)]
        self._settings = SettingsMerger({**optimizers, **_named("scheduler", schedulers)})
        self._group_counts = {name: len(each.param_groups) for name, each in optimizers.items()}
        self._flags = self._read_flags()
        self._saved = saved or {"settings": None, "assigned": {}, "added_groups": {}, "flags": {}}
        self._assigned = dict(self._saved["assigned"])
        self.has_changes = False

    def state_dict(self) -> dict[str, Any]:
        names = {id(each): name for name, each in self._module.named_parameters()}
        added = {
            name: {
                index: [names.get(id(each)) for each in group["params"]]
                for index, group in enumerate(optimizer.param_groups)
                if index >= self._group_counts[name]
            }
            for name, optimizer in self._settings.optimizers.items()
        }
        return {
            "settings": (not self._is_new_run and self._saved["settings"]) or self._settings.record(),
            "assigned": self._assigned,
            "added_groups": added,
            "flags": {
                key: value for key, value in self._read_flags().items() if self._flags.get(key) != value
            },
        }

    def add_groups(self) -> None:
        """Add the parameter groups that the training had added, without which the state does not load."""
        parameters = dict(self._module.named_parameters())
        for name, optimizer in self._settings.optimizers.items():
            for index, names in self._saved["added_groups"].get(name, {}).items():
                if index == len(optimizer.param_groups) and set(names) <= set(parameters):
                    optimizer.add_param_group({"params": [parameters[each] for each in names]})

    @contextmanager
    def keeping_groups(self) -> Iterator[None]:
        """Keep hooks that run again from adding parameter groups that were already restored."""
        with ExitStack() as stack:
            for optimizer in self._settings.optimizers.values():
                stack.enter_context(adding_only_new_groups(optimizer))
            yield

    @contextmanager
    def noting_assignments(self) -> Iterator[None]:
        """Record what `on_train_start` assigns to an optimizer as settings, which a new run may change."""
        before = self._settings.optimizer_settings()
        yield
        if self._is_new_run or not self._saved["settings"]:
            has_new_arguments = self._manager.has_new_arguments
            self._settings.note_assignments(before, self._assigned, has_new_arguments=has_new_arguments)

    def restore(self) -> None:
        """Restore modes and apply changed settings, after the last load. It may raise FolderRefused."""
        for name, parameter in self._module.named_parameters():
            if ("grad", name) in self._saved["flags"]:
                parameter.requires_grad = self._saved["flags"]["grad", name]
        for name, module in self._module.named_modules():
            module.training = self._saved["flags"].get(("training", name), module.training)
        changes = self._settings.apply_changes(self._saved["settings"]) if self._is_new_run else []
        for change in changes:
            say_on_rank0(change)
        self._settings.apply_assignments()
        self.has_changes = bool(changes)

    def _read_flags(self) -> dict[tuple[str, str], bool]:
        return {
            **{("grad", name): each.requires_grad for name, each in self._module.named_parameters()},
            **{("training", name): each.training for name, each in self._module.named_modules()},
        }


def _named(kind: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{kind} {number}" if number else kind: each for number, each in enumerate(objects)}
