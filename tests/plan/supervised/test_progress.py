"""The figures in `status.supervision.progress`, and the verdicts on slow ranks."""

import dataclasses
import math
import random

import msgspec
import pytest

from tests.plan.supervised.world import World, supervised, training
from torchrelay.agent.metrics import SpeedEstimator
from torchrelay.agent.step_profile import StepHistory, summarize
from torchrelay.client.progress import progress_of, ranks_of, without_progress_updates
from torchrelay.dialects.registry import write_status
from torchrelay.plan.supervised.progress import record_interval
from torchrelay.plan.supervised.slow_ranks import judge
from torchrelay.protocol import series
from torchrelay.protocol.messages import GpuUse, Progress, Series, StepProfile
from torchrelay.protocol.ring_buffer import StepSplit


def profiles(*changes, waiting=0.01):
    """Ranks whose steps end together. Each change is in seconds, on top of a step of 0.1 s."""
    usual = {"data": 0.002, "compute": 0.098, "gc": 0}
    ranks = [StepProfile(rank, 32, waiting=0, **usual) for rank in range(len(changes))]
    ranks = [
        dataclasses.replace(each, **{name: getattr(each, name) + value for name, value in change.items()})
        for each, change in zip(ranks, changes, strict=True)
    ]
    longest = max(each.work for each in ranks)
    return [dataclasses.replace(each, waiting=longest - each.work + waiting) for each in ranks]


LOGS = {"compute": 0.02, "between": 0.02}


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        pytest.param(profiles({}, {}), None, id="equal ranks"),
        pytest.param(profiles({}), None, id="one rank"),
        pytest.param(profiles({}, {"compute": 0.01}), (1, "compute", 10, 8, 0), id="a tenth slower"),
        pytest.param(profiles({"data": 0.01}, {}, {}), (0, "data", 10, 8, 0), id="rank 0's data"),
        pytest.param(profiles({}, {}, {"gc": 0.01}), (2, "gc", 10, 8, 0), id="garbage collection"),
        pytest.param(profiles({}, {"compute": 9.9}), (1, "compute", 9900, 99, 0), id="a hundred times"),
        pytest.param(
            profiles({}, {"compute": 0.04}, {}, {"gc": 0.05}), (3, "gc", 50, 31, 1), id="half of all"
        ),
        pytest.param(profiles({}, {"compute": 0.04}, waiting=3), None, id="it costs next to nothing"),
        pytest.param(profiles({}, {"compute": 0.004}), None, id="a twenty-fifth slower"),
        pytest.param(profiles({}, {"compute": 0.01, "error": 0.004}), None, id="within the noise"),
        pytest.param(profiles({}, {"compute": 0.1, "steps": -20}), None, id="too few steps to tell"),
        pytest.param(profiles({"data": 0.1, "steps": -20}), None, id="too few to blame the data"),
        pytest.param(profiles(LOGS, {}), None, id="rank 0 logs"),
        pytest.param(profiles({}, LOGS), (1, "compute", 20, 15, 0), id="another rank may not"),
        pytest.param(profiles(LOGS, {"data": 0.01}), (1, "data", 10, 8, 0), id="logging hides no slow rank"),
        pytest.param(
            profiles({"compute": 1, "between": 1}, {}), (0, "compute", 950, 86, 0), id="logging has a limit"
        ),
        pytest.param(
            [*profiles({}), dataclasses.replace(profiles({"compute": 0.05})[0], rank=1)],
            None,
            id="all have slowed down, and one pod has yet to report it",
        ),
        pytest.param(
            profiles({"data": 0.1}, {"data": 0.1}), (None, "data", 0, 49, 0), id="all wait for data"
        ),
        pytest.param(profiles({"data": 0.1}), (None, "data", 0, 49, 0), id="the only rank does"),
        pytest.param([StepProfile(0, 32, 0.002, 0.001, 0, 0)], None, id="a toy's data"),
        pytest.param([StepProfile(rank, 32, 0, 0, 0, 0) for rank in (0, 1)], None, id="no time at all"),
    ],
)
def test_verdicts(ranks, verdict):
    found = judge(ranks)
    assert verdict == (
        found and (found.rank, found.cause, found.slower_percent, found.cost_percent, found.other_ranks)
    )


def test_a_verdict_does_not_flap():
    known = judge(profiles({}, {}, {"compute": 0.01}, {}, {}))
    assert judge(profiles({}, {}, {"compute": 0.004}, {}, {}), known).rank == 2
    assert judge(profiles({}, {}, {"compute": 0.01}, {"compute": 0.011}, {}), known).rank == 2
    assert judge(profiles({}, {}, {"compute": 0.002}, {}, {}), known) is None


def simulated_steps(generator, count, ranks, noise, slow=None, data_noise=0):
    """Each rank's steps. Rank 0 logs, evaluates and saves, and every rank has a long collection at times."""
    found = [[] for _ in range(ranks)]
    for step in range(count):
        own = []
        for rank in range(ranks):
            spent = {"data": 0.001, "compute": 0.05 * generator.lognormvariate(0, noise), "gc": 0}
            spent["data"] += generator.expovariate(1) * data_noise
            spent["gc"] += 0.2 * (generator.random() < 0.01)
            evaluates, saves = (rank == 0 and step % every == 0 for every in (10, 25))
            between = 0.005 * (rank == 0) + 2 * saves
            spent["data"] += 0.1 * evaluates
            spent["compute"] += between + 0.5 * evaluates
            if slow and rank == slow[0]:
                spent[slow[1]] += 0.005
            own.append((spent, between, 1 + 10 * evaluates))
        longest = max(sum(spent.values()) for spent, _, _ in own)
        for steps, (spent, between, batches) in zip(found, own, strict=True):
            waiting = longest - sum(spent.values()) + 0.002
            steps.append(StepSplit(**spent, waiting=waiting, between=between, batches=batches))
    return found


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_noise_and_rank_0s_chores_raise_no_alarm(noise):
    steps = simulated_steps(random.Random(1), 3000, 8, noise, data_noise=noise / 10)
    for end in range(24, 3000, 20):
        assert not judge([summarize(rank, each[max(0, end - 320) : end]) for rank, each in enumerate(steps)])


@pytest.mark.parametrize("cause", ["data", "compute", "gc"])
@pytest.mark.parametrize(("noise", "steps"), [(0.01, 32), (0.1, 320)])
def test_a_slow_rank_is_named_among_them_and_noise_only_delays_that(cause, noise, steps):
    generator = random.Random(2)
    before, after = (simulated_steps(generator, 320, 8, noise, slow) for slow in (None, (5, cause)))
    found = judge([summarize(rank, (before[rank] + after[rank][:steps])[-320:]) for rank in range(8)])
    assert (found.rank, found.cause) == (5, cause)


def histories_after(extra_of, count, healthy=100):
    """Two ranks' profiles, once rank 1 has spent `extra_of(step)` more in that many steps."""
    fast, slow = StepHistory(0), StepHistory(1)
    for step in range(-healthy, count):
        extra = {"data": 0, "compute": 0} | (extra_of(step) if step >= 0 else {})
        fast.add([StepSplit(0.001, 0.05, 0.002 + sum(extra.values()), 0, 0, 1)])
        slow.add([StepSplit(0.001 + extra["data"], 0.05 + extra["compute"], 0.002, 0, 0, 1)])
    return [fast.profile, slow.profile]


@pytest.mark.parametrize(("workers", "steps"), [(2, 32), (8, 32), (12, 40), (16, 49), (32, 97)])
def test_a_loader_that_stalls_once_for_each_round_of_its_workers_is_named(workers, steps):
    found = judge(histories_after(lambda step: {"data": 0.05 * workers * (step % workers == 0)}, steps))
    assert (found.rank, found.cause, found.cost_percent) == (1, "data", pytest.approx(48, abs=8))


@pytest.mark.parametrize("healthy", [2, 100])
def test_a_rank_that_is_a_hundred_times_as_slow_is_named_in_five_steps(healthy):
    found = judge(histories_after(lambda _: {"compute": 5}, 5, healthy))
    assert (found.rank, found.cause, found.cost_percent) == (1, "compute", 99)


def test_whatever_a_rank_writes_gives_finite_figures():
    history = StepHistory(0)
    history.add([StepSplit(math.nan, math.inf, -1e30, 0, 0, 0), StepSplit(-1, 2, 0, 0, 0, 1)] * 30)
    assert history.profile == StepProfile(0, 29, 0, 2, 0, 0)


def test_the_speed_follows_a_change_and_a_stall():
    estimator, rates, step = SpeedEstimator(), {}, 100
    for second in range(1, 100):
        step += 10 if second <= 30 else 2 if second <= 60 else 0
        report = Progress(second, stepped_at=min(second, 60), step=step, first_step=100, began_at=0.5)
        rates[second] = estimator.update(report)
    assert [rates[each] for each in (1, 2, 30, 40, 60, 75, 85)] == [None, 10, 10, 6, 2, 2, 0]


def report(world, step, first_step=0, logged=None, **fields):
    world.train(step)
    for pod in world.pods.values():
        pod.agent.progress(first_step=None if step is None else first_step, **fields)
    texts = {name: series.format_points(points) for name, points in (logged or {}).items()}
    world.holder(0).agent.progress(series=[Series(*each) for each in texts.items()])
    return world.settle(2)


def restart(world):
    world.end_rank(0, signal="SIGKILL")
    return world.settle(5)


@pytest.mark.parametrize("seed", range(5))
def test_an_interrupted_job_ends_with_the_series_of_an_undisturbed_one(seed):
    generator, world, last = random.Random(seed), training(retry=99), 3000
    whole = {"loss": [(step, 1 / step) for step in range(1, last + 1)], "accuracy": [(500, 0.5), (2500, 0.9)]}
    step, first, logged = 0, 0, {}
    while step < last:
        before, step = step, min(last, step + generator.randrange(1, 400))
        for name, points in whole.items():
            new = [point for point in points if before < point[0] <= step]
            logged[name] = series.downsampled(series.extended(logged.get(name, []), new))
        report(world, step, first, logged)
        if step < last and generator.random() < 0.3:
            step = first = generator.randrange(first, step)
            logged = {}
            report(restart(world), step, first)
            assert all(
                at <= step for at, _ in series.parse_points(world.state.progress.series.get("loss", ""))
            )
    expected = {name: series.format_points(series.downsampled(points)) for name, points in whole.items()}
    assert world.state.progress.series == expected
    assert 64 < len(series.parse_points(expected["loss"])) <= 129


def test_a_script_that_reports_no_steps_counts_on_over_its_attempts():
    world = report(training(), None, logged={"loss": [(40, 2)]}, optimizer_steps=40, steps_per_second=4)
    report(restart(world), None, logged={"loss": [(10, math.nan)]}, optimizer_steps=10, steps_per_second=5)
    progress = world.state.progress
    assert (progress.step, progress.throughput, progress.series) == (50, "40:4 50:5", {"loss": "40:2 50:nan"})


def test_what_is_logged_before_the_first_step_is_kept_and_displaces_nothing():
    world = report(training(), 5, 1, {"baseline": [(0, 9)], "loss": [(0, 3), (5, 2)]})
    report(restart(world), 7, 5, {"baseline": [(0, 8)], "loss": [(0, 2), (7, 1)]})
    assert world.state.progress.series == {"baseline": "0:9", "loss": "0:3 5:2 7:1"}


def test_a_job_that_has_stopped_has_no_speed_and_no_time_left():
    world = report(training(), 30, total_steps=130, steps_per_second=4)
    shown = progress_of(world.state, world.status.state)
    assert (shown.step, round(shown.percent), shown.steps_per_second, shown.seconds_left) == (30, 23, 4, 25)
    world.edit(supervised(policy={"suspend": True}))
    shown = progress_of(world.settle(60).state, world.status.state)
    assert (shown.step, round(shown.percent), shown.steps_per_second, shown.seconds_left) == (
        30,
        23,
        None,
        None,
    )


def test_a_slow_rank_is_stored_at_once_with_one_event_and_nothing_is_evicted():
    world = report(training(), 50)
    pods = set(world.pods)

    def profile(*changes):
        for each in profiles(*changes):
            world.holder(each.rank).agent.progress(profiles=[each])
        return world.settle().state.slowness

    assert profile({}, {"gc": 0.02}).node == world.holder(1).node
    world.restart_operator()
    world.operate()
    assert profile({}, {"gc": 0.03}).rank == 1
    world.settle(20, each_step=lambda: world.train(int(world.now)))
    assert [each.message for each in world.events if each.reason == "SlowRank"] == [
        f"Rank 1 on {world.holder(1).node} is 20% slower than its peers, in garbage collection, "
        "which costs the job 15% of its time."
    ]
    profile({}, {"gc": 0.1})
    assert "costs the job 48%" in world.events[-1].message
    assert profile({}, {}) is None
    assert (set(world.pods), world.state.attempt.number) == (pods, 1)


@pytest.mark.parametrize(
    ("jobs", "agents", "seconds"), [(1, 1, 2), (20, 500, 2), (1, 1000, 4), (100, 100, 10), (5000, 5000, 30)]
)
def test_a_busy_operator_writes_progress_less_often(jobs, agents, seconds):
    assert record_interval(jobs, agents).total_seconds() == seconds


def test_the_figures_of_a_large_job_that_logs_all_it_can_have_a_bounded_size():
    world = World(supervised(10), ranks_per_pod=800).settle()
    ranks = profiles(*({"compute": 0.05 * (rank == 7777)} for rank in range(8000)))
    for pod in world.pods.values():
        own = pod.agent.running
        gpus = [GpuUse(rank, 7, 140_000, 141_000, 100) for rank in own]
        pod.agent.progress(profiles=[ranks[rank] for rank in own], gpus=gpus)
    points = [(10**9 + step, -1.2345e-10) for step in range(255)]
    report(world, 10**9 + 255, logged={f"{number:x<70}": points for number in range(50)})
    assert len(msgspec.json.encode(world.state.progress)) < 80 * 1024
    assert len(msgspec.json.encode(world.status)) < 120 * 1024
    shown = {
        each.rank: each for each in ranks_of(world.state, (pod.observe() for pod in world.pods.values()))
    }
    assert (len(shown), len(world.state.progress.series)) == (500, 32)
    assert (shown[7777].compute, shown[7777].pod) == (0.148, world.holder(7777).name)


def test_a_follower_is_not_woken_by_progress_alone():
    world, versions = report(training(), 1), []
    for change in (lambda: None, lambda: report(world, 2), lambda: restart(world), lambda: report(world, 3)):
        change()
        metadata = {"resourceVersion": str(len(versions))}
        versions.append({"metadata": metadata, "status": write_status(world.status)})
    assert list(without_progress_updates(versions)) == [versions[0], versions[2]]
