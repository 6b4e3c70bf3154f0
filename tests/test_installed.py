"""The package as users install it, far from the checkout."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import CHECKOUT, DIGITS
from tests.support.backends import run_cli
from tests.support.digits import assert_trained

# Taken before the tests' own isolation: pip needs the user's settings and proxies.
PIP_ENV = dict(os.environ)


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=PIP_ENV, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(CHECKOUT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        call(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def install(requirement, folder):
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    call(
        sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", requirement
    )
    assert not list(folder.glob("lib/*/site-packages/torch"))
    return folder / "bin/torchrelay"


def train(program, folder, path):
    shutil.copy(DIGITS, folder)
    done = run_cli(
        "run", "--workers=2", "digits.py", "--backend=gloo", program=program, cwd=folder, env={"PATH": path}
    )
    assert_trained(done.stdout, 2)


@pytest.mark.xdist_group("wheel")
def test_the_wheel_leaves_the_kubeflow_namespace_open(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "kubeflow/pytorchjob/__init__.py" in names
    assert "kubeflow/__init__.py" not in names


@pytest.mark.xdist_group("wheel")
def test_the_wheel_has_all_that_the_pages_need(wheel):
    source = CHECKOUT / "src"
    files = (each for folder in ("static", "templates") for each in source.glob(f"*/ui/{folder}/**/*"))
    needed = {each.relative_to(source).as_posix() for each in files if each.is_file()}
    assert "torchrelay/ui/static/uplot/LICENSE" in needed
    assert needed <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.xdist_group("wheel")
@pytest.mark.parametrize("is_editable", [False, True])
def test_our_sdk_is_found_beside_one_that_makes_kubeflow_a_regular_package(wheel, tmp_path, is_editable):
    with zipfile.ZipFile(wheel) as archive:
        wanted = ["kubeflow/pytorchjob.py"] if is_editable else archive.namelist()
        archive.extractall(tmp_path, wanted)
    (tmp_path / "kubeflow/__init__.py").touch()
    found = call(
        sys.executable, "-c", "from kubeflow import pytorchjob; print(pytorchjob.__file__)", cwd=tmp_path
    )
    assert found.strip() == str(
        (CHECKOUT / "src" if is_editable else tmp_path) / "kubeflow/pytorchjob/__init__.py"
    )


@pytest.mark.soak
@pytest.mark.xdist_group("wheel")
def test_from_a_wheel_beside_torch(wheel, tmp_path):
    program = install(wheel, tmp_path / "env")
    # Lends this environment's torch. The path comes last and its own .pth files are not read.
    [site_packages] = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    where = call(
        program.with_name("python"), "-c", "import torchrelay; print(torchrelay.__file__)", cwd=tmp_path
    )
    assert where.startswith(str(site_packages))
    train(program, tmp_path, os.defpath)


@pytest.mark.soak
def test_from_a_git_url_as_a_tool_with_torch_elsewhere(repository, tmp_path):
    program = install(f"git+{repository.as_uri()}", tmp_path / "env")
    train(program, tmp_path, f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")


@pytest.fixture
def newcomer(blocks, local):
    """The terminal of someone who has Python and pip's settings, and nothing of this environment."""
    python = Path(sys.base_prefix, "bin")
    settings = {name: value for name, value in PIP_ENV.items() if not name.startswith("TORCHRELAY_")}
    blocks.shell.exported |= settings | {"PATH": f"{python}{os.pathsep}{os.defpath}"}
    blocks.fill(laptop=socket.gethostname())


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_new_user_gets_from_a_wheel_to_a_recovered_crash(blocks, newcomer, wheel):
    shutil.copytree(CHECKOUT / "examples", "examples")
    blocks.fill({".[examples]": f"{wheel}[examples]"})
    blocks.run()
    assert blocks.shell.run("command -v torchrelay") == f"{Path.cwd()}/.venv/bin/torchrelay\n"
    blocks.shows(blocks.run())


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_make_in_a_fresh_clone(blocks, newcomer):
    files = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in files.splitlines():
        if (CHECKOUT / name).exists():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, name)
    # One folder's tests show that `make test` works; this run has the others.
    blocks.shell.exported |= {"ARGS": "tests/model", "WORKERS": "0", "VENV": ".venv", "MAKEFLAGS": ""}
    assert "resumed from step" in blocks.step("make demo")
    assert re.search(r"= \d+ passed in", blocks.step("make test"))
