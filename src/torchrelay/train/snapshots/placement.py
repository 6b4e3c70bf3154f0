"""Decide which rank keeps each part of a snapshot, and where a resume reads it. Pure.

A pod keeps one copy of a tensor that its ranks have in common, and they share the copying out. What no other
node has is also copied to a rank on another node, or if the job has only one node, in another pod.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Callable, Mapping, NamedTuple, Sequence, Tuple


class Host(NamedTuple):
    """Where a rank runs."""

    node: str
    pod: str


class Share(NamedTuple):
    """What a rank does with one of its tensors. The defaults are for one that no other rank has."""

    is_written: bool = True
    needs_backup: bool = True
    weight: int = 0
    """The weights of the ranks that have the tensor add up to 0, and so do their weighted digests for as
    long as it stays equal."""


class Source(NamedTuple):
    """Where the bytes of a tensor are."""

    rank: int
    slot: int
    offset: int


Content = Tuple[str, str]
"""A tensor's key and digest."""
Copies = Mapping[Content, Sequence[Source]]


def failure_domains(hosts: Sequence[Host]) -> list[str]:
    """Return for each rank what it may be lost with."""
    has_nodes = len({each.node for each in hosts}) > 1
    return [each.node if has_nodes else each.pod for each in hosts]


def backed_up_by(hosts: Sequence[Host], rank: int) -> list[int]:
    """Return the ranks whose backups `rank` keeps. They are in other failure domains, and spread evenly."""
    domains = failure_domains(hosts)
    sizes = Counter(domains)
    order = sorted(range(len(hosts)), key=lambda each: (-sizes[domains[each]], domains[each]))
    largest = max(sizes.values())
    first, others = order[:largest], order[largest:]
    keepers = [others[index % len(others)] for index in range(largest)] if others else []
    keepers += [*others[largest:], *first[-len(others) :]] if others else []
    return [owner for owner, keeper in zip(order, keepers) if keeper == rank]


def assign_shares(
    tensors_by_rank: Sequence[Mapping[str, tuple[str, int]]], hosts: Sequence[Host]
) -> list[dict[str, Share]]:
    """Return each rank's shares, given the digest and size of each of its tensors."""
    replicas: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, tensors in enumerate(tensors_by_rank):
        for key, (digest, size) in tensors.items():
            replicas[size, key, digest].append(rank)
    domains, loads = failure_domains(hosts), [0] * len(hosts)
    shares: list[dict[str, Share]] = [{} for _ in hosts]
    for (size, key, _), ranks in sorted(replicas.items(), key=lambda each: (len(each[1]), -each[0][0])):
        needs_backup = len({domains[rank] for rank in ranks}) == 1
        by_pod = defaultdict(list)
        for rank in ranks:
            by_pod[hosts[rank]].append(rank)
        for in_pod in by_pod.values():
            writer = min(in_pod, key=loads.__getitem__)
            loads[writer] += size
            for rank in in_pod:
                weight = 1 - len(ranks) if rank == ranks[0] else 1
                shares[rank][key] = Share(rank == writer, needs_backup and rank == writer, weight)
    return shares


def assign_files(seen_by_rank: Sequence[set[str]]) -> list[list[str]]:
    """Return each rank's share of a framework's files. The ranks that see a file take turns."""
    shares: list[list[str]] = [[] for _ in seen_by_rank]
    for file in sorted(set().union(*seen_by_rank)):
        min((share for share, seen in zip(shares, seen_by_rank) if file in seen), key=len).append(file)
    return shares


def source_chooser(copies: Copies, hosts: Sequence[Host]) -> Callable[[int, Content], Source]:
    """Return a function that gives a rank's nearest copy of some content."""
    near: dict[tuple[object, Content], Source] = {}
    for content, sources in copies.items():
        for source in sources:
            host = hosts[source.rank]
            near.update(dict.fromkeys([(each, content) for each in (source.rank, host, host.node)], source))

    def nearest(rank: int, content: Content) -> Source:
        places, sources = (rank, hosts[rank], hosts[rank].node), copies[content]
        found = (near[each, content] for each in places if (each, content) in near)
        return next(found, sources[rank % len(sources)])

    return nearest
