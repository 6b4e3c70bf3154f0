"""A project past 10 MiB goes by way of the job's output, and what is unchanged is sent once."""

import hashlib
import random
import re
from pathlib import Path

import pytest

from tests.agent.conftest import pod  # noqa: F401
from tests.agent.harness import TORCH_PYTHON
from tests.e2e.projects.test_any_command import FILES, UV, run
from tests.train.conftest import s3, s3_server  # noqa: F401
from tests.train.s3 import client_variables
from torchrelay import TorchrelayError
from torchrelay.cli.commands.run import build
from torchrelay.cli.parser import parse
from torchrelay.client.kubernetes.file_upload import Upload
from torchrelay.client.shipping import ship
from torchrelay.protocol.launch import CODE_VARIABLE, SETUP_FAILED

READING = (
    "import hashlib\ndef read():\n    return hashlib.sha256(open('data/large', 'rb').read()).hexdigest()"
)


def write_noise(path, megabytes):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(random.Random(0).randbytes(megabytes * 10**6))
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("megabytes", "commands"),
    [
        pytest.param(12, [["long.sh"]] * 2, id="12 MB"),
        pytest.param(
            200,
            [["-m", "pkg.train"], ["go.sh"], ["--", UV, "run", "--offline", "-m", "pkg.train"]],
            id="200 MB",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_ignored_data_reaches_the_pods_through_a_claim_and_is_sent_once(
    cluster, project_in, megabytes, commands
):
    project = project_in(cluster)
    project.write(FILES | {"pkg/reading.py": READING})
    digest, sent = write_noise(project.folder / "data/large", megabytes), []
    for words in commands:
        done = run(project, "--replace", "--include=data", *words, "$(TORCHRELAY_OUTPUT)", str(len(sent)))
        assert (project.output() / "rank-0").read_text() == f"{digest} {len(sent)}"
        sent += re.findall(r"sending (\d+) file", done.stderr)
        secrets = cluster.objects("secrets")
        assert sum(len(str(each)) for name, each in secrets.items() if "-code-" in name) < 10**5
    assert sent == ["1", *["0"] * (len(commands) - 1)]
    assert list(cluster.objects("pods")) == ["train-worker-0"]


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("train.py").write_text(f"{READING}\nprint(read())")
    digest = write_noise(Path("data/large"), 20)
    job, _ = ship(build(parse(["run", "--image=i", "--output=s3://bucket/runs", "train.py"])), Path.cwd())
    return job, digest


@pytest.mark.slow
def test_a_bucket_serves_too_and_a_damaged_file_is_never_used(shipped, s3, pod, tmp_path):  # noqa: F811
    import s3fs

    (job, digest), notes, bucket = shipped, [], f"large-{random.getrandbits(32)}"
    storage, store = (
        s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False),
        f"s3://{bucket}/runs/.torchrelay-files",
    )
    storage.mkdir(bucket)
    for _ in range(2):
        Upload(job.args.stored_files, Path.cwd(), notes.append).to_url(store)
    assert [each.partition(",")[0] for each in notes] == ["sending 1 file", "sending 0 files"]

    (tmp_path / "code").mkdir()
    (tmp_path / "code/0").write_bytes(b"".join(job.args.code))
    env = {CODE_VARIABLE: str(tmp_path / "code"), "TORCHRELAY_OUTPUT": f"s3://{bucket}/runs/train"}
    env |= client_variables(s3.port)
    assert pod([TORCH_PYTHON, "train.py"], {}, env=env, warm_start=False).run(lines=1) == [digest]

    storage.pipe(f"{store}/{digest}", b"other")
    agent = pod([TORCH_PYTHON, "train.py"], {}, env=env, warm_start=False)
    assert agent.process.wait() == SETUP_FAILED
    agent.wait(lambda: "data/large, is damaged" in agent.stderr)

    write_noise(Path("data/large"), 21)
    Path("data/large").write_bytes(Path("data/large").read_bytes()[1:])
    with pytest.raises(TorchrelayError, match="changed while"):
        Upload(job.args.stored_files, Path.cwd(), notes.append).to_url(store)
    assert not storage.find(store)
