"""Read a local job's `job.json`, which a person or another program may have changed."""

from functools import lru_cache

import msgspec

from torchrelay.dialects import registry
from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.errors import InvalidJob
from torchrelay.store import JobFolder, Submission


def read_submission(folder: JobFolder) -> Submission:
    """Return the submission, or raise Damaged unless it holds a valid job of the folder's name."""
    submission = folder.submission()
    if problem := _problem(msgspec.json.encode(submission.manifest), folder.namespace, folder.name):
        raise folder.damaged("job.json", problem)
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
