"""Validate local jobs: a new one against this machine, and a stored one against damage."""

import os
import shutil
from functools import lru_cache

import msgspec

from torchrelay.client.local.caller import search_path
from torchrelay.dialects import registry
from torchrelay.dialects.registry import DIALECTS
from torchrelay.jobspec.arena import SYNC_CONTAINER, SYNC_VOLUME
from torchrelay.local.store import Caller, JobDirectory, Submission
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Files, Manifest
from torchrelay.plan.local import check_runnable, containers_to_run, unused_fields


def check(job: Job, files: Files, caller: Caller) -> list[str]:
    """Return warnings about the job, or raise InvalidJob if it cannot run on this machine."""
    check_runnable(job, caller.gpus, os.cpu_count() or 1)
    path = search_path(caller)
    for role in job.roles.values():
        for program in filter(None, map(_program, containers_to_run(role.pod_spec))):
            if not shutil.which(program, path=path):
                raise InvalidJob(
                    f"spec.pytorchReplicaSpecs.{role.name}",
                    f"no program {program!r} is on PATH; install it, or split 'command' into words",
                )
    if job.logdir and not shutil.which("tensorboard", path=path):
        raise InvalidJob("", "no program 'tensorboard' is on PATH; run 'pip install tensorboard'")

    notes = []
    if unused := unused_fields(job, caller.gpus, files):
        notes.append(f"unused on this machine: {', '.join(unused)}")
    if (
        files
        or job.logdir
        or any(each["name"] == SYNC_VOLUME for each in job.chief.role.pod_spec.get("volumes", ()))
    ):
        notes.append(
            "paths of synced code, config files and logs are mapped in the command and variables only"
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


def read_submission(job_dir: JobDirectory) -> Submission:
    """Read `job.json`, or raise DamagedJob unless it holds a valid job of the directory's name."""
    submission = job_dir.submission()
    if problem := _problem(msgspec.json.encode(submission.manifest), job_dir.namespace, job_dir.name):
        raise job_dir.damaged("job.json", problem)
    return submission


@lru_cache(maxsize=256)  # A watch reads the same ones many times a second.
def _problem(manifest: bytes, namespace: str, name: str) -> str:
    document = msgspec.json.decode(manifest)
    if str(document.get("apiVersion")) not in DIALECTS:
        return "its apiVersion is not a job's"
    try:
        job = registry.to_job(document)
    except (InvalidJob, msgspec.ValidationError) as error:
        return str(error)
    if (job.namespace, job.name) != (namespace, name):
        return f"it holds job {job.namespace}/{job.name}"
    if not (job.metadata.uid and job.metadata.generation and job.metadata.creation_timestamp):
        return "its metadata lacks the uid, generation or creationTimestamp"
    return ""
