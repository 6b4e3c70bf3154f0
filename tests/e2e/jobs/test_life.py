"""The life of a job, the same on both backends."""

import json

import pytest

from tests.support import until
from tests.support.manifests import job, role


def conditions(backend):
    return [(each["type"], each["status"]) for each in backend.status()["conditions"]]


def test_a_job_runs_and_succeeds_with_its_master(backend):
    script = 'echo "$RANK of $WORLD_SIZE, $PET_NODE_RANK of $PET_NNODES"; gate end'
    backend.apply(job(master=backend.role(script), worker=backend.role(script, 2)))
    backend.until_pods({"master-0": "Running", "worker-0": "Running", "worker-1": "Running"})
    until(lambda: backend.status()["replicaStatuses"]["Worker"].get("active") == 2)
    assert conditions(backend) == [("Created", "True"), ("Running", "True")]

    backend.open_gate("end")
    assert "has succeeded" in backend.cli("wait", "train").stderr
    assert conditions(backend) == [("Created", "True"), ("Running", "False"), ("Succeeded", "True")]
    status = backend.status()
    assert status["startTime"] <= status["completionTime"]
    assert {name: each["succeeded"] for name, each in status["replicaStatuses"].items()} == {
        "Master": 1,
        "Worker": 2,
    }
    assert backend.cli("logs", "train").stdout == "0 of 3, 0 of 3\n"
    assert backend.cli("logs", "train", "-i", "worker-1").stdout == "2 of 3, 2 of 3\n"


def test_never_fails_the_job_and_keeps_the_log(backend):
    backend.apply(job(master=backend.role("echo broken >&2; exit 3", policy="Never")))
    assert "train-master-0 exited with code 3" in backend.cli("wait", "train", code=1).stderr
    assert backend.cli("logs", "train").stdout == "broken\n"
    assert "exited with code 3" in backend.cli("get", "train").stdout


def test_on_failure_restarts_the_container_in_its_pod(backend):
    backend.apply(
        job(master=backend.role("test -e tried && exit 0; touch tried; exit 1", policy="OnFailure"))
    )
    backend.cli("wait", "train")
    assert backend.job().chief.pod.container("pytorch").restart_count == 1


def test_always_restarts_after_success_too(backend):
    backend.apply(
        job(master=backend.role("echo run >>runs; test -e tried && gate never; touch tried", policy="Always"))
    )
    until(lambda: len(backend.lines("runs")) == 2)
    assert not backend.job().finished


def test_exit_code_replaces_a_pod_that_a_signal_ended(backend):
    script = "test -e tried && exit 0; touch tried; gate die; exit 137"
    backend.apply(job(master=backend.role(script, policy="ExitCode")))
    first = backend.until_state("Running").chief.pod.metadata.uid
    backend.open_gate("die")
    backend.cli("wait", "train")
    assert backend.job().chief.pod.metadata.uid != first
    assert backend.status()["retries"] == {"podFailures": 1}


def test_exit_code_fails_at_once_for_the_scripts_own_error(backend):
    backend.apply(job(master=backend.role("echo run >>runs; exit 1", policy="ExitCode"), backoffLimit=5))
    assert "exited with code 1" in backend.cli("wait", "train", code=1).stderr
    assert backend.lines("runs") == ["run"]
    assert "completionTime" in backend.status()


def test_the_backoff_limit_counts_replaced_pods(backend):
    master = backend.role("echo run >>runs; exit 137", policy="ExitCode")
    backend.apply(job(master=master, runPolicy={"backoffLimit": 2}))
    assert "backoff limit of 2" in backend.cli("wait", "train", code=1).stderr
    assert len(backend.lines("runs")) == 3
    assert backend.pods() == {"master-0": "Error"}


def test_the_backoff_limit_counts_container_restarts(backend):
    master = backend.role("test -e tried && gate never; touch tried; exit 1", policy="OnFailure")
    backend.apply(job(master=master, backoffLimit=1))
    assert "container restarts: 1" in backend.cli("wait", "train", code=1).stderr


def test_the_deadline_fires_while_nothing_else_happens(backend):
    backend.apply(
        job(
            master=backend.role("gate never"), runPolicy={"activeDeadlineSeconds": 5, "cleanPodPolicy": "All"}
        )
    )
    assert "deadline of 5 s" in backend.cli("wait", "train", code=1).stderr
    backend.until_pods({})


@pytest.mark.parametrize(("policy", "left"), [("Running", {"master-0": "Completed"}), ("All", {})])
def test_clean_pod_policy(backend, policy, left):
    manifest = job(master=backend.role("gate started"), worker=backend.role("touch started; gate never"))
    manifest["spec"]["cleanPodPolicy"] = policy
    manifest["metadata"]["annotations"] = {"torchrelay/wait-for-workers": "1s"}
    backend.apply(manifest)
    assert "had not finished: train-worker-0" in backend.cli("wait", "train").stderr
    backend.until_pods(left)
    assert backend.job().state == "Succeeded"


def test_a_worker_that_outlasts_the_master_finishes_its_output(backend):
    worker = backend.role("gate go; echo part >parts")
    backend.apply(job(master=backend.role("gate end"), worker=worker, cleanPodPolicy="Running"))
    backend.until_pods({"master-0": "Running", "worker-0": "Running"})
    backend.open_gate("end")
    until(lambda: backend.status()["replicaStatuses"]["Master"].get("succeeded"))
    assert backend.job().state == "Running"
    backend.open_gate("go")
    assert backend.cli("wait", "train").stderr.endswith("has succeeded.\n")
    assert backend.lines("parts") == ["part"]


def test_the_ttl_removes_a_finished_job(backend):
    backend.apply(job(master=backend.role("gate end"), runPolicy={"ttlSecondsAfterFinished": 1}))
    backend.until_state("Running")
    backend.open_gate("end")
    until(lambda: json.loads(backend.cli("list", "-o", "json").stdout) == [])


def test_suspend_removes_the_pods_and_resume_is_no_failure(backend):
    backend.apply(
        job(master=backend.role("echo run >>runs; gate end", policy="Never"), runPolicy={"suspend": True})
    )
    backend.until_state("Suspended")
    assert backend.pods() == {}
    for runs in (1, 2):
        backend.client.patch("train", {"spec": {"runPolicy": {"suspend": False}}})
        backend.until_state("Running")
        until(lambda runs=runs: len(backend.lines("runs")) == runs)
        if runs == 1:
            backend.client.patch("train", {"spec": {"runPolicy": {"suspend": True}}})
            backend.until_state("Suspended")
    backend.open_gate("end")
    backend.cli("wait", "train")


def test_applying_fewer_workers_removes_the_last_and_is_no_failure(backend):
    def with_workers(count):
        return job(
            worker=backend.role("gate end", count, "Never"),
            elasticPolicy={"minReplicas": 1, "maxReplicas": 2},
        )

    assert backend.apply(with_workers(2)).stdout == "pytorchjob.kubeflow.org/train created\n"
    backend.until_pods({"worker-0": "Running", "worker-1": "Running"})
    assert backend.apply(with_workers(2)).stdout == "pytorchjob.kubeflow.org/train unchanged\n"
    assert backend.apply(with_workers(1)).stdout == "pytorchjob.kubeflow.org/train configured\n"
    backend.until_pods({"worker-0": "Running"})
    backend.open_gate("end")
    backend.cli("wait", "train")


def test_init_containers_run_first_and_in_order(backend):
    def step(name):
        return backend.role(f"echo {name} >>order")["template"]["spec"]["containers"][0] | {"name": name}

    backend.apply(job(master=backend.role("cat order", pod={"initContainers": [step("one"), step("two")]})))
    assert backend.cli("logs", "train", "-f").stdout == "one\ntwo\n"


def test_variables_expand_as_the_kubelet_expands_them(backend):
    env = [
        {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "ROLE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['job-role']"}}},
        {"name": "BOTH", "value": "$(POD)/$(ROLE)/$(LATER)"},
        {"name": "LATER", "value": "é \"x\": #1,'y'"},
        {"name": "RANK", "value": "the operator's value wins"},
    ]
    words = ["$(BOTH)", "$(LATER)", "$(RANK)", "$$(RANK)", "$(UNSET)", "$(HOME)", "$RANK"]
    backend.apply(job(master=role(["printf", "%s\\n"], args=words, env=env)))
    assert backend.cli("logs", "train", "-f").stdout.splitlines() == [
        "train-master-0/master/$(LATER)",
        "é \"x\": #1,'y'",
        "0",
        "$(RANK)",
        "$(UNSET)",
        "$(HOME)",
        "$RANK",
    ]
