"""Find the newest snapshot of which the ranks together still have every byte, and read it."""

from __future__ import annotations

import pickle
from collections import defaultdict
from typing import Callable, Iterable, NamedTuple, Sequence

import torch

from torchrelay.protocol.checkpoints import CheckpointInfo, CheckpointName, CorruptCheckpoint
from torchrelay.train.checkpoint.tensor_files import TensorReader, sharding_of
from torchrelay.train.runtime.digests import digest
from torchrelay.train.runtime.huge_pages import with_huge_pages
from torchrelay.train.runtime.ranks import RankGroup, local_of
from torchrelay.train.snapshots.file import (
    Record,
    SnapshotFile,
    SnapshotIndex,
    TensorEntry,
    bytes_of,
    pickle_key,
    view_of,
)
from torchrelay.train.snapshots.placement import Content, Host, Share, Source, assign_shares, source_chooser
from torchrelay.train.snapshots.resharding import as_checkpoint, resharding_reader
from torchrelay.train.snapshots.schedule import is_balanced
from torchrelay.train.snapshots.transport import SnapshotTransport

_SMALLEST_SHARED_BYTES = 16 << 10
"""Smaller tensors cost little to copy on every rank, and are often equal only for a while."""


class Recovery(NamedTuple):
    """How one rank resumes from a snapshot."""

    snapshot: SnapshotIndex
    """That of the old rank with the same number. After a resize, the first old rank's."""
    slot: int
    sources: dict[str, Source]
    shares: dict[str, Share] | None
    """For the snapshots to come, as the ranks may be in other pods now. None after a resize."""
    catalog: bytes = b""
    """After a resize: all old ranks' indexes and the places of all copies, pickled once for all ranks."""


class _Holding(NamedTuple):
    slot: int
    record: Record


class _Offer(NamedTuple):
    holdings: list[_Holding]
    problem: str


def comparable(tensors: dict[str, TensorEntry]) -> dict[str, tuple[str, int]]:
    """Return the digest and size of each tensor that is worth sharing out."""
    return {
        key: (each.digest, each.size) for key, each in tensors.items() if each.size >= _SMALLEST_SHARED_BYTES
    }


def find_snapshot(
    ranks: RankGroup,
    files: Sequence[SnapshotFile],
    hosts: Sequence[Host],
    is_wanted: Callable[[CheckpointInfo], bool],
) -> Recovery | str:
    """Return this rank's way to resume, or else why there is none. It is a collective.

    The reason is empty if no rank has any snapshot.
    """
    held: dict[CheckpointName, list[_Holding]] = defaultdict(list)

    def list_names() -> tuple[list[CheckpointName], str]:
        problem = ""
        for slot, file in enumerate(files):
            try:
                for record in (each for each in file.records() if is_wanted(each.snapshot.checkpoint)):
                    held[record.snapshot.checkpoint.name].append(_Holding(slot, record))
            except CorruptCheckpoint as damage:
                problem = _damaged(ranks.rank, damage)
        return list(held), problem

    def merge(lists: list[tuple[list[CheckpointName], str]]) -> tuple[list[CheckpointName], str]:
        names, problems = zip(*lists)
        return sorted(set().union(*names), reverse=True), _first(problems)

    names, problem = ranks.gather_and_broadcast(list_names, merge)
    for name in names:
        found = ranks.scatter(
            lambda: _verify(held[name], files, ranks.rank),  # noqa: B023
            lambda offers: _plan(name, offers, hosts),  # noqa: B023
        )
        if isinstance(found, Recovery):
            return found
        problem = problem or found
    return problem


def _verify(holdings: list[_Holding], files: Sequence[SnapshotFile], rank: int) -> _Offer:
    """Leave out the tensors that fail their checksums."""
    buffer = _buffer_for(
        each.record.snapshot.tensors[key] for each in holdings for key in each.record.offsets
    )
    problem = ""
    for slot, (index, offsets) in holdings:
        for key, offset in list(offsets.items()):
            data = buffer[: index.tensors[key].size]
            try:
                files[slot].read_into(view_of(data), offset)
                _require_intact(data, key, index.tensors[key])
            except CorruptCheckpoint as damage:
                problem = problem or _damaged(rank, damage)
                del offsets[key]
    return _Offer(holdings, problem)


def _plan(name: CheckpointName, offers: list[_Offer], hosts: Sequence[Host]) -> Sequence[Recovery | str]:
    """Return each rank's way to resume from one snapshot, or for all of them why there is none."""

    def refuse(reason: str) -> list[str]:
        return [_first(each.problem for each in offers) or reason] * len(offers)

    by_rank: dict[int, SnapshotIndex] = {}
    copies: dict[Content, list[Source]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        for slot, (index, offsets) in offer.holdings:
            by_rank[index.rank] = index
            for key, offset in offsets.items():
                copies[key, index.tensors[key].digest].append(Source(rank, slot, offset))
    old_size = next(iter(by_rank.values())).checkpoint.manifest.world_size
    for rank in set(range(old_size)) - by_rank.keys():
        return refuse(f"no pod has rank {rank}'s part of step {name.step}")
    indexes = [by_rank[rank] for rank in range(old_size)]
    if not is_balanced(sum(each.balance for each in indexes)):
        return refuse(f"the ranks' replicas differ at step {name.step}")
    for index in indexes:
        for key in (key for key, entry in index.tensors.items() if (key, entry.digest) not in copies):
            return refuse(f"no pod has rank {index.rank}'s {key} of step {name.step}")
    slot = next(each.slot for offer in offers for each in offer.holdings)  # The same on all ranks.
    nearest = source_chooser(copies, hosts)

    def sources(rank: int, index: SnapshotIndex) -> dict[str, Source]:
        return {key: nearest(rank, (key, entry.digest)) for key, entry in index.tensors.items()}

    if old_size != len(offers):
        first, catalog = (
            indexes[0]._replace(checkpoint=as_checkpoint(indexes)),
            pickle.dumps((indexes, copies)),
        )
        return [Recovery(first, slot, sources(rank, first), None, catalog) for rank in range(len(offers))]
    shares = assign_shares([comparable(each.tensors) for each in indexes], hosts)
    return [Recovery(each, slot, sources(each.rank, each), shares[each.rank]) for each in indexes]


class SnapshotReader:
    """A `StateReader` over one old rank's part of a snapshot, whose bytes may be with other ranks."""

    def __init__(
        self,
        recovery: Recovery,
        rank: int,
        files: Sequence[SnapshotFile],
        transport: SnapshotTransport | None,
    ) -> None:
        self._recovery, self._rank, self._entries = recovery, rank, recovery.snapshot.tensors
        self._files, self._transport = files, transport
        self._buffer = _buffer_for(self._entries.values())
        self.stored = self._entries.keys()

    def resharding(self, hosts: Sequence[Host]) -> TensorReader | None:
        """Return a reader over all old ranks' parts, if the job has another size now."""
        if not self._recovery.catalog:
            return None
        indexes, copies = pickle.loads(self._recovery.catalog)
        nearest = source_chooser(copies, hosts)

        def read(key: str, entry: TensorEntry) -> torch.Tensor:
            return self._read_copy(nearest(self._rank, (key, entry.digest)), key, entry, _buffer_for([entry]))

        return resharding_reader(indexes, read)

    def describe(self, key: str) -> tuple[torch.Size, torch.dtype]:
        entry = self._entries[key]
        return entry.shape, entry.dtype

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            entry, local = self._entries[key], local_of(tensor)
            if sharding_of(tensor) != entry.sharding:
                raise ValueError(f"its {key} is sharded in another way")
            is_plain = local.device.type == "cpu" and local.is_contiguous() and local.dtype == entry.dtype
            if entry.size and is_plain and (data := bytes_of(tensor)).data_ptr() == local.data_ptr():
                self._read(key, with_huge_pages(data))
            elif entry.size:
                local.detach().copy_(self._read(key, self._buffer).view(entry.dtype).view(local.shape))

    def read_bytes(self, key: str) -> bytes:
        return bytes(self.view(pickle_key(key)))

    def view(self, key: str) -> memoryview:
        """Return a tensor's bytes, which last until the next read."""
        return view_of(self._read(key, self._buffer))

    def _read(self, key: str, into: torch.Tensor) -> torch.Tensor:
        return self._read_copy(self._recovery.sources[key], key, self._entries[key], into)

    def _read_copy(self, source: Source, key: str, entry: TensorEntry, into: torch.Tensor) -> torch.Tensor:
        (rank, slot, offset), data = source, into[: entry.size]
        if rank == self._rank:
            self._files[slot].read_into(view_of(data), offset)
        else:
            assert self._transport
            self._transport.read_into(view_of(data), offset, rank=rank, slot=slot)
            _require_intact(data, key, entry)
        return data


def _buffer_for(entries: Iterable[TensorEntry]) -> torch.Tensor:
    size = max((each.size for each in entries), default=0)
    return with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))


def _require_intact(data: torch.Tensor, key: str, entry: TensorEntry) -> None:
    if digest(data).hex() != entry.digest:
        raise CorruptCheckpoint(f"{key} fails its checksum")


def _damaged(rank: int, damage: CorruptCheckpoint) -> str:
    return f"rank {rank}'s is damaged: {damage}"


def _first(problems: Iterable[str]) -> str:
    return next(filter(None, problems), "")
