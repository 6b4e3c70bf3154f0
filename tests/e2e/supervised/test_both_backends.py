"""What users see of supervision, on this machine and on the cluster."""

import json
import signal
import subprocess

import pytest
import yaml

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import TORCHRELAY, refusal
from tests.support.manifests import job, role
from tests.support.supervised import Training, python_role, supervised

PRELUDE = """
import os, sys, time
from pathlib import Path
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, int(os.environ["RANK"])
def gate(name):
    while not Path(name).exists():
        time.sleep(0.05)
"""


def start(backend, script, *, workers=2, retry=None, role=None, **flags):
    (backend.folder / "train.py").write_text(PRELUDE + script)
    worker = python_role(backend, "train.py", replicas=workers, **(role or {}))
    backend.apply(job(worker=worker, annotations=supervised(**flags), backoffLimit=retry))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_stacks_do_no_harm_and_a_hang_names_the_rank_that_the_others_wait_for(backend):
    training = Training(backend, ranks_per_pod=2, hang_after="10s")
    for _ in range(3):
        stacks = json.loads(backend.cli("stacks", "train", "-o", "json").stdout)
        assert [(each["rank"], "trainee.py" in each["text"]) for each in stacks] == [
            (n, True) for n in range(4)
        ]
    as_yaml = yaml.safe_load(backend.cli("stacks", "train", "-oyaml").stdout)
    assert [each["rank"] for each in as_yaml] == [0, 1, 2, 3]
    assert "rank 3 in pod train-worker-0" in backend.cli("stacks", "train", "-i", "worker-0").stdout
    training.inflict("stall")
    cause = training.assert_recovers("Hang", retries_used=1)
    assert (cause.rank, "in suffer" in cause.message) == (3, True)
    assert "in suffer" in backend.cli("logs", "train", "-i", "worker-0").stdout


@pytest.mark.slow
def test_a_killed_rank_on_this_machine(local):
    training = Training(local, first=True)
    training.signal_victim(signal.SIGKILL)
    assert training.assert_recovers("Signal", retries_used=1).rank == 0


def test_the_same_exception_twice_fails_the_job_and_get_shows_it(backend):
    start(backend, "def load(): raise KeyError('no such split')\nload() if rank else gate('never')", retry=9)
    backend.cli("wait", "train", code=1)
    shown = backend.cli("get", "train").stdout
    assert "raised KeyError: 'no such split', twice running at" in shown
    assert "in load" in shown.partition("Last failure:")[2]
    assert backend.job().supervision.attempt.number == 2
    backend.until_pods({"worker-0": "Error", "worker-1": "Error"})
    assert "no such split" in backend.cli("logs", "train", "-i", "worker-1").stdout


def test_success_waits_for_every_rank_and_keeps_the_logs(backend):
    start(backend, "Path(f'reached-{rank}').touch()\nrank and gate('done')\nprint('written')")
    until((backend.folder / "reached-1").exists)
    assert "rank 1" in until(
        lambda: (out := backend.cli("stacks", "train").stdout).count("rank ") == 1 and out
    )
    assert backend.job().state == "Running"
    backend.open_gate("done")
    backend.cli("wait", "train")
    backend.until_pods({"worker-0": "Completed", "worker-1": "Completed"})
    assert backend.cli("logs", "train", "-i", "worker-1").stdout == "written\n"


def test_any_command_restarts_cold_and_status_says_so(backend):
    script = 'echo "attempt $TORCHELASTIC_RESTART_COUNT" >> seen; test "$TORCHELASTIC_RESTART_COUNT" = 1'
    backend.apply(job(worker=backend.role(script), annotations=supervised()))
    backend.cli("wait", "train")
    assert backend.lines("seen") == ["attempt 0", "attempt 1"]
    assert "cold: " in backend.cli("get", "train").stdout


@pytest.mark.parametrize("how", ["warm", "cold", "plain"])
def test_a_rank_knows_its_job_and_attempt(local, how):
    script = """
seen = [os.environ.get(f"TORCHRELAY_{name}", "-") for name in ("JOB", "JOB_UID", "ATTEMPT", "ELASTIC")]
print(*seen, file=open("seen", "a"), flush=True)
sys.exit(seen[2] == "1")
"""
    (local.folder / "train.py").write_text(f"import os, sys{script}")
    annotations = {"warm": supervised(), "cold": supervised(no_warm_start="true"), "plain": None}[how]
    local.apply(
        job(master=python_role(local, "train.py"), annotations=annotations), env={"TORCHRELAY_ELASTIC": "1"}
    )
    local.cli("wait", "train")
    uid = local.job().manifest["metadata"]["uid"]
    assert local.lines("seen") == [f"default/train {uid} {n} -" for n in ("-" if how == "plain" else "12")]


def test_variables_in_the_command_expand_and_other_text_stays(backend):
    (backend.folder / "train.py").write_text("import sys; print(sys.argv[1:])")
    worker = python_role(
        backend, "train.py", "$(RATE)", "$$(RATE)", "a b", env=[{"name": "RATE", "value": "0.1"}]
    )
    backend.apply(job(worker=worker, annotations=supervised()))
    assert backend.cli("logs", "train", "-f").stdout == "['0.1', '$(RATE)', 'a b']\n"


@pytest.mark.slow
def test_ranks_that_train_with_no_process_group_get_a_warning(local):
    script = "import os, time, torch\ntorch.optim.SGD([torch.zeros(1)], 1).step()\ntime.sleep(600)"
    (local.folder / "train.py").write_text(script)
    local.cli("run", "--detach", "--name=train", "--nproc-per-node=2", "train.py")
    until(lambda: "[NoProcessGroup]" in local.cli("get", "train", "--events").stdout)


def test_a_job_with_no_command_cannot_be_supervised(backend):
    manifest = json.dumps(job(worker=role(command=None), annotations=supervised()))
    assert "add 'command'" in refusal("apply", "-f", "-", input=manifest)


def test_stacks_of_a_plain_job_are_refused(local):
    local.apply(job(master=local.role("gate never")))
    assert "has no agent to ask" in refusal("stacks", "train")


def test_a_pod_whose_python_has_no_torchrelay_and_cannot_write(cluster):
    script = (
        "import importlib.util as u\nassert not u.find_spec('msgspec') and u.find_spec('torchrelay.train')\n"
    )
    locked = {"runAsUser": 1234, "readOnlyRootFilesystem": True}
    cluster.folder.chmod(0o755)
    start(
        cluster,
        script + "sys.exit(attempt == 1)",
        workers=1,
        role={"python": "/usr/bin/python3", "securityContext": locked},
    )
    cluster.cli("wait", "train")
    attempt = cluster.job().supervision.attempt
    assert (attempt.number, attempt.cold_reason) == (2, "")
    assert cluster.objects("services") == {}


def test_a_pod_with_no_python_fails_the_job_with_the_fix(cluster):
    worker = role(["/bin/true"], env=[{"name": "PATH", "value": "/bin"}])
    cluster.apply(job(worker=worker, annotations=supervised(), backoffLimit=1))
    assert "has no python3 or python on its PATH" in cluster.cli("wait", "train", code=1).stderr


def test_the_start_deadline_frees_the_rest_of_the_group(cluster):
    manifest = job(
        master=cluster.role("gate never"),
        worker=role(image="lab.invalid/missing:1"),
        annotations=supervised(),
        backoffLimit=0,
    )
    cluster.apply(manifest)
    # A deadline that was there from the start would race the kubelets.
    until(lambda: cluster.event_reasons() & {("Warning", "ErrImagePull"), ("Warning", "ImagePullBackOff")})
    until(lambda: cluster.status()["replicaStatuses"]["Master"].get("active"))
    cluster.kubectl("annotate", "pytorchjob/train", "torchrelay/start-deadline=1s")
    assert "lab.invalid/missing:1" in cluster.cli("wait", "train", code=1).stderr
    cluster.until_pods({"master-0": "Error"})


def test_a_sidecar_does_not_keep_a_finished_jobs_pod_running(cluster):
    worker = cluster.role("echo trained")
    worker["template"]["spec"]["containers"].append({"name": "sidecar", "image": BASE_IMAGE})
    cluster.apply(job(worker=worker, annotations=supervised()))
    cluster.cli("wait", "train")
    until(lambda: cluster.job().chief.pod.ended)
    assert cluster.cli("logs", "train").stdout == "trained\n"
    until(lambda: "active" not in cluster.status()["replicaStatuses"]["Worker"])


@pytest.mark.exclusive
def test_under_an_older_crd_a_job_waits_and_says_what_to_do(cluster):
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/supervision"
    removal = json.dumps([{"op": "remove", "path": field}])
    cluster.kubectl("patch", "crd/pytorchjobs.kubeflow.org", "--type=json", "--patch", removal)
    try:
        until(lambda: "supervision" not in cluster.kubectl("explain", "pytorchjobs.status"))
        start(cluster, "", workers=1)
        until(lambda: ("Warning", "OutdatedCRD") in cluster.event_reasons())
        assert cluster.pods() == {}
    finally:
        cluster.cli("install", "--crds-only")
    cluster.cli("wait", "train")


def test_logs_follow_a_replica_into_its_next_pod(cluster):
    start(cluster, "print('attempt', attempt)\ngate(f'end-{attempt}')", workers=1)
    with subprocess.Popen([TORCHRELAY, "logs", "train", "-f"], stdout=subprocess.PIPE, text=True) as logs:
        assert logs.stdout.readline() == "attempt 1\n"
        cluster.evict("train-worker-0")
        assert "attempt 2\n" in logs.stdout
        cluster.open_gate("end-2")
    assert logs.returncode == 0


@pytest.mark.own_operator
def test_an_operator_with_a_new_key_replaces_the_pods_at_no_cost(cluster, tmp_path):
    start(
        cluster, "Path('started').touch()\nattempt == 2 or gate('never')", workers=1, retry=0, lost_after="5s"
    )
    until((cluster.folder / "started").exists)
    cluster.operator.kill()
    cluster.operator.arguments += ["--key-file", tmp_path / "another.pem"]
    cluster.operator.start()
    cluster.cli("wait", "train")
    assert cluster.job().supervision.last_cause.kind == "Unreachable"
