"""The keyed queue."""

import asyncio
import random

import pytest

from torchrelay.operator.workqueue import FairQueue, WorkQueue


def run(scenario):
    return asyncio.run(scenario(WorkQueue()))


def test_a_key_waits_once_and_in_its_turn():
    async def scenario(queue):
        for key in "abac":
            queue.add(key)
        return [await queue.take() for _ in range(3)]

    assert run(scenario) == ["a", "b", "c"]


def test_a_key_added_while_it_runs_comes_again_only_afterwards():
    async def scenario(queue):
        queue.add("a")
        await queue.take()
        queue.add("a")
        queue.add("b")
        meanwhile = await queue.take()
        queue.done("a")
        return meanwhile, await queue.take()

    assert run(scenario) == ("b", "a")


def test_the_shortest_delay_counts():
    async def scenario(queue):
        for seconds in (3600, 0, 7200):
            queue.add_after("a", seconds)
        return await queue.take()

    assert run(scenario) == "a"


def test_a_failed_key_comes_back_by_itself_after_the_others():
    async def scenario(queue):
        queue.add("a")
        queue.done(await queue.take(), failed=True)
        queue.add("b")
        return [await queue.take(), await queue.take()]

    assert run(scenario) == ["b", "a"]


def test_a_group_whose_keys_never_end_leaves_room_for_the_others():
    async def scenario():
        queue = WorkQueue(lambda key: key[0], max_per_group=2)
        for key in ("a1", "a2", "a3"):
            queue.add(key)
        takers = [asyncio.create_task(queue.take()) for _ in range(4)]
        await asyncio.wait(takers[:2])
        queue.add("b1")
        assert await takers[2] == "b1"
        queue.done("a1")
        return await takers[3]

    assert asyncio.run(scenario()) == "a3"


def drain(turns):
    return [turns.take() for _ in iter(lambda: bool(turns), False)]


@pytest.mark.parametrize(
    ("waiting", "order"),
    [
        pytest.param("a0 b0 c0 d0", "abcd", id="equal ranks keep their order"),
        pytest.param("a1 b2 c3 d4 e5", "aebdc", id="the oldest and the newest alternate"),
        pytest.param("a0 b0 c0 X0 Y0", "aXbYc", id="groups alternate, however long their lines"),
    ],
)
def test_the_order(waiting, order):
    turns = FairQueue()
    for name, rank in waiting.split():
        turns.add(name, name.isupper(), int(rank))
    assert "".join(drain(turns)) == order


def test_a_group_at_its_limit_waits_while_others_are_served():
    turns = FairQueue(max_per_group=2)
    for name in "abcX":
        turns.add(name, name.isupper(), 0)
    assert drain(turns) == ["a", "X", "b"]
    turns.finish(False)
    assert drain(turns) == ["c"]


@pytest.mark.parametrize("seed", range(5))
def test_each_is_served_once_and_none_waits_over_twice_its_place_in_line(seed):
    chance, turns, due, served = random.Random(seed), FairQueue(), {}, 0
    for number in range(2000):
        turns.add(number, "group", chance.choice([0, number]))
        due[number] = served + 2 * (len(due) + 1)
        while turns and (number == 1999 or chance.random() < 0.48):
            served += 1
            assert served <= due.pop(turns.take())
            turns.finish("group")
    assert not due
