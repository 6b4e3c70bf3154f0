"""The operator's image, built from the Dockerfile and run on the cluster."""

import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.lab import NON_ROOT, tools
from tests.lab.images import busybox_layer
from tests.support import CHECKOUT
from tests.support.deployed import DeployedOperator
from tests.support.supervised import Training
from tests.test_installed import call
from torchrelay.install.manifests import render
from torchrelay.install.settings import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

IMAGE = "lab.invalid/built:1"
BASE = """\
FROM scratch
ADD busybox.tar /
ENV PATH=/opt/python/bin:/usr/bin:/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
RUN ["{python}", "-m", "venv", "/opt/python"]
"""


def test_the_build_sees_what_it_copies_and_names_the_user_that_the_deployment_leaves_open():
    steps = re.findall(r"(?m)^([A-Z]+) (.*)", (CHECKOUT / "Dockerfile").read_text())
    copies = (words for verb, words in steps if verb == "COPY" and "--from" not in words)
    copied = [source for words in copies for source in words.split()[:-1]]
    lines = (CHECKOUT / ".dockerignore").read_text().split()
    assert sorted(line[1:] for line in lines if line.startswith("!")) == sorted(copied)
    assert dict(steps)["USER"] == NON_ROOT
    pod = render(Settings(image="any"), "ops")[-1]["spec"]["template"]["spec"]
    assert pod["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


@pytest.fixture(scope="module")
def image(lab, tmp_path_factory):
    """Build and publish it. As in the cluster's containers, this machine's Python is mounted."""
    tools.install("buildah")
    folder = tmp_path_factory.mktemp("image")
    wheels, base = folder / "wheels", folder / "base"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needed = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    call(sys.executable, "-m", "pip", "download", "--dest", wheels, *needed)

    base.mkdir()
    (base / "busybox.tar").write_bytes(busybox_layer())
    (base / "Dockerfile").write_text(BASE.format(python=Path(sys.executable).resolve()))
    buildah = ("buildah", "--storage-driver=vfs", "--root", folder / "root", "--runroot", folder / "run")
    mounts = [f"--volume={each}:{each}:ro" for each in sorted({"/usr", sys.base_prefix})]
    build = (*buildah, "build", "--isolation=chroot", "--pull-never", *mounts)
    call(*build, "--tag=localhost/base", base)
    call(*build, f"--volume={wheels}:/wheels:ro", "--build-arg=BASE=localhost/base", "--tag", IMAGE, CHECKOUT)
    call(*buildah, "push", "--disable-compression", IMAGE, f"oci:{folder / 'layout'}")
    lab.load_image(IMAGE, folder / "layout")
    call(*buildah, "rmi", "--all", "--force")
    return IMAGE


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_operator_runs_from_its_image_through_a_job_and_a_crash(image, idle_cluster):
    cluster = idle_cluster
    with DeployedOperator(cluster, image) as operator:
        replicas = [psutil.Process(cluster.lab.pids_of(pod["metadata"]["uid"])[0]) for pod in operator.pods]
        assert [(each.uids().real, each.cmdline()[:3]) for each in replicas] == [
            (65532, ["/opt/torchrelay/bin/python", "/opt/torchrelay/bin/torchrelay", "operator"])
        ] * 2
        training = Training(cluster)
        training.signal_victim(signal.SIGKILL)
        training.assert_recovers("Signal", retries_used=1)
