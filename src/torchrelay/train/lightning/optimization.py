"""What a training has changed in how it optimizes, and what a new run changes in its settings."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from torch.optim import Optimizer

from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.settings import (
    SettingKey,
    SettingsMerger,
    adding_only_new_groups,
    is_scheduler,
    new_assignments,
    set_in_place,
    settings_by_key,
)
from torchrelay.train.runtime.reporting import say_on_rank0


class Optimization:
    """Tracks the optimizers. Create it once they are configured, and before their state is loaded.

    `saved` is a checkpoint's `state_dict`, if it has one.
    """

    def __init__(
        self, trainer: Any, manager: CheckpointManager, saved: dict[str, Any] | None, *, is_new_run: bool
    ) -> None:
        self._module, self._manager, self._is_new_run = trainer.lightning_module, manager, is_new_run
        inner = [getattr(each, "optimizer", each) for each in trainer.optimizers]  # DeepSpeed wraps them.
        self._optimizers = _named("optimizer", [each for each in inner if isinstance(each, Optimizer)])
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs if is_scheduler(each.scheduler)]
        self._settings = SettingsMerger({**self._optimizers, **_named("scheduler", schedulers)})
        self._group_counts = {name: len(each.param_groups) for name, each in self._optimizers.items()}
        self._flags = self._read_flags()
        self._saved = saved or {"settings": None, "assigned": {}, "added_groups": {}, "flags": {}}
        self._assigned = dict(self._saved["assigned"])
        self._overrides: dict[SettingKey, Any] = {}
        self.has_changes = False

    def state_dict(self) -> dict[str, Any]:
        names = {id(each): name for name, each in self._module.named_parameters()}
        added = {
            name: {
                index: [names.get(id(each)) for each in group["params"]]
                for index, group in enumerate(optimizer.param_groups)
                if index >= self._group_counts[name]
            }
            for name, optimizer in self._optimizers.items()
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
        for name, optimizer in self._optimizers.items():
            for index, names in self._saved["added_groups"].get(name, {}).items():
                if index == len(optimizer.param_groups) and set(names) <= set(parameters):
                    optimizer.add_param_group({"params": [parameters[each] for each in names]})

    @contextmanager
    def keeping_groups(self) -> Iterator[None]:
        """Keep hooks that run again from adding parameter groups that were already restored."""
        with ExitStack() as stack:
            for optimizer in self._optimizers.values():
                stack.enter_context(adding_only_new_groups(optimizer))
            yield

    @contextmanager
    def noting_assignments(self) -> Iterator[None]:
        """Record what `on_train_start` assigns to an optimizer as settings, which a new run may change."""
        before = settings_by_key(self._optimizers)
        yield
        if self._is_new_run or not self._saved["settings"]:
            after, has_new_arguments = settings_by_key(self._optimizers), self._manager.has_new_arguments
            self._overrides.update(
                new_assignments(before, after, self._assigned, has_new_arguments=has_new_arguments)
            )
            self._assigned.update(self._overrides)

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
        for (name, group, key), value in self._overrides.items():
            set_in_place(self._optimizers[name].param_groups[group], key, value)
        self.has_changes = bool(changes)

    def _read_flags(self) -> dict[tuple[str, str], bool]:
        return {
            **{("grad", name): each.requires_grad for name, each in self._module.named_parameters()},
            **{("training", name): each.training for name, each in self._module.named_modules()},
        }


def _named(kind: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{kind} {number}" if number else kind: each for number, each in enumerate(objects)}
