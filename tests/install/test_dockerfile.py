"""The Dockerfile's steps, carried out in a folder: the tests have no container engine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import NON_ROOT
from tests.support import CHECKOUT
from tests.test_installed import PIP_ENV
from torchrelay.install.objects import render
from torchrelay.install.settings import Settings

STEPS = re.findall(r"(?m)^([A-Z]+) (.*)", (CHECKOUT / "Dockerfile").read_text().replace("\\\n", ""))
COPIED = [
    source
    for verb, words in STEPS
    if verb == "COPY" and "--from" not in words
    for source in words.split()[:-1]
]
POD = render(Settings(image="any"), "ops")[-1]["spec"]["template"]["spec"]


def test_the_build_sees_what_it_copies_and_names_the_user_that_the_deployment_leaves_open():
    lines = (CHECKOUT / ".dockerignore").read_text().split()
    assert sorted(line[1:] for line in lines if line.startswith("!")) == sorted(COPIED)
    assert dict(STEPS)["USER"] == NON_ROOT
    assert POD["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


@pytest.mark.soak
def test_its_commands_give_an_operator_that_takes_the_deployments_flags(tmp_path):
    source, prefix = tmp_path / "source", tmp_path / "opt"
    source.mkdir()
    for name in COPIED:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source / name)
    env = PIP_ENV | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    build = dict(STEPS)["RUN"].replace("/opt/torchrelay", str(prefix))
    subprocess.run(["sh", "-c", build], cwd=source, env=env, check=True)
    shutil.rmtree(source)

    [container] = POD["containers"]
    inside = {"PATH": str(prefix / "bin"), "HOME": str(tmp_path)}
    subprocess.run(
        ["python", "-c", "import torchrelay.operator, torchrelay.install.removal"], env=inside, check=True
    )
    done = subprocess.run(
        container["command"] + container["args"], env=inside, capture_output=True, text=True
    )
    assert "needs a cluster" in done.stderr
