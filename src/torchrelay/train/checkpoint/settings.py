"""Makes a setting that a new run gives differently, such as the learning rate, take effect after a load.

It is a three-way merge. A checkpoint records the settings that its script gave. Where this script gives the
same, the loaded value stands. Where it gives another and the training had not changed it, the new one is set.
"""

from __future__ import annotations

import copy
import math
import warnings
from bisect import bisect_right
from typing import Any, ContextManager, Mapping, Tuple

import torch
from torch.optim import Optimizer, lr_scheduler

from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.patching import replaced

SettingKey = Tuple[str, int, str]
"""An optimizer's name, a parameter group's index, and a key in that group."""

_NOT_SETTINGS = ("params", "param_names", "_last_lr")
_STATELESS_SCHEDULERS = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


class SettingsMerger:
    """The settings of optimizers and schedulers, by name. Create it before their state is loaded.

    `others` are more objects with a `state_dict`. Only their floats count, since an integer may be a seed.
    """

    def __init__(self, objects: Mapping[str, Any], others: Mapping[str, Any] | None = None) -> None:
        self._objects, self._others = dict(objects), dict(others or {})
        self._given = {name: copy.deepcopy(_state_of(each)) for name, each in self._objects.items()}
        self._given.update({name: _floats_of(each) for name, each in self._others.items()})
        self.optimizers = {name: each for name, each in objects.items() if isinstance(each, Optimizer)}
        self._overrides: dict[SettingKey, Any] = {}

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps for `apply_changes`. It can be written as JSON."""
        return {name: _plain(state) for name, state in self._given.items()}

    def apply_changes(self, recorded: Mapping[str, Any] | None, *, to_others: bool = True) -> list[str]:
        """Set what differs from the loaded checkpoint's record, and return a line about each change.

        It raises FolderRefused for a change that cannot take effect. Call it only for a new run: a job that
        restarts must go on as it was. Format 1 has no record, and shows only its initial rates.
        """
        changes: list[str] = []
        for name, value in {**self._objects, **(self._others if to_others else {})}.items():
            given = self._given[name]
            before = recorded.get(name) if recorded is not None else _inferred(value, given)
            if before is None or before == _plain(given):
                continue
            if before.get("class") != given.get("class"):
                raise _conflict(name, before["class"], given["class"])
            if isinstance(value, Optimizer):
                _merge_groups(name, value, before["groups"], given["groups"], changes)
            else:
                old, new = (before, given) if name in self._others else (before["state"], given["state"])
                value.load_state_dict(_merge(name, old, new, value.state_dict(), changes))
        # No record shows whether a function has changed.
        if changes or (to_others and any(map(_has_function, self._objects.values()))):
            self.refresh_rates()
        return changes

    def optimizer_settings(self) -> dict[SettingKey, Any]:
        return {
            (name, index, key): value
            for name, optimizer in self.optimizers.items()
            for index, group in enumerate(_group_settings(optimizer))
            for key, value in group.items()
        }

    def note_assignments(
        self, before: Mapping[SettingKey, Any], recorded: dict[SettingKey, Any], *, has_new_arguments: bool
    ) -> None:
        """Add to `recorded` the settings that the script has assigned since `before`, and that it lacks.

        With the same arguments, one that both runs assigned is the same code, such as `lr *= 0.5`.
        """
        for key, value in self.optimizer_settings().items():
            is_new = key not in recorded or (has_new_arguments and recorded[key] != value)
            if is_new and before.get(key, value) != value:
                recorded[key] = self._overrides[key] = value

    def apply_assignments(self) -> None:
        """Set again what `note_assignments` has added, after a load has overwritten it."""
        for (name, group, key), value in self._overrides.items():
            set_in_place(self.optimizers[name].param_groups[group], key, value)

    def refresh_rates(self) -> None:
        """Have each scheduler that can work out the present rate from its settings alone do so."""
        schedulers = [each for each in self._objects.values() if is_scheduler(each)]
        for scheduler in schedulers:
            groups = scheduler.optimizer.param_groups
            if sum(each.optimizer is scheduler.optimizer for each in schedulers) == 1:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # `get_lr` warns outside `step`.
                    for group, rate in zip(groups, _closed_form_rates(scheduler)):
                        set_in_place(group, "lr", rate)
            if hasattr(scheduler, "_last_lr"):
                scheduler._last_lr = [copy.deepcopy(group["lr"]) for group in groups]


def _closed_form_rates(scheduler: Any) -> list[Any]:
    """Return the present rates, or none if they depend on the earlier ones."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        active = bisect_right(scheduler._milestones, scheduler.last_epoch)
        return _closed_form_rates(scheduler._schedulers[active])
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        parts = [(_closed_form_rates(each), getattr(each, "base_lrs", [])) for each in scheduler._schedulers]
        factors = [[rate / (base or 1) for rate, base in zip(*each)] for each in parts]
        return [base * math.prod(each) for base, *each in zip(parts[0][1], *factors)]
    if isinstance(scheduler, _STATELESS_SCHEDULERS):
        return list(scheduler.get_lr())
    return list(getattr(scheduler, "_get_closed_form_lr", list)())


def is_scheduler(value: object) -> bool:
    return not isinstance(value, Optimizer) and isinstance(getattr(value, "optimizer", None), Optimizer)


def set_in_place(group: dict[str, Any], key: str, value: Any) -> None:
    """Set an optimizer's setting. A tensor is refilled, since a captured CUDA graph reads that very one."""
    old = group.get(key)
    if isinstance(old, torch.Tensor) and isinstance(value, (torch.Tensor, int, float)):
        old.detach().copy_(torch.as_tensor(value, dtype=old.dtype))
    else:
        group[key] = value


def _group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each parameter group's settings as plain values."""
    return list(_plain(_state_of(optimizer)["groups"]))


def adding_only_new_groups(optimizer: Optimizer) -> ContextManager[None]:
    """Have `add_param_group` pass over a restored group, while the code that added it runs again."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        present = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if not all(id(each[-1] if isinstance(each, tuple) else each) in present for each in parameters):
            add({**param_group, "params": parameters})

    return replaced(optimizer, add_param_group=add_param_group)


def _has_function(scheduler: Any) -> bool:
    inner = getattr(scheduler, "_schedulers", ())
    return isinstance(scheduler, lr_scheduler.LambdaLR) or any(map(_has_function, inner))


def _state_of(value: Any) -> dict[str, Any]:
    if not isinstance(value, Optimizer):
        return {"class": type(value).__name__, "state": value.state_dict()}
    groups = [{key: each[key] for key in each if key not in _NOT_SETTINGS} for each in value.param_groups]
    inner = getattr(value, "optim", None) or getattr(value, "optimizer", None)  # As ZeRO and Accelerate wrap.
    return {"class": type(inner or value).__name__, "groups": groups}


def _floats_of(value: Any) -> dict[str, float]:
    state = value.state_dict()
    return (
        {key: each for key, each in state.items() if type(each) is float} if isinstance(state, dict) else {}
    )


def _inferred(value: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """Return the settings that a checkpoint with no record must have begun with, as far as it shows them."""
    before: dict[str, Any] = _plain(given)
    if isinstance(value, Optimizer):
        for old, loaded in zip(before["groups"], _group_settings(value)):
            old.update({key: loaded[key] for key in ("initial_lr",) if key in old and key in loaded})
    elif "base_lrs" in before.get("state", ()):
        before["state"]["base_lrs"] = _plain(value.base_lrs)
    return before


def _merge_groups(
    name: str, optimizer: Optimizer, before: list[Any], given: list[Any], changes: list[str]
) -> None:
    if len(before) != len(given):
        raise _conflict(f"{name}'s number of parameter groups", len(before), len(given))
    for old, new, group in zip(before, given, optimizer.param_groups):
        # Under a scheduler the rate is the scheduler's, and what the script gave is the initial one.
        base = "initial_lr" if "initial_lr" in old and "initial_lr" in new else "lr"
        if old.get(base) and old[base] != _plain(new[base]):
            changes.append(f"{name}'s lr is now {float(new[base]):g}, and was {old[base]:g}")
            is_unscaled = _plain(group["lr"]) == old[base]
            set_in_place(group, "lr", new[base] if is_unscaled else group["lr"] * (new[base] / old[base]))
            if base != "lr":
                set_in_place(group, base, new[base])
        done = ("lr", base) if old.get(base) else ()
        for key in (key for key in new if key in old and key in group and key not in done):
            set_in_place(group, key, _merge(f"{name}'s {key}", old[key], new[key], group[key], changes))


def _merge(name: str, before: Any, given: Any, loaded: Any, changes: list[str]) -> Any:
    if before == _plain(given):
        return loaded
    if isinstance(given, dict) and isinstance(loaded, dict) and set(before or ()) == set(_plain(given)):
        shared = [key for key in given if key in loaded and key not in _NOT_SETTINGS]
        merged = copy.copy(loaded)
        for key in shared:
            merged[key] = _merge(f"{name}'s {key}", before[str(key)], given[key], loaded[key], changes)
        return merged
    if _plain(loaded) in (before, _plain(given)):
        changes.append(f"{name} is now {_plain(given)}, and was {before}")
        return copy.deepcopy(given)
    are_lists = all(isinstance(each, list) for each in (before, given, loaded))
    if are_lists and len(before) == len(given) <= len(loaded):
        return [*(_merge(name, *each, changes) for each in zip(before, given, loaded)), *loaded[len(given) :]]
    raise _conflict(name, before, _plain(given))


def _plain(value: Any) -> Any:
    """Return it in JSON's types, with None for what has no such form."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items() if key not in _NOT_SETTINGS}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return value if isinstance(value, (bool, int, float, str)) and value == value else None


def _conflict(name: str, before: object, given: object) -> FolderRefused:
    return FolderRefused(
        f"{name} was {before} and is now {given}, which cannot take effect in the middle of a training: "
        "change it back, or use --fresh to start anew"
    )
