"""A supervised job's rules, each told as a short story."""

import pytest

from tests.plan.supervised.world import World, avoided_by, supervised, training
from torchrelay import PyTorchJobBuilder, plan
from torchrelay.dialects.registry import to_job
from torchrelay.model.errors import InvalidJob
from torchrelay.plan.render import render_pod

STEPPED = {"stepped_at": 0.1, "has_stepped": True}
BUG = {"error": "ValueError: bad batch", "place": "train.py:7"}


def uids(world):
    return {name: pod.uid for name, pod in world.pods.items()}


def crash(world, **how):
    world.end_rank(0, **(how or {"signal": "SIGKILL"}))
    return world.settle()


def test_success_needs_every_rank_and_pods_are_active_until_they_end():
    world = training(ranks_per_pod=2, policy={"cleanPodPolicy": "Running"})
    for rank in range(3):
        world.end_rank(rank, exit_code=0)
    assert world.settle(100).status.state == "Running"
    world.end_rank(3, exit_code=0)
    world.agent(world.holder(3))
    world.operate()
    assert (world.status.state, world.status.replica_statuses["Worker"].active) == ("Succeeded", 2)
    assert [pod.phase for pod in world.settle().pods.values()] == ["Succeeded"] * 2
    assert world.status.replica_statuses["Worker"].active == 0


def test_a_crash_restarts_in_the_pods_that_exist_until_the_retries_are_used():
    world = training(retry=2)
    before = uids(world)
    for used in (1, 2):
        assert (crash(world).status.state, world.state.retries_used) == ("Running", used)
        world.train()
    assert crash(world).status.state == "Failed"
    assert "was killed by SIGKILL, and its retries are used up (2 of 2)" in world.status.current.message
    assert uids(world) == before
    assert all(pod.exit for pod in world.pods.values()), "survivors are stopped, and their logs kept"


@pytest.mark.parametrize(
    ("reason", "kind"),
    [("", "Deleted"), ("EvictionByEvictionAPI", "Evicted"), ("PreemptionByScheduler", "Preempted")],
)
def test_a_disruption_costs_no_retry_and_an_exit_0_after_it_is_no_success(reason, kind):
    world = training(retry=0)
    kept, victim = world.holder(0), world.holder(1)
    world.delete(victim, reason)
    assert world.settle(100).status.state == "Restarting"
    assert kept.agent.running, "the ranks have the whole grace period"
    world.end_ranks(exit_code=0)
    world.settle()
    assert (world.status.state, world.state.last_cause.kind, world.state.retries_used) == ("Running", kind, 0)
    assert (world.holder(0), world.holder(1).name) == (kept, f"train-worker-1-{victim.uid[:5]}")


def evicted_while_reporting_steps(reason="EvictionByEvictionAPI", room=99):
    """The replacement stays where the scheduler leaves it."""
    world = training(retry=0)
    world.train(5)
    world.settle().room, victim, kubelet = room, world.holder(1), world.kubelet
    world.kubelet = lambda pod: (pod.node and pod.phase == "Pending") or kubelet(pod)
    world.delete(victim, reason)
    return world.settle(2), kubelet


def test_an_evicted_pod_trains_on_until_its_replacement_is_warm():
    world, kubelet = evicted_while_reporting_steps()
    assert (world.settle(10).status.state, world.holder(1).agent.report.stopped) == ("Running", False)
    world.kubelet = kubelet
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.attempt.number, world.state.last_cause.kind) == (2, "Evicted")


def test_an_evicted_pod_trains_on_only_for_an_eighth_of_its_grace():
    world, _ = evicted_while_reporting_steps()
    assert world.settle(14).holder(0).agent.report.stopped


@pytest.mark.parametrize(
    "how", [{"reason": "PreemptionByScheduler"}, {"room": 2}], ids=["preempted", "no room"]
)
def test_an_evicted_pod_stops_at_once_if_someone_waits_for_its_node(how):
    assert evicted_while_reporting_steps(**how)[0].holder(0).agent.report.stopped


def test_a_node_shutdown_that_leaves_the_pod_failed_costs_no_retry():
    world = training(retry=0)
    pod = world.holder(1)
    world.end_pod(pod, 137)
    pod.reason = "Terminated"
    assert (world.settle().status.state, world.holder(1).name) == ("Running", "train-worker-1")


def test_sigterm_with_no_disruption_behind_it_costs_a_retry():
    world = training()
    world.terminate(world.holder(1))
    world.settle().end_ranks(exit_code=0)
    assert (world.settle().state.last_cause.kind, world.state.retries_used) == ("PodFailed", 1)


def test_past_the_save_grace_the_stop_goes_ahead_and_an_event_says_so():
    world = training(save_grace="10s")
    assert world.holder(0).manifest["spec"]["terminationGracePeriodSeconds"] == 10
    world.delete(world.holder(1))
    assert world.settle(9).state.attempt.number == 1
    assert world.settle(2).state.attempt.number == 2
    assert "SaveDeadlinePassed" in world.reasons()


def fail_for_pressure(world, pod):
    world.end_pod(pod, 137)
    pod.reason = "Evicted"


DEATHS = {
    "silence": lambda world, pod: setattr(pod, "cut_off", True),
    "node pressure": fail_for_pressure,
    "a forced deletion": lambda world, pod: world.pods.pop(pod.name),
    "a signal": lambda world, pod: world.end_rank(2, signal="SIGSEGV"),
}


@pytest.mark.parametrize("die", DEATHS.values(), ids=DEATHS)
def test_a_members_death_ends_the_wait_for_a_save(die):
    world = training(3, retry=0)
    world.delete(world.holder(1))
    die(world.settle(), world.holder(2))
    assert world.settle(16).state.attempt.number == 2


def test_a_pod_that_is_evicted_for_its_own_limit_costs_a_retry():
    world = training(retry=0)
    world.holder(1).message = 'Usage of EmptyDir volume "work" exceeds the limit "1Gi". '
    fail_for_pressure(world, world.holder(1))
    assert (world.settle().status.state, "exceeds the limit" in world.status.current.message) == (
        "Failed",
        True,
    )


def test_a_forced_deletion_is_the_cause_though_a_peers_exit_was_seen_first():
    world = training(retry=0)
    world.end_rank(0, exit_code=1)
    world.agent(world.holder(0))
    world.operate()
    del world.pods["train-worker-1"]
    assert (world.settle().status.state, world.state.last_cause.kind) == ("Running", "Deleted")


def test_a_member_that_has_finished_may_lose_its_pod():
    world = training()
    world.end_rank(1, exit_code=0)
    world.settle().delete(world.holder(1))
    world.settle(30).end_rank(0, exit_code=0)
    assert (world.settle().status.state, world.state.attempt.number) == ("Succeeded", 1)


def test_shrinking_after_a_member_has_finished_is_still_a_resize():
    world = training(3, retry=0)
    world.end_rank(0, exit_code=0)
    world.settle().edit(supervised(2, retry=0))
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().status.state, world.state.last_cause.kind) == ("Running", "Resized")


def test_pods_that_keep_landing_on_an_unhealthy_node_back_off():
    class AllOfThem(dict):
        def get(self, node):
            return node and "the label torchrelay/unhealthy"

    world = World(supervised(1))
    world.unhealthy_nodes = AllOfThem()
    assert (world.settle(60).made < 10, world.status.finished) == (True, False)


def test_the_deadlines_hold_while_the_secret_cannot_be_made():
    for settings in ({"start_deadline": "5s", "retry": 0}, {"policy": {"activeDeadlineSeconds": 5}}):
        world = World(supervised(**settings))
        world.carry_out = lambda _: None
        assert world.settle(6).status.state == "Failed"


def test_an_elastic_job_starts_without_a_pod_that_fails():
    world = World(supervised(3, fewest=2, retry=0))
    for _ in range(2):
        world.operate()
    world.kubelet(world.pod(2))
    world.end_pod(world.pod(2), 1)
    assert (world.settle().status.state, world.state.attempt.world_size) == ("Running", 2)


def test_an_hour_of_progress_clears_the_count_also_across_evictions():
    world = crash(training(lost_after="1h"))
    world.settle(1800, 300, world.train).delete(world.holder(1))
    world.settle().end_ranks(exit_code=0)
    assert world.settle(1500, 300, world.train).state.retries_used == 1
    assert world.settle(600, 300, world.train).state.retries_used == 0


def test_the_same_exception_twice_with_no_progress_between_fails_at_once():
    world = crash(crash(training(retry=9), **BUG), **BUG)
    assert world.status.state == "Failed"
    assert "twice running at train.py:7" in world.status.current.message


@pytest.mark.parametrize(
    ("second", "steps", "state"),
    [
        pytest.param(BUG, (None, None), "Running", id="optimizer steps between"),
        pytest.param(BUG, (50, 51), "Running", id="a reported step beyond the last"),
        pytest.param(BUG, (50, 50), "Failed", id="the same steps again"),
        pytest.param(BUG, (50, 40), "Running", id="an earlier step"),
        pytest.param(BUG | {"place": "train.py:8"}, (50, 50), "Running", id="another place"),
        pytest.param(BUG | {"error": "KeyError: 1"}, (50, 50), "Running", id="another type"),
    ],
)
def test_what_makes_an_exception_a_repeat(second, steps, state):
    world = training(retry=9)
    for step, how in zip(steps, (BUG, second), strict=True):
        world.train(step)
        crash(world, **how)
    assert world.status.state == state


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        ("TimeoutError: the data store timed out", 4),
        ("OSError: [Errno 5] Input/output error", 4),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data'", 2),
        ("ModuleNotFoundError: No module named 'timm'", 2),
        ("torchrelay.train.errors.FolderRefused: the checkpoints in /out belong to job a/tune", 2),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)", 2),
    ],
)
def test_only_what_waiting_cannot_fix_fails_early_whatever_was_printed(error, attempts):
    world = World(supervised()).settle()
    while not world.status.finished:
        world.holder(0).agent.progress(printed_at=3)
        crash(world, error=error, place="train.py:7").settle(4)
    assert world.state.attempt.number == attempts


@pytest.mark.parametrize(
    ("retry", "saves", "used"),
    [(None, (10, 20, 30), 0), (None, (10, 10, 10), 2), (9, (10, 20, 30), 3)],
    ids=["new checkpoints", "the same one", "--retry counts all"],
)
def test_a_crash_after_a_new_checkpoint_is_free_by_default(retry, saves, used):
    world = training(retry=retry)
    for step in saves:
        world.train(step + 5)
        world.holder(0).agent.progress(saved_step=step)
        crash(world).settle(2)
    assert (world.status.state, world.state.retries_used) == ("Running", used)


def test_sigterm_and_then_silence_is_a_lost_node():
    world = training(retry=0)
    world.terminate(world.holder(1))
    world.settle().holder(1).cut_off = True
    assert (world.settle(16).state.last_cause.kind, world.status.state) == ("NodeLost", "Running")


def test_output_is_no_progress_in_a_script_that_has_reported_steps():
    world = training(retry=9)
    world.train(50)
    crash(world, **BUG).holder(0).agent.progress(printed_at=20)
    assert crash(world, **BUG).status.state == "Failed"


def test_restarts_without_progress_back_off_and_progress_ends_that():
    world, pauses = crash(training(retry=9)), []
    for progressed in (False, False, False, False, True):
        if progressed:
            world.train()
        crashed_at = world.now
        crash(world)
        while world.status.state != "Running":
            world.settle(1, 1)
        pauses.append(world.now - crashed_at)
    assert pauses == [0, 1, 2, 4, 0]


def test_a_silent_pod_is_replaced_off_its_node_and_fenced_when_it_returns():
    world = training(retry=0)
    lost = world.holder(0)
    lost.cut_off = True
    assert world.settle(14).state.attempt.number == 1
    assert (world.settle(2).state.last_cause.kind, world.status.state) == ("NodeLost", "Running")
    assert avoided_by(world.holder(0)) == [lost.node]
    lost.cut_off = False
    assert world.settle().state.attempt.number == 2
    assert lost.name not in world.pods


def test_a_replacement_with_nowhere_else_to_go_may_return_to_the_node_later():
    world = training()
    world.room, world.holder(0).cut_off = 2, True
    assert avoided_by(world.settle(60).pod(0))
    assert not avoided_by(world.settle(120).pod(0))


def test_silence_counts_only_while_the_operator_listens():
    world = training()
    world.now += 600
    world.restart_operator()
    world.operate()
    assert (world.settle(30).state.attempt.number, world.status.state) == (1, "Running")


def test_pods_made_for_another_coordinator_are_replaced_on_any_node():
    world = training(retry=0)
    world.config = plan.PlannerConfig(coordinator=plan.CoordinatorAddress("elsewhere", 1, "cd"))
    world.restart_operator()
    for pod in world.pods.values():
        pod.cut_off = True
    assert (world.settle(16).state.last_cause.kind, world.status.state) == ("Unreachable", "Running")
    assert not avoided_by(world.holder(0))


def test_training_leaves_an_unhealthy_node_and_keeps_off_it():
    world = training(retry=0)
    node = world.holder(1).node
    world.unhealthy_nodes[node] = "the condition KernelDeadlock=True"
    world.settle().end_ranks(exit_code=0)
    assert "KernelDeadlock" in world.settle(200, 5).state.last_cause.message
    assert (avoided_by(world.holder(1)), list(world.state.avoided_nodes)) == ([node], [node])


def test_a_rank_that_cannot_be_killed_costs_its_pod_and_not_the_job():
    world = training()
    stuck = world.holder(1)
    stuck.agent.stop = lambda _: None
    assert crash(world).settle(61, 1).state.attempt.number == 2
    assert avoided_by(world.holder(1)) == [stuck.node]


@pytest.mark.parametrize(
    ("progress", "limit"),
    [
        pytest.param(STEPPED, 10, id="after a step"),
        pytest.param({}, 50, id="start-up"),
        pytest.param(
            {"stepped_at": 0.1, "step": 40}, 50, id="which lasts past the step that it resumes from"
        ),
        pytest.param({"output_at": 1}, 51, id="a banner does not end start-up"),
        pytest.param(STEPPED | {"output_at": 9}, 19, id="output is progress"),
        pytest.param(STEPPED | {"step": 1, "output_at": 9}, 10, id="but not once steps are reported"),
        pytest.param(STEPPED | {"phase": "eval", "phase_limit": 30}, 30, id="a declared phase"),
        pytest.param(STEPPED | {"phase": "save"}, 120, id="a save"),
    ],
)
def test_how_long_without_progress_is_a_hang(progress, limit):
    world = World(supervised(hang_after="10s")).settle()
    world.holder(0).agent.progress(**progress)
    assert world.settle(limit - 1, 1).state.last_cause is None
    assert (world.settle(2, 1).state.last_cause.kind, world.state.retries_used) == ("Hang", 1)


def test_without_hang_after_a_quiet_job_is_left_alone():
    assert training().settle(10_000, 10).state.attempt.number == 1


def test_progress_alone_writes_status_at_most_every_two_seconds():
    world, versions = training(), set()

    def step():
        world.train(int(world.now))
        versions.add(repr(world.status))

    world.settle(95, 1, step)
    assert len(versions) <= 48
    assert world.state.step >= 93


def test_a_group_that_cannot_assemble_gives_its_pods_back_and_the_retry_limit_applies():
    world = World(supervised(retry=1, start_deadline="20s"))
    world.room = 1
    assert (world.settle(21).pods, world.state.retries_used) == ({}, 1)
    assert len(world.settle(20).pods) == 2
    assert "only 1 of 2 pods were ready after 20 s" in world.settle(21).status.current.message
    assert world.status.state == "Failed"
    assert all(pod.exit for pod in world.pods.values())


def test_pods_that_all_fail_to_start_cost_one_retry_between_them():
    world = World(supervised(5))
    for _ in range(2):
        world.operate()
    for pod in list(world.pods.values()):
        world.kubelet(pod)
        world.end_pod(pod, 127)
        world.operate()
    assert (world.settle().status.state, world.state.retries_used) == ("Running", 1)


def test_the_deadline_lets_the_ranks_save_and_then_ends_the_pods():
    world = training(policy={"activeDeadlineSeconds": 5})
    assert world.settle(6).status.state == "Failed"
    assert world.holder(0).agent.running
    world.end_ranks(exit_code=0)
    assert [pod.phase for pod in world.settle().pods.values()] == ["Failed"] * 2


def test_ranks_with_no_process_group_get_a_warning():
    world = training()
    assert "NoProcessGroup" not in world.reasons()
    world.holder(1).agent.change(ungrouped_ranks=[1])
    assert "NoProcessGroup" in world.settle().reasons()


def test_an_elastic_job_starts_at_its_minimum_and_grows_in_one_round():
    world = World(supervised(4, fewest=2))
    world.room = 2
    assert world.settle(31).state.attempt.world_size == 2
    world.room = 4
    world.kubelet(world.pod(2))
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.attempt.number, world.state.attempt.world_size) == (2, 4)
    assert (world.state.last_cause.kind, world.state.retries_used) == ("Resized", 0)


def test_an_elastic_job_goes_on_without_rank_0s_pod():
    world = training(3, fewest=1)
    second = world.holder(1)
    world.room = 0
    world.delete(world.holder(0), "EvictionByEvictionAPI")
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.attempt.world_size, world.holder(0)) == (2, second)
    assert world.state.attempt.master_host == second.observe().status.pod_ip


def test_a_scale_down_removes_the_pods_that_are_not_training_first():
    world = World(supervised(3, fewest=1))
    kubelet = world.kubelet
    world.kubelet = lambda pod: (pod.name == "train-worker-1" and not pod.deleting) or kubelet(pod)
    assert world.settle(31).state.attempt.world_size == 2
    world.edit(supervised(2, fewest=1, most=3))
    assert (world.settle(60).state.attempt.number, world.state.attempt.stopped_at) == (1, None)
    assert sorted(crash(world).pods) == ["train-worker-0", "train-worker-2"]
    assert (world.state.attempt.number, world.state.attempt.world_size) == (2, 2)
    world.kubelet = kubelet
    world.edit(supervised(3, fewest=1))
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.attempt.world_size, len(world.pods)) == (3, 3)


def test_a_spare_pod_that_keeps_failing_does_not_end_the_training():
    world = training(2, fewest=1, most=3, retry=0)
    world.edit(supervised(3, fewest=1, retry=0))
    for _ in range(3):
        world.now += 5
        for pod in list(world.pods.values())[:2]:
            world.agent(pod)
        world.operate()
        world.kubelet(world.pod(2))
        world.end_pod(world.pod(2), 1)
        world.operate()
    assert (world.status.state, world.state.attempt.number) == ("Running", 1)


def test_resuming_does_not_wait_for_a_pod_on_a_dead_node():
    world = training(retry=0)
    world.holder(1).cut_off = True
    world.edit(supervised(retry=0, policy={"suspend": True}))
    assert world.settle(20).status.state == "Suspended"
    world.edit(supervised(retry=0))
    assert (world.settle().status.state, world.state.last_cause.kind) == ("Running", "Suspended")


def test_a_supervised_pod():
    manifest = supervised(1)
    template = manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    template["containers"][0] |= {
        "command": ["torchrun", "$(SCRIPT)"],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tmp", "mountPath": "/tmp"}],
    }
    template["containers"].append({"name": "sidecar", "image": "x", "command": ["serve"]})
    template["volumes"] = [
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "tmp", "emptyDir": {}},
    ]
    job = to_job(manifest)
    spec = render_pod(job, job.chief)["spec"]
    main, sidecar = spec["containers"]
    assert (spec["restartPolicy"], sidecar) == ("Never", template["containers"][1])
    assert main["command"][-2:] == ["torchrun", "$(SCRIPT)"]
    assert {"name": "TORCHRELAY_DURABLE", "value": "/data"} in main["env"]
    assert "/dev/shm" in [each["mountPath"] for each in main["volumeMounts"]]
    assert "initContainers" not in spec


@pytest.mark.parametrize(
    ("build", "size"),
    [
        pytest.param(lambda job: job, "2Gi", id="one rank"),
        pytest.param(lambda job: job.gpu_count(8), "16Gi", id="a rank for each GPU"),
        pytest.param(lambda job: job.gpu_count(8).nproc_per_node(3), "6Gi", id="as many as it asks for"),
        pytest.param(lambda job: job.envs({"PET_NPROC_PER_NODE": "4"}), "8Gi", id="by torchrun's variable"),
        pytest.param(lambda job: job.gpu_count(8).share_memory("2Gi"), "2Gi", id="the user's own size"),
    ],
)
def test_shared_memory_grows_with_the_ranks(build, size):
    built = build(PyTorchJobBuilder().name("train").image("x").command("python train.py").supervise()).build()
    job = to_job(built.manifest())
    volumes = [each.get("emptyDir") for each in render_pod(job, job.chief)["spec"]["volumes"]]
    assert [each for each in volumes if each] == [{"medium": "Memory", "sizeLimit": size}]


@pytest.mark.parametrize(
    ("manifest", "advice"),
    [
        (supervised(hang_after="soon"), "torchrelay/hang-after: 'soon' is not a duration"),
        (supervised(lost_after="1ms"), "use from 2s"),
        (supervised(preload="timm;rm"), "not a module's name"),
        (supervised(no_warm_start="yes"), 'use "true" or "false"'),
        (supervised(5, fewest=1, most=3), "use from 1 to 3"),
    ],
)
def test_a_bad_option_is_named(manifest, advice):
    with pytest.raises(InvalidJob, match=advice):
        to_job(manifest)
