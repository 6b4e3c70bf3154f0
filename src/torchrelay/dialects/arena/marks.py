"""The labels, annotations and names by which Arena's tools know a job."""

CHART = "pytorchjob-0.5.2"
USER_ANNOTATION = "arena.kubeflow.org/username"
USER_LABEL = "arena.kubeflow.org/uid"
ISOLATION_LABEL = "arena.kubeflow.org/isolate-user"

SYNC_CONTAINER = "init-code"
SYNC_VOLUME = "code-sync"
SYNC_ROOT = "/code"


def release_labels(job_name: str) -> dict[str, str]:
    return {
        "app": "pytorchjob",
        "release": job_name,
        "chart": CHART,
        "heritage": "Helm",
        "createdBy": "PyTorchJob",
    }


def digest(text: str | bytes) -> str:
    """Arena names things by MD5. Nothing relies on it being hard to forge."""
    import hashlib

    data = text.encode() if isinstance(text, str) else text
    return hashlib.md5(data, usedforsecurity=False).hexdigest()
