"""The bundle, the shipped code, and the pod that they find themselves in."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.agent.harness import PYTHON, TORCH_PYTHON, Pod
from torchrelay.protocol import bundle
from torchrelay.protocol.launch import CODE_VARIABLE


def ship(folder, members):
    """As a projected volume holds it. A member's content is text, or a Path for a link."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, body in members.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if isinstance(body, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(body)
                archive.addfile(member)
            else:
                member.size = len(body)
                archive.addfile(member, io.BytesIO(body.encode()))
    (folder / "..data").mkdir()
    for name, chunk in {"001": content.getvalue()[40:], "000": content.getvalue()[:40]}.items():
        (folder / "..data" / name).write_bytes(chunk)
        (folder / name).symlink_to(f"..data/{name}")
    return {CODE_VARIABLE: str(folder)}


def test_the_bundle_is_always_the_same_and_holds_only_what_a_pod_needs():
    assert bundle.build() == bundle.build()
    with zipfile.ZipFile(io.BytesIO(bundle.build())) as archive:
        assert {member.date_time[0] for member in archive.infolist()} == {1980}
        parts = {name.split("/")[1] for name in archive.namelist() if name.startswith("torchrelay/")}
    assert parts == {"__init__.py", "agent", "train", "protocol"}


def test_shipped_code_is_unpacked_before_it_runs(pod, tmp_path):
    text = f"#!/bin/sh\necho shipped ${CODE_VARIABLE}"
    agent = pod(["./link"], env=ship(tmp_path, {"bin/run": text, "link": Path("bin/run")}))
    assert agent.run(lines=1) == ["shipped"]


@pytest.mark.parametrize("members", [{"../escaped": ""}, {"up": Path(".."), "up/escaped": ""}])
def test_code_cannot_be_unpacked_outside_the_working_directory(pod, tmp_path, members):
    agent = pod(["true"], env=ship(tmp_path, members))
    assert agent.process.wait() == 1
    assert agent.stderr.startswith("torchrelay: cannot start: the job's code cannot be unpacked")
    assert (agent.stderr.count("\n"), (agent.home / "escaped").exists()) == (1, False)


@pytest.mark.parametrize("env", [{}, {"PYTHONPATH": "."}])
def test_project_files_with_our_modules_names_do_not_break_the_agent(pod, env):
    files = {f"{name}.py": "mine = True" for name in ("json", "socket", "torchrelay", "struct")}
    files["train.py"] = (
        "import json, socket, struct, torchrelay\nprint(json.mine, socket.mine, torchrelay.mine)\n1/0"
    )
    agent = pod([PYTHON, "train.py"], files, env=env)
    assert agent.fail().error.startswith("ZeroDivisionError")
    assert agent.lines(1) == ["True True True"]


def test_ranks_and_their_spawned_children_find_the_bundles_packages(script):
    text = """
        import importlib.util, multiprocessing
        def look():
            print(importlib.util.find_spec("torchrelay.train").name)
        if __name__ == "__main__":
            look()
            multiprocessing.get_context("spawn").Process(target=look).start()
    """
    assert script(text).run(lines=2) == ["torchrelay.train"] * 2


@pytest.mark.parametrize("warm_start", [True, False])
def test_ranks_run_on_the_commands_python_where_an_installed_torchrelay_stays_whole(pod, warm_start):
    files = {"train.py": "import sys\nfrom torchrelay import Client\nprint(sys.prefix)"}
    assert pod([TORCH_PYTHON, "train.py"], files, warm_start=warm_start).run(lines=1) == [sys.prefix]


def test_a_restarted_rank_takes_its_hooks_from_the_agent_and_not_from_an_installed_release(script, installed):
    env = installed({"torchrelay/__init__.py": "release = 'installed'"})
    agent = script("import torchrelay\nprint(torchrelay.release)", env=env)
    agent.run()
    assert agent.run(lines=1, created_at=1) == ["installed"]


def test_the_images_own_sitecustomize_still_runs(script, installed):
    env = installed({"sitecustomize.py": "import builtins\nbuiltins.customised = True"})
    assert script("print(customised)", env=env).run(lines=1) == ["True"]


@pytest.mark.skipif(os.getuid() != 0, reason="needs to change user")
def test_it_works_for_a_user_who_can_write_only_to_scratch():
    python, nobody = "/usr/bin/python3", ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    if subprocess.run(["env", *nobody, python, "-V"], capture_output=True).returncode:
        pytest.skip("needs a Python that any user can run")
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o755)
        prefix = [
            "sh",
            "-c",
            'mkdir "$0" && chmod 777 "$0" && exec "$@"',
            Pod.scratch_in(Path(home)),
            *nobody,
        ]
        files = {"train.py": "import os\nprint(os.getuid())"}
        agent = Pod(Path(home), [python, "train.py"], files, python=python, prefix=prefix)
        try:
            assert (agent.run(lines=1), agent.report.cold_reason) == (["65534"], "")
        finally:
            agent.close()
