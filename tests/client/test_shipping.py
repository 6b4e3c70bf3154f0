"""What `run` sends to a cluster, read back from the job's files."""

import errno
import io
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.manifests import env_of
from tests.support.sync_servers import git
from torchrelay import TorchrelayError
from torchrelay.cli.commands.run import build
from torchrelay.cli.parser import parse
from torchrelay.client.shipping import ship
from torchrelay.model import left_out


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write("train.py")
    return Path.cwd()


def write(*paths, content=b"x"):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def track(folder, *paths):
    git(folder, "init", "--quiet")
    git(folder, "add", "--force", "--", *paths)


def shipped(*flags, script="train.py"):
    arguments = parse(["run", "--name=train", "--image=i", *flags, "--", script])
    return ship(build(arguments), Path.cwd(), arguments.include or ())[0]


def pod(job):
    return job.manifest()["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]


def archive(job):
    """As the agent reads it: the projected volume's files, joined in the order of their names."""
    [volume] = [each["projected"] for each in pod(job)["volumes"] if "projected" in each]
    chunks = sorted(
        each for source in volume["sources"] for each in job.files[source["secret"]["name"]].items()
    )
    return tarfile.open(fileobj=io.BytesIO(b"".join(chunk for _, chunk in chunks)))


def names(job=None):
    return {each.name for each in archive(job or shipped()) if not each.isdir()} - {"train.py"}


def test_the_pod_gets_the_code_and_a_directory_to_unpack_it_in():
    [container] = pod(shipped())["containers"]
    assert container["workingDir"] == "/torchrelay/work"
    assert env_of(container) == {"TORCHRELAY_CODE": "/torchrelay/code", "NVIDIA_VISIBLE_DEVICES": "void"}
    assert container["volumeMounts"][:2] == [
        {"name": "torchrelay-code", "mountPath": "/torchrelay/code", "readOnly": True},
        {"name": "torchrelay-work", "mountPath": "/torchrelay/work"},
    ]


@pytest.mark.parametrize("repository", [True, False])
def test_what_is_ignored_or_secret_stays_behind(folder, repository):
    write(".gitignore", content=b"*.ckpt\nruns/\n")
    write("lib/.gitignore", content=b"local.py\n")
    write("lib/model.py", "lib/local.py", "a.ckpt", "runs/log", "lib/__pycache__/m.pyc", ".environment")
    write(".env", "lib/.env.prod", "deep/.env/key", ".ENV")
    write("v/pyvenv.cfg", "v/lib/big.py", "lib/c/conda-meta/history", "lib/c/bin/python")
    if repository:
        track(folder, "train.py", ".env", "lib/.env.prod", "lib/__pycache__")
    assert names() == {".gitignore", "lib/.gitignore", "lib/model.py", ".environment"}
    assert (folder / ".git").exists() == repository


def test_tracked_files_go_as_they_are_on_disk(folder):
    write(".gitignore", content=b"*.json\n")
    write("kept.json", "deleted.py", "now-a-folder", "now-a-file/x")
    track(folder, ".", "kept.json")
    write("kept.json", content=b"edited")
    Path("deleted.py").unlink()
    Path("now-a-folder").unlink()
    shutil.rmtree("now-a-file")
    write("now-a-folder/y", "now-a-file")
    assert names() == {".gitignore", "kept.json", "now-a-folder/y", "now-a-file"}
    assert archive(shipped()).extractfile("kept.json").read() == b"edited"


def test_a_subdirectory_is_shipped_alone_under_its_repositorys_rules(folder):
    write("../.gitignore", content=b"*.ckpt\n")
    write("../beside.py", "a.ckpt", "b.py")
    track(folder.parent, "beside.py")
    assert names() == {"b.py"}


def test_submodules_and_nested_repositories_follow_their_own_rules(folder, monkeypatch):
    for inner in ("nested", "module"):
        write(f"{inner}/code.py", f"{inner}/out", f"{inner}/.env")
        write(f"{inner}/.gitignore", content=b"out\n.gitignore\n")
        track(folder / inner, "code.py")
    track(folder, "train.py")
    Path("absent").mkdir()
    for name in ("module", "absent"):
        git(folder, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{name}")
    monkeypatch.setenv("GIT_DIR", str(folder / ".git"))  # As in a hook.
    assert names() == {"nested/code.py", "module/code.py"}


def test_a_repository_that_git_cannot_read_is_refused(folder):
    track(folder, "train.py")
    write(".git/index", content=b"torn" * 20)
    with pytest.raises(TorchrelayError, match="git cannot list the files"):
        shipped()


def test_without_git_only_a_directory_with_no_rules_is_shipped(monkeypatch):
    monkeypatch.setenv("PATH", "")
    write("lib/a.py", "lib/.env", "v/pyvenv.cfg", "v/.gitignore", "__pycache__/a.pyc")
    assert names() == {"lib/a.py"}
    write("lib/.gitignore")
    with pytest.raises(TorchrelayError, match="install git"):
        shipped()


def test_only_links_to_what_is_shipped_are_kept(folder):
    write("lib/a.py", ".env", "../outside/secret", "was-a-folder/secret")
    track(folder, "was-a-folder")
    shutil.rmtree("was-a-folder")
    kept = {"lib/up": "../train.py", "absolute": folder / "lib", "chain": "lib/up"}
    stray = {"config": ".env", "out": "../outside/secret", "loop": "loop", "was-a-folder": "../outside"}
    for link, target in (kept | stray).items():
        Path(link).symlink_to(target)
    job = shipped()
    links = {each.name: each.linkname for each in archive(job) if each.issym()}
    assert links == {"lib/up": "../train.py", "absolute": "lib", "chain": "train.py"}
    assert names(job) == {"lib/a.py", *kept}
    assert job.notes == ["links to what is not shipped are left out: config, loop, out and 1 more"]


def test_odd_names_and_executable_bits_survive_and_pipes_are_skipped(folder):
    odd = {"a b", 'q"\\\n', "é😀", "-rf", "l" * 200 + "/" + "m" * 200}
    write("pipe", *odd)
    track(folder, "pipe")
    Path("pipe").unlink()
    os.mkfifo("pipe")
    Path("a b").chmod(0o4700)
    assert names() == odd
    assert [archive(shipped()).getmember(name).mode for name in ("a b", "-rf")] == [0o755, 0o644]


def test_an_unreadable_file_is_named(monkeypatch):
    def deny(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "open", deny)  # A mode would not stop root.
    with pytest.raises(TorchrelayError, match=r"'train.py' cannot be shipped \(Permission denied\)"):
        shipped()


def test_equal_contents_give_equal_files_and_others_get_other_names():
    first = shipped().files
    os.utime("train.py", (1, 1))
    assert shipped().files == first
    write("train.py", content=b"edited")
    assert not set(shipped().files) & set(first)


def test_ten_mebibytes_fit_and_one_more_byte_names_the_largest_files():
    noise = random.Random(0).randbytes(10 * 2**20 - 1)
    write("data/noise", content=noise)
    job = shipped()
    assert len(job.files) == 11
    assert all(len(chunk) < 2**20 for contents in job.files.values() for chunk in contents.values())
    assert archive(job).extractfile("data/noise").read() == noise
    write("more")
    with pytest.raises(TorchrelayError, match=r"largest files are data/noise \(10.0 MiB\), .*\.gitignore"):
        shipped()


@pytest.mark.parametrize(
    ("limit", "value", "advice"),
    [
        ("shipping.MAX_FILES", 2, r"most are in data/ \(2\)"),
        ("file_listing.LISTING_SECONDS", 0, "too large to ship"),
    ],
)
def test_a_huge_directory_is_refused_before_it_is_read(monkeypatch, limit, value, advice):
    monkeypatch.setattr(f"torchrelay.client.{limit}", value)
    write("data/a", "data/b")
    with pytest.raises(TorchrelayError, match=advice):
        shipped()


def test_files_are_never_unpacked_onto_a_users_volume():
    write("data/sample", "database.py")
    job = shipped("--working-dir=/app/", "--data=corpus:/app/data")
    assert (names(job), job.notes[0].endswith("left out: data/sample")) == ({"database.py"}, True)


def test_the_scripts_path_becomes_relative(folder):
    write("lib/-x.py", "-x.py")
    Path("../alias").symlink_to(folder)
    for given, word in [
        (f"{folder}/lib/-x.py", "lib/-x.py"),
        ("../alias/train.py", "train.py"),
        ("lib/../-x.py", "./-x.py"),
    ]:
        assert pod(shipped(script=given))["containers"][0]["command"] == ["python", word]


@pytest.mark.parametrize(
    ("flags", "script", "advice"),
    [
        ([], "../outside.py", "run from a directory that holds it"),
        ([], "link.py", "put a copy in its place"),
        ([], "ignored.py", "name it with --include"),
        (["--data=c:/torchrelay/work/lib"], "lib/a.py", "mount that elsewhere"),
        (["--data=c:/torchrelay/work"], "train.py", "also the mount point of --working-dir"),
        (["--working-dir=/"], "train.py", "would mount a volume over '/'"),
        (["--working-dir=/torchrelay/run/x"], "train.py", "is in the way"),
        (["--env=TORCHRELAY_CODE=/x"], "train.py", "is set by 'run'"),
    ],
)
def test_a_job_that_could_not_find_its_script_is_refused(flags, script, advice):
    write("../outside.py", "ignored.py", "lib/a.py")
    write(".gitignore", content=b"ignored.py\n")
    Path("link.py").symlink_to("../outside.py")
    with pytest.raises(TorchrelayError, match=advice):
        shipped(*flags, script=script)


@pytest.mark.parametrize("has_git", [True, False])
def test_well_known_credentials_and_what_they_link_to_stay_behind(monkeypatch, has_git):
    write(".ssh/key", ".kube/config", "lib/.aws/credentials", ".netrc", ".git-credentials", ".envrc")
    write("prod.env", ".env-prod", "conf/live", "conf/lively", "keys/a", "env.py")
    Path(".env").symlink_to("conf/live")
    Path("conf/.ssh").symlink_to("../keys")
    if has_git:
        write(".gitignore", content=b".env\n.gitignore\n")
    else:
        monkeypatch.setenv("PATH", "")
    assert names() == {"conf/lively", "env.py"}


def test_the_home_and_root_directories_are_refused(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    for each in (folder, Path("/")):
        monkeypatch.chdir(each)
        with pytest.raises(TorchrelayError, match="your home or the root directory"):
            shipped(script=str(folder / "train.py"))


@pytest.mark.parametrize(
    ("patterns", "included"),
    [
        (["data"], {"data/a.bin", "data/sub/b.bin", "data/sub/c.txt"}),
        (["./data/sub/", "[x].csv"], {"data/sub/b.bin", "data/sub/c.txt", "[x].csv"}),
        (["**/*.bin"], {"data/a.bin", "data/sub/b.bin"}),
    ],
)
def test_include_ships_what_git_ignores_but_no_credential(patterns, included):
    write("data/a.bin", "data/sub/b.bin", "data/sub/c.txt", "data/sub/.env", "[x].csv", "x.csv")
    write(".gitignore", content=b"data\n*.csv")
    assert names(shipped(*(f"--include={each}" for each in patterns))) == {".gitignore", *included}


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("", "is empty"),
        ("typo", "no file"),
        (".env", "never shipped"),
        ("../other", "outside"),
        ("link/other", "outside"),
    ],
)
def test_include_refuses_what_it_cannot_ship(folder, pattern, advice):
    write(".env", "../other")
    (folder / "link").symlink_to("..")
    with pytest.raises(TorchrelayError, match=advice):
        shipped(f"--include={pattern}")


def test_the_job_records_what_was_left_out_but_not_by_name():
    write("data/a.bin", "conf/local.yaml", "conf/base.yaml", ".env", "wanted.csv")
    write(".gitignore", content=b"data\nlocal.yaml\n*.csv")
    annotations = shipped("--include=wanted.csv").manifest()["metadata"]["annotations"]
    asked = ["./data/a.bin", "conf/local.yaml", ".env", "conf/base.yaml", "wanted.csv", "/data/a.bin", "typo"]
    assert [left_out.find(annotations, each) for each in asked] == [
        "data",
        "conf/local.yaml",
        ".env",
        *[""] * 4,
    ]
    assert "local.yaml" not in str(annotations)


def test_a_log_that_grows_as_it_is_read_is_shipped(monkeypatch):
    write("train.log", content=b"first")
    lstat = Path.lstat

    def growing(path):
        status = lstat(path)
        if path.name == "train.log":
            with path.open("ab") as log:
                log.write(b" more")
        return status

    monkeypatch.setattr(Path, "lstat", growing)
    assert archive(shipped()).extractfile("train.log").read().startswith(b"first")
