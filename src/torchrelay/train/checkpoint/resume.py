"""Bring a resumed script back to the point at which its checkpoint was saved.

The script runs from its top, and the loops leave out what is done. The code around them runs again, on
objects that are already restored, so they are restored once more when the script arrives.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import chain
from typing import Any, Collection, Sequence

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo
from torchrelay.train.checkpoint import skeleton
from torchrelay.train.checkpoint.deduplication import own_keys, partition_key
from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.settings import (
    SettingKey,
    SettingsMerger,
    adding_only_new_groups,
    is_scheduler,
)
from torchrelay.train.checkpoint.skeleton import LoadTarget, key_of
from torchrelay.train.checkpoint.state import GRADIENTS, RANDOM, UNSAVED, RankComparison, TrainingState
from torchrelay.train.checkpoint.stateful import GeneratorState, OptimizerState, Stateful, StateMismatch
from torchrelay.train.checkpoint.tensor_files import StateReader, TensorReader
from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.ranks import DataParallel, RankGroup, is_sharded, local_of
from torchrelay.train.runtime.reporting import phase, say_on_rank0
from torchrelay.train.runtime.rng import RandomState, derive_seed, group_to_reseed, seed_generator

SETTINGS = "torchrelay/settings"
ENTRY, EPOCH = "entry", "epoch"
_LOOPS_KEPT = 8


class Resume:
    """Tracks one resume, and the settings that the script gave. Create it before anything is restored."""

    def __init__(self, state: TrainingState, manager: CheckpointManager) -> None:
        self._state, self._manager, self._patches = state, manager, ExitStack()
        objects = state.objects
        optimizers = {name: each.value for name, each in objects.items() if isinstance(each, OptimizerState)}
        plain = {name: each.value for name, each in objects.items() if type(each) is Stateful}
        schedulers = {name: plain.pop(name) for name in list(plain) if is_scheduler(plain[name])}
        self._settings = SettingsMerger({**optimizers, **schedulers}, plain)
        self.settings: dict[str, Any] = {"given": self._settings.record(), "assigned": {}}
        """For checkpoints: those at the entry, and those assigned between that and the first loop."""
        self._at_entry: dict[SettingKey, Any] | None = self._settings.optimizer_settings()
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
        self.has_changes, self._at_entry = bool(changes), self._settings.optimizer_settings()
        restorer.note_restored()

    def at_boundary(self) -> None:
        """At the first boundary, record what the script has assigned to its optimizers since the entry."""
        if self._at_entry is None:
            return
        before, self._at_entry, manager = self._at_entry, None, self._manager
        if self._restorer is None or manager.is_new_run:
            recorded = self.settings["assigned"]
            self._settings.note_assignments(before, recorded, has_new_arguments=manager.has_new_arguments)

    def finish(self, *, restores: bool = True) -> None:
        """End the resume, where the checkpoint was saved. It is a collective."""
        assert self._restorer
        if restores:
            with phase("load"):
                is_new_run = self._manager.is_new_run
                if self._restorer.restore_again(everything=is_new_run) and is_new_run:
                    self._apply_changed_settings()
            self._settings.apply_assignments()
        self.close()

    def close(self) -> None:
        self._patches.close()
        self._restorer = None

    def _apply_changed_settings(self) -> list[str]:
        if not self._manager.is_new_run:
            return []
        to_others = self._manager.has_new_arguments
        return self._manager.ranks.gather_and_broadcast(
            lambda: self._settings.apply_changes(self._recorded, to_others=to_others),
            lambda lists: max(lists, key=len),
        )


class RandomSnapshots:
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
        self.states = own
        if other is not None:
            self.states = {place: _common(each, other.get(place, {})) for place, each in own.items()}

    def record(self, place: str) -> None:
        self.states[place] = self._random.state_dict()
        for old in [each for each in self.states if each not in (ENTRY, EPOCH)][:-_LOOPS_KEPT]:
            del self.states[old]

    def replay(self, place: str) -> None:
        self._random.load_state_dict(self.states.get(place, {}))


def _common(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {stream: each for stream, each in one.items() if digest(each) == digest(other.get(stream))}


class StateRestorer:
    """Restores on entry, and again at the place of the resume whatever the script has changed since."""

    def __init__(
        self,
        state: TrainingState,
        checkpoint: CheckpointInfo,
        ranks: RankGroup,
        layout: DataParallel,
        comparison: RankComparison,
        reader: StateReader | None = None,
    ) -> None:
        """The checkpoint's files are read, unless it comes with a `reader`."""
        self._state, self._ranks, self._layout, self._comparison = state, ranks, layout, comparison
        self._path, self._manifest = checkpoint.path, checkpoint.manifest
        given = self._manifest.notes.get("partitions")
        old = given or [0] * self._manifest.world_size
        is_repartitioned = bool(given and layout.is_given and old != layout.partitions)
        self.is_resized = len(old) != ranks.size or is_repartitioned
        now = layout.partitions if self.is_resized else old
        self._keeps_partitions = max(old) == max(now)
        own = self._partition = now[ranks.rank]
        self._sources = [ranks.rank]
        """The old ranks whose state this rank may take."""
        if self.is_resized:
            self._sources = [
                rank for rank, each in enumerate(old) if each == own or not self._keeps_partitions
            ]
        self._seed = derive_seed(self._manifest.seed, checkpoint.step)
        ranks.run_on_all(lambda: self._open(reader or TensorReader.of(self._path)))

    def restore(self) -> None:
        """Restore the objects and the random state. It is a collective."""
        state, ranks = self._state, self._ranks
        objects = {name: each for name, each in state.objects.items() if name in self._manifest.objects}
        if self.is_resized:
            own = {key: digest(each.get()) for key, each in objects.items() if type(each) is GeneratorState}
            self._live_generators = ranks.gather_and_broadcast(lambda: own, list)
            saved = self._skeletons(RANDOM, range(self._manifest.world_size))
            state.random.load_resized(
                [self._join(each) for each in saved], ranks, self._seed, self._layout.known_rank
            )
            self.random = state.random.state_dict()
        else:
            self.random = self.extra(RANDOM)
        ranks.run_on_all(lambda: self._restore(objects))
        state.random.load_state_dict(self.random)

    def note_restored(self) -> None:
        self._signatures = self._state.signatures(by_content=True)

    def restore_again(self, *, everything: bool) -> bool:
        """Restore the random state, and each object that has changed, or `everything` if any has.

        Return whether any had. It is a collective.
        """
        state, now = self._state, self._state.signatures(by_content=True)
        names = [name for name in now if name in self._manifest.objects]
        changed = [name for name in names if now[name] != self._signatures[name]]
        # Some rank's `load_state_dict` may be a collective.
        everyones = set(chain(*self._ranks.gather_and_broadcast(lambda: changed, list)))
        if everyones:
            self._ranks.run_on_all(
                lambda: self._restore([name for name in names if everything or name in everyones])
            )
        state.random.load_state_dict(self.random)
        return bool(everyones)

    def extra(self, name: str, source: int = 0) -> Any:
        """Return this rank's part of what the Session saved for itself, or None if there is none.

        After a resize it is the first old rank's, or with a `source` of -1 the last one's.
        """
        if name not in self._manifest.objects:
            return None
        return self._join(self._skeletons(name, [self._sources[source]])[0])

    def _open(self, reader: StateReader) -> None:
        self._reader, saved = reader, self._manifest.objects
        left_out = self._manifest.notes.get("read_by_batches", ())
        for name in self._state.objects.keys() - saved.keys() - {GRADIENTS, UNSAVED, *left_out}:
            raise FolderRefused(f"{self._path} holds no {name}: leave that out, or use --fresh to start anew")
        for name in saved.keys() - self._state.objects.keys():
            if not name.startswith("torchrelay/"):
                say_on_rank0(f"the checkpoint's {name} is not restored, and will not be saved again")
        self._own_keys = {key.rpartition("@")[0] for key in self._reader.stored if "@rank" in key}
        self._partitioned = {key.rpartition("@")[0] for key in self._reader.stored if "@partition" in key}

    def _restore(self, names: Collection[str]) -> None:
        statistics = self._state.statistics() if self.is_resized else set()
        for name in names:
            try:
                self._restore_object(name, statistics)
            except (StateMismatch, RuntimeError, ValueError, KeyError) as error:
                reason = " ".join(str(error).split())
                raise FolderRefused(
                    f"{name} does not fit the one in {self._path} ({reason}): use --fresh to start anew"
                ) from error

    def _restore_object(self, name: str, statistics: set[str]) -> None:
        stateful, targets = self._state.objects[name], {}

        def tensor_for(target: LoadTarget) -> Any:
            stored, is_own = self._stored_key(target.key, statistics)
            shape, dtype = self._reader.describe(stored)
            if is_own and (tensor := _sharded_like(target, shape, dtype)) is not None:
                targets[stored] = local_of(tensor)
            else:
                tensor = targets[stored] = target.allocate(shape, dtype)
            return tensor

        saved = self._skeletons(
            name, self._sources[:1] if name == UNSAVED else self._sources, distinct=stateful.is_by_name
        )
        if self.is_resized and not stateful.is_by_name and name != UNSAVED:
            if isinstance(stateful, GeneratorState):
                return self._restore_generator(name, stateful)
            if name in self._state.reshard:
                return stateful.set(self._state.reshard[name]([self._join(each) for each in saved]))
            is_unproven = self._manifest.world_size == 1 and name in self._comparison.rank_local
            if is_unproven or self._state.is_loader(name) or len(set(map(digest, saved))) > 1:
                raise self._cannot_reshard(name, f"give Session reshard={{{name!r}: function}}, or ")
        chosen = stateful.select(saved, lambda key: self._is_elsewhere(key_of(name, (key,))))
        joined = skeleton.join(chosen, stateful, tensor_for, self._state.random.gpu)
        self._reader.fill(targets)
        return stateful.set(joined)

    def _restore_generator(self, name: str, generator: GeneratorState) -> None:
        saved = self._skeletons(name, range(self._manifest.world_size))
        live = [each.get(name) for each in self._live_generators]
        group = group_to_reseed(list(map(digest, saved)), live, self._ranks.rank, self._layout.known_rank)
        if group is None:
            generator.set(self._join(saved[0]))
        else:
            seed_generator(generator.value, derive_seed(self._seed, name, group))

    def _is_elsewhere(self, key: str) -> bool:
        """Return whether an entry that this rank lacks is no loss: another has it, or it is no tensor."""
        return self.is_resized and (key in self._comparison.keys or key not in self._reader.stored)

    def _stored_key(self, key: str, statistics: set[str]) -> tuple[str, bool]:
        """Return the key of this rank's tensor in the files, and whether that holds its local part alone."""
        stored, rank = self._reader.stored, self._ranks.rank
        if not self.is_resized:
            if own := next((each for each in own_keys(key, rank) if each in stored), None):
                return own, True
        elif key not in statistics:
            is_partitioned = key in self._partitioned and not self._keeps_partitions
            # One rank cannot have shown which of its tensors are its own, but the new ranks do.
            is_own_now = self._manifest.world_size == 1 and key in self._comparison.own_keys
            if key in self._own_keys or is_partitioned or is_own_now:
                raise self._cannot_reshard(key)
        of_partition = partition_key(key, self._partition)
        return of_partition if self._keeps_partitions and of_partition in stored else key, False

    def _cannot_reshard(self, what: str, fix: str = "") -> FolderRefused:
        size = self._manifest.world_size
        return FolderRefused(
            f"each rank has its own {what}, so {self._path} cannot be resumed on {self._ranks.size} ranks "
            f"in this layout: {fix}run it as it was saved, on {size}"
        )

    def _skeletons(self, name: str, ranks: Sequence[int], *, distinct: bool = False) -> list[Any]:
        keys = [self._manifest.objects[name][rank] for rank in ranks]
        loaded = {key: skeleton.load(self._reader.read_bytes(key)) for key in dict.fromkeys(keys)}
        return list(loaded.values()) if distinct else [loaded[key] for key in keys]

    def _join(self, bare: Any) -> Any:
        return skeleton.join_inline(bare, self._state.random.gpu)


def _sharded_like(target: LoadTarget, shape: torch.Size, dtype: torch.dtype) -> Any:
    """Return a DTensor whose local part has this shape, or None if the tensor is not sharded."""
    if not target.sharded_by:
        return None
    for model in (target.live, target.parameter):
        if is_sharded(model) and local_of(model).shape == shape:
            return model if model is target.live else torch.empty_like(model.detach(), dtype=dtype)
    raise StateMismatch(f"its {target.key} is sharded in another way")
