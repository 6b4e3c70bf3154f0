"""The script's objects on this rank: compare them with other ranks', and copy them for a save."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from torchrelay.train.checkpoint import skeleton
from torchrelay.train.checkpoint.deduplication import Shard, assign_writers
from torchrelay.train.checkpoint.skeleton import SplitState, key_of
from torchrelay.train.checkpoint.stateful import (
    CollectionState,
    GeneratorState,
    GradientState,
    LoaderState,
    ModuleState,
    OptimizerState,
    Stateful,
    StateMismatch,
    UnsavedState,
    stateful_of,
)
from torchrelay.train.checkpoint.tensor_files import Shards, sharding_of
from torchrelay.train.checkpoint.tensor_payload import FrozenParameterWriter, StagedState
from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.ddp_buckets import BucketOrder
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.gradients import GradientTracker
from torchrelay.train.runtime.ranks import RankGroup, local_of
from torchrelay.train.runtime.rng import RandomState

GRADIENTS = "torchrelay/gradients"
RANDOM = "torchrelay/random"
UNSAVED = "torchrelay/unsaved"

Reshard = Callable[[list], Any]  # type: ignore[type-arg]


class RankComparison(NamedTuple):
    """How the ranks' objects compare."""

    keys: set[str]
    """The keys of the tensors that any rank holds."""
    own_keys: set[str]
    """The keys of those that differ between the ranks of one partition."""
    rank_local: list[str]
    """The tensors and objects that cannot be resharded for another world size."""
    has_one_model: bool
    """Whether all ranks hold the same tensors, with equal parameters."""


class TrainingState:
    def __init__(self, objects: Mapping[str, object], reshard: Mapping[str, Reshard] | None = None) -> None:
        self._given = {name: value for name, value in objects.items() if value is not None}
        self._modules = {
            name: ModuleState(each) for name, each in self._given.items() if isinstance(each, nn.Module)
        }
        self.objects: dict[str, Stateful] = {
            name: self._modules.get(name) or stateful_of(name, value, self.named_parameters)
            for name, value in self._given.items()
        }
        self.reshard = dict(reshard or {})
        for name in self.reshard:
            if name not in self.objects or self.objects[name].is_by_name:
                raise TypeError(
                    f"reshard names {name}: it takes the Session's objects other than modules and optimizers"
                )
        self.modules = [each for name in self._modules for each in objects[name].modules()]  # type: ignore[attr-defined]
        self.module_names = list(self._modules)
        self.replicas = [each for each in self.modules if isinstance(each, DistributedDataParallel)]
        self.bucket_orders = [BucketOrder(each) for each in self.replicas]
        self.optimizers = [each for each in self.objects.values() if isinstance(each, OptimizerState)]
        self.device = next((each.device for each in self.named_parameters().values()), None)
        self.random = RandomState(self.device)
        self.gradients = GradientTracker([each.value for each in self.optimizers], self.named_parameters)
        self.objects[GRADIENTS] = GradientState(self.gradients.pending_names, self.named_parameters)
        self.objects[UNSAVED] = UnsavedState(
            {
                f"{name}.{path}": each
                for name, top in self._modules.items()
                for path, each in top.value.named_modules()
            }
        )
        self.read_by_batches: set[str] = set()
        """Loaders among the objects whose position `batches` keeps, so that their own state is left out."""

    def start_watching(self) -> None:
        """Hook into the optimizers and DDP, for what their `state_dict` does not tell."""
        self.gradients.start()
        for each in self.bucket_orders:
            each.start()

    def stop_watching(self) -> None:
        self.gradients.stop()
        for each in self.bucket_orders:
            each.stop()

    def named_parameters(self) -> dict[str, torch.Tensor]:
        """Return the parameters of the modules, and the tensors that were given by themselves."""
        found = {
            key_of(name, (key,)): each
            for name, module in self._modules.items()
            for key, each in module.value.named_parameters()
        }
        bare = {name: each for name, each in self._given.items() if isinstance(each, torch.Tensor)}
        return {**found, **bare}

    def is_loader(self, name: str) -> bool:
        return isinstance(self.objects[name], LoaderState)

    def statistics(self) -> set[str]:
        return {key_of(name, (key,)) for name, module in self._modules.items() for key in module.statistics()}

    def leave_to_batches(self, source: object) -> None:
        self.read_by_batches |= {
            name for name, each in self._given.items() if each is source and self.is_loader(name)
        }

    def check_round_trip(self) -> None:
        """Save each object to memory and load it back, so that one which cannot be resumed shows at once."""
        random = self.random.state_dict()
        for name, stateful in self.objects.items():
            if self.is_loader(name) or isinstance(stateful, CollectionState):
                continue
            try:
                self._reload(name, stateful)
            except SessionError:
                raise
            except Exception as error:
                kind = "" if isinstance(error, StateMismatch) else f"{type(error).__name__}: "
                raise SessionError(
                    f"{name} cannot load its own state, so the training could not be resumed: "
                    + " ".join(f"{kind}{error}".split())
                ) from error
        self.random.load_state_dict(random)

    def compare_ranks(self, ranks: RankGroup, partitions: Sequence[int]) -> RankComparison:
        """Compare the objects across the ranks, and find what cannot be pickled. It is a collective."""

        def describe() -> tuple[dict[str, Shard], dict[str, bytes], set[str]]:
            # Asking a DataLoader for its state would start its workers.
            names = [name for name, each in self.objects.items() if not isinstance(each.value, DataLoader)]
            parts = {name: skeleton.split(name, self.objects[name]) for name in names}
            for name, part in parts.items():
                skeleton.dump(name, part.skeleton)
            whole = {name: digest(part.skeleton) for name, part in parts.items() if self._must_be_equal(name)}
            return _describe(parts, compare=ranks.size > 1), whole, self.statistics()

        def compare(offers: list[tuple[dict[str, Shard], dict[str, bytes], set[str]]]) -> RankComparison:
            shards, wholes, statistics = zip(*offers)
            stored = [each for written in assign_writers(shards, partitions) for each in written.items()]
            own = {key for key, where in stored if "@rank" in where[len(key) :]} - set().union(*statistics)
            versions: dict[tuple[str, int], set[bytes]] = {}
            for whole, partition in zip(wholes, partitions):
                for name, version in whole.items():
                    versions.setdefault((name, partition), set()).add(version)
            unlike = {name for (name, _), each in versions.items() if len(each) > 1}
            loaders = {name for name in self.objects if self.is_loader(name) and name not in self.reshard}
            has_one_model = (
                all(each.keys() == shards[0].keys() for each in shards)
                and not own & self.named_parameters().keys()
            )
            return RankComparison(
                {key for key, _ in stored}, own, sorted(own | unlike | loaders), has_one_model
            )

        return ranks.gather_and_broadcast(describe, compare)

    def split(self, extras: Mapping[str, Any]) -> tuple[dict[str, SplitState], dict[str, bytes]]:
        """Return each object's live tensors, and the pickles of all else, with `extras`."""
        names = (name for name in self.objects if name not in self.read_by_batches)
        parts = {name: skeleton.split(name, self.objects[name]) for name in names}
        whole = {**{name: part.skeleton for name, part in parts.items()}, **extras}
        return parts, {name: skeleton.dump(name, each) for name, each in whole.items()}

    def trained_keys(self, parts: Mapping[str, SplitState]) -> set[str]:
        """Return the keys of the parameters and of the optimizers' state."""
        parameters = self.named_parameters()
        return {
            key
            for name, part in parts.items()
            for key in part.tensors
            if key in parameters or isinstance(self.objects[name], OptimizerState)
        }

    def stage(
        self,
        ranks: RankGroup,
        partitions: Sequence[int],
        extras: Mapping[str, Any],
        frozen_files: Mapping[str, FrozenParameterWriter],
    ) -> StagedState:
        """Copy this rank's share of the state to host memory, with `extras`. It is a collective."""
        parts: dict[str, SplitState] = {}
        pickles: dict[str, bytes] = {}

        def describe() -> dict[str, Shard]:
            nonlocal parts, pickles
            parts, pickles = self.split(extras)
            return _describe(parts, compare=ranks.size > 1)

        written = ranks.scatter(describe, lambda offers: assign_writers(offers, partitions))
        tensors = {key: each for part in parts.values() for key, each in part.tensors.items()}

        def take(keys: Iterable[str]) -> dict[str, torch.Tensor]:
            taken = {key: written.pop(key) for key in keys if key in written}
            return {
                where: local_of(tensors[key]) if _is_own(key, where) else tensors[key]
                for key, where in taken.items()
            }

        frozen = {file: take(self._frozen_keys(name, parts[name])) for name, file in frozen_files.items()}
        shards = Shards()
        shards.add(take(list(written)))
        return StagedState(shards, pickles, {file: file.stage(each) for file, each in frozen.items() if each})

    def signatures(self, *, by_content: bool) -> dict[str, bytes]:
        """Return a digest of each object but loaders, to tell later whether the script has changed it.

        Without `by_content` it reads no stored tensor, and sees only changes that autograd would.
        """
        found = {}
        for name in (name for name in self.objects if not self.is_loader(name)):
            bare, tensors = skeleton.split(name, self.objects[name])
            marks = [digest(local_of(each)) if by_content else each._version for each in tensors.values()]
            found[name] = digest([bare, marks])
        return found

    def _reload(self, name: str, stateful: Stateful) -> None:
        bare, tensors = skeleton.split(name, stateful)
        chosen = stateful.select([skeleton.load(skeleton.dump(name, bare))], lambda _: False)
        stateful.set(skeleton.join(chosen, stateful, lambda target: tensors[target.key], self.random.gpu))

    def _frozen_keys(self, name: str, part: SplitState) -> list[str]:
        """Return those of a module's frozen parameters, with what is stored under them, such as scales."""
        parameters = self.objects[name].parameters().items()
        frozen = {key_of(name, key_path) for key_path, each in parameters if not each.requires_grad}
        return [
            key for key in part.tensors if not frozen.isdisjoint(accumulate(key.split("."), "{}.{}".format))
        ]

    def _must_be_equal(self, name: str) -> bool:
        stateful = self.objects[name]
        may_differ = stateful.is_by_name or isinstance(stateful, (GeneratorState, UnsavedState))
        return not (may_differ or name in self.reshard)


def _is_own(key: str, where: str) -> bool:
    return where[len(key) :].startswith(("@rank", "@replica"))


def _describe(parts: Mapping[str, SplitState], *, compare: bool) -> dict[str, Shard]:
    tensors: dict[str, Any] = {key: each for part in parts.values() for key, each in part.tensors.items()}
    shards = {}
    for key, tensor in tensors.items():
        if (sharding := sharding_of(tensor)).offsets is not None:
            local = local_of(tensor)
            content = digest(local.as_subclass(torch.Tensor)) if compare else b""
            shards[key] = sharding.shard(tensor.shape, tensor.dtype, content, local.nbytes)
    return shards
