"""`apply`, `list`, `get`, `logs`, `wait` and `delete`, the same on both backends."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support import until
from tests.support.backends import TORCHRELAY, refusal
from tests.support.manifests import job, role

on_one_backend = pytest.mark.parametrize("backend", ["local"], indirect=True)
"""For what the command line does alike on both, such as formatting."""


@pytest.mark.exclusive  # Lists all namespaces.
def test_list_and_get_show_a_job_and_its_pods(backend):
    backend.apply(job(master=backend.role("gate never"), worker=backend.role("gate never")))
    backend.until_pods({"master-0": "Running", "worker-0": "Running"})
    backend.until_state("Running")

    header, row = map(str.split, backend.cli("list").stdout.splitlines())
    assert header == ["NAME", "STATUS", "TRAINER", "DURATION", "GPU(Requested)", "GPU(Allocated)", "NODE"]
    assert row[:3] == ["train", "RUNNING", "PYTORCHJOB"]
    assert backend.cli("ls", "-A").stdout.splitlines()[1].split()[:2] == [backend.namespace, "train"]
    assert backend.cli("-n", "elsewhere", "list", "-o", "json").stdout == "[]\n"

    shown = backend.cli("get", "train").stdout
    assert shown.startswith(f"Name:        train\nStatus:      RUNNING\nNamespace:   {backend.namespace}\n")
    assert re.search(r"^  train-master-0 +Running +\d+s +true +0 +\S+$", shown, re.MULTILINE)


@on_one_backend
def test_get_prints_json_and_yaml(backend):
    backend.apply(job(master=backend.role("gate never"), worker=backend.role("gate never")))
    backend.until_pods({"master-0": "Running", "worker-0": "Running"})
    backend.until_state("Running")
    for form, load in (("json", json.loads), ("yaml", yaml.safe_load)):
        data = load(backend.cli("get", "train", "-o", form).stdout)
        assert (data["status"], data["chiefName"]) == ("RUNNING", "train-master-0")
        assert [each["chief"] for each in data["instances"]] == [True, False]


def test_logs_follow_waits_for_the_pod_and_streams_until_it_ends(backend):
    backend.apply(job(master=backend.role("echo first; gate next; echo second; printf last")))
    with subprocess.Popen([TORCHRELAY, "logs", "train", "-f"], stdout=subprocess.PIPE) as following:
        assert following.stdout.readline() == b"first\n"
        backend.open_gate("next")
        assert following.stdout.read().rstrip(b"\n") == b"second\nlast"
    assert following.returncode == 0


def test_logs_follow_goes_on_when_the_container_restarts(backend):
    backend.apply(
        job(
            master=backend.role("test -e tried && exec echo second; touch tried; echo first; gate die; false")
        )
    )
    with subprocess.Popen([TORCHRELAY, "logs", "train", "-f"], stdout=subprocess.PIPE) as following:
        assert following.stdout.readline() == b"first\n"
        backend.open_gate("die")
        assert following.stdout.read() == b"second\n"


def test_logs_can_be_cut_and_stamped(backend):
    backend.apply(job(master=backend.role("seq 5")))
    backend.cli("wait", "train")
    assert backend.cli("logs", "train", "--tail", "2").stdout == "4\n5\n"
    assert backend.cli("logs", "train", "--since", "1h").stdout == "1\n2\n3\n4\n5\n"
    assert backend.cli("logs", "train", "--since-time", "2200-01-01T00:00:00Z").stdout == ""
    assert re.fullmatch(
        r"20\d\d-\d\d-\d\dT\S+ 5\n", backend.cli("logs", "train", "-t", "1", "--timestamps").stdout
    )
    assert "has no pod 'worker-7'" in refusal("logs", "train", "-i", "worker-7")
    assert "use one of pytorch" in refusal("logs", "train", "-c", "other")


@on_one_backend
def test_wait_times_out_with_124_and_leaves_the_job(backend):
    backend.apply(job(master=backend.role("gate never")))
    backend.until_state("Running")
    assert "still Running" in backend.cli("wait", "train", "--timeout", "200ms", code=124).stderr
    assert backend.job().state == "Running"


def test_wait_ends_when_the_job_is_deleted(backend):
    backend.apply(job(master=backend.role("gate never")))
    backend.until_state("Running")
    with subprocess.Popen([TORCHRELAY, "wait", "train"], stderr=subprocess.PIPE) as waiting:
        backend.cli("delete", "train")
        assert b"Traceback" not in waiting.stderr.read()
    assert waiting.returncode == 1


def test_delete_signals_the_job_and_frees_its_name(backend):
    backend.apply(job(master=backend.role('trap "echo told >>signals; exit" TERM; touch ready; gate never')))
    until((backend.folder / "ready").exists)
    done = backend.cli("delete", "missing", "train", code=1)
    assert done.stdout == "pytorchjob.kubeflow.org/train deleted\n"
    assert "job missing not found" in done.stderr
    until(lambda: backend.lines("signals") == ["told"])

    backend.apply(job(master=backend.role("echo again")))
    assert backend.cli("logs", "train", "-f").stdout == "again\n"


@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_a_missing_job_is_one_line_from_every_command(backend):
    for command in ("get", "logs", "wait", "delete"):
        for name in ("nope", "../nope", "", "a,b=c"):
            assert "not found in namespace" in refusal(command, name)
        assert "Not found training job nope in namespace " in backend.arena(command, "nope", code=1).stderr


@on_one_backend
def test_one_bad_document_creates_nothing(backend):
    file = backend.folder / "jobs.yaml"
    file.write_text(
        yaml.safe_dump_all([job("good", master=role()), job("bad", master=role(comand=["true"]))])
    )
    assert refusal("apply", "-f", file) == (
        f"torchrelay: error: {file}, document 2: "
        "spec.pytorchReplicaSpecs.Master.template.spec.containers[0].comand: "
        "unknown field; did you mean 'command'?"
    )
    assert backend.client.list() == []


def test_dry_run_prints_what_apply_would_store(backend):
    printed = backend.apply(
        job(master=role(args=["y", "1e3", "no", "0755", "a\x85b", " c\n"])), "--dry-run"
    ).stdout
    assert backend.client.list() == []
    backend.cli("apply", "-f", "-", input=printed)
    [container] = backend.job().manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"][
        "containers"
    ]
    assert container["args"] == ["y", "1e3", "no", "0755", "a\x85b", " c\n"]


@on_one_backend
def test_applying_a_finished_job_says_that_it_will_not_run_again(backend):
    backend.apply(job(master=role()))
    backend.cli("wait", "train")
    assert "already finished; delete it first" in backend.apply(job(master=role())).stderr
