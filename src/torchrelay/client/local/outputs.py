"""A local job's output. Nothing of ours ever removes a file from it."""

import os
from pathlib import Path

from torchrelay.client.outputs import declared_output, mount_of
from torchrelay.model.job import Job
from torchrelay.protocol.variables import OUTPUT_VARIABLE
from torchrelay.store import Caller, Store


def choose_output(job: Job, caller: Caller, store: Store) -> str:
    """What the job or the caller's environment names, unless that is on a volume which this machine lacks."""
    named = declared_output(job) or os.environ.get(OUTPUT_VARIABLE, "")
    if "://" in named:
        return named
    if named and not _is_out_of_reach(job, named):
        return os.path.normpath(Path(caller.folder, named))
    return str(store.output(job.namespace, job.name))


def holds_files(output: str) -> bool:
    try:
        return os.path.isabs(output) and any(Path(output).iterdir())  # noqa: PTH117
    except OSError:
        return False


def first_unwritable(output: str) -> Path | None:
    """What keeps the folder from being made or written in."""
    nearest = next(each for each in (Path(output), *Path(output).parents) if os.path.lexists(each))
    return None if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else nearest  # noqa: PTH112


def _is_out_of_reach(job: Job, path: str) -> bool:
    if not (found := mount_of(job.chief.role, path)):
        return False
    mount, volume = found
    root = mount["mountPath"].removesuffix(mount.get("subPath", ""))  # A subPath is made on demand.
    return "persistentVolumeClaim" in volume or not os.path.isdir(root)  # noqa: PTH112
