"""The programs that a cluster is made of, installed from Debian and conda-forge."""

import fcntl
import os
import shutil
from pathlib import Path

from .processes import run

CNI_PLUGINS = Path("/usr/lib/cni")
DEBIAN_PACKAGE_OF = {
    "busybox": "busybox-static",
    "containerd": "containerd",
    "ctr": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "openssl": "openssl",
    "rsync": "rsync",
    "runc": "runc",
    str(CNI_PLUGINS / "bridge"): "containernetworking-plugins",
}
CONDA_PACKAGE_OF = {
    "actionlint": "actionlint",
    "coredns": "coredns",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes=1.34",
    "kubectl": "kubernetes=1.34",
    "kubelet": "kubernetes=1.34",
    "minio": "minio-server",
}

# Fixed on import, so a test that points HOME or XDG_CACHE_HOME elsewhere does not lose the tools.
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("LAB_TOOLS") or USER_CACHE / "torchrelay-lab").absolute()


def search_path():
    return os.pathsep.join([str(FOLDER / "bin"), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find(program):
    return shutil.which(program, path=search_path())


def missing_debian_packages(extra=()):
    wanted = DEBIAN_PACKAGE_OF | {program: program for program in extra}
    return sorted({package for program, package in wanted.items() if not find(program)})


def missing_conda_packages():
    return sorted(
        {package for program, package in CONDA_PACKAGE_OF.items() if not (FOLDER / "bin" / program).exists()}
    )


def install(*extra):
    """Install whatever is missing, and the Debian programs in `extra`. Concurrent callers take turns."""
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with FOLDER.with_name(f"{FOLDER.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if packages := missing_debian_packages(extra):
            unattended = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
            run("apt-get", "update", "-q")
            run("apt-get", "install", "-yq", "--no-install-recommends", *packages, env=unattended)
        if packages := missing_conda_packages():
            verb = "install" if (FOLDER / "conda-meta").is_dir() else "create"
            run(
                "micromamba", verb, "-yq", "-p", FOLDER, "--override-channels", "-c", "conda-forge", *packages
            )
