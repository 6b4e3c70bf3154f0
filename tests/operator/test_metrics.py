"""Which series there are for which jobs, and that there are never too many."""

from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest
from msgspec.structs import replace

from torchrelay.dialects.kubedl.dialect import KUBEDL
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Meta
from torchrelay.model.progress import Slowness, TrainingProgress
from torchrelay.model.status import Condition, JobStatus, ReplicaStatus
from torchrelay.model.supervision import Attempt, Cause, Supervision
from torchrelay.operator.metrics import (
    MAX_EMPTY_NAMESPACES,
    MAX_JOBS,
    JobGauges,
    LegacyMetrics,
    counters_to_increment,
)
from torchrelay.protocol.messages import LastReport, Progress, Report

NOW = datetime(2030, 1, 1, tzinfo=timezone.utc)
ATTEMPT = Attempt(number=2, members="", ranks_per_pod=(1,), master_host="", master_port=0, started_at=NOW)


def status(*states, ago=0, active=0, **supervision):
    at = NOW - timedelta(seconds=ago)
    return JobStatus(
        conditions=tuple(
            Condition(
                type=each, status="True", reason=f"Job{each}", message="it broke", last_transition_time=at
            )
            for each in states
        ),
        replica_statuses={"Worker": ReplicaStatus(active=active)},
        supervision=Supervision(**supervision) if supervision else None,
    )


def job(name, status, size=2, **fields):
    metadata = Meta(name=name, namespace="team", uid=name, creation_timestamp=NOW - timedelta(seconds=7))
    role = Role(name="Worker", replicas=size, restart_policy="Never", template={})
    return Job(metadata=metadata, roles={"Worker": role}, status=status, **fields)


def series(families, name, label="job_name"):
    return {
        each.labels.get(label): each.value
        for family in families
        for each in family.samples
        if each.name == name
    }


def ended_by(kind, attempt=1):
    return Cause(kind=kind, message="it broke", attempt=attempt)


@pytest.mark.parametrize(
    ("before", "after", "counted"),
    [
        pytest.param(
            status(), status("Created", "Failed"), ["created", "failed"], id="invalid from the start"
        ),
        pytest.param(
            status("Created", "Failed"), status("Created", "Failed", active=1), [], id="already counted"
        ),
        pytest.param(status("Running"), status("Restarting"), ["restarted"], id="a plain restart"),
        pytest.param(
            status("Running", last_cause=ended_by("Exit")),
            status("Running", last_cause=ended_by("Exit", 2)),
            ["restarted"],
            id="a restart within one pass",
        ),
        pytest.param(
            status("Running", attempt=ATTEMPT),
            status("Restarting", last_cause=ended_by("Resized")),
            [],
            id="a resize is no fault",
        ),
        pytest.param(
            status("Running", attempt=ATTEMPT),
            status("Failed", last_cause=ended_by("Exit")),
            ["failed"],
            id="the last retry was used",
        ),
    ],
)
def test_counters(before, after, counted):
    assert counters_to_increment(before, after) == counted


def test_kubedls_jobs_count_under_kubedls_names_until_they_are_deleted():
    legacy = LegacyMetrics()
    steps = [status(), status("Created"), *(status("Created", "Running", active=n) for n in (1, 2, 1, 2))]
    jobs = [job("theirs", each, api_version=KUBEDL.API_VERSION) for each in steps]
    for seconds, (before, after) in enumerate(pairwise(jobs)):
        legacy.status_stored(before, after, NOW + timedelta(seconds=seconds))

    def read(name, label="kind"):
        return series(legacy.families(jobs[-1:]), name, label)

    assert read("kubedl_jobs_created") == read("kubedl_jobs_running") == {"pytorchjob": 1}
    assert read("training_operator_jobs_created_total") == {}
    assert read("kubedl_jobs_first_pod_launch_delay_seconds_sum", "name") == {"theirs": 8}
    assert read("kubedl_jobs_all_pods_launch_delay_seconds_sum", "name") == {"theirs": 9}
    legacy.deleted(jobs[-1])
    assert read("kubedl_jobs_deleted") == {"pytorchjob": 1}
    assert read("kubedl_jobs_all_pods_launch_delay_seconds_sum") == {}


@pytest.mark.parametrize(
    ("progress", "idle"),
    [
        pytest.param(Progress(elapsed=100), 100, id="nothing since the start"),
        pytest.param(Progress(elapsed=100, output_at=90), 10, id="output, with no steps reported"),
        pytest.param(
            Progress(elapsed=100, output_at=90, stepped_at=40, step=5), 60, id="output hides no stall"
        ),
    ],
)
def test_idle_time(progress, idle):
    contacts = {
        "member": LastReport(Report(attempt=2, progress=progress), NOW),
        "left behind": LastReport(Report(attempt=1, progress=Progress(elapsed=1, stepped_at=1)), NOW),
    }
    families = JobGauges(lambda _: contacts).families([job("train", status("Running", attempt=ATTEMPT))], NOW)
    assert series(families, "torchrelay_job_idle_seconds") == {"train": idle}


def test_a_slow_rank_has_a_series_for_as_long_as_its_attempt_runs():
    slowness = Slowness(kind="SlowRank", cause="gc", cost_percent=12, rank=0, node="node1")
    progress = TrainingProgress(attempt=2, steps_per_second=2.5, slowness=slowness)
    attempts = {"train": ATTEMPT, "ended": replace(ATTEMPT, ended_at=NOW), "next": replace(ATTEMPT, number=3)}
    jobs = [job(name, status("Running", attempt=attempts[name], progress=progress)) for name in attempts]
    families = list(JobGauges(lambda _: {}).families(jobs, NOW))
    [slow] = next(each.samples for each in families if each.name == "torchrelay_job_slowness_ratio")
    assert (*slow.labels.values(), slow.value) == ("team", "train", "SlowRank", "gc", "0", "node1", 0.12)
    assert series(families, "torchrelay_job_steps_per_second") == {"train": 2.5}


def test_a_failure_shows_for_an_hour_with_its_cause():
    jobs = [
        job("plain", status("Failed", ago=3599)),
        job("old", status("Failed", ago=3600)),
        job("supervised", status("Failed", last_cause=ended_by("Hang"))),
        job("overdue", status("Failed", last_cause=replace(ended_by("Hang"), message="long ago"))),
    ]
    [failed] = (each for each in JobGauges(dict).families(jobs, NOW) if each.name == "torchrelay_job_failed")
    causes = {each.labels["job_name"]: each.labels["cause"] for each in failed.samples}
    assert causes == {"plain": "JobFailed", "supervised": "Hang", "overdue": "JobFailed"}


def test_past_the_limit_the_smallest_jobs_have_no_series():
    jobs = [job(f"job{size}", status("Running", attempt=ATTEMPT), size) for size in range(1, MAX_JOBS + 3)]
    families = list(JobGauges(lambda _: {}).families(jobs, NOW))
    assert set(series(families, "torchrelay_job_attempt")) == {each.name for each in jobs[2:]}
    assert series(families, "torchrelay_jobs_omitted") == {None: 2}
    assert series(families, "torchrelay_jobs", "state") == {"Running": MAX_JOBS + 2}


def test_namespaces_that_come_and_go_leave_a_bounded_number_of_series():
    legacy, staying = LegacyMetrics(), job("staying", status())
    legacy.deleted(staying)
    for number in range(MAX_EMPTY_NAMESPACES + 5):
        legacy.deleted(replace(staying, metadata=Meta(name="gone", namespace=f"ci-{number}")))
    counts = series(legacy.families([staying]), "training_operator_jobs_deleted_total", "job_namespace")
    assert counts == {"team": 1} | {f"ci-{number + 5}": 1 for number in range(MAX_EMPTY_NAMESPACES)}
