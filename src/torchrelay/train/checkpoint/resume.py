"""Bring a resumed script back to the point at which its checkpoint was saved.

The script runs from its top, and the loops leave out what is done. The code around them runs again, on
objects that are already restored, so they are restored once more when the script arrives.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.restoring import StateRestorer
from torchrelay.train.checkpoint.settings import (
    SettingKey,
    SettingsMerger,
    adding_only_new_groups,
    is_scheduler,
    new_assignments,
    set_in_place,
    settings_by_key,
)
from torchrelay.train.checkpoint.state import TrainingState
from torchrelay.train.checkpoint.stateful import OptimizerState, Stateful
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.reporting import phase, say_on_rank0
from torchrelay.train.runtime.rng import RandomState

SETTINGS = "torchrelay/settings"
ENTRY, EPOCH = "entry", "epoch"
_LOOPS_KEPT = 8


class Resume:
    """Tracks one resume, and the settings that the script gave. Create it before anything is restored."""

    def __init__(self, state: TrainingState, manager: CheckpointManager) -> None:
        self._state, self._manager, self._patches = state, manager, ExitStack()
        objects = state.objects
        self._optimizers = {
            name: each.value for name, each in objects.items() if isinstance(each, OptimizerState)
        }
        plain = {name: each.value for name, each in objects.items() if type(each) is Stateful}
        schedulers = {name: plain.pop(name) for name in list(plain) if is_scheduler(plain[name])}
        self._settings = SettingsMerger({**self._optimizers, **schedulers}, plain)
        self.settings: dict[str, Any] = {"given": self._settings.record(), "assigned": {}}
        """For checkpoints: those at the entry, and those assigned between that and the first loop."""
        self._at_entry: dict[SettingKey, Any] | None = settings_by_key(self._optimizers)
        self._overrides: dict[SettingKey, Any] = {}
        self._restorer: StateRestorer | None = None
        self.has_changes = False

    @property
    def is_under_way(self) -> bool:
        return self._restorer is not None

    def begin(self, restorer: StateRestorer) -> None:
        """Restore the objects. It is a collective."""
        self._restorer = restorer
        restorer.restore()
        for each in self._state.optimizers:
            if each.has_added_groups:
                self._patches.enter_context(adding_only_new_groups(each.value))
        saved = restorer.extra(SETTINGS) or {"given": None, "assigned": {}}
        self._recorded, self.settings["assigned"] = saved["given"], saved["assigned"]
        if not self._manager.is_new_run and self._recorded:
            self.settings["given"] = self._recorded
        changes = self._apply_changed_settings()
        for change in changes:
            say_on_rank0(change)
        self.has_changes, self._at_entry = bool(changes), settings_by_key(self._optimizers)
        restorer.note_restored()

    def at_boundary(self) -> None:
        """At the first boundary, record what the script has assigned to its optimizers since the entry."""
        if self._at_entry is None:
            return
        before, self._at_entry, manager = self._at_entry, None, self._manager
        if self._restorer is None or manager.is_new_run:
            after, recorded = settings_by_key(self._optimizers), self.settings["assigned"]
            self._overrides = new_assignments(
                before, after, recorded, has_new_arguments=manager.has_new_arguments
            )
            recorded.update(self._overrides)

    def finish(self, *, restores: bool = True) -> None:
        """End the resume, where the checkpoint was saved. It is a collective."""
        assert self._restorer
        if restores:
            with phase("load"):
                is_new_run = self._manager.is_new_run
                if self._restorer.restore_again(everything=is_new_run) and is_new_run:
                    self._apply_changed_settings()
            for (name, group, key), value in self._overrides.items():
                set_in_place(self._optimizers[name].param_groups[group], key, value)
        self.close()

    def close(self) -> None:
        self._patches.close()
        self._restorer = None

    def _apply_changed_settings(self) -> list[str]:
        manager, changes = self._manager, []
        if manager.is_new_run:
            has_new_arguments = manager.has_new_arguments
            manager.ranks.run_on_all(
                lambda: changes.extend(
                    self._settings.apply_changes(self._recorded, to_others=has_new_arguments)
                )
            )
            return manager.ranks.gather_and_broadcast(lambda: changes, lambda lists: max(lists, key=len))
        return changes


class RandomMarks:
    """Saves the random state at the entry, at the epoch's start and after the last few loops.

    Code that a resume runs again, such as a split of the data, then draws the same numbers.
    """

    def __init__(self, random: RandomState) -> None:
        self._random = random
        self.states: dict[str, dict[str, Any]] = {}

    def load(self, own: dict[str, Any], other: dict[str, Any] | None) -> None:
        """Load saved marks.

        After a resize, only generators that equal those of the old rank `other` are kept.
        """
        self.states = (
            own
            if other is None
            else {place: _common(each, other.get(place, {})) for place, each in own.items()}
        )

    def record(self, place: str) -> None:
        self.states[place] = self._random.state_dict()
        for old in [each for each in self.states if each not in (ENTRY, EPOCH)][:-_LOOPS_KEPT]:
            del self.states[old]

    def replay(self, place: str) -> None:
        self._random.load_state_dict(self.states.get(place, {}))


def _common(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {stream: each for stream, each in one.items() if digest(each) == digest(other.get(stream))}
