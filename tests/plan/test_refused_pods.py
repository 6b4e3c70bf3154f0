"""The condition of a job whose pods the API server refuses."""

import pytest
from msgspec.structs import replace

from tests.plan.scenes import at, pod
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.dialects.registry import to_job
from torchrelay.explain.facts import Facts
from torchrelay.explain.why import explain

REFUSAL = 'violates PodSecurity "restricted:latest": runAsNonRoot != true'


def after(found, refusal, *pods, seconds=0):
    decided = plan.plan(found, plan.Observed(pods, pod_refusal=refusal), at(seconds))
    return replace(found, status=decided.status)


def types(found):
    return [each.type for each in found.status.conditions]


@pytest.fixture
def refused():
    return after(to_job(job(master=role(), worker=role())), REFUSAL)


def test_the_state_stays_last_and_why_needs_no_event(refused):
    assert (types(refused), refused.status.state) == (["ReplicaFailure", "Created"], "Created")
    assert types(after(refused, REFUSAL, pod("master-0"))) == ["ReplicaFailure", "Created", "Running"]
    assert explain(Facts(job=refused, now=at(0))).summary.endswith(f"refuses its pods: {REFUSAL}")


def test_a_new_operator_keeps_it_and_a_text_that_keeps_changing_is_seldom_stored(refused):
    assert after(refused, None, seconds=99) == refused
    assert after(refused, "request 2", seconds=29) == refused
    entry = after(refused, "request 3", seconds=30).status.replica_failure
    assert (entry.message, entry.last_transition_time) == ("request 3", at(0))


def test_it_goes_when_the_pods_are_accepted_or_no_longer_wanted(refused):
    assert types(after(refused, "")) == ["Created"]
    assert types(after(refused, REFUSAL, pod("master-0"), pod("worker-0"))) == ["Created", "Running"]
    suspended = to_job(job(master=role(), worker=role(), runPolicy={"suspend": True}))
    assert types(after(replace(suspended, status=refused.status), REFUSAL)) == ["Created", "Suspended"]
    assert plan.plan_refused(refused, "invalid", at(1)).status.replica_failure is None
