"""The phase of an attempt, and the timers that stand in for its agents' heartbeats."""

from tests.plan.scenes import at
from tests.plan.supervised.world import World, supervised, training
from torchrelay import plan
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.supervised.group import Group, Phase


def group_of(world):
    observed = plan.Observed(world.views[0], agents=world.contacts, listening_since=at(world.listening_since))
    return Group(PlanBuilder(world.job, observed, at(world.now), world.config))


def test_an_eviction_takes_an_attempt_through_every_phase():
    assert group_of(World(supervised())).phase is Phase.ASSEMBLING
    world = training()
    world.train(step=1)
    world.settle()
    assert group_of(world).phase is Phase.RUNNING

    world.delete(world.pod(1), "EvictionByEvictionAPI")
    world.operate()
    assert group_of(world).phase is Phase.HANDOVER
    world.settle()
    assert group_of(world).phase is Phase.STOPPING
    world.end_ranks(exit_code=0)
    world.settle()
    assert (group_of(world).phase, world.state.attempt.number) == (Phase.RUNNING, 2)


def test_asking_whether_an_agent_is_silent_sets_no_timer_and_the_plan_sets_one():
    world = training(lost_after="10s")
    group = group_of(world)
    assert not any(map(group.is_silent, group.pods))
    assert group.builder.build().wake_at is None
    assert world.decide().wake_at == at(world.now + 10)
