"""A job runs the Python sources that it was started with."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import manifests, until
from torchrelay.agent.rank.sources import SourceSnapshot
from torchrelay.client.local import source_snapshot
from torchrelay.dialects.registry import to_job
from torchrelay.jobspec.builder import ScriptJobBuilder
from torchrelay.local.store.jobs import Submitter
from torchrelay.protocol import bundle

TRAIN = """
import multiprocessing, os, sys, time
import model

def load():
    from data import late
    return f"VERSION{late.version}"

if __name__ == "__main__":
    while os.path.exists(os.environ["GATES"] + "/hold"):
        time.sleep(0.05)
    exec(open("config.py").read())
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        found = "VERSION" + model.version + setting + workers.apply(load)
    here = os.getcwd()
    assert (__file__, model.__file__, sys.path[0]) == (f"{here}/train.py", f"{here}/model.py", here)
    with open(os.environ["GATES"] + "/ran", "a") as log:
        print(found, os.getpid(), file=log)
    while not os.path.exists(crash := os.environ["GATES"] + "/crash"):
        time.sleep(0.05)
    os.remove(crash)
    raise RuntimeError  # of VERSION
"""
FILES = {
    "train.py": TRAIN,
    "model.py": "version = 'VERSION'",
    "config.py": "setting = 'VERSION'",
    "data/late.py": "version = 'VERSION'",
}


def write(project, version):
    project.write({name: text.replace("VERSION", version) for name, text in FILES.items()})


def versions(backend, count):
    """The versions of the sources that the first `count` ranks ran."""
    until(lambda: len(backend.lines("ran")) >= count, f"{count} ranks to have run")
    return [line.split()[0] for line in backend.lines("ran")]


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_edits_reach_a_local_job_only_when_it_is_replaced(local, project_in, start):
    project, flags = project_in(local), ["--detach", f"-eGATES={local.folder}"]
    flags += ["--no-warm-start"] * (start == "cold")
    write(project, "A")
    local.open_gate("hold")
    project.run(*flags)
    write(project, "B")
    (local.folder / "hold").unlink()
    assert versions(local, 1) == ["AAAAA"]

    local.open_gate("crash")
    assert versions(local, 2) == ["AAAAA"] * 2
    log = local.cli("logs", "train").stdout
    assert "raise RuntimeError  # of A" in local.cli("history", "train", "-o", "json").stdout
    assert log.count("model.py has changed, and the job keeps the version that it started with") == 1
    assert re.search(rf"Start: +{start}", local.cli("get", "train").stdout)

    local.cli("suspend", "train")
    local.until_pods({})
    shutil.rmtree(project.folder / "data")
    (project.folder / "model.py").unlink()
    local.cli("resume", "train")
    assert versions(local, 3) == ["AAAAA"] * 3

    (project.folder / "train.py").unlink()
    local.cli("scale", "train", "--workers=2")
    assert versions(local, 5) == ["AAAAA"] * 5

    write(project, "C")
    project.run(*flags, "--replace")
    assert versions(local, 6)[5:] == ["CCCCC"]


def test_edits_do_not_reach_a_job_on_a_cluster(cluster, project_in):
    project = project_in(cluster)
    write(project, "A")
    project.run("--detach", "--data=results:/results", "-eGATES=/results")
    write(project, "B")
    log = project.volume / "ran"
    until(log.exists)
    cluster.cli("suspend", "train")
    cluster.until_pods({})
    cluster.cli("resume", "train")
    until(lambda: len(log.read_text().splitlines()) == 2)
    assert re.findall("[AB]+", log.read_text()) == ["AAAAA"] * 2


def test_a_plain_job_keeps_its_sources_too(local, project_in):
    project = project_in(local)
    write(project, "A")
    role = manifests.role(["python", "train.py"], None, "OnFailure")
    local.apply(manifests.job(master=role), env={"GATES": str(local.folder)})
    write(project, "B")
    local.open_gate("crash")
    assert versions(local, 2) == ["AAAAA"] * 2


def test_a_job_with_no_snapshot_reads_the_disk(local, project_in):
    """Its directory is then as earlier releases left it."""
    project = project_in(local)
    write(project, "A")
    project.run("--detach", f"-eGATES={local.folder}", "-eTORCHRELAY_SOURCES=")
    versions(local, 1)
    local.cli("suspend", "train")
    local.until_pods({})
    write(project, "BB")
    local.cli("resume", "train")
    assert versions(local, 2) == ["A" * 5, "B" * 10]
    folder = Path(os.environ["TORCHRELAY_HOME"], "jobs/default/train")
    assert json.loads((folder / "job.json").read_text())["format"] == 1
    assert not (folder / "sources").exists()


class Frozen:
    """A project and its snapshot, with no job around them."""

    def __init__(self, root):
        self.folder, self.job = root / "project", root / "job"
        self.folder.mkdir(), self.job.mkdir()
        (self.job / "agent.zip").write_bytes(bundle.build())

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True, parents=True)
            (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def start(self, files, script="train.py", arguments=(), **env):
        self.write(files)
        job = to_job(
            ScriptJobBuilder(["python", script, *arguments], "a").name("a").envs(env).build().manifest()
        )
        caller = Submitter(folder=str(self.folder), python="another")
        source_snapshot.take_snapshot(self.job / "sources", job, caller, self.job)

    def has(self, name):
        return bool(SourceSnapshot(str(self.job / "sources")).copy_of(self.folder / name))

    def python(self, *words, hooked=True):
        hooks = {"PYTHONPATH": f"{self.job}/agent.zip/site", "TORCHRELAY_SOURCES": f"{self.job}/sources"}
        env = os.environ | (hooks if hooked else {})
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run(
            [sys.executable, *words], cwd=self.folder, env=env, capture_output=True, text=True
        )
        return done.returncode, done.stdout, re.sub(r"torchrelay: .* has changed.*\n", "", done.stderr)


@pytest.fixture
def frozen(tmp_path):
    return Frozen(tmp_path)


INTROSPECTION = """
import inspect, pathlib, pickle, runpy, sys, traceback, warnings
import package.inner
print(__name__, __file__, __spec__ and __spec__.name, __package__, sys.argv, sys.path[0], sys.path[1][-4:])
print(package.__path__, package.inner.__file__, inspect.getsource(package.inner.fail))
print(pathlib.Path(__file__).read_bytes(), open(__file__).name, pickle.loads(pickle.dumps(open)) is open)
print(runpy.run_path("package/inner.py")["text"])
try:
    package.inner.fail()
except ValueError:
    traceback.print_exc()
if sys.version_info >= (3, 11):
    package.inner.fail()
"""
INNER = "text = 'é'\ndef fail():\n    import warnings; warnings.warn(text)\n    raise ValueError(text)\n"


@pytest.mark.parametrize("words", [["train.py", "-x"], ["-m", "train"]], ids=["script", "module"])
@pytest.mark.parametrize(
    "inner",
    [
        INNER.encode(),
        INNER.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{INNER}".encode("latin-1"),
    ],
    ids=["plain", "bom and crlf", "latin-1"],
)
def test_a_program_cannot_tell_that_its_files_have_changed(frozen, words, inner):
    files = {"train.py": INTROSPECTION, "package/__init__.py": "", "package/inner.py": inner}
    frozen.start(files)
    undisturbed = frozen.python(*words, hooked=False)
    assert "raise ValueError(text)" in undisturbed[2]
    assert frozen.python(*words) == undisturbed
    frozen.write(dict.fromkeys(files, "half an edit ("))
    assert frozen.python(*words) == undisturbed


def test_two_versions_of_one_size_and_time_share_no_bytecode(frozen):
    frozen.start({"train.py": "import model", "model.py": "print('A')"})
    copy = SourceSnapshot(str(frozen.job / "sources")).copy_of(frozen.folder / "model.py")
    frozen.write({"model.py": "print('B')"})
    shutil.copystat(copy, frozen.folder / "model.py")
    assert [frozen.python("train.py", hooked=each)[1] for each in (False, True, False)] == [
        "B\n",
        "A\n",
        "B\n",
    ]


def test_a_module_that_becomes_a_package_stays_a_module(frozen):
    frozen.start({"train.py": "import model", "model.py": "print('A')"})
    frozen.write({"model/__init__.py": "print('B')"})
    assert frozen.python("train.py") == (0, "A\n", "")


def test_a_module_from_elsewhere_is_kept_from_its_first_import(frozen):
    frozen.start(
        {"train.py": "import sys; sys.path.append('../lib'); import far", "../lib/far.py": "print('A')"}
    )
    assert frozen.python("train.py") == (0, "A\n", "")
    frozen.write({"../lib/far.py": "print('other')"})
    assert frozen.python("train.py") == (0, "A\n", "")


@pytest.mark.parametrize(
    "writes",
    ["Path('made.py').write_text(code)", "Path('new').write_text(code); os.replace('new', 'made.py')"],
)
def test_a_job_imports_the_code_that_it_generates(frozen, writes):
    script = (
        f"import os, sys; from pathlib import Path; code = f'print({{sys.argv[1]}})'; {writes}; import made"
    )
    frozen.start({"train.py": script, "made.py": "print('left by an earlier job')"})
    assert [frozen.python("train.py", each)[1] for each in ("1", "22")] == ["1\n", "22\n"]


def test_a_job_keeps_its_config_files_but_not_its_data(frozen):
    names = ["conf/model/small.yaml", "settings.toml", "named.json", "other.json", "data.csv"]
    script = f"print(*(open(name).read() for name in {names}))"
    frozen.start({"train.py": script, **dict.fromkeys(names, "old")}, arguments=["--config=named.json"])
    frozen.write(dict.fromkeys(names, "new"))
    assert frozen.python("train.py") == (0, "old old old new new\n", "")


@pytest.mark.parametrize(
    "writes",
    [
        "Path('last/state.yaml').write_text('own')",
        "os.remove('last/state.yaml'); os.system('printf own >last/state.yaml')",
        "os.mkdir('new'); Path('new/state.yaml').write_text('own'); "
        "shutil.rmtree('last'); os.rename('new', 'last')",
    ],
    ids=["in place", "by another program", "with its directory"],
)
def test_a_job_reads_the_config_file_that_it_has_replaced(frozen, writes):
    script = f"import os, shutil; from pathlib import Path; {writes}; print(open('last/state.yaml').read())"
    frozen.start({"train.py": script, "last/state.yaml": "left by an earlier job"})
    assert frozen.python("train.py") == (0, "own\n", "")


def test_a_job_can_archive_its_edited_directory(frozen):
    frozen.start(
        {"train.py": "import tarfile; tarfile.open('code.tar', 'w').add('model.py')", "model.py": ""}
    )
    frozen.write({"model.py": "longer = True"})
    assert frozen.python("train.py") == (0, "", "")


def test_what_is_copied_at_the_start(frozen):
    kept = ["../tools/go.py", "../tools/helper.py", "../lib/a.py", "deep/er/still/a.py"]
    left = ["env/a.py", ".cache/a.py", "vendor/site-packages/a.py", "../beside/a.py"]
    frozen.start(dict.fromkeys([*kept, *left, "env/pyvenv.cfg"], ""), "../tools/go.py", PYTHONPATH="../lib")
    assert [name for name in (*kept, *left) if frozen.has(name)] == kept


def test_the_whole_repository_is_copied(frozen):
    frozen.start(dict.fromkeys(["train.py", "../.git/HEAD", "../beside/a.py"], ""))
    assert frozen.has("../beside/a.py")


def test_a_dataset_in_the_project_does_not_crowd_out_its_code(frozen, monkeypatch):
    monkeypatch.setattr(source_snapshot, "MAX_ENTRIES", 50)
    images = [f"data/{label}/{index}.jpg" for label in range(20) for index in range(10)]
    code = ["train.py", "z/__init__.py", "z/a/__init__.py", "z/a/b/model.py"]
    frozen.start(dict.fromkeys([*images, *code, "data/9/0/last.py"], ""))
    assert all(map(frozen.has, code))
    assert not frozen.has("data/9/0/last.py")
