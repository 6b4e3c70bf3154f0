"""What a local job inherits from the program that submits it: its Python, directory, GPUs and output."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from torchrelay.client.info import declared_output, mount_of
from torchrelay.local.store import Caller, JobStore
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import Job
from torchrelay.protocol.variables import OUTPUT_VARIABLE


def describe_caller() -> Caller:
    try:
        directory = str(Path.cwd())
        directory.encode()
    except (OSError, UnicodeError):
        raise TorchrelayError(
            "the working directory is gone, or its name is not UTF-8; change to another"
        ) from None
    return Caller(folder=directory, python=_training_python(), gpus=_visible_gpus())


def search_path(caller: Caller) -> str:
    """Return PATH as if the caller's Python environment were active, so that its `torchrun` is found."""
    return os.pathsep.join([str(Path(caller.python).parent), os.environ.get("PATH", os.defpath)])


def _training_python() -> str:
    """Return this Python if it has torch, or else the one on PATH, as when pipx installed torchrelay."""
    if "torch" in sys.modules or find_spec("torch"):
        return sys.executable
    found = shutil.which("python") or shutil.which("python3")
    return str(Path(found).absolute()) if found else sys.executable


def _visible_gpus() -> tuple[str, ...]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        # CUDA's own entries are indexes or UUIDs; "-1" and "none" hide every GPU.
        entries = (entry.strip() for entry in chosen.split(","))
        return tuple(entry for entry in entries if entry.isdecimal() or entry.startswith(("GPU-", "MIG-")))
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(map(str, range(sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines()))))


def choose_output(job: Job, caller: Caller, store: JobStore) -> str:
    """Return the output that the job or the caller's environment names, or else the default one.

    A path on a volume that this machine lacks gets the default too.
    """
    named = declared_output(job) or os.environ.get(OUTPUT_VARIABLE, "")
    if "://" in named:
        return named
    if named and not _is_on_missing_volume(job, named):
        return os.path.normpath(Path(caller.folder, named))
    return str(store.output(job.namespace, job.name))


def holds_files(output: str) -> bool:
    try:
        return os.path.isabs(output) and any(Path(output).iterdir())  # noqa: PTH117
    except OSError:
        return False


def first_unwritable(output: str) -> Path | None:
    """Return the path that keeps the output directory from being created or written, if any."""
    nearest = next(each for each in (Path(output), *Path(output).parents) if os.path.lexists(each))
    return None if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else nearest  # noqa: PTH112


def _is_on_missing_volume(job: Job, path: str) -> bool:
    if not (found := mount_of(job.chief.role, path)):
        return False
    mount, volume = found
    root = mount["mountPath"].removesuffix(mount.get("subPath", ""))  # A subPath is made on demand.
    return "persistentVolumeClaim" in volume or not os.path.isdir(root)  # noqa: PTH112
