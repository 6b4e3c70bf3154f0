"""Which Workers a plain job waits for, and whether its pods are about to fail it."""

import pytest
from msgspec.structs import replace

from tests.plan.scenes import Scene, at, pod
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.model import pod as model

MASTER = pod("master-0", "Succeeded", code=0, finished_at=at(10))


def worker(phase="Running", restarts=0, waiter=None, **state):
    main = model.ContainerStatus(name="pytorch", restart_count=restarts, state=model.ContainerState(**state))
    inits = (model.ContainerStatus(name="init-pytorch", state=waiter),) if waiter else ()
    status = model.PodStatus(phase=phase, container_statuses=(main,), init_container_statuses=inits)
    return replace(pod("worker-0"), status=status)


def scene(**fields):
    return Scene(job(master=role(), worker=role(), **fields))


def test_a_running_worker_gets_five_minutes_and_is_then_named():
    waiting = scene().see(MASTER, pod("worker-0"), seconds=309)
    assert (waiting.state, waiting.plan.wake_at) == ("Running", at(310))
    assert waiting.see(MASTER, pod("worker-0"), seconds=310).state == "Succeeded"
    assert "had not finished: train-worker-0." in waiting.job.status.current.message


@pytest.mark.parametrize(
    ("other", "state"),
    [
        pytest.param(pod("worker-0", "Failed", code=1), "Succeeded", id="failed"),
        pytest.param(pod("worker-0", deleting=True), "Succeeded", id="deleted"),
        pytest.param(
            worker(restarts=1, running=model.Started(started_at=at(5))), "Running", id="restarted before"
        ),
        pytest.param(
            worker(restarts=1, running=model.Started(started_at=at(11))), "Succeeded", id="restarted since"
        ),
        pytest.param(
            worker("Pending", waiting=model.Waiting(reason="ErrImagePull")), "Succeeded", id="no image"
        ),
        pytest.param(
            worker("Pending", waiter=model.ContainerState(running=model.Started())),
            "Succeeded",
            id="seeks its Master",
        ),
        pytest.param(
            worker("Pending", waiter=model.ContainerState(terminated=model.Terminated())),
            "Running",
            id="has found it",
        ),
    ],
)
def test_only_a_worker_that_can_finish_is_waited_for(other, state):
    assert scene().see(MASTER, other, seconds=12).state == state


def test_the_deadline_ends_the_wait_and_not_the_success():
    waiting = scene(runPolicy={"activeDeadlineSeconds": 60}).see(pod("master-0"), pod("worker-0"))
    assert waiting.see(MASTER, pod("worker-0"), seconds=59).state == "Running"
    assert waiting.see(MASTER, pod("worker-0"), seconds=60).state == "Succeeded"


@pytest.mark.parametrize(
    ("policy", "code", "limit", "will_fail"),
    [
        ("Never", 1, None, True),
        ("ExitCode", 1, None, True),
        ("ExitCode", 137, None, False),
        ("ExitCode", 137, 0, True),
        ("OnFailure", 1, None, False),
    ],
)
def test_a_container_that_has_exited_tells_the_jobs_end_before_its_pod_does(policy, code, limit, will_fail):
    limits = {} if limit is None else {"backoffLimit": limit}
    running = Scene(job(master=role(policy=policy), worker=role(policy="OnFailure"), **limits))
    running.see(pod("master-0"), pod("worker-0"))
    spec = model.PodSpec(restart_policy=policy.replace("ExitCode", "Never"))
    exited = replace(pod("master-0", code=code), spec=spec)
    assert plan.will_fail(running.job, [exited, pod("worker-0")], at(1)) is will_fail
