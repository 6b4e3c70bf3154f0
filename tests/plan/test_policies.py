"""A table for each policy."""

import pytest
from msgspec.structs import replace

from tests.plan.scenes import Scene, at, pod, service
from tests.support.manifests import job, role
from torchrelay.model.pod import ContainerStatus, PodCondition
from torchrelay.plan import (
    CreatePod,
    CreateService,
    CreateTensorBoard,
    CreateTensorBoardService,
    DeleteChild,
    DeleteJob,
    PlannerConfig,
    StopPod,
)
from torchrelay.plan.completion import backoff_seconds

LOCAL = PlannerConfig(loopback_ports=(1, 2))


def pair(policy=None, **spec):
    return job(master=role(policy=policy), worker=role(policy=policy), **spec)


def test_a_new_job_gets_what_it_lacks():
    scene = Scene(job(master=role(), worker=role(replicas=2))).see(
        pod("worker-0", "Pending"), services=[service("master-0")]
    )
    assert scene.targets(CreatePod) == ["master-0", "worker-1"]
    assert scene.targets(CreateService) == ["worker-0", "worker-1"]
    assert (scene.conditions, scene.job.status.start_time) == ([("Created", "True")], at(0))


def test_a_local_job_needs_no_services():
    assert Scene(pair(), LOCAL).see().targets(CreateService) == []


def test_a_job_that_is_being_deleted_is_left_alone():
    scene = Scene(pair())
    scene.job = replace(scene.job, metadata=replace(scene.job.metadata, deletion_timestamp=at(0)))
    assert scene.see().plan.actions == ()


def test_pods_are_counted_by_phase():
    pods = [
        pod("worker-0"),
        pod("worker-1", "Pending"),
        pod("worker-2", "Succeeded"),
        pod("worker-3", deleting=True),
    ]
    counts = Scene(job(worker=role(replicas=4))).see(*pods).job.status.replica_statuses["Worker"]
    assert (counts.active, counts.succeeded, counts.failed) == (1, 1, 1)
    assert counts.selector == (
        "training.kubeflow.org/job-name=train,training.kubeflow.org/operator-name=pytorchjob-controller,"
        "training.kubeflow.org/replica-type=worker"
    )


TWO_WORKERS = role(replicas=2, policy="Never")
ONE_DONE = [pod("worker-0"), pod("worker-1", "Succeeded")]


@pytest.mark.parametrize(
    ("manifest", "pods", "state"),
    [
        pytest.param(pair(), [pod("worker-0")], "Created", id="a Worker alone is not Running"),
        pytest.param(pair(), [pod("master-0")], "Running", id="an active Master is"),
        pytest.param(
            pair(), [pod("master-0", "Succeeded"), pod("worker-0")], "Succeeded", id="the Master decides"
        ),
        pytest.param(
            pair("Never"),
            [pod("worker-0", "Failed", code=1), pod("master-0", "Succeeded")],
            "Succeeded",
            id="even when a Worker's failure is seen with it",
        ),
        pytest.param(
            job(worker=TWO_WORKERS), ONE_DONE, "Running", id="with no Master all Workers must succeed"
        ),
        pytest.param(
            job(worker=TWO_WORKERS, elasticPolicy={}), ONE_DONE, "Succeeded", id="or one, if elastic"
        ),
    ],
)
def test_running_and_success(manifest, pods, state):
    assert Scene(manifest).see(*pods).state == state


@pytest.mark.parametrize(
    ("policy", "lost", "state"),
    [
        ("Never", {"phase": "Failed", "code": 137}, "Failed"),
        ("Never", {"deleting": True}, "Failed"),
        ("OnFailure", {"phase": "Failed", "code": 1}, "Restarting"),
        ("OnFailure", {"deleting": True}, "Restarting"),
        ("Always", {"phase": "Failed"}, "Restarting"),
        ("ExitCode", {"phase": "Failed", "code": 1}, "Failed"),
        ("ExitCode", {"phase": "Failed", "code": 127}, "Failed"),
        ("ExitCode", {"phase": "Failed", "code": 128}, "Restarting"),
        ("ExitCode", {"phase": "Failed"}, "Restarting"),
    ],
)
def test_restart_policies(policy, lost, state):
    scene = Scene(pair(policy)).see(pod("master-0"), pod("worker-0", **lost))
    assert scene.state == state
    assert scene.deleted("Pod") == (["worker-0"] if state == "Restarting" and "phase" in lost else [])
    assert (scene.job.status.completion_time is not None) == (state == "Failed")


def test_running_and_restarting_replace_each_other():
    scene = Scene(pair()).see(pod("master-0"))
    assert scene.see(pod("master-0", "Failed")).conditions == [("Created", "True"), ("Restarting", "True")]
    assert scene.see(pod("master-0", "Pending", generation=1)).state == "Restarting"
    assert scene.see(pod("master-0", generation=1)).conditions == [("Created", "True"), ("Running", "True")]


def test_a_deleted_master_that_exits_0_has_not_succeeded():
    scene = Scene(pair()).see(pod("master-0", deleting=True))
    assert scene.see(pod("master-0", "Succeeded", code=0, deleting=True)).state == "Restarting"


@pytest.mark.parametrize("grace", [30, 0], ids=["as it ends", "after the kubelet's own deletion"])
def test_a_masters_deletion_and_its_exit_with_0_are_seen_at_once(grace):
    scene = Scene(pair()).see(pod("master-0"))
    assert scene.see(pod("master-0", "Succeeded", code=0, deleting=True, grace=grace)).state == "Restarting"


def test_a_pod_that_was_seen_to_succeed_may_be_deleted():
    scene = Scene(job(worker=TWO_WORKERS)).see(*ONE_DONE)
    scene.see(pod("worker-0"), pod("worker-1", "Succeeded", code=0, deleting=True))
    assert (scene.state, scene.job.status.retries.pod_failures) == ("Running", 0)


@pytest.mark.parametrize(
    ("policy", "state"), [("Never", "Failed"), ("OnFailure", "Restarting"), ("ExitCode", "Restarting")]
)
def test_an_exit_with_0_at_a_nodes_shutdown_is_no_success(policy, state):
    ended = pod("master-0", "Succeeded", code=0)
    mark = PodCondition(type="DisruptionTarget", status="True", reason="TerminationByKubelet")
    ended = replace(ended, status=replace(ended.status, conditions=(mark,)))
    scene = Scene(pair(policy)).see(pod("master-0")).see(ended)
    assert (scene.state, "was ended by its node" in scene.job.status.current.message) == (state, True)


@pytest.mark.parametrize(("policy", "state"), [("Never", "Failed"), ("OnFailure", "Restarting")])
def test_a_running_pod_that_vanishes_was_lost(policy, state):
    scene = Scene(pair(policy)).see(pod("master-0")).see()
    assert (scene.state, scene.job.status.retries.pod_failures) == (state, 1)


def test_a_replica_that_succeeded_does_not_run_again_when_its_pod_goes():
    scene = Scene(job(worker=TWO_WORKERS)).see(*ONE_DONE)
    assert scene.see(pod("worker-0")).targets(CreatePod) == []
    assert scene.see(pod("worker-0", "Succeeded")).state == "Succeeded"


def test_nothing_follows_a_failure():
    scene = Scene(pair("Never")).see(pod("master-0")).see(pod("master-0"), pod("worker-0", "Failed"))
    scene.see(pod("master-0", "Succeeded"), seconds=9)
    assert scene.conditions == [("Created", "True"), ("Running", "False"), ("Failed", "True")]
    assert (scene.job.status.completion_time, scene.plan.actions) == (at(0), ())


def test_a_signal_is_blamed_before_a_peers_error():
    scene = Scene(pair("Never")).see(pod("master-0", "Failed", code=1), pod("worker-0", "Failed", code=137))
    assert "train-worker-0 exited with code 137" in scene.job.status.current.message


@pytest.mark.parametrize(
    ("limit", "restarts", "fails"),
    [(None, 99, False), (0, 0, False), (0, 1, True), (3, 2, False), (3, 3, True)],
)
def test_backoff_limit_on_container_restarts(limit, restarts, fails):
    scene = Scene(pair(backoffLimit=limit)).see(pod("master-0"), pod("worker-0", restarts=restarts))
    assert (scene.state == "Failed") == fails


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_backoff_limit_on_replaced_pods(limit):
    scene = Scene(pair("ExitCode", backoffLimit=limit))
    for generation in range(limit):
        assert scene.see(pod("worker-0", "Failed", code=137, generation=generation)).state == "Restarting"
    assert scene.see(pod("worker-0", "Failed", code=137, generation=limit)).state == "Failed"
    assert scene.deleted("Pod") == []


@pytest.mark.parametrize(("name", "state"), [("init-code", "Failed"), ("init-pytorch", "Created")])
def test_an_init_containers_crash_loop_counts_and_the_wait_for_the_master_does_not(name, state):
    waiting = pod("worker-0", "Pending")
    status = replace(waiting.status, init_container_statuses=(ContainerStatus(name=name, restart_count=1),))
    assert Scene(pair(backoffLimit=0)).see(replace(waiting, status=status)).state == state


def test_restarts_outlast_their_pod():
    scene = Scene(pair(backoffLimit=3)).see(pod("worker-0", restarts=2)).see()
    assert scene.see(pod("worker-0", restarts=1, generation=1)).state == "Failed"


def test_the_deadline_asks_to_be_woken_and_then_fails_the_job():
    scene = Scene(pair(activeDeadlineSeconds=60)).see()
    assert (scene.see(seconds=59).state, scene.plan.wake_at) == ("Created", at(60))
    assert scene.see(seconds=60).state == "Failed"
    assert scene.targets(CreatePod) == []


@pytest.mark.parametrize(
    ("policy", "deleted"),
    [("None", []), ("Running", ["worker-0", "worker-1"]), ("All", ["master-0", "worker-0", "worker-1"])],
)
@pytest.mark.parametrize("ending", ["Succeeded", "Failed"])
def test_clean_pod_policy(policy, deleted, ending):
    scene = Scene(job(master=role(policy="Never"), worker=role(replicas=2), cleanPodPolicy=policy))
    pods = [pod("master-0", ending), pod("worker-0"), pod("worker-1", "Pending")]
    scene.see(*pods, services=[service(name) for name in ("master-0", "worker-0", "worker-1")])
    assert scene.deleted("Pod") == scene.deleted("Service") == deleted


def test_the_ttl_counts_from_completion():
    scene = Scene(pair(ttlSecondsAfterFinished=10)).see().see(pod("master-0", "Succeeded"), seconds=5)
    assert (scene.plan.actions, scene.plan.wake_at) == ((), at(15))
    assert scene.see(seconds=15).plan.actions == (DeleteJob(),)


def test_locally_survivors_stop_at_a_failure_and_soon_after_a_success():
    failed = Scene(pair("Never"), LOCAL).see(pod("master-0", "Failed"), pod("worker-0"))
    assert failed.plan.actions == (StopPod(pod("worker-0"), 30),)
    pods = pod("master-0", "Succeeded"), pod("worker-0")
    succeeded = Scene(pair(), LOCAL).see(*pods)
    assert (succeeded.plan.actions, succeeded.plan.wake_at) == ((), at(30))
    assert succeeded.see(*pods, seconds=30).targets(StopPod) == ["worker-0"]


def test_scaling_in_and_out_again_is_no_failure():
    scene = Scene(job(worker=role(replicas=1, policy="Never")))
    scene.see(pod("worker-0"), pod("worker-1"), services=[service("worker-0"), service("worker-1")])
    assert scene.deleted("Pod") == scene.deleted("Service") == ["worker-1"]
    scene.edit(job(worker=TWO_WORKERS))
    assert scene.see(pod("worker-0"), pod("worker-1", "Failed", deleting=True)).state == "Running"
    assert scene.see(pod("worker-0")).targets(CreatePod) == ["worker-1"]
    assert scene.job.status.dismissed_pods == ()


def test_suspension():
    def manifest(suspend):
        return pair("Never", runPolicy={"suspend": suspend, "activeDeadlineSeconds": 60})

    scene = Scene(manifest(False)).see(pod("master-0"))
    scene.edit(manifest(True))
    scene.see(pod("master-0"), services=[service("master-0")], seconds=100)
    assert scene.deleted("Pod") == scene.deleted("Service") == ["master-0"]
    assert scene.conditions == [("Created", "True"), ("Running", "False"), ("Suspended", "True")]
    assert scene.job.status.replica_statuses["Master"].active == 0

    scene.edit(manifest(False))
    assert scene.see(pod("master-0", "Failed", deleting=True), seconds=101).state == "Suspended"
    scene.see(seconds=102)
    assert scene.conditions == [("Running", "False"), ("Suspended", "False"), ("Created", "True")]
    assert (scene.job.status.start_time, scene.targets(CreatePod)) == (at(102), ["master-0", "worker-0"])


def test_a_queues_annotation_holds_the_job_until_it_is_removed():
    scene = Scene(pair(annotations={"scheduling.x-k8s.io/suspend": "true"})).see()
    assert (scene.state, scene.plan.actions) == ("Suspended", ())
    scene.edit(pair())
    assert scene.see().targets(CreatePod) == ["master-0", "worker-0"]


def test_tensorboard_comes_with_the_job_and_outlasts_its_clean_up():
    scene = Scene(pair(annotations={"torchrelay/tensorboard-logdir": "/logs"}, cleanPodPolicy="All"))
    assert scene.see().plan.actions[-2:] == (CreateTensorBoard(), CreateTensorBoardService())
    assert scene.see(services=[service("tensorboard")]).deleted("Service") == []
    scene.see(pod("master-0", "Succeeded"), services=[service("tensorboard")])
    assert scene.plan.actions == (DeleteChild(pod("master-0", "Succeeded")),)
    scene.edit(pair())
    assert scene.see(services=[service("tensorboard")]).deleted("Service") == ["tensorboard"]


def test_a_local_crash_loop_slows_down_to_a_minute():
    assert [backoff_seconds(n) for n in (0, 1, 2, 3, 4, 8, 10_000)] == [0, 0, 1, 2, 4, 60, 60]
