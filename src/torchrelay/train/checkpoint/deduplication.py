"""Decides, from digests, which tensors the ranks have in common and who writes each. Pure.

A tensor is stored once under its key, such as `model.0.weight`, in shards if it is sharded. Where ranks hold
something else under the same key, that is stored beside it:

    KEY@partition2    what the third model-parallel partition holds, such as a pipeline stage
    KEY@rank5         rank 5's own
    KEY@replica5      rank 5's copy of a shard that should be replicated, and has drifted
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, Sequence


class Shard(NamedTuple):
    """What one rank holds under a key: a whole tensor, or its part of a DTensor."""

    layout: str
    """Shards fit together only if this is equal: the whole tensor's shape and type, and how it is split."""
    offsets: tuple[int, ...]
    digest: bytes
    size: int
    mesh: int | None = None
    """The lowest rank of a DTensor's mesh."""


def partition_key(key: str, partition: int) -> str:
    return f"{key}@partition{partition}"


def own_keys(key: str, rank: int) -> tuple[str, str]:
    return f"{key}@rank{rank}", f"{key}@replica{rank}"


def assign_writers(
    shards_by_rank: Sequence[dict[str, Shard]], partitions: Sequence[int]
) -> list[dict[str, str]]:
    """Return for each rank the keys that it writes, and the key to store each under.

    `partitions` has each rank's. Ranks that hold the same shard share the writing out, about evenly by size.
    """
    holders_by_key: dict[str, dict[int, dict[int, Shard]]] = defaultdict(lambda: defaultdict(dict))
    for rank, shards in enumerate(shards_by_rank):
        for key, shard in shards.items():
            holders_by_key[key][partitions[rank]][rank] = shard
    copies: dict[tuple[str, str, tuple[int, ...]], list[int]] = defaultdict(list)
    for key, by_partition in holders_by_key.items():
        common: dict[tuple[int, ...], Shard] = {}
        for partition, holders in by_partition.items():
            own: dict[tuple[int, ...], Shard] = {}
            fitting = [rank for rank, shard in holders.items() if _join(own, shard)]
            stored = partition_key(key, partition)
            if all(_fits(common, shard) for shard in own.values()):
                common, stored = {**own, **common}, key
            for rank in fitting:
                copies[key, stored, holders[rank].offsets].append(rank)
            for rank in holders.keys() - fitting:
                mesh, first = holders[rank].mesh, own.get(holders[rank].offsets)
                has_drifted = mesh is not None and first is not None and first.mesh == mesh
                copies[key, own_keys(key, rank)[has_drifted], ()].append(rank)
    sizes = {copy: shards_by_rank[ranks[0]][copy[0]].size for copy, ranks in copies.items()}
    loads = [0] * len(shards_by_rank)
    written: list[dict[str, str]] = [{} for _ in shards_by_rank]
    for copy in sorted(copies, key=lambda copy: (len(copies[copy]), -sizes[copy], copy)):
        writer = min(copies[copy], key=loads.__getitem__)
        loads[writer] += sizes[copy]
        written[writer][copy[0]] = copy[1]
    return written


def _fits(tensor: dict[tuple[int, ...], Shard], shard: Shard) -> bool:
    first = next(iter(tensor.values()), shard)
    return first.layout == shard.layout and tensor.get(shard.offsets, shard).digest == shard.digest


def _join(tensor: dict[tuple[int, ...], Shard], shard: Shard) -> bool:
    """Add a shard to those of a tensor, if it fits."""
    return _fits(tensor, shard) and bool(tensor.setdefault(shard.offsets, shard))
