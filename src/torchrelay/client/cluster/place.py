"""Jobs on Kubernetes."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager

import msgspec

from torchrelay import plan
from torchrelay.client.place import ClusterError, LogOptions, identity
from torchrelay.client.pod_logs import read_log
from torchrelay.dialects.kubeflow import names
from torchrelay.kube import Api, ApiError, Config, KubeError
from torchrelay.kube.resources import JOBS, MERGE_PATCH, PODS
from torchrelay.model.errors import JobExists, JobNotFound
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Pod


class Cluster:
    def __init__(self, config: Config) -> None:
        self.api = Api(config)
        self.default_namespace = config.namespace

    def check(self, job: Job) -> list[str]:
        plan.check_runs_on_cluster(job)
        return []

    def create(self, manifest: Manifest, *, attached: bool = False, dry_run: bool = False) -> Manifest:
        """A cluster's job outlives its submitter, `attached` or not."""
        namespace, name = identity(manifest)
        with translated_errors(namespace, name):
            created: Manifest = self.api.request(
                "POST", JOBS.path(namespace), params=_writing(dry_run), body=manifest
            )
        return created

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest:
        with translated_errors(namespace, name):
            patched: Manifest = self.api.request(
                "PATCH",
                JOBS.path(namespace, name),
                params=_writing(dry_run),
                body=patch,
                content_type=MERGE_PATCH,
            )
        return patched

    def stop(self, namespace: str, name: str, cause: str, *, at_once: bool = False) -> None:
        raise ClusterError("only a local job can be stopped; on a cluster, delete the job")

    def delete(self, namespace: str, name: str) -> Manifest:
        with translated_errors(namespace, name):
            options = {"propagationPolicy": "Background"}
            status: Manifest = self.api.request("DELETE", JOBS.path(namespace, name), body=options)
        return status

    def get(self, namespace: str, name: str) -> Manifest:
        with translated_errors(namespace, name):
            manifest: Manifest = self.api.request("GET", JOBS.path(namespace, name))
        return manifest

    def jobs(self, namespace: str | None) -> list[Manifest]:
        with translated_errors():
            return self.api.items(JOBS.path(namespace))

    def watch(
        self, namespace: str, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        params = {"fieldSelector": f"metadata.name={name}"} if name else None
        with translated_errors():
            yield from self.api.watch(JOBS.path(namespace), params=params, timeout=timeout)

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        newer, older = names.CHILDREN_SELECTOR, f"group-name={names.GROUP},!{names.OPERATOR_LABEL}"
        if job_name:
            newer, older = f"{newer},{names.JOB_LABEL}={job_name}", f"{older},job-name={job_name}"
        with translated_errors():
            found = [
                pod
                for selector in (newer, older)
                for pod in self.api.items(PODS.path(namespace), params={"labelSelector": selector})
            ]
        return msgspec.convert(found, list[Pod])

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]:
        with translated_errors():
            yield from read_log(self.api, pod, container, options)

    def close(self) -> None:
        self.api.close()


@contextmanager
def translated_errors(namespace: str = "", job_name: str = "") -> Iterator[None]:
    """Turn the API's errors into the client's, by status code and never by text."""
    try:
        yield
    except ApiError as error:
        kind = error.details.get("kind")
        if error.status == 404 and kind is None:
            raise ClusterError(
                "the cluster does not know PyTorchJobs; run 'torchrelay install --crds-only'"
            ) from error
        if error.status == 404 and kind == "namespaces":
            raise ClusterError(f"{error.message}; create it with kubectl, or choose another") from error
        if job_name and kind == JOBS.plural and error.status == 404:
            raise JobNotFound(namespace, job_name) from error
        if job_name and kind == JOBS.plural and error.reason == "AlreadyExists":
            raise JobExists(job_name) from error
        raise ClusterError(str(error)) from error
    except KubeError as error:
        raise ClusterError(str(error)) from error


def _writing(dry_run: bool) -> dict[str, str]:
    """Strict, since another operator's CRD would drop the fields that it lacks in silence."""
    return {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
