"""What a submitted job gets, on both backends."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import until
from tests.support.backends import ARENA, refusal
from tests.support.sync_servers import commit, git, git_daemon, rsync_daemon
from tests.support.tensorboard import WRITE_SCALARS, forwarded_tensorboard, scalars

AWKWARD = "a \"b\" 'c', d=e: f #g $(HOME) $(gpus) $$ ${X} `y` \\n\n\tsecond line é😀 "


def test_text_reaches_the_container_exactly(backend):
    text_file, binary_file = backend.folder / "text.yaml", backend.folder / "bïnary file"
    text_file.write_bytes(f"\ufeff{AWKWARD}\r\n".encode())
    binary_file.write_bytes(bytes(range(256)))
    report = (
        "import json, os, sys; files = [open(name, 'rb').read().hex() for name in sys.argv[2:]]; "
        "print(json.dumps([os.environ['VALUE'], sys.argv[1], *files]))"
    )
    command = shlex.join(["python", "-c", report, AWKWARD, "/etc/app/c.yaml", "/etc/app/bïnary file"])
    files = [f"--config-file={text_file}:/etc/app/c.yaml", f"--config-file={binary_file}:/etc/app/"]
    backend.submit("-e", f"VALUE={AWKWARD}", "-a", f"note={AWKWARD}", *files, command)

    assert json.loads(backend.arena("logs", "train", "-f").stdout) == [
        AWKWARD,
        AWKWARD,
        text_file.read_bytes().hex(),
        binary_file.read_bytes().hex(),
    ]
    assert backend.job().manifest["metadata"]["annotations"]["note"] == AWKWARD
    if hasattr(backend, "objects"):
        assert backend.objects("pods")["train-master-0"]["metadata"]["annotations"]["note"] == AWKWARD


def test_git_code_is_at_its_absolute_and_its_relative_path_in_every_pod(backend, tmp_path):
    repository = tmp_path / "git/code/app.git"
    commit(repository, {"run.sh": "echo main"})
    git(repository, "checkout", "--quiet", "-b", "topic")
    commit(repository, {"run.sh": "echo topic $RANK $PET_NPROC_PER_NODE"})
    git(repository, "checkout", "--quiet", "main")
    with git_daemon(backend.host, tmp_path / "git") as address:
        sync = [
            "--sync-mode=git",
            f"--sync-source=git://{address}/code/app.git",
            "--env=GIT_SYNC_BRANCH=topic",
        ]
        meet = f"touch {backend.folder}/$RANK; until test -e {backend.folder}/1; do sleep 0.05; done"
        flags = [
            "--workers=2",
            "--nproc-per-node=3",
            f"--data-dir={backend.folder}",
            "--clean-task-policy=None",
        ]
        backend.submit(*sync, *flags, f"sh /root/code/app/run.sh; sh code/app/run.sh; {meet}")
        backend.arena("wait", "train")
    assert backend.arena("logs", "train").stdout == "topic 0 3\n" * 2
    assert backend.arena("logs", "train", "-i", "worker-0").stdout == "topic 1 3\n" * 2


def test_a_later_pod_gets_the_commit_that_the_first_one_got(backend, tmp_path):
    repository, seen = tmp_path / "git/app.git", backend.folder / "seen"
    commit(repository, {"version": "first\n"})
    with git_daemon(backend.host, tmp_path / "git") as address:
        sync = ["--sync-mode=git", f"--sync-source=git://{address}/app.git", "--env=GIT_SYNC_DEPTH=1"]
        script = f"cat code/app/version >>{seen}; trap exit TERM; sleep 600 & wait"
        backend.submit(*sync, f"--data-dir={backend.folder}", script)
        until(lambda: backend.lines("seen"))
        backend.until_state("Running")
        commit(repository, {"version": "second\n"})
        backend.cli("suspend", "train")
        backend.until_pods({})
        backend.cli("resume", "train")
        until(lambda: len(backend.lines("seen")) == 2)
    assert backend.lines("seen") == ["first", "first"]


def test_a_failed_sync_fails_the_job_and_logs_shows_why(backend):
    backend.submit("--sync-mode=git", f"--sync-source=/missing/$(touch {backend.folder}/pwned); x", "true")
    assert "container init-code" in backend.arena("wait", "train", code=1).stderr
    assert "does not exist" in backend.arena("logs", "train").stdout
    assert not (backend.folder / "pwned").exists()


def test_following_shows_a_sync_that_keeps_failing_and_then_the_training(local):
    local.submit("--retry=100", "--sync-mode=git", f"--sync-source={local.folder}/late", "cat code/late/file")
    with subprocess.Popen([ARENA, "logs", "train", "-f"], stdout=subprocess.PIPE) as following:
        assert b"does not exist" in following.stdout.readline()
        commit(local.folder / "early", {"file": "trained"})
        (local.folder / "early").rename(local.folder / "late")
        assert following.stdout.read().endswith(b"\ntrained")


@pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")
def test_rsync_fetches_code(backend, tmp_path):
    (tmp_path / "served/app").mkdir(parents=True)
    (tmp_path / "served/app/run.sh").write_text("echo synced")
    with rsync_daemon(backend.host, tmp_path / "served") as address:
        backend.submit(
            "--sync-mode=rsync",
            f"--sync-source=rsync://{address}/code/app",
            "--working-dir=/app",
            "sh /app/code/app/run.sh",
        )
        assert backend.arena("logs", "train", "-f").stdout == "synced\n"


def test_tensorboard_serves_the_scalars_until_the_job_is_deleted(backend):
    wait = f"until test -e {backend.folder}/end; do sleep 0.05; done"
    backend.submit(
        "--tensorboard", f"--data-dir={backend.folder}", f"python -c '{WRITE_SCALARS}' /training_logs; {wait}"
    )
    volumes = backend.job().manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["volumes"]
    on_node = Path(volumes[-1]["hostPath"]["path"])
    try:
        until(lambda: backend.job().tensorboard)
        shown = re.search(r"\nTensorboard:\n.*\n  (http://\S+)\n", backend.arena("get", "train").stdout)[1]
        with forwarded_tensorboard() as url:
            assert shown in (url, "http://localhost:6006")
            until(lambda: scalars(url) == [[0, 8], [1, 4], [2, 2]], "the scalars")
            backend.open_gate("end")
            backend.arena("wait", "train")
            assert scalars(url)
            assert json.loads(backend.arena("list", "-o", "json").stdout)[0]["tensorboard"] == shown

            backend.arena("delete", "train")
            until(lambda: scalars(url) is None)
    finally:
        # The test cluster's nodes share this machine's disk.
        shutil.rmtree(on_node, ignore_errors=True)
        with suppress(OSError):
            on_node.parent.rmdir()


def test_a_second_job_of_one_name_is_refused_and_the_first_keeps_its_files(backend):
    (backend.folder / "c").write_text("first")
    flag = f"--config-file={backend.folder}/c:/etc/app/c"
    backend.submit(flag, "cat /etc/app/c")
    (backend.folder / "c").write_text("second")
    assert (
        "the job train is already exist, please delete it first."
        in backend.submit(flag, "true", code=1).stderr
    )
    assert backend.arena("logs", "train", "-f").stdout.strip() == "first"

    backend.arena("delete", "train")
    backend.submit(flag, "cat /etc/app/c")
    assert backend.arena("logs", "train", "-f").stdout.strip() == "second"


def test_retry_covers_the_master(backend):
    backend.submit(
        "--retry=2",
        f"--data-dir={backend.folder}",
        f"cd {backend.folder}; test -e tried || {{ touch tried; exit 1; }}",
    )
    backend.arena("wait", "train")


def test_a_supervised_command_runs_once_for_each_rank(backend):
    (backend.folder / "rank.py").write_text("import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])")
    flags = ["--workers=2", "--nproc-per-node=2", f"--data-dir={backend.folder}", "--clean-task-policy=None"]
    backend.submit("--supervise", *flags, f"python {backend.folder}/rank.py")
    backend.arena("wait", "train")
    logs = "".join(backend.arena("logs", "train", "-i", pod).stdout for pod in ("master-0", "worker-0"))
    assert set(logs.splitlines()) >= {"0 4", "1 4", "2 4", "3 4"}


def test_retry_also_ends_a_sync_that_cannot_work(backend):
    backend.submit("--retry=1", "--sync-mode=git", "--sync-source=/missing", "true")
    assert "backoff limit of 1" in backend.arena("wait", "train", code=1).stderr


def test_a_queued_job_waits_for_its_queue(backend):
    assert "until a queue removes" in backend.submit("--queue", "true").stderr
    assert (backend.until_state("Suspended").status, backend.pods()) == ("QUEUING", {})
    backend.client.patch("train", {"metadata": {"annotations": {"scheduling.x-k8s.io/suspend": None}}})
    backend.arena("wait", "train")


def test_prune_deletes_only_finished_jobs_that_are_old_enough(backend):
    backend.submit("true", name="done")
    backend.submit("--queue", "true", name="waiting")
    backend.arena("wait", "done")
    assert backend.arena("prune", "--since=1h").stdout == ""
    assert re.fullmatch(r"Delete pytorchjob done with Age \d+s\n", backend.arena("prune", "-s", "0s").stdout)
    assert [each.name for each in backend.client.list()] == ["waiting"]


def test_prune_spares_a_newer_job_of_the_same_name(backend):
    for name in ("one", "two"):
        backend.submit("true", name=name)
        backend.arena("wait", name)
    pruning = backend.client.prune(0)
    [other] = {"one", "two"} - {next(pruning).name}
    backend.arena("delete", other)
    backend.submit("--queue", "true", name=other)
    assert (list(pruning), [each.name for each in backend.client.list()]) == ([], [other])


def test_get_shows_events(backend):
    backend.submit("exit 3")
    backend.arena("wait", "train", code=1)
    row = r"\n  pytorchjob/train +Normal +\d+s +\[PyTorchJobFailed\] .* exited with code 3"
    shown = until(lambda: re.search(row, text := backend.arena("get", "train", "-e").stdout) and text)
    assert re.search(r"\nEvents:\n  SOURCE +TYPE +AGE +MESSAGE\n", shown)
    assert ("pod/train-master-0" in shown) == hasattr(backend, "objects")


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
