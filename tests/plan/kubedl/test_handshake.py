"""The checkpoint handshake and the scale step, told as stories in the miniature cluster."""

import json

import pytest

from tests.plan.kubedl.world import KubeDLWorld, elastic
from tests.plan.scenes import at
from tests.support.kubedl import (
    COMPLETED,
    FINALIZER,
    MAY_START,
    MONITORED,
    REQUESTED,
    RESTART_PODS,
    SCALE_STATE,
    START_NOW,
    completion,
    open_request,
)
from torchrelay import plan
from torchrelay.dialects.registry import outline, to_job
from torchrelay.model.patch import merge_patch

BOTH_WAYS = pytest.mark.parametrize("agents", [True, False], ids=["in place", "by replacing pods"])
CHANGES = {
    "eviction": lambda world: world.delete(world.named("worker-1"), "EvictionByEvictionAPI"),
    "scale-out": lambda world: world.resize(3),
    "scale-in": lambda world: world.resize(1),
}


def running(*arguments, **options):
    world = KubeDLWorld(elastic(*arguments, **options)).settle().settle()
    assert world.status.state == "Running"
    return world


def let_ranks_stop(world, **how):
    """Those that were told to."""
    world.settle()
    for pod in world.pods.values():
        for rank in list(pod.agent.running if pod.agent and pod.agent.report.stopped else ()):
            pod.agent.end(rank, world.now, **(how or {"exit_code": 0}))
    return world.settle().settle()


def sizes_in_use(world):
    """The WORLD_SIZE of each trainer that runs."""
    trainers = [pod for name, pod in world.pods.items() if "aimaster" not in name]
    if world.job.supervised:
        return [pod.agent.assignment.world_size for pod in trainers if pod.agent and pod.agent.running]
    return [int(pod.started_with) for pod in trainers if pod.phase == "Running"]


def assert_scaled(world):
    size = world.job.size
    assert sizes_in_use(world) == [size] * size
    assert (world.annotations[SCALE_STATE], world.annotations[MAY_START]) == ("done", "false")
    assert len(world.pods) == size + bool(world.job.ai_master)
    for name, pod in world.pods.items():
        assert pod.manifest["metadata"]["labels"]["kubedl.io/job-generation"] == str(world.generation)
        assert "aimaster" in name or pod.world_size == str(size)
    assert "ScaleSucceed" in world.reasons()


@BOTH_WAYS
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_stopped_or_released_until_the_ai_master_has_saved(change, agents):
    world = running(agents=agents)
    before = world.uids()
    CHANGES[change](world)
    world.settle(100)
    version = world.generation
    assert open_request(world.annotations) == version
    assert before.items() <= world.uids().items()
    # With no agent to hold it back, the kubelet's SIGTERM ends an evicted trainer.
    assert sizes_in_use(world) == [3] * (2 if change == "eviction" and not agents else 3)

    assert_scaled(let_ranks_stop(world.complete()))
    assert world.generation == version + 1
    assert json.loads(world.annotations[REQUESTED])["status"] == "Succeeded"
    assert {"CheckpointStarted", "CheckpointSucceeded"} <= world.reasons()
    kept = {name for name, uid in world.uids().items() if before.get(name) == uid}
    survivors = set(before) if change == "scale-out" else set(before) - {"worker-1"}
    assert kept == (survivors if agents else {"aimaster-0"})
    assert world.status.state == "Running"


@BOTH_WAYS
@pytest.mark.parametrize("change", CHANGES)
def test_a_silent_ai_master_fails_the_checkpoint_at_the_deadline_and_the_job_goes_on(change, agents):
    world = running(agents=agents, annotations={"torchrelay/save-grace": "20s"})
    CHANGES[change](world)
    assert open_request(world.settle(19).annotations)
    assert_scaled(let_ranks_stop(world.settle(2)))
    assert json.loads(world.annotations[REQUESTED])["status"] == "Failed"
    assert "CheckpointFailed" in world.reasons()
    assert "CheckpointSucceeded" not in world.reasons()


def test_a_completion_that_says_failed_is_no_success():
    world = running().resize(1).settle()
    assert_scaled(let_ranks_stop(world.complete("Failed")))
    assert {"CheckpointFailed", "CheckpointSucceeded"} & world.reasons() == {"CheckpointFailed"}


@pytest.mark.parametrize("text", ["{", "[]", '{"version": "one"}', "null", "[" * 5000])
def test_malformed_annotations_are_reported_and_stall_nothing(text):
    world = running(annotations={REQUESTED: text, COMPLETED: text, RESTART_PODS: text}).resize(1).settle()
    assert "MalformedAnnotation" in world.reasons()
    assert open_request(world.annotate({REQUESTED: text}).settle().annotations) == world.generation
    assert_scaled(let_ranks_stop(world.complete()))


def test_a_completion_from_a_copied_manifest_completes_nothing():
    world = running(annotations=completion(2)).resize(1).settle(5)
    assert open_request(world.annotations) == 2
    assert COMPLETED not in world.annotations


def test_later_victims_join_the_round_and_a_new_operator_takes_it_over():
    world = running()
    world.delete(world.named("worker-0"))
    world.settle().restart_operator()
    world.delete(world.named("worker-1"))
    assert sizes_in_use(world.settle(5)) == [3] * 3
    assert_scaled(let_ranks_stop(world.complete()))
    assert world.generation == 2


@BOTH_WAYS
def test_a_victim_that_ends_failed_neither_fails_the_job_nor_skips_the_handshake(agents):
    world = running(agents=agents, backoffLimit=0)
    victim = world.named("worker-1")
    world.delete(victim)
    world.settle().end_pod(victim, 137)
    assert world.settle(5).named("worker-1") is victim
    assert_scaled(let_ranks_stop(world.complete()))


@BOTH_WAYS
def test_an_edit_that_keeps_the_size_disturbs_nothing(agents):
    world = running(agents=agents)
    before = world.uids()
    world.patch({"spec": {"ttlSecondsAfterFinished": 5}}).settle(200)
    assert (world.uids(), sizes_in_use(world), world.generation) == (before, [3] * 3, 2)
    assert (
        world.service["spec"]["selector"].items()
        <= world.named("master-0").manifest["metadata"]["labels"].items()
    )


@BOTH_WAYS
@pytest.mark.parametrize("gate", [MAY_START, START_NOW])
def test_an_ai_master_that_has_saved_by_itself_opens_the_scale_step(gate, agents):
    world = running(agents=agents).resize(3).annotate({gate: "true"})
    assert_scaled(let_ranks_stop(world))
    assert (world.annotations[gate], REQUESTED in world.annotations, world.generation) == ("false", False, 2)


@BOTH_WAYS
def test_scale_in_saves_first_even_with_the_gate_open(agents):
    world = running(agents=agents, annotations={MAY_START: "true"}).resize(1).settle(5)
    assert (open_request(world.annotations), sizes_in_use(world)) == (2, [3] * 3)


@BOTH_WAYS
def test_the_old_size_trains_on_while_new_pods_have_no_room(agents):
    world = running(agents=agents)
    world.room = 4
    assert sizes_in_use(world.resize(3).settle(500)) == [3] * 3
    assert REQUESTED not in world.annotations


@BOTH_WAYS
def test_restarts_for_a_resize_cost_no_retry_and_start_no_second_checkpoint(agents):
    world = running(agents=agents, backoffLimit=0)
    for workers in (3, 1, 2):
        assert_scaled(let_ranks_stop(world.resize(workers).settle().complete()))
    assert world.generation == 7


def test_only_the_generation_mark_is_written_to_the_spec():
    sync = {"kubedl.io/git-sync-config": '{"source": "https://example.invalid/code.git"}'}
    world = let_ranks_stop(running(annotations=sync).resize(1).settle().complete())
    mark = {"template": {"metadata": {"annotations": {"kubedl.io/generation-to-increase": "3"}}}}
    assert world.stored["spec"] == merge_patch(elastic(1)["spec"], {"pytorchReplicaSpecs": {"Master": mark}})


def test_with_an_ai_master_ranks_keep_kubedls_addresses():
    world = running()
    places = [world.named(name).agent.assignment for name in ("master-0", "worker-0", "worker-1")]
    assert [(each.first_rank, each.master_host, each.master_port) for each in places] == [
        (0, "localhost", 23456),
        (1, "train-master-0", 23456),
        (2, "train-master-0", 23456),
    ]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("progress", "ending", "outcome"),
    [
        pytest.param(
            {"step": 7, "saved_step": 7}, {"exit_code": 0}, "Succeeded", id="it saved its last step"
        ),
        pytest.param({"step": 7, "saved_step": 5}, {"exit_code": 0}, "Failed", id="it saved an older step"),
        pytest.param({}, {"exit_code": 143}, "Succeeded", id="it reports nothing, and has a handler"),
        pytest.param({}, {"exit_code": 1, "error": "OSError: full"}, "Failed", id="its handler raised"),
    ],
)
def test_with_no_ai_master_the_agents_answer(change, progress, ending, outcome):
    world = running(ai_master=False, backoffLimit=0)
    master = world.named("master-0")
    for pod in world.pods.values():
        pod.agent.progress(has_stepped=True, **progress)
    CHANGES[change](world)
    version = world.generation
    assert open_request(world.settle().annotations) == version
    assert all(FINALIZER in pod.finalizers for pod in world.pods.values())
    assert_scaled(let_ranks_stop(world, **ending))
    completed = json.loads(world.annotations[COMPLETED])
    assert (completed["version"], completed["status"], world.generation) == (version, outcome, version + 1)
    assert {"CheckpointStarted", f"Checkpoint{outcome}"} <= world.reasons()
    assert (world.named("master-0") is master, world.service) == (True, None)


def test_with_neither_agents_nor_an_ai_master_no_one_is_asked_and_no_pod_is_held():
    world = running(ai_master=False, agents=False)
    assert not any(pod.finalizers for pod in world.pods.values())
    assert_scaled(world.resize(3).settle().settle())
    assert REQUESTED not in world.annotations


def test_a_job_that_kubedl_started_is_not_restarted_to_get_agents():
    started = elastic() | {"status": {"startTime": "2026-01-01T00:00:00Z"}}
    assert (to_job(elastic()).supervised, to_job(started).supervised) == (True, False)


def test_no_pod_is_held_once_its_job_is_suspended_finished_unreadable_or_gone():
    def holding():
        world = running()
        world.delete(world.named("worker-1"))
        assert open_request(world.settle().annotations)
        return world

    assert let_ranks_stop(holding().annotate({"torchrelay/suspend": "true"})).pods == {}
    world = holding()
    world.end_pod(world.named("aimaster-0"), 0)
    assert not any(pod.finalizers for pod in world.settle().pods.values())
    assert world.status.state == "Succeeded"

    world = holding()
    pods = world.views[-1]
    unreadable = plan.plan_invalid(outline(world.stored), "a bad edit", at(0), plan.Observed(pods))
    assert [action.pod.name for action in unreadable.actions] == ["train-worker-1"]
    assert sorted(action.pod.name for action in plan.plan_orphans(pods)) == [
        f"train-{name}" for name in ("master-0", "worker-0", "worker-1")
    ]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("order", "cleared", "replaced", "reason"),
    [
        ({RESTART_PODS: '{"worker": [1, 9]}'}, None, {"worker-1"}, "SucceedRestartPods"),
        ({START_NOW: "true"}, "false", {"master-0", "worker-0", "worker-1"}, "RestartAllPods"),
    ],
)
def test_an_ai_master_has_pods_replaced_once_and_with_no_checkpoint(order, cleared, replaced, reason, agents):
    world = running(agents=agents, annotations=MONITORED, backoffLimit=0)
    before = world.uids()
    let_ranks_stop(world.annotate(order))
    assert {name for name, uid in world.uids().items() if before[name] != uid} == replaced
    assert (world.made, sizes_in_use(world)) == (4 + len(replaced), [3] * 3)
    assert [world.annotations.get(key) for key in (*order, REQUESTED)] == [cleared, None]
    assert reason in world.reasons()
    assert world.annotations["kubedl.io/last-failover-timestamp"] == "2026-01-01T00:00:00Z"


def test_a_job_made_from_an_exported_manifest_still_gets_its_next_generation():
    first = running()
    first.delete(first.named("worker-1"))
    world = KubeDLWorld(let_ranks_stop(first.settle().complete()).stored).settle().settle()
    world.delete(world.named("worker-1"))
    assert_scaled(let_ranks_stop(world.settle().complete()))
    assert world.generation == 2


def test_a_completion_may_have_null_fields():
    world = running().resize(1).settle().annotate({COMPLETED: '{"version": 2, "context": null}'})
    assert "CheckpointSucceeded" in world.settle().reasons()


def test_a_scale_in_does_not_wait_for_room_that_it_would_make():
    world = running(3, agents=False, annotations={"torchrelay/save-grace": "1s"})
    world.room = 4
    world.delete(world.named("worker-0"))
    assert_scaled(world.settle(5).settle().resize(2).settle(5).settle())


def test_an_immediate_start_runs_finished_stale_pods_again():
    world = running(agents=False)
    world.end_pod(world.named("worker-0"), 0)
    assert_scaled(let_ranks_stop(world.settle().resize(3).annotate({START_NOW: "true"})))
