"""What a manifest means on this machine, and how its state is kept."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backends import TORCHRELAY, refusal
from tests.support.manifests import job, role
from torchrelay import Client, TorchrelayError
from torchrelay.local.host_resources import reserve_port

DOUBLING = [{"name": f"V{n}", "value": f"$(V{n - 1})" * 2 if n else "12345678"} for n in range(60)]


def stored(name="train"):
    return Path(os.environ["TORCHRELAY_HOME"], "jobs/default", name)


def test_what_has_no_meaning_here_is_named_once(local):
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    trainer = role(
        resources={"limits": {"nvidia.com/gpu": 1}}, env=[secret], pod={"nodeSelector": {"a": "b"}}
    )
    trainer["template"]["spec"]["containers"].append({"name": "metrics", "image": "exporter"})
    assert local.apply(job(master=trainer, worker=trainer)).stderr == (
        "torchrelay: train: unused on this machine: "
        "image, resource nvidia.com/gpu, env TOKEN, sidecar metrics, nodeSelector\n"
    )
    local.cli("wait", "train")


@pytest.mark.parametrize(
    ("master", "advice"),
    [
        (role(None, args=["--epochs=1"]), "has no command, and its image's entry point cannot run"),
        (role(env=DOUBLING), "variable V19 of container 'pytorch' takes it past 6 MiB"),
        (role(["echo", "$(V17)" * 9], env=DOUBLING[:18]), "the command of container 'pytorch' takes it"),
        (role(["python train.py"]), "split 'command' into words"),
        (role(resources={"limits": {"nvidia.com/gpu": "2"}}), "asks for 2 GPUs and this machine has 1"),
    ],
)
def test_what_cannot_run_here_is_refused(local, master, advice):
    assert advice in refusal(
        "apply", "-f", "-", input=json.dumps(job(master=master)), env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    assert not stored().exists()


def test_a_program_that_cannot_start_fails_the_job_and_says_why(local):
    local.apply(job(master=role(["./missing"], policy="Never")))
    assert "cannot start './missing'" in local.cli("wait", "train", code=1).stderr
    assert "No such file" in local.cli("logs", "train").stdout


def test_a_crash_loop_backs_off_and_get_says_so(local):
    local.apply(job(master=role(["false"])))
    local.until_pods({"master-0": "CrashLoopBackOff"})
    local.cli("delete", "train")


def test_a_worker_may_finish_its_output_after_the_master(local):
    local.apply(job(master=local.role("true"), worker=local.role("gate end; echo saved")))
    local.until_pods({"master-0": "Completed", "worker-0": "Running"})
    local.open_gate("end")
    local.cli("wait", "train")
    assert local.cli("logs", "train", "-i", "worker-0").stdout == "saved\n"


def test_of_racing_submissions_with_one_name_exactly_one_wins(local):
    (local.folder / "train.py").write_text("open('runs', 'a').write('run\\n')")
    racers = [subprocess.Popen([TORCHRELAY, "run", "--detach", "--name=train", "train.py"]) for _ in range(4)]
    assert sorted(racer.wait() for racer in racers) == [0, 1, 1, 1]
    local.cli("wait", "train")
    assert local.lines("runs") == ["run"]


def test_a_reserved_port_is_never_handed_out_yet_a_store_can_listen_on_it():
    with reserve_port() as holder:
        port = holder.getsockname()[1]
        for _ in range(30_000):
            with reserve_port() as other:
                assert other.getsockname()[1] != port
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(("content", "advice"), [("{", "is damaged"), ('{"format": 99}', "newer torchrelay")])
def test_a_damaged_job_hides_no_other_and_can_be_deleted(local, content, advice):
    for name in ("train", "other"):
        local.apply(job(name, master=role()))
        local.cli("wait", name)
    (stored() / "state.json").write_text(content)
    assert advice in refusal("get", "train")
    assert {each.name: each.state for each in local.client.list()} == {
        "train": "Failed",
        "other": "Succeeded",
    }
    local.cli("delete", "train")
    assert not stored().exists()


def with_manifest(change):
    def edited(text):
        record = json.loads(text)
        return json.dumps(record | {"manifest": change(record["manifest"])}).encode()

    return edited


MALFORMED = {
    "cut-short": lambda text: text[:40],
    "not-utf8": lambda text: text.replace(b"pytorch", b"\xff"),
    "empty": with_manifest(lambda _: {}),
    "no-spec": with_manifest(lambda manifest: manifest | {"spec": []}),
    "no-metadata": with_manifest(lambda manifest: manifest | {"metadata": None}),
    "no-uid": lambda text: text.replace(b'"uid"', b'"id"'),
    "bad-time": lambda text: text.replace(b'"creationTimestamp":"', b'"creationTimestamp":"x'),
    "bad-version": with_manifest(lambda manifest: manifest | {"apiVersion": "v0"}),
    "a-copy": lambda text: text.replace(b"a-copy", b"train"),
}


def test_a_malformed_job_json_is_listed_as_broken_and_can_be_deleted(local):
    local.apply(job(master=local.role("gate end")))
    local.until_state("Running")
    for name, damage in MALFORMED.items():
        stored(name).mkdir()
        shutil.copy(stored() / "state.json", stored(name))
        text = (stored() / "job.json").read_bytes().replace(b'"train"', json.dumps(name).encode())
        (stored(name) / "job.json").write_bytes(damage(text))
    listed = dict(line.split()[:2] for line in local.cli("list").stdout.splitlines()[1:])
    assert listed == {"train": "RUNNING"} | dict.fromkeys(MALFORMED, "BROKEN")
    assert len(json.loads(local.cli("list", "-o", "json").stdout)) == len(listed)
    assert "job.json is damaged (spec: " in refusal("why", "no-spec")
    local.cli("delete", *list(MALFORMED)[1:])
    local.open_gate("end")
    local.cli("wait", "train")
    local.cli("delete", "--selector=!kept")
    assert local.client.list() == []


def open_to_others(home):
    return [name for name in ("jobs", "outputs", "lock") if (home / name).stat().st_mode & 0o077]


def test_the_state_directory_is_private_whatever_the_umask(local):
    home = Path(os.environ["TORCHRELAY_HOME"])
    local.apply(job(master=role()), umask=0)
    assert (home.stat().st_mode & 0o777, open_to_others(home)) == (0o700, [])


def test_a_state_directory_that_was_open_becomes_private_at_the_first_command(local):
    home = Path(os.environ["TORCHRELAY_HOME"])
    (home / "outputs").mkdir(parents=True)
    (home / "jobs").mkdir(mode=0o700)
    (home / "lock").touch()
    for path, mode in ((home, 0o755), (home / "outputs", 0o755), (home / "lock", 0o644)):
        path.chmod(mode)
    local.cli("list")
    assert (home.stat().st_mode & 0o777, open_to_others(home)) == (0o755, [])


def test_a_home_that_cannot_be_used_is_one_line(local):
    (local.folder / "file").touch()
    env = {"TORCHRELAY_HOME": str(local.folder / "file")}
    assert "set TORCHRELAY_HOME" in refusal("run", "file", env=env)


def test_windows_is_refused_by_naming_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(TorchrelayError, match="WSL"):
        Client(local=True)
