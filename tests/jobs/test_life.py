"""The life of a job, the same in both places."""

import json

import pytest

from tests.support import until
from tests.support.manifests import job, role


def conditions(place):
    return [(each["type"], each["status"]) for each in place.status()["conditions"]]


def test_a_job_runs_and_succeeds_with_its_master(place):
    script = 'echo "$RANK of $WORLD_SIZE, $PET_NODE_RANK of $PET_NNODES"; gate end'
    place.apply(job(master=place.role(script), worker=place.role(script, 2)))
    place.until_pods({"master-0": "Running", "worker-0": "Running", "worker-1": "Running"})
    until(lambda: place.status()["replicaStatuses"]["Worker"].get("active") == 2)
    assert conditions(place) == [("Created", "True"), ("Running", "True")]

    place.open_gate("end")
    assert "has succeeded" in place.cli("wait", "train").stderr
    assert conditions(place) == [("Created", "True"), ("Running", "False"), ("Succeeded", "True")]
    status = place.status()
    assert status["startTime"] <= status["completionTime"]
    assert {name: each["succeeded"] for name, each in status["replicaStatuses"].items()} == {
        "Master": 1,
        "Worker": 2,
    }
    assert place.cli("logs", "train").stdout == "0 of 3, 0 of 3\n"
    assert place.cli("logs", "train", "-i", "worker-1").stdout == "2 of 3, 2 of 3\n"


def test_never_fails_the_job_and_keeps_the_log(place):
    place.apply(job(master=place.role("echo broken >&2; exit 3", policy="Never")))
    assert "train-master-0 exited with code 3" in place.cli("wait", "train", code=1).stderr
    assert place.cli("logs", "train").stdout == "broken\n"
    assert "exited with code 3" in place.cli("get", "train").stdout


def test_on_failure_restarts_the_container_in_its_pod(place):
    place.apply(job(master=place.role("test -e tried && exit 0; touch tried; exit 1", policy="OnFailure")))
    place.cli("wait", "train")
    assert place.job().chief.pod.container("pytorch").restart_count == 1


def test_always_restarts_after_success_too(place):
    place.apply(
        job(master=place.role("echo run >>runs; test -e tried && gate never; touch tried", policy="Always"))
    )
    until(lambda: len(place.lines("runs")) == 2)
    assert not place.job().finished


def test_exit_code_replaces_a_pod_that_a_signal_ended(place):
    script = "test -e tried && exit 0; touch tried; gate die; exit 137"
    place.apply(job(master=place.role(script, policy="ExitCode")))
    first = place.until_state("Running").chief.pod.metadata.uid
    place.open_gate("die")
    place.cli("wait", "train")
    assert place.job().chief.pod.metadata.uid != first
    assert place.status()["retries"] == {"podFailures": 1}


def test_exit_code_fails_at_once_for_the_scripts_own_error(place):
    place.apply(job(master=place.role("echo run >>runs; exit 1", policy="ExitCode"), backoffLimit=5))
    assert "exited with code 1" in place.cli("wait", "train", code=1).stderr
    assert place.lines("runs") == ["run"]
    assert "completionTime" in place.status()


def test_the_backoff_limit_counts_replaced_pods(place):
    master = place.role("echo run >>runs; exit 137", policy="ExitCode")
    place.apply(job(master=master, runPolicy={"backoffLimit": 2}))
    assert "backoff limit of 2" in place.cli("wait", "train", code=1).stderr
    assert len(place.lines("runs")) == 3
    assert place.pods() == {"master-0": "Error"}


def test_the_backoff_limit_counts_container_restarts(place):
    master = place.role("test -e tried && gate never; touch tried; exit 1", policy="OnFailure")
    place.apply(job(master=master, backoffLimit=1))
    assert "container restarts: 1" in place.cli("wait", "train", code=1).stderr


def test_the_deadline_fires_while_nothing_else_happens(place):
    place.apply(
        job(master=place.role("gate never"), runPolicy={"activeDeadlineSeconds": 5, "cleanPodPolicy": "All"})
    )
    assert "deadline of 5 s" in place.cli("wait", "train", code=1).stderr
    place.until_pods({})


@pytest.mark.parametrize(("policy", "left"), [("Running", {"master-0": "Completed"}), ("All", {})])
def test_clean_pod_policy(place, policy, left):
    manifest = job(master=place.role("gate started"), worker=place.role("touch started; gate never"))
    manifest["spec"]["cleanPodPolicy"] = policy
    manifest["metadata"]["annotations"] = {"torchrelay/wait-for-workers": "1s"}
    place.apply(manifest)
    assert "had not finished: train-worker-0" in place.cli("wait", "train").stderr
    place.until_pods(left)
    assert place.job().state == "Succeeded"


def test_a_worker_that_outlasts_the_master_finishes_its_output(place):
    worker = place.role("gate go; echo part >parts")
    place.apply(job(master=place.role("gate end"), worker=worker, cleanPodPolicy="Running"))
    place.until_pods({"master-0": "Running", "worker-0": "Running"})
    place.open_gate("end")
    until(lambda: place.status()["replicaStatuses"]["Master"].get("succeeded"))
    assert place.job().state == "Running"
    place.open_gate("go")
    assert place.cli("wait", "train").stderr.endswith("has succeeded.\n")
    assert place.lines("parts") == ["part"]


def test_the_ttl_removes_a_finished_job(place):
    place.apply(job(master=place.role("gate end"), runPolicy={"ttlSecondsAfterFinished": 1}))
    place.until_state("Running")
    place.open_gate("end")
    until(lambda: json.loads(place.cli("list", "-o", "json").stdout) == [])


def test_suspend_removes_the_pods_and_resume_is_no_failure(place):
    place.apply(
        job(master=place.role("echo run >>runs; gate end", policy="Never"), runPolicy={"suspend": True})
    )
    place.until_state("Suspended")
    assert place.pods() == {}
    for runs in (1, 2):
        place.client.patch("train", {"spec": {"runPolicy": {"suspend": False}}})
        place.until_state("Running")
        until(lambda runs=runs: len(place.lines("runs")) == runs)
        if runs == 1:
            place.client.patch("train", {"spec": {"runPolicy": {"suspend": True}}})
            place.until_state("Suspended")
    place.open_gate("end")
    place.cli("wait", "train")


def test_applying_fewer_workers_removes_the_last_and_is_no_failure(place):
    def with_workers(count):
        return job(
            worker=place.role("gate end", count, "Never"), elasticPolicy={"minReplicas": 1, "maxReplicas": 2}
        )

    assert place.apply(with_workers(2)).stdout == "pytorchjob.kubeflow.org/train created\n"
    place.until_pods({"worker-0": "Running", "worker-1": "Running"})
    assert place.apply(with_workers(2)).stdout == "pytorchjob.kubeflow.org/train unchanged\n"
    assert place.apply(with_workers(1)).stdout == "pytorchjob.kubeflow.org/train configured\n"
    place.until_pods({"worker-0": "Running"})
    place.open_gate("end")
    place.cli("wait", "train")


def test_init_containers_run_first_and_in_order(place):
    def step(name):
        return place.role(f"echo {name} >>order")["template"]["spec"]["containers"][0] | {"name": name}

    place.apply(job(master=place.role("cat order", pod={"initContainers": [step("one"), step("two")]})))
    assert place.cli("logs", "train", "-f").stdout == "one\ntwo\n"


def test_variables_expand_as_the_kubelet_expands_them(place):
    env = [
        {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "ROLE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['job-role']"}}},
        {"name": "BOTH", "value": "$(POD)/$(ROLE)/$(LATER)"},
        {"name": "LATER", "value": "é \"x\": #1,'y'"},
        {"name": "RANK", "value": "the operator's value wins"},
    ]
    words = ["$(BOTH)", "$(LATER)", "$(RANK)", "$$(RANK)", "$(UNSET)", "$(HOME)", "$RANK"]
    place.apply(job(master=role(["printf", "%s\\n"], args=words, env=env)))
    assert place.cli("logs", "train", "-f").stdout.splitlines() == [
        "train-master-0/master/$(LATER)",
        "é \"x\": #1,'y'",
        "0",
        "$(RANK)",
        "$(UNSET)",
        "$(HOME)",
        "$RANK",
    ]
