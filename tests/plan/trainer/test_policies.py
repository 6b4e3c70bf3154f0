"""A TrainJob's initializers, claims, gangs and published status, under the planner."""

import dataclasses

import pytest
from msgspec.structs import replace

from tests.plan.scenes import at
from tests.plan.trainer.world import COMMAND, DATASET, MODEL, TrainJobWorld, manifest, with_initializers
from tests.support import train_jobs
from tests.support.manifests import env_of
from tests.support.train_jobs import claim_policy, joined, replicated_job, runtime, train_job
from torchrelay import plan
from torchrelay.dialects.registry import outline, to_job
from torchrelay.model.progress import TrainingProgress
from torchrelay.model.status import JobStatus
from torchrelay.plan.render import render_pod

JOBSET = "jobset.sigs.k8s.io/jobset-name"
EVERY_JOB = [DATASET, MODEL, "node"]


def training(given):
    world = TrainJobWorld(given).settle()
    for name in (DATASET, MODEL) if world.job.auxiliary_roles else ():
        world.finish(name)
    world.train(1)
    return world.settle()


def stop_gracefully(world):
    world.settle(3)
    world.end_ranks(exit_code=0)
    return world.settle(1)


def test_initializers_run_in_order_and_no_start_deadline_counts_their_time():
    world = TrainJobWorld(
        manifest(with_initializers(), annotations={"torchrelay/start-deadline": "10s"})
    ).settle(30)
    assert (list(world.pods), world.counted("ready")) == ([f"train-{DATASET}-0"], [DATASET])
    assert sorted(world.created) == ["initializer-train", "train"]
    world.finish(DATASET)
    assert (world.counted("succeeded"), world.counted("active")) == ([DATASET], [MODEL])
    world.finish(MODEL)
    assert (world.status.state, world.state.retries_used, world.conditions) == ("Running", 0, [])
    assert (world.counted("succeeded"), world.counted("ready")) == ([DATASET, MODEL], ["node"])
    world.end_ranks(exit_code=0)
    assert world.settle().conditions == [("Complete", "AllJobsCompleted")]
    assert (world.counted("succeeded"), world.counted("active")) == (EVERY_JOB, [])


def test_an_initializer_is_tried_again_until_its_backoff_limit_and_its_last_pod_stays():
    world = TrainJobWorld(manifest(with_initializers(tries=2))).settle()
    world.delete(world.pods_of(DATASET)[0], "EvictionByEvictionAPI")
    world.settle().finish(DATASET, 3)
    assert (world.conditions, world.made) == ([], 3)
    world.finish(DATASET, 3)
    assert (world.conditions, world.counted("failed")) == ([("Failed", "FailedJobs")], [DATASET])
    assert f"pod train-{DATASET}-0 exited with code 3" in world.published["conditions"][0]["message"]
    assert [pod.phase for pod in world.pods.values()] == ["Failed"]


def test_a_job_beside_the_trainer_is_awaited_until_ready_and_goes_at_the_end():
    in_order = runtime(
        replicated_job("cache"), replicated_job(), startupPolicy={"startupPolicyOrder": "InOrder"}
    )
    world = TrainJobWorld(manifest(in_order))
    world.room = 0
    assert list(world.settle().pods) == ["train-cache-0"]
    world.room = 9
    assert world.settle().counted("ready") == ["cache", "node"]
    world.end_ranks(exit_code=0)
    assert (world.settle().status.state, world.pods_of("cache")) == ("Succeeded", [])


def test_kueue_admits_evicts_and_admits_again_and_the_job_is_active_until_it_has_saved():
    queued = train_jobs.submitted(manifest(with_initializers()))
    admitted = train_jobs.with_admission(queued, *EVERY_JOB)
    running = admitted | {"spec": admitted["spec"] | {"suspend": False}}
    world = TrainJobWorld(queued).settle()
    world.edit(admitted)
    assert (world.settle().pods, world.conditions) == ({}, [("Suspended", "Suspended")])

    world.edit(running)
    world.settle().finish(DATASET).finish(MODEL).train(5)
    for pod in world.settle().pods.values():
        assert pod.manifest["spec"]["tolerations"] == [train_jobs.TOLERATION]
        assert pod.manifest["spec"]["nodeSelector"] == train_jobs.NODE_SELECTOR
    assert len(world.counted("ready") + world.counted("succeeded")) == 3

    world.edit(admitted)
    assert world.settle(3).counted("active") == ["node"]
    assert stop_gracefully(world).counted("active") == []
    world.edit(train_jobs.with_admission(queued))
    assert (world.settle().counted("succeeded"), world.counted("suspended")) == ([DATASET, MODEL], ["node"])

    world.pods.clear()
    world.edit(running)
    assert list(world.settle().pods) == ["train-worker-0", "train-worker-1"]
    assert (world.conditions, world.state.attempt.number, world.state.retries_used) == ([], 2, 0)


@pytest.mark.parametrize("is_node_lost", [False, True])
def test_the_end_is_published_once_the_pods_have_ended_or_had_their_grace(is_node_lost):
    world = training(manifest(annotations={"torchrelay/save-grace": "20s"}))
    world.end_ranks(exit_code=0)
    for pod in world.pods.values():
        world.agent(pod)
    world.pod(0).cut_off = is_node_lost
    world.operate()
    assert (world.status.state, world.conditions, world.counted("succeeded")) == ("Succeeded", [], [])
    assert bool(world.settle(19).conditions) != is_node_lost
    assert (world.settle(2).conditions, world.counted("succeeded")) == (
        [("Complete", "AllJobsCompleted")],
        ["node"],
    )


def test_the_sdk_sees_one_pod_of_each_index_and_none_beyond_num_nodes():
    annotations = {"torchrelay/max-nodes": "3", "torchrelay/nodes": "3"}
    world = training(manifest(annotations=annotations))
    world.power_off(old := world.pod(0))
    world.settle(30)
    assert old.name in world.pods
    seen = [name for name, pod in world.pods.items() if JOBSET in pod.manifest["metadata"]["labels"]]
    assert sorted(seen) == [world.pod(0).name, "train-worker-1"]


def test_pods_whose_state_was_deleted_are_replaced():
    world = training(manifest())
    before = {pod.uid for pod in world.pods.values()}
    world.job = replace(world.job, status=JobStatus())
    world.operate()
    assert {pod.uid for pod in world.pods.values() if pod.deleting} == before


def test_the_runtimes_ttl_removes_the_pods_and_leaves_the_job():
    world = training(manifest(with_initializers(ttlSecondsAfterFinished=20)))
    world.end_ranks(exit_code=0)
    assert len(world.settle(15).pods) == 4
    assert (world.settle(10).pods, list(world.created)) == ({}, ["initializer-train"])
    assert (world.decide().actions, world.counted("succeeded")) == ((), EVERY_JOB)


def test_progress_is_published_when_it_changes():
    world = training(manifest())

    def publish(**fields):
        job = replace(
            world.job,
            status=replace(
                world.status, supervision=replace(world.state, progress=TrainingProgress(**fields))
            ),
        )
        for action in plan.plan_invalid(job, "a bad edit", at(world.now)).actions:
            world.carry_out(action)
        return world.published["trainerStatus"]

    series = {"loss": "1:2.5 25:0.75", "x" * 70: "1:1"}
    assert publish(step=25, total_steps=100, steps_per_second=2.0, series=series) == {
        "progressPercentage": 25,
        "estimatedRemainingSeconds": 38,
        "metrics": [
            {"name": "step", "value": "25"},
            {"name": "steps_per_second", "value": "2"},
            {"name": "loss", "value": "0.75"},
            {"name": "x" * 64, "value": "1"},
        ],
        "lastUpdatedTime": "2026-01-01T00:00:00Z",
    }
    world.now = 9
    later = {"metrics": [{"name": "step", "value": "26"}], "lastUpdatedTime": "2026-01-01T00:00:09Z"}
    assert publish(step=26) == later
    world.now = 20
    assert publish(step=26) == later


def test_an_invalid_job_says_so_in_its_own_status():
    stored = joined(train_job(), runtime(policy={"mpi": {}}))
    [action] = plan.plan_invalid(outline(stored), "the problem", at(0)).actions
    [condition] = action.patch["status"]["conditions"]
    assert [condition[key] for key in ("type", "reason", "message")] == [
        "Failed",
        "InvalidTrainJob",
        "the problem",
    ]


@pytest.mark.parametrize(
    ("scheduler", "gang", "expected"),
    [
        ("coscheduler", {"coscheduling": {}}, {"scheduleTimeoutSeconds": 60}),
        (
            "volcano",
            {"volcano": {"networkTopology": {"mode": "hard"}}},
            {"queue": "gpus", "priorityClassName": "high", "networkTopology": {"mode": "hard"}},
        ),
    ],
)
def test_a_gang_counts_only_the_trainers(scheduler, gang, expected):
    trainers = replicated_job(
        after=[DATASET], pod={"priorityClassName": "high"}, resources={"limits": {"cpu": 2}}
    )
    its_runtime = runtime(replicated_job(DATASET), trainers, gang=gang)
    its_runtime["spec"]["template"]["metadata"] = {
        "annotations": {"scheduling.volcano.sh/queue-name": "gpus"}
    }
    world = TrainJobWorld(manifest(its_runtime))
    world.config = dataclasses.replace(world.config, gang_scheduler=scheduler)
    [group] = (each.manifest for each in world.decide().actions if isinstance(each, plan.ApplyChild))
    assert group["spec"] == {"minMember": 2, "minResources": {"cpu": "4"}, **expected}
    assert "schedulerName" not in world.settle().pods_of(DATASET)[0].manifest["spec"]


@pytest.mark.parametrize(("retention", "is_owned"), [("Delete", True), ("Retain", False)])
def test_a_claim_goes_with_its_job_unless_it_is_retained(retention, is_owned):
    world = TrainJobWorld(manifest(runtime(volumeClaimPolicies=[claim_policy(retention)]))).settle()
    assert ("ownerReferences" in world.created["initializer-train"]["metadata"]) == is_owned
    assert world.decide().actions == ()


def test_a_pod_has_jobsets_names_and_torchruns_variables_even_with_no_trainer_in_the_spec():
    check = {"name": "check", "image": "busybox"}
    injection = {"targets": [{"jobName": "node", "containerNames": ["check"]}]}
    its_runtime = runtime(
        replicated_job(ports=[{"containerPort": 80}], pod={"initContainers": [check]}),
        policy={"numNodes": 2, "torch": {"envInjection": injection}},
        network={"subdomain": "ranks"},
        coordinator={"replicatedJob": "node"},
    )
    job = to_job(joined(train_job(), its_runtime))
    pod = render_pod(job, list(job.replicas())[1])
    [main], labels = pod["spec"]["containers"], pod["metadata"]["labels"]
    assert env_of(pod["spec"]["initContainers"][0]) == {
        "JOB_COMPLETION_INDEX": "1",
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "1",
        "PET_NODE_RANK": "1",
        "PET_MASTER_ADDR": "train-node-0-0.ranks",
        "PET_MASTER_PORT": "29500",
    }
    assert env_of(pod["spec"]["initContainers"][0]).items() <= env_of(main).items()
    assert [each["containerPort"] for each in main["ports"]] == [80, 29500]
    assert [pod["spec"][key] for key in ("hostname", "subdomain", "restartPolicy")] == [
        "train-node-0-1",
        "ranks",
        "OnFailure",
    ]
    assert (labels[JOBSET], labels["jobset.sigs.k8s.io/coordinator"]) == ("train", "train-node-0-0.ranks")
    assert [(each["kind"], each["controller"]) for each in pod["metadata"]["ownerReferences"]] == [
        ("TrainJob", True)
    ]


def test_an_elastic_job_trains_on_the_pods_that_fit_and_is_ready_with_them():
    world = TrainJobWorld(manifest(nodes=3, annotations={"torchrelay/min-nodes": "2"}))
    world.room = 2
    assert (world.settle().state.attempt.world_size, world.counted("ready")) == (2, ["node"])
    assert world.pod(0).manifest["spec"]["containers"][0]["command"][-2:] == COMMAND
