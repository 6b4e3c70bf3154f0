"""Whether this machine can host a cluster."""

import os
import shutil
import sys

from . import cgroups, tools
from .processes import succeeds


def why_unavailable():
    """Return one line on why a cluster cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the lab needs Linux"
    if os.geteuid() != 0:
        return "the lab needs root"
    if missing := cgroups.missing_controllers():
        return f"the lab needs writable cgroup v1 controllers: {', '.join(missing)}"
    namespaces = ["--net", "--mount", "--uts", "--cgroup", "--pid", "--fork", "--mount-proc"]
    if not (shutil.which("unshare") and succeeds("unshare", *namespaces, "true")):
        return "the lab needs to make namespaces, and unshare cannot do so here"
    if not _has_pidfds():
        return "the lab needs pidfd_open (Linux 5.3 or later)"
    for installer, missing in [
        ("apt-get", tools.missing_debian_packages()),
        ("micromamba", tools.missing_conda_packages()),
    ]:
        if missing and not shutil.which(installer):
            return f"the lab needs {', '.join(missing)}, and there is no {installer} to install with"
    return None


def _has_pidfds():
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return True
