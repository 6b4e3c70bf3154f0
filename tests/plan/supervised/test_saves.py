"""Failed saves, stops that lose steps, and divergence."""

import pytest

from tests.plan.scenes import at
from tests.plan.supervised.world import ECHO, supervised, training
from torchrelay.explain.facts import Facts
from torchrelay.explain.why import explain
from torchrelay.model.history import SaveFailure

FULL = {"failed_save_step": 730, "failed_save_reason": "No space left on device"}
DIVERGED = {
    "error": "torchrelay.train.errors.Diverged: weight is NaN at step 30",
    "error_type": "torchrelay.train.errors.Diverged",
    "place": "session.py:1",
}


def report(world, step, *, ranks=(0, 1), **progress):
    world.train(step)
    for rank in ranks:
        world.holder(rank).agent.progress(**progress)
    return world.settle()


def messages(world, reason):
    return [event.message for event in world.events if event.reason == reason]


def why(world):
    return explain(Facts(job=world.job, now=at(world.now), pods=tuple(world.views[-1])))


def test_a_run_of_failed_saves_is_reported_once_and_ends_with_a_save():
    world = report(training(), 735, saved_step=40, **FULL)
    assert world.state.save_failure == SaveFailure(step=730, reason="No space left on device")
    assert (why(world).verdict, why(world).kind) == ("degraded", "SaveFailed")

    before = world.settle(1).status
    assert report(world, 745, failed_save_step=740).status == before, "later failures wait for the next write"
    assert world.settle(31, each_step=lambda: world.train(746)).state.save_failure.step == 740
    world.restart_operator()
    world.operate()
    assert world.state.save_failure.step == 740, "no news is not good news"

    report(world, 755, ranks=[0], saved_step=750)
    assert (world.state.save_failure, why(world).verdict) == (None, "healthy")
    assert world.state.history.attempts[-1].save_failure.step == 740
    assert messages(world, "SaveFailed") == [
        "In attempt 1, the save of step 730 failed: No space left on device."
    ]


STOPS = {
    "Suspended": lambda world: world.edit(supervised(policy={"suspend": True})),
    "Resized": lambda world: world.edit(supervised(1)),
    "Evicted": lambda world: world.delete(world.holder(1), "EvictionByEvictionAPI"),
}


@pytest.mark.parametrize("kind", STOPS)
@pytest.mark.parametrize(
    ("progress", "ending", "lost", "reason"),
    [
        pytest.param({"saved_step": 735}, {"exit_code": 0}, 0, "", id="it saved"),
        pytest.param({"first_step": 735}, {"exit_code": 0}, 0, "", id="it had only just resumed"),
        pytest.param({"saved_step": 40, **FULL}, {"exit_code": 0}, 695, "No space left", id="a full volume"),
        pytest.param({"saved_step": 40}, None, 695, "its 120 s to save ran out", id="too slow"),
        pytest.param({"saved_step": 40}, {"error": "OSError: 5"}, 695, "raised OSError: 5", id="it raised"),
        pytest.param({"first_step": 700}, {"exit_code": 0}, 35, "reported no save", id="it did not try"),
        pytest.param(
            {"first_step": 700, "from_snapshot": True, "saved_step": 40, **FULL},
            {"exit_code": 0},
            695,
            "No space left",
            id="it had resumed from memory",
        ),
    ],
)
def test_a_planned_stop_says_what_it_lost(kind, progress, ending, lost, reason):
    world = report(training(), 735, **{"first_step": 0} | progress)
    STOPS[kind](world)
    world.settle(20)
    world.end_ranks(**ending) if ending else world.settle(121, step=5)
    cause = world.settle().state.last_cause
    assert (cause.kind, cause.lost_steps, world.state.retries_used) == (kind, lost, 0)
    assert world.state.history.attempts[0].cause == cause
    assert len(messages(world, "StepsLost")) == bool(lost)
    for text in (cause.message, *messages(world, "StepsLost")):
        assert (f"lost {lost} steps" in text, reason in text) == (bool(lost), True)
    if kind == "Suspended":
        assert why(world).summary.endswith(f"with {lost} steps lost" if lost else "it is suspended")
    else:
        assert world.state.save_failure is None, "the next attempt starts with a clean slate"


def test_a_script_that_reports_no_steps_is_not_said_to_lose_any():
    world = training()
    STOPS["Suspended"](world)
    world.settle().end_ranks(exit_code=0)
    assert (world.settle().state.last_cause.message, messages(world, "StepsLost")) == (
        "the job was suspended",
        [],
    )


@pytest.mark.parametrize(
    ("retry", "saved_steps", "ending"),
    [
        pytest.param(9, [20, None], "for the second time from the checkpoint of step 20", id="twice"),
        pytest.param(9, [None, None], "for the second time before its first checkpoint", id="nothing saved"),
        pytest.param(9, [20, 40, 60, 60], "from the checkpoint of step 60", id="a later save earns a try"),
        pytest.param(0, [20], "weight is NaN at step 30", id="no retries"),
        pytest.param(1, [20, 40], "its retries are used up (1 of 1)", id="a try costs a retry"),
    ],
)
def test_a_job_that_diverges_gets_one_more_try_from_each_checkpoint(retry, saved_steps, ending):
    world = training(retry=retry)
    for number, saved in enumerate(saved_steps, 1):
        assert (world.status.state, world.state.attempt.number) == ("Running", number)
        report(world, 100 + number, saved_step=saved).end_ranks(**DIVERGED)
        world.settle()
    assert (world.status.state, world.state.last_cause.kind) == ("Failed", "Diverged")
    assert world.status.current.message.endswith(f"{ending}.")
    assert (why(world).kind, "--resume-from" in why(world).advice) == ("Diverged", True)


def test_another_fault_in_between_earns_no_third_try():
    world = training(retry=9)
    for ending in (DIVERGED, {"signal": "SIGKILL"}, DIVERGED):
        assert world.status.state == "Running"
        report(world, 25, saved_step=20).end_ranks(**ending)
        world.settle(5)
    assert (world.status.state, world.state.last_cause.kind) == ("Failed", "Diverged")


@pytest.mark.parametrize(
    ("peer", "culprit", "kind"),
    [
        pytest.param({"error": ECHO}, DIVERGED, "Diverged", id="a peer's transport error"),
        pytest.param({"signal": "SIGABRT"}, DIVERGED, "Diverged", id="a peer's abort"),
        pytest.param({"error": ECHO}, DIVERGED | {"traceback": ECHO}, "Diverged", id="its own traceback"),
        pytest.param(
            {"error": ECHO}, DIVERGED | {"error_type": "mine.Diverged"}, "Exception", id="a namesake"
        ),
    ],
)
def test_divergence_is_known_by_its_type_and_outranks_the_peers(peer, culprit, kind):
    world = training()
    world.end_rank(0, **peer)
    world.end_rank(1, **culprit)
    cause = world.settle().state.last_cause
    assert (cause.kind, cause.rank) == (kind, 1)
