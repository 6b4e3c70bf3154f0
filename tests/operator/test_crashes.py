"""Killing the operator at any point makes no second pod and loses no job."""

import random
import sys
import time

import pytest

from tests.support import until
from tests.support.backends import OperatorProcess
from tests.support.manifests import job
from tests.support.pod_history import PodHistory


def is_over(cluster, name):
    found = cluster.job(name)
    return found.finished and not found.instances


@pytest.mark.slow
def test_a_kill_after_every_write(idle_cluster, tmp_path):
    cluster, history = idle_cluster, PodHistory(idle_cluster)
    worker = cluster.role(
        "test -e tried || { touch tried; exit 137; }; touch retried; gate never", policy="ExitCode"
    )
    policy = {"cleanPodPolicy": "All", "backoffLimit": 1}
    master, at_once = cluster.role("gate retried", policy="Never"), {"torchrelay/wait-for-workers": "0s"}
    cluster.apply(job(master=master, worker=worker, annotations=at_once, runPolicy=policy))

    kills = 0
    with OperatorProcess(
        tmp_path / "log", command=(sys.executable, "-m", "tests.support.dying_operator")
    ) as operator:

        def revive_until_over():
            nonlocal kills
            if operator.process.poll() is not None:
                kills += 1
                operator.start()
            return is_over(cluster, "train") and not cluster.objects("services")

        until(revive_until_over, seconds=200)

    assert kills >= 8
    assert cluster.job().state == "Succeeded"
    assert cluster.status()["retries"] == {"podFailures": 1}
    assert history.created() == {"train-master-0": 1, "train-worker-0": 2}


@pytest.mark.soak
@pytest.mark.slow
@pytest.mark.own_operator
def test_kills_at_random_moments_with_jobs_arriving_meanwhile(cluster):
    history, chance = PodHistory(cluster), random.Random(7)
    names = [f"job{number}" for number in range(5)]
    for name in names:
        cluster.operator.kill()
        cluster.apply(job(name, worker=cluster.role("true", 2, "Never"), cleanPodPolicy="All"))
        for _ in range(3):
            starts = cluster.operator.log.read_text().count("watching")
            cluster.operator.kill()
            cluster.operator.start()
            until(lambda starts=starts: cluster.operator.log.read_text().count("watching") > starts)
            time.sleep(chance.uniform(0, 0.3))  # The moment of the next kill, not a wait for anything.
        assert set(history.created().values()) <= {1}

    until(lambda: all(is_over(cluster, name) for name in names))
    assert {cluster.job(name).state for name in names} == {"Succeeded"}
    assert history.created() == {f"{name}-worker-{number}": 1 for name in names for number in range(2)}


@pytest.mark.own_operator
def test_a_pod_that_goes_while_no_operator_runs_counts_as_lost(cluster):
    cluster.apply(job(master=cluster.role("gate never", policy="Never")))
    cluster.until_state("Running")
    cluster.operator.kill()
    cluster.kubectl("delete", "pod", "train-master-0")
    cluster.operator.start()
    assert "pod train-master-0 was deleted" in cluster.until_state("Failed").message
    assert cluster.pods() == {}
