"""Who keeps which part of a snapshot, for any spread of ranks over pods and nodes."""

import random
from collections import Counter, defaultdict

import pytest

from torchrelay.train.snapshots.placement import (
    Host,
    Source,
    assign_shares,
    backed_up_by,
    failure_domains,
    source_chooser,
)


def random_job(chance):
    """Return hosts and tensors: replicated, sharded, and replicated within pairs or across them."""
    nodes = [f"node{chance.randrange(chance.choice([1, 2, 5]))}" for _ in range(chance.randint(1, 6))]
    hosts = [Host(node, str(pod)) for pod, node in enumerate(nodes) for _ in range(chance.randint(1, 4))]
    kinds = [lambda _: 0, lambda rank: rank, lambda rank: rank // 2, lambda rank: rank % 2]
    keys = {f"t{number}": (chance.choice(kinds), chance.randint(1, 99)) for number in range(20)}
    return hosts, [
        {key: (str(version(rank)), size) for key, (version, size) in keys.items()}
        for rank in range(len(hosts))
    ]


@pytest.mark.parametrize("seed", range(100))
def test_every_tensor_survives_the_loss_of_any_one_failure_domain(seed):
    hosts, tensors = random_job(random.Random(seed))
    shares, domains, ranks = assign_shares(tensors, hosts), failure_domains(hosts), range(len(hosts))
    wanted = [{key: digest for key, (digest, _) in each.items()} for each in tensors]
    keepers = {owner: rank for rank in ranks for owner in backed_up_by(hosts, rank)}
    for lost in set(domains) if len(set(domains)) > 1 else [None]:
        copies = defaultdict(list)
        for rank in ranks:
            assert lost is None or domains[keepers[rank]] != domains[rank]
            for key, share in shares[rank].items():
                holders = [rank] * share.is_written + [keepers.get(rank, rank)] * share.needs_backup
                for holder in (each for each in holders if domains[each] != lost):
                    copies[key, wanted[rank][key]].append(Source(holder, 0, 0))
        nearest = source_chooser(dict(copies), hosts)
        for rank in ranks:
            sources = {hosts[nearest(rank, content).rank] for content in wanted[rank].items()}
            assert domains[rank] == lost or sources == {hosts[rank]}, "no network needed"


@pytest.mark.parametrize("seed", range(20))
def test_a_pod_writes_a_tensor_once_and_the_weights_of_its_replicas_cancel(seed):
    hosts, tensors = random_job(random.Random(seed))
    writes, weights = Counter(), Counter()
    for host, own, shares in zip(hosts, tensors, assign_shares(tensors, hosts), strict=True):
        for key, share in shares.items():
            writes[host, key, own[key]] += share.is_written
            weights[key, own[key]] += share.weight
    assert set(writes.values()) == {1}
    assert set(weights.values()) == {0}


def test_ddp_on_two_nodes_sends_nothing_and_each_rank_writes_an_eighth():
    hosts = [Host(node, node) for node in "ab" for _ in range(8)]
    shares = assign_shares([{f"t{number}": ("same", 10) for number in range(80)}] * 16, hosts)
    assert {sum(each.is_written for each in own.values()) for own in shares} == {10}
    assert not any(each.needs_backup for own in shares for each in own.values())
    assert {len(backed_up_by(hosts, rank)) for rank in range(16)} == {1}
