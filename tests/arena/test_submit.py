"""What a submitted job gets, in both places."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.arena.servers import commit, git, git_daemon, rsync_daemon
from tests.support import until
from tests.support.places import ARENA, refusal
from tests.support.tensorboard import WRITE_SCALARS, forwarded_tensorboard, scalars

AWKWARD = "a \"b\" 'c', d=e: f #g $(HOME) $(gpus) $$ ${X} `y` \\n\n\tsecond line é😀 "


def test_text_reaches_the_container_exactly(place):
    text_file, binary_file = place.folder / "text.yaml", place.folder / "bïnary file"
    text_file.write_bytes(f"\ufeff{AWKWARD}\r\n".encode())
    binary_file.write_bytes(bytes(range(256)))
    report = (
        "import json, os, sys; files = [open(name, 'rb').read().hex() for name in sys.argv[2:]]; "
        "print(json.dumps([os.environ['VALUE'], sys.argv[1], *files]))"
    )
    command = shlex.join(["python", "-c", report, AWKWARD, "/etc/app/c.yaml", "/etc/app/bïnary file"])
    files = [f"--config-file={text_file}:/etc/app/c.yaml", f"--config-file={binary_file}:/etc/app/"]
    place.submit("-e", f"VALUE={AWKWARD}", "-a", f"note={AWKWARD}", *files, command)

    assert json.loads(place.arena("logs", "train", "-f").stdout) == [
        AWKWARD,
        AWKWARD,
        text_file.read_bytes().hex(),
        binary_file.read_bytes().hex(),
    ]
    assert place.job().manifest["metadata"]["annotations"]["note"] == AWKWARD
    if hasattr(place, "objects"):
        assert place.objects("pods")["train-master-0"]["metadata"]["annotations"]["note"] == AWKWARD


def test_git_code_is_at_its_absolute_and_its_relative_path_in_every_pod(place, tmp_path):
    repository = tmp_path / "git/code/app.git"
    commit(repository, {"run.sh": "echo main"})
    git(repository, "checkout", "--quiet", "-b", "topic")
    commit(repository, {"run.sh": "echo topic $RANK $PET_NPROC_PER_NODE"})
    git(repository, "checkout", "--quiet", "main")
    with git_daemon(place.host, tmp_path / "git") as address:
        sync = [
            "--sync-mode=git",
            f"--sync-source=git://{address}/code/app.git",
            "--env=GIT_SYNC_BRANCH=topic",
        ]
        meet = f"touch {place.folder}/$RANK; until test -e {place.folder}/1; do sleep 0.05; done"
        flags = [
            "--workers=2",
            "--nproc-per-node=3",
            f"--data-dir={place.folder}",
            "--clean-task-policy=None",
        ]
        place.submit(*sync, *flags, f"sh /root/code/app/run.sh; sh code/app/run.sh; {meet}")
        place.arena("wait", "train")
    assert place.arena("logs", "train").stdout == "topic 0 3\n" * 2
    assert place.arena("logs", "train", "-i", "worker-0").stdout == "topic 1 3\n" * 2


def test_a_later_pod_gets_the_commit_that_the_first_one_got(place, tmp_path):
    repository, seen = tmp_path / "git/app.git", place.folder / "seen"
    commit(repository, {"version": "first\n"})
    with git_daemon(place.host, tmp_path / "git") as address:
        sync = ["--sync-mode=git", f"--sync-source=git://{address}/app.git", "--env=GIT_SYNC_DEPTH=1"]
        script = f"cat code/app/version >>{seen}; trap exit TERM; sleep 600 & wait"
        place.submit(*sync, f"--data-dir={place.folder}", script)
        until(lambda: place.lines("seen"))
        place.until_state("Running")
        commit(repository, {"version": "second\n"})
        place.cli("suspend", "train")
        place.until_pods({})
        place.cli("resume", "train")
        until(lambda: len(place.lines("seen")) == 2)
    assert place.lines("seen") == ["first", "first"]


def test_a_failed_sync_fails_the_job_and_logs_shows_why(place):
    place.submit("--sync-mode=git", f"--sync-source=/missing/$(touch {place.folder}/pwned); x", "true")
    assert "container init-code" in place.arena("wait", "train", code=1).stderr
    assert "does not exist" in place.arena("logs", "train").stdout
    assert not (place.folder / "pwned").exists()


def test_following_shows_a_sync_that_keeps_failing_and_then_the_training(local):
    local.submit("--retry=100", "--sync-mode=git", f"--sync-source={local.folder}/late", "cat code/late/file")
    with subprocess.Popen([ARENA, "logs", "train", "-f"], stdout=subprocess.PIPE) as following:
        assert b"does not exist" in following.stdout.readline()
        commit(local.folder / "early", {"file": "trained"})
        (local.folder / "early").rename(local.folder / "late")
        assert following.stdout.read().endswith(b"\ntrained")


@pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")
def test_rsync_fetches_code(place, tmp_path):
    (tmp_path / "served/app").mkdir(parents=True)
    (tmp_path / "served/app/run.sh").write_text("echo synced")
    with rsync_daemon(place.host, tmp_path / "served") as address:
        place.submit(
            "--sync-mode=rsync",
            f"--sync-source=rsync://{address}/code/app",
            "--working-dir=/app",
            "sh /app/code/app/run.sh",
        )
        assert place.arena("logs", "train", "-f").stdout == "synced\n"


def test_tensorboard_serves_the_scalars_until_the_job_is_deleted(place):
    wait = f"until test -e {place.folder}/end; do sleep 0.05; done"
    place.submit(
        "--tensorboard", f"--data-dir={place.folder}", f"python -c '{WRITE_SCALARS}' /training_logs; {wait}"
    )
    volumes = place.job().manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["volumes"]
    on_node = Path(volumes[-1]["hostPath"]["path"])
    try:
        until(lambda: place.job().tensorboard)
        shown = re.search(r"\nTensorboard:\n.*\n  (http://\S+)\n", place.arena("get", "train").stdout)[1]
        with forwarded_tensorboard() as url:
            assert shown in (url, "http://localhost:6006")
            until(lambda: scalars(url) == [[0, 8], [1, 4], [2, 2]], "the scalars")
            place.open_gate("end")
            place.arena("wait", "train")
            assert scalars(url)
            assert json.loads(place.arena("list", "-o", "json").stdout)[0]["tensorboard"] == shown

            place.arena("delete", "train")
            until(lambda: scalars(url) is None)
    finally:
        # The test cluster's nodes share this machine's disk.
        shutil.rmtree(on_node, ignore_errors=True)
        with suppress(OSError):
            on_node.parent.rmdir()


def test_a_second_job_of_one_name_is_refused_and_the_first_keeps_its_files(place):
    (place.folder / "c").write_text("first")
    flag = f"--config-file={place.folder}/c:/etc/app/c"
    place.submit(flag, "cat /etc/app/c")
    (place.folder / "c").write_text("second")
    assert (
        "the job train is already exist, please delete it first." in place.submit(flag, "true", code=1).stderr
    )
    assert place.arena("logs", "train", "-f").stdout.strip() == "first"

    place.arena("delete", "train")
    place.submit(flag, "cat /etc/app/c")
    assert place.arena("logs", "train", "-f").stdout.strip() == "second"


def test_retry_covers_the_master(place):
    place.submit(
        "--retry=2",
        f"--data-dir={place.folder}",
        f"cd {place.folder}; test -e tried || {{ touch tried; exit 1; }}",
    )
    place.arena("wait", "train")


def test_a_supervised_command_runs_once_for_each_rank(place):
    (place.folder / "rank.py").write_text("import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])")
    flags = ["--workers=2", "--nproc-per-node=2", f"--data-dir={place.folder}", "--clean-task-policy=None"]
    place.submit("--supervise", *flags, f"python {place.folder}/rank.py")
    place.arena("wait", "train")
    logs = "".join(place.arena("logs", "train", "-i", pod).stdout for pod in ("master-0", "worker-0"))
    assert set(logs.splitlines()) >= {"0 4", "1 4", "2 4", "3 4"}


def test_retry_also_ends_a_sync_that_cannot_work(place):
    place.submit("--retry=1", "--sync-mode=git", "--sync-source=/missing", "true")
    assert "backoff limit of 1" in place.arena("wait", "train", code=1).stderr


def test_a_queued_job_waits_for_its_queue(place):
    assert "until a queue removes" in place.submit("--queue", "true").stderr
    assert (place.until_state("Suspended").status, place.pods()) == ("QUEUING", {})
    place.client.patch("train", {"metadata": {"annotations": {"scheduling.x-k8s.io/suspend": None}}})
    place.arena("wait", "train")


def test_prune_deletes_only_finished_jobs_that_are_old_enough(place):
    place.submit("true", name="done")
    place.submit("--queue", "true", name="waiting")
    place.arena("wait", "done")
    assert place.arena("prune", "--since=1h").stdout == ""
    assert re.fullmatch(r"Delete pytorchjob done with Age \d+s\n", place.arena("prune", "-s", "0s").stdout)
    assert [each.name for each in place.client.list()] == ["waiting"]


def test_prune_spares_a_newer_job_of_the_same_name(place):
    for name in ("one", "two"):
        place.submit("true", name=name)
        place.arena("wait", name)
    pruning = place.client.prune(0)
    [other] = {"one", "two"} - {next(pruning).name}
    place.arena("delete", other)
    place.submit("--queue", "true", name=other)
    assert (list(pruning), [each.name for each in place.client.list()]) == ([], [other])


def test_get_shows_events(place):
    place.submit("exit 3")
    place.arena("wait", "train", code=1)
    row = r"\n  pytorchjob/train +Normal +\d+s +\[PyTorchJobFailed\] .* exited with code 3"
    shown = until(lambda: re.search(row, text := place.arena("get", "train", "-e").stdout) and text)
    assert re.search(r"\nEvents:\n  SOURCE +TYPE +AGE +MESSAGE\n", shown)
    assert ("pod/train-master-0" in shown) == hasattr(place, "objects")


def test_each_problem_gets_a_line_and_nothing_is_made(local):
    done = local.arena("submit", "pytorch", "--env=A", "--name=A", "--memory=1GB", "true", code=1)
    assert [line.split(": ")[:3] for line in done.stderr.splitlines()] == [
        ["arena", "error", flag] for flag in ("--env", "--image", "--name", "--memory")
    ]
    assert (
        "--model-name needs Arena's model registry" in local.submit("--model-name=m", "true", code=1).stderr
    )
    assert "use one of pytorchjob, pytorch" in refusal("submit", "mpi", program=ARENA)
    assert "'tfjob' jobs are not supported" in refusal("list", "-T=tfjob", program=ARENA)
    assert local.client.list() == []


def test_local_paths_work_from_a_home_with_spaces(local, monkeypatch):
    monkeypatch.setenv("TORCHRELAY_HOME", str(local.folder / "Application Support"))
    (local.folder / "c").write_text("read")
    local.submit(f"--config-file={local.folder}/c:/etc/app/c", "-e", "DIR=/etc/app", "cat /etc/app/c $DIR/c")
    assert local.arena("logs", "train", "-f").stdout == "readread"
