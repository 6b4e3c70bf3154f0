"""The ranks' rounds of snapshots, in any interleaving, and their budget."""

import random
import time

import pytest
import torch.distributed as dist

from torchrelay.train.snapshots.schedule import Budget, SnapshotSchedule, Turn


class Plenty:
    def record(self, _):
        pass

    spend = record

    def plan(self, *_):
        return 1, True


class Rank:
    """Each call of `advance` is one atomic part of its training."""

    confirmed = None

    def __init__(self, store, rank, size, chance, unready):
        self.schedule = SnapshotSchedule(store, rank, size, Turn(), Plenty())
        self.files, self.advance = [None, None], self._train(chance, unready).__next__

    def _train(self, chance, unready):
        while True:
            turn, boundary = self.schedule.reach(), self.schedule.boundary
            if turn and turn.boundary <= boundary and chance.random() >= unready:
                self.files[turn.slot] = None
                yield
                self.files[turn.slot] = boundary
                yield
                if self.schedule.finish_turn(boundary, 0):
                    self.confirmed = boundary
            yield


@pytest.mark.parametrize("seed", range(12))
def test_the_ranks_all_keep_the_newest_snapshot_that_was_confirmed(seed):
    chance, store = random.Random(seed), dist.HashStore()
    size, skew, unready = chance.randint(1, 5), chance.choice([1, 1, 3, 20]), chance.choice([0, 0.05])
    ranks = [Rank(store, rank, size, chance, unready) for rank in range(size)]
    for _ in range(3000 * size):
        slowest = min(each.schedule.boundary for each in ranks)
        chance.choice([each for each in ranks if each.schedule.boundary < slowest + skew]).advance()
        newest = max((each.confirmed for each in ranks if each.confirmed is not None), default=None)
        assert newest is None or all(newest in each.files for each in ranks)
    assert newest > slowest / 2, "snapshots go on"
    assert store.num_keys() <= 3, "the store does not grow"


def test_a_first_snapshot_whose_replicas_differ_does_not_use_up_the_advance():
    schedule = SnapshotSchedule(dist.HashStore(), 0, 1, Turn(takes=True), Budget(1e-9, 0.1, 0))
    schedule.reach()
    schedule.reach()
    assert not schedule.finish_turn(1, 0.1, balance=1)
    assert schedule.reach().compares
    schedule.finish_comparison(None, 0.1, list)
    turn = schedule.reach()
    assert (turn.takes, turn.boundary) == (True, schedule.boundary)


def test_a_rank_waits_for_a_late_peers_copy_only_as_long_as_the_budget_has_room(monkeypatch):
    store, budget = dist.HashStore(), Budget(1, 0.9, time.monotonic())
    early, late = (
        SnapshotSchedule(store, rank, 2, Turn(), each) for rank, each in enumerate([budget, Plenty()])
    )
    for each in (early, late):
        each.reach()
    early.finish_turn(None, 0)
    assert early.reach(awaits_peers=True) is None
    assert budget.spare_seconds == 0
    budget.spend(-60)
    monkeypatch.setattr(time, "sleep", lambda _: late.finish_turn(None, 0))
    assert early.reach(awaits_peers=True).takes


@pytest.mark.parametrize(
    ("step_seconds", "cost", "steps_between"),
    [
        pytest.param(0.5, 0.005, 1, id="every step where that fits"),
        pytest.param(0.8, 0.1, 4, id="a large state"),
        pytest.param(0.002, 0.006, 97, id="short steps"),
        pytest.param(2, 30, 485, id="a copy of many steps' time"),
    ],
)
def test_snapshots_come_as_often_as_the_budget_allows(step_seconds, cost, steps_between):
    budget, boundary, takes, taken = Budget(0.03, cost, 0), 0, False, 0
    while taken < 200:
        taken += takes
        if takes:
            budget.record(cost)
        now = boundary * step_seconds + taken * cost
        assert taken * cost <= 0.03 * now + min(2 * cost, 1) + cost / 10
        stride, takes = budget.plan(boundary, now, cost * takes)
        boundary += stride
    assert boundary / taken == pytest.approx(steps_between, rel=0.05)


def test_a_slow_comparison_does_not_put_off_the_first_snapshot():
    budget = Budget(0.03, 0.0001, 0)
    assert budget.plan(1, 0.3, spent=0.2) == (1, True)
    budget.record(0.2)
    assert budget.plan(2, 0.6, spent=0.2) == (1, True)
    assert not budget.plan(3, 0.9, spent=0.2)[1], "the rest of the advance has lapsed"
