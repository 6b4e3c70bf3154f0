"""Find what a local job inherits from its submitter (Python, directory, GPUs, output), and check it."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from torchrelay.dialects.output import declared_output, declared_variables, mount_of
from torchrelay.jobspec.arena import SYNC_CONTAINER, SYNC_VOLUME
from torchrelay.jobspec.volumes import FUNCTION_DIR
from torchrelay.local.store.jobs import JobStore, Submitter
from torchrelay.model.errors import InvalidJob, TorchrelayError
from torchrelay.model.job import Job, is_within
from torchrelay.model.meta import Files, Manifest
from torchrelay.plan.local import check_runnable, containers_to_run, unused_fields
from torchrelay.protocol.variables import FRESH_VARIABLE, OUTPUT_VARIABLE, RESUME_FROM_VARIABLE


def describe_caller() -> Submitter:
    try:
        directory = str(Path.cwd())
        directory.encode()
    except (OSError, UnicodeError):
        raise TorchrelayError(
            "the working directory is gone, or its name is not UTF-8; change to another"
        ) from None
    return Submitter(folder=directory, python=_training_python(), gpus=_visible_gpus())


def search_path(caller: Submitter) -> str:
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


def choose_output(job: Job, caller: Submitter, store: JobStore) -> str:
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


def _is_on_missing_volume(job: Job, path: str) -> bool:
    if not (found := mount_of(job.chief.role, path)):
        return False
    mount, volume = found
    root = mount["mountPath"].removesuffix(mount.get("subPath", ""))  # A subPath is made on demand.
    return "persistentVolumeClaim" in volume or not os.path.isdir(root)  # noqa: PTH112


def check(job: Job, files: Files, store: JobStore) -> list[str]:
    """Return warnings about the job, or raise InvalidJob if it cannot run on this machine."""
    caller = describe_caller()
    check_runnable(job, caller.gpus, os.cpu_count() or 1)
    path = search_path(caller)
    for role in job.all_roles:
        for program in filter(None, map(_program, containers_to_run(role.pod_spec, role.main_name))):
            if not shutil.which(program, path=path):
                fix = "split 'command' into words" if " " in program else "check its name"
                raise InvalidJob(
                    job.field_of(role),
                    f"no program {program!r} is on PATH; install it, or {fix}",
                )
    if job.logdir and not shutil.which("tensorboard", path=path):
        raise InvalidJob("", "no program 'tensorboard' is on PATH; run 'pip install tensorboard'")

    output = choose_output(job, caller, store)
    if "://" not in output:
        nearest = next(each for each in (Path(output), *Path(output).parents) if os.path.lexists(each))
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):  # noqa: PTH112
            is_default = is_within(output, str(store.home))
            fix = "set TORCHRELAY_HOME to another directory" if is_default else "choose another"
            raise InvalidJob(
                "", f"its output {output} cannot be made, as {nearest} is not a writable directory; {fix}"
            )

    notes = []
    if unused := unused_fields(job, caller.gpus, files):
        notes.append(f"unused on this machine: {', '.join(unused)}")
    is_synced = any(each["name"] == SYNC_VOLUME for each in job.chief.role.pod_spec.get("volumes", ()))
    mounts = job.chief.role.main_container.get("volumeMounts", ())
    has_own_files = len(files) > sum(is_within(each["mountPath"], FUNCTION_DIR) for each in mounts)
    if has_own_files or job.logdir or is_synced:
        notes.append(
            "paths of synced code, config files and logs are mapped in the command and variables only"
        )
    is_explicit = any(map(declared_variables(job).get, (FRESH_VARIABLE, RESUME_FROM_VARIABLE)))
    if holds_files(output) and not (is_explicit or store.job_dirs(job.namespace, job.name)):
        notes.append(
            f"its output {output} is not empty, so training may resume; to start anew, use another name, "
            "or --fresh if the script has a Session or a callback"
        )
    return notes


def _program(container: Manifest) -> str | None:
    """Return the program that must be on PATH, if known. One with a path may come from an init container."""
    variables = {each["name"] for each in container.get("env", ())}
    program: str = container["command"][0]
    if container["name"] == SYNC_CONTAINER and program == "sh":
        return "git" if "GIT_SYNC_REPO" in variables else "rsync"
    unknowable = "PATH" in variables or "/" in program or "$(" in program or program in ("python", "python3")
    return None if unknowable else program
