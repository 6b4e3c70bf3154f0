"""Tell data parallelism from model parallelism: which ranks take different samples, and which the same."""

from __future__ import annotations

import sys
from typing import Any, Iterable, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchrelay.train.errors import SessionError
from torchrelay.train.runtime.ranks import RankGroup


class DataParallel(NamedTuple):
    """This rank's position in its data-parallel group."""

    rank: int
    size: int
    partitions: list[int]
    """For each rank of the world, the number of its group. A group replicates one part of the model."""
    is_given: bool

    @property
    def known_rank(self) -> int | None:
        return self.rank if self.is_given else None

    @classmethod
    def of(cls, given: Any, ranks: RankGroup) -> DataParallel:
        """Describe a mesh or a process group, by default the world. It is a collective."""
        if given is None:
            return cls(ranks.rank, ranks.size, [0] * ranks.size, is_given=False)
        groups = ranks.gather_and_broadcast(lambda: members_of(given), _number_groups)
        members = members_of(given)
        return cls(members.index(ranks.rank), len(members), groups, is_given=True)


def members_of(data_parallel: Any) -> list[int]:
    """Return the ranks of a device mesh or a process group, in their order."""
    if hasattr(data_parallel, "mesh"):
        members = list(data_parallel.mesh.flatten().tolist())
    elif isinstance(data_parallel, dist.ProcessGroup):
        members = dist.get_process_group_ranks(data_parallel)
    else:
        members = []
    if not dist.is_initialized() or dist.get_rank() not in members:
        raise SessionError(
            'data_parallel must be a device mesh or a process group with this rank in it, as mesh["dp"]'
        )
    return members


def is_data_parallel(
    modules: Sequence[nn.Module], parameters: Iterable[torch.Tensor], size: int
) -> bool | None:
    """Return whether DDP or FSDP2 makes all ranks replicas of one model, or None if it uses neither."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard") or sys.modules.get(
        "torch.distributed._composable.fsdp"
    )
    has_fsdp = bool(fsdp) and any(isinstance(each, getattr(fsdp, "FSDPModule", ())) for each in modules)
    groups = [each.process_group.size() for each in modules if isinstance(each, DistributedDataParallel)]
    sharded: list[Any] = [each for each in parameters if is_sharded(each)]
    if not (groups or sharded):
        return None
    # FSDP2 shards along its mesh's last dimension, and replicates along the one before.
    return all(each == size for each in groups) and all(
        has_fsdp
        and each.device_mesh.size() == size
        and all(way.is_replicate() for way in each.placements[:-1])
        for each in sharded
    )


def is_sharded(tensor: object) -> bool:
    """Return whether it is a DTensor, without importing that class, whose module has had two names."""
    return hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _number_groups(groups: list[list[int]]) -> list[int]:
    distinct = {tuple(each): None for each in groups}
    if len(set(map(len, distinct))) > 1 or sorted(rank for each in distinct for rank in each) != list(
        range(len(groups))
    ):
        raise SessionError("the ranks' data_parallel groups must be of one size, and must not overlap")
    numbers = {group: number for number, group in enumerate(distinct)}
    return [numbers[tuple(each)] for each in groups]
