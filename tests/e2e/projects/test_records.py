"""A job's logs, history and results outlive its pods, and the job itself."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab import BASE_IMAGE, GATEWAY, tools
from tests.support import until
from tests.support.backends import TORCHRELAY, refusal
from tests.support.manifests import job, on_spare
from tests.support.supervised import python_role, supervised
from tests.train.s3 import SECRET, Server, client_variables

OUTPUT = "--output=results:/results"
COUNTS = """
import itertools, os, signal, sys, time
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
for number in itertools.count():
    line = "line {TORCHRELAY_ATTEMPT} {RANK} ".format(**os.environ) + str(number)
    print(line, flush=True)
    with open(sys.argv[1], "a") as journal:
        journal.write(f"{line} {time.time()}\\n")
    if stops:
        sys.exit(143)
    time.sleep(0.1)
"""
WRITES = """
import os, pathlib
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path("out/ckpt.pt").write_text("weights of rank " + os.environ["RANK"])
print("done")
"""


def printed(backend, attempt=None):
    """The lines that the ranks have printed, each with its time."""
    entries = (each.rpartition(" ") for each in backend.lines("journal"))
    return {line: float(moment) for line, _, moment in entries if attempt in (None, int(line.split()[1]))}


def until_printed(backend, attempt, count=3):
    until(lambda: {f"line {attempt} {rank} {count}" for rank in (0, 1)} <= printed(backend).keys(), "lines")


def logged(backend, *words):
    lines = backend.cli("logs", *words).stdout.splitlines()
    return [found[0] for line in lines if (found := re.search(r"line \d.*", line))]


@pytest.fixture
def bucket(cluster, tmp_path, monkeypatch):
    """A URL on a real S3 server that the pods reach, and the variables for it."""
    with closing(Server(tools.FOLDER / "bin/minio", tmp_path, GATEWAY)) as server:
        server.start()
        variables = client_variables(server.port, GATEWAY)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        code = "import s3fs; s3fs.S3FileSystem().mkdir('bucket')"
        subprocess.run([sys.executable, "-c", code], check=True)
        yield "s3://bucket/runs", variables


@pytest.mark.slow
@pytest.mark.parametrize("store", ["claim", pytest.param("bucket", marks=pytest.mark.soak)])
def test_every_line_is_there_once_after_an_eviction_a_lost_node_a_suspend_and_a_delete(
    cluster, project_in, store, request
):
    project, script = project_in(cluster), cluster.folder / "count.py"
    script.write_text(COUNTS)
    root, variables = request.getfixturevalue("bucket") if store == "bucket" else ("/results", {})
    output = {"ROOT": root, "TORCHRELAY_OUTPUT": "$(ROOT)/train"}
    env = [{"name": k, "value": v} for k, v in (variables | output).items()]

    def role(pod=None):
        found = python_role(cluster, script, "journal", pod=pod, env=env)
        spec = found["template"]["spec"]
        spec["volumes"].append({"name": "results", "persistentVolumeClaim": {"claimName": "results"}})
        spec["containers"][0]["volumeMounts"].append({"name": "results", "mountPath": "/results"})
        return found

    with cluster.lab.spare_node() as node:
        cluster.apply(job(master=role(on_spare(node, only=False)), worker=role(), annotations=supervised()))
        until_printed(cluster, 1)
        cluster.evict("train-worker-0")
        until_printed(cluster, 2, 70)
        cluster.lab.kill(node)
        lost_at = max(printed(cluster).values())
        until_printed(cluster, 3)
    cluster.cli("suspend", "train")
    cluster.until_pods({})
    suspended = logged(cluster, "train", "--all")
    cluster.cli("resume", "train")
    until_printed(cluster, 4)
    cluster.kubectl("delete", "pytorchjob", "train")
    until(lambda: not cluster.objects("pods"), "the pods to go")

    lines, times = logged(cluster, "train", "--all"), printed(cluster)
    assert max(Counter(lines).values()) == 1
    missing = times.keys() - set(lines)
    assert all(line.startswith("line 2 0 ") and times[line] > lost_at - 5 for line in missing)
    assert [each for each in lines if not each.startswith("line 4")] == suspended
    assert logged(cluster, "train", "--rank=1", "--attempt=1") == [
        each for each in times if each.startswith("line 1 1 ")
    ]
    attempts = json.loads(cluster.cli("history", "train", "-o", "json").stdout)["attempts"]
    assert [each["cause"]["kind"] for each in attempts] == ["Evicted", "NodeLost", "Suspended", "Terminated"]

    cluster.cli("prune", "--since=0s", "--records")
    assert "not found" in refusal("logs", "train")
    assert not [each for each in project.volume.rglob("*") if each.is_file()]


def test_a_name_finds_its_jobs_after_a_suspend_a_replace_and_a_delete(backend, project_in):
    project = project_in(backend)
    project.write(
        {"train.py": "import os, time\nprint('first', os.environ['TORCHRELAY_ATTEMPT'])\ntime.sleep(600)"}
    )
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    def firsts(*words):
        return re.findall(r"first \d", backend.cli("logs", *words, code=None).stdout)

    project.run(OUTPUT, "--detach", "--no-warm-start", "--env=TOKEN=spelt-out")
    until(lambda: firsts("train"), "its line")
    backend.cli("suspend", "train")
    while backend.pods():
        assert backend.cli("logs", "train").stdout == "first 1\n"
    backend.cli("resume", "train")
    until(lambda: firsts("train") == ["first 1", "first 2"], "both pods' lines")

    project.write({"train.py": "raise ValueError('the second')"})
    project.run("--replace", "--retry=0", "--no-warm-start", code=1)
    assert firsts("train~1", "--all") == ["first 1", "first 2"]
    backend.cli("delete", "train")

    listed = json.loads(backend.cli("list", "--deleted", "-o", "json").stdout)
    assert [(each["deletedAs"], each["status"], each["commit"], each["command"]) for each in listed] == [
        ("train", "FAILED", f"{commit}-dirty", ["python", "train.py"]),
        ("train~1", "DELETED", commit, ["python", "train.py"]),
    ]
    assert "ValueError: the second" in backend.cli("why", "train").stdout
    assert backend.cli("history", "train~1").stdout.count("Suspended") >= 2
    assert "job train was deleted: it had not finished" in backend.cli("why", "train~1").stdout
    assert "not found" in refusal("get", "train")
    assert "not found" in refusal("why", "train~2")
    with backend.client as client:
        assert "spelt-out" not in str(client.list_deleted())

    pruned = backend.cli("prune", "--since=0s", "--records").stdout
    assert pruned.count(f"results in {listed[0]['output']} are not touched") == 2
    assert backend.cli("list", "--deleted", "-o", "json").stdout.strip() == "[]"


def test_a_file_in_the_working_directory_is_fetched_after_a_delete(backend, project_in, tmp_path, blocks):
    project, workers = project_in(backend), 2 if hasattr(backend, "lab") else 1
    project.write({"train.py": WRITES, "data.txt": "shipped"})
    if not project.is_local:
        blocks.fill(research=backend.namespace)
        blocks.run()
    started = project.run("--detach", "--no-warm-start", f"--workers={workers}")
    assert "nothing will be kept" not in started.stderr
    backend.cli("wait", "train")
    if not project.is_local:
        files = {str(each.relative_to(project.output())): each for each in project.output().rglob("*.*")}
        assert {name: each.read_text()[-1] for name, each in files.items()} == {
            "out/ckpt.pt": "0",
            "pod-1/out/ckpt.pt": "1",
        }
    backend.cli("delete", "train")
    backend.cli("cp", "train:out/ckpt.pt", tmp_path)
    assert (tmp_path / "ckpt.pt").read_text() == "weights of rank 0"


def test_with_no_output_an_attached_run_fetches_the_files_even_of_a_failure(cluster, project_in):
    project = project_in(cluster)
    project.write({"train.py": WRITES + "import time; time.sleep(600 * (os.environ['RANK'] == '0')); 1 / 0"})
    done = project.run("--workers=2", "--no-warm-start", "--retry=0", code=1)
    assert "nothing will be kept" in done.stderr.splitlines()[0]
    assert Path("torchrelay-results/train/pod-1/out/ckpt.pt").read_text() == "weights of rank 1"
    assert "ckpt.pt" not in project.run("--dry-run", name="next").stdout
    assert cluster.cli("list", "--deleted", "-o", "json").stdout.strip() == "[]"


def test_a_record_needs_the_readers_own_permissions(cluster, project_in):
    project = project_in(cluster)
    cluster.kubectl("create", "secret", "generic", "hub", f"--from-literal=TOKEN={SECRET}")
    project.write({"train.py": "import os\nprint('private', os.environ['TOKEN'])"})
    project.run(OUTPUT, "--env-from-secret=hub:TOKEN", "--no-warm-start")
    cluster.cli("delete", "train")
    until(lambda: not cluster.objects("pods"), "the pods to go")
    assert cluster.cli("logs", "train").stdout == "private ***\n"
    files = [each for each in project.volume.rglob("*") if each.is_file()]
    assert {each.stat().st_mode & 0o077 for each in files} == {0}
    assert not any(SECRET in each.read_text() for each in files)

    reads = {
        "apiGroups": ["", "kubeflow.org"],
        "resources": ["pods", "pytorchjobs"],
        "verbs": ["get", "list"],
    }
    secrets = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list"]}
    for rules, answer in (([reads], "not found"), ([secrets, reads], "forbidden")):
        denied = cluster.cli("logs", "train", "--config", cluster.user_with(*rules), code=1)
        assert (denied.stdout, answer in denied.stderr.lower()) == ("", True), denied.stderr


def test_cp_uploads_to_a_claim_and_to_a_jobs_output(backend, project_in, tmp_path, blocks):
    project = project_in(backend)
    project.write({"train.py": "", "data/rows.txt": "rows", "data/ü $(a).sh": "#!"})
    Path("data/ü $(a).sh").chmod(0o755)
    if project.is_local:
        project.run("--no-warm-start")
        target, flags, folder = "train:", [], project.output()
        backend.cli("cp", "data", "train:sets/first")
    else:
        target, flags, folder = "pvc/results:", [f"--image={BASE_IMAGE}"], project.volume
        assert "--image" in refusal("cp", "data", target)
        assert "no claim 'other'" in refusal("cp", "data", "pvc/other:", *flags)
        blocks.fill(IMAGE=BASE_IMAGE)
        blocks.run()
    assert (folder / "sets/first/rows.txt").read_text() == "rows"
    assert os.access(folder / "sets/first/ü $(a).sh", os.X_OK)

    (folder / "sets/data/ü $(a).sh").mkdir(parents=True)
    assert "is in the way" in refusal("cp", "data", f"{target}sets", *flags)
    assert sorted(each.name for each in (folder / "sets").glob("*/*") if each.is_file()) == [
        "rows.txt",
        "ü $(a).sh",
    ]
    backend.cli("cp", f"{target}sets/first/rows.txt", tmp_path, *flags)
    assert (tmp_path / "rows.txt").read_text() == "rows"
    backend.cli("cp", "data/.", f"{target}sets", *flags)
    assert (folder / "sets/rows.txt").exists()
    assert "no 'missing' on this machine" in refusal("cp", "missing", target)


def test_the_records_page(local, blocks):
    Path("train.py").write_text("import sys\nprint('given', *sys.argv[1:])")
    blocks.run()
    assert local.cli("list", "--deleted").stdout.split() == ["NAME", "STATUS", "AGE", "OUTPUT"]


def test_run_fetches_the_files_of_a_job_that_is_deleted_under_it(cluster, project_in):
    project_in(cluster).write({"train.py": WRITES + "import time; time.sleep(600)"})
    words = [TORCHRELAY, "run", "--name=train", f"--image={BASE_IMAGE}", "--no-warm-start", "train.py"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "done\n"
        cluster.cli("delete", "train")
        run.stdout.read()
    assert Path("torchrelay-results/train/out/ckpt.pt").read_text() == "weights of rank 0"


def test_a_job_that_its_ttl_removes_at_once_has_still_succeeded(cluster, project_in):
    project = project_in(cluster)
    project.write({"train.py": "print('done')"})
    project.run(OUTPUT, "--no-warm-start", "--ttl-after-finished=1s")
    until(lambda: not cluster.objects("pytorchjobs,pods"), "the TTL")
    assert "has succeeded" in cluster.cli("why", "train").stdout


@pytest.mark.soak
def test_the_record_has_what_the_kubelet_has_rotated_away(cluster, project_in):
    project = project_in(cluster)
    script = "import os, time\nfor n in range(120_000): print(n, 'x' * 100)\n"
    project.write(
        {"train.py": script + "while not os.path.exists('/results/go'): time.sleep(0.1)\nprint('end')"}
    )
    project.run(OUTPUT, "--no-warm-start", "--detach")
    until(lambda: any(project.volume.rglob("log-000005")), "its lines")
    until(lambda: not cluster.cli("logs", "train").stdout.startswith("0 x"), "a rotation")
    (project.volume / "go").touch()
    cluster.until_pods({"worker-0": "Completed"})
    assert len(cluster.cli("logs", "train").stdout.splitlines()) == 120_001


@pytest.mark.soak
def test_a_bucket_takes_a_large_project_its_results_and_an_upload(cluster, project_in, bucket, tmp_path):
    project, (url, variables) = project_in(cluster), bucket
    project.write({"train.py": WRITES + "print(os.path.getsize('large'))"})
    Path("large").write_bytes(os.urandom(12 << 20))
    flags = [f"--output={url}", "--no-warm-start", *(f"--env={k}={v}" for k, v in variables.items())]
    assert str(12 << 20) in project.run(*flags).stdout
    assert "sending 0 files" in project.run(*flags, "--replace").stderr
    cluster.cli("delete", "train")
    assert cluster.cli("cp", "train.py", "train:notes/").stdout == f"{url}/train/notes/train.py\n"
    cluster.cli("cp", "train", tmp_path / "all")
    copied = {str(each.relative_to(tmp_path / "all")) for each in (tmp_path / "all").rglob("*.*")}
    assert copied == {"out/ckpt.pt", "notes/train.py"}
