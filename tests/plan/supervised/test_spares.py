"""Spares: pods that wait, and take a lost member's place at once."""

import pytest

from tests.plan.supervised.world import World, supervised, training
from torchrelay.dialects.registry import DIALECTS, to_job
from torchrelay.model.errors import InvalidJob


def indexes(world):
    """Return the replica index of each rank's pod."""
    label = "training.kubeflow.org/replica-index"
    pods = map(world.holder, range(world.state.attempt.world_size))
    return [int(each.manifest["metadata"]["labels"][label]) for each in pods]


def test_the_highest_indexes_wait_even_if_they_are_warm_first():
    world = World(supervised(4, spares="2"))
    while len(world.pods) < 4:
        world.operate()
    world.pod(1).cut_off = True
    assert world.settle(5).state.attempt is None
    world.pod(1).cut_off = False
    assert indexes(world.settle(60)) == [0, 1]
    assert world.state.attempt.number == 1


def test_the_job_does_not_wait_for_a_spare_that_has_no_node():
    world = World(supervised(3, spares="1"))
    world.room = 2
    assert indexes(world.settle()) == [0, 1]


@pytest.mark.parametrize(("lost", "after"), [(0, [3, 1, 2]), (1, [0, 3, 2])])
def test_a_spare_takes_a_lost_members_rank_and_the_new_pod_waits(lost, after):
    world = training(4, spares="1", retry=0)
    world.room = 4
    world.power_off(world.holder(lost))
    assert (indexes(world.settle(3)), world.state.attempt.number) == (after, 2)
    world.room = 5
    assert world.settle(60).pod(lost).agent.report.ready
    world.train()
    assert (world.state.attempt.number, world.status.state) == (2, "Running")


def test_a_crash_keeps_the_members_where_they_are():
    world = training(3, spares="1")
    world.room = 3
    world.power_off(world.holder(0))
    world.settle(4).room = 4
    world.settle(5).train()
    world.end_rank(1, signal="SIGKILL")
    assert (indexes(world.settle(5)), world.state.attempt.number) == ([2, 1], 3)


def test_an_eviction_waits_for_no_new_pod():
    world = training(3, spares="1")
    world.train(step=5)
    world.delete(world.holder(1), "EvictionByEvictionAPI")
    world.operate()
    assert world.state.attempt.stopped_at


def test_the_loss_of_a_spare_ends_no_attempt_and_it_is_replaced():
    world = training(3, spares="1", retry=0)
    spare = world.pod(2)
    world.end_pod(spare, 137)
    assert world.settle(60).pod(2) is not spare
    assert (world.pod(2).agent.report.ready, world.state.last_cause) == (True, None)


def test_the_job_succeeds_when_its_members_do_and_the_spare_exits():
    world = training(3, spares="1", policy={"cleanPodPolicy": "None"})
    world.end_ranks(exit_code=0)
    assert world.settle().status.state == "Succeeded"
    assert [each.phase for each in world.pods.values()] == ["Succeeded"] * 3


@pytest.mark.parametrize(("workers", "spares", "size"), [(5, "1", 4), (3, "1", 2), (4, "2", 2), (4, "0", 4)])
def test_a_change_of_replicas_or_spares_resizes_once(workers, spares, size):
    world = training(4, spares="1")
    world.edit(supervised(workers, spares=spares))
    world.settle().end_ranks(exit_code=143)
    assert (indexes(world.settle(60)), world.state.attempt.number) == ([*range(size)], 2)
    assert world.state.last_cause.message == f"it is resized from 3 to {size} pods"


def test_an_elastic_job_uses_its_spare_before_it_shrinks_and_grows_before_it_has_one_again():
    world = training(4, spares="1", fewest=1)
    world.room = 4
    for size in (3, 2):
        world.power_off(world.holder(1))
        assert len(indexes(world.settle(4))) == size
    world.room = 5
    world.settle(4).end_ranks(exit_code=143)
    assert len(indexes(world.settle())) == 3


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        pytest.param({"workers": 3, "spares": "1"}, (2, 2), id="fixed"),
        pytest.param({"workers": 5, "spares": "1", "fewest": 2}, (2, 4), id="elastic"),
        pytest.param({"workers": 2, "spares": "1", "fewest": 2}, (2, 2), id="scaled to its minimum"),
        pytest.param({"workers": 2, "spares": "9"}, (1, 1), id="one pod always trains"),
    ],
)
def test_spares_never_take_a_job_below_its_minimum(settings, sizes):
    job = to_job(supervised(**settings))
    assert (job.smallest_size, job.training_size) == sizes


def test_scale_counts_the_pods_that_train():
    job = to_job(supervised(5, spares="1", fewest=2))
    dialect = DIALECTS[job.api_version]
    assert dialect.scale_patch(job, 3) == {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 4}}}}
    with pytest.raises(InvalidJob, match="use from 2 to 4"):
        dialect.scale_patch(job, 5)


@pytest.mark.parametrize("text", ["-1", "one", "", "1.5", "²"])
def test_the_annotation_is_a_number(text):
    with pytest.raises(InvalidJob, match="use a number of pods"):
        to_job(supervised(spares=text))


def test_a_new_spare_is_made_only_once_the_restart_has_had_its_time():
    world = training(3, spares="1")
    world.train(step=5)
    first = {pod.uid for pod in world.pods.values()}

    def new_pods():
        return sum(pod.uid not in first for pod in world.pods.values())

    world.delete(world.holder(1), "EvictionByEvictionAPI")
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.attempt.number, new_pods()) == (2, 0)
    world.settle(5)
    assert new_pods() == 1
