"""`PyTorchJobClient`, implemented on torchrelay's `Client`."""

import json
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any

import kubernetes

from kubeflow.pytorchjob import utils
from kubeflow.pytorchjob.models.base import to_wire
from torchrelay import Client, InvalidJob, JobExists, JobNotFound, NotFound, TorchrelayError
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.progress import without_progress_updates
from torchrelay.dialects import kubeflow
from torchrelay.dialects.kubeflow import API_VERSION
from torchrelay.dialects.registry import read_status
from torchrelay.kube import ApiError, Config, static_config
from torchrelay.kube.config.loader import in_cluster_config
from torchrelay.model.meta import Manifest
from torchrelay.model.status import FAILED, RUNNING, SUCCEEDED

_LOG_HEADING = "The logs of Pod %s:\n %s"
_SHORTEST_INTERVAL = 0.1

StatusCallback = Callable[[Manifest], object]

_UNSET_HOST = "http://localhost"
_AS_THE_SERVER_WOULD = (
    (NotFound, HTTPStatus.NOT_FOUND, "NotFound"),
    (JobExists, HTTPStatus.CONFLICT, "AlreadyExists"),
    (InvalidJob, HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid"),
)


class PyTorchJobClient:
    """Takes jobs as models or dicts, and returns camelCase dicts. Every failure is a RuntimeError."""

    def __init__(
        self,
        config_file: str | os.PathLike[str] | None = None,
        context: str | None = None,
        client_configuration: Any = None,
        persist_config: bool = True,
    ) -> None:
        path = os.path.expanduser(config_file) if config_file else None  # noqa: PTH111
        self._factory = _ClientFactory(path, context, client_configuration, persist_config)
        with _as_runtime_errors():
            self._client = self._factory.client()

    @cached_property
    def custom_api(self) -> Any:
        return kubernetes.client.CustomObjectsApi(self._api_client)

    @cached_property
    def core_api(self) -> Any:
        return kubernetes.client.CoreV1Api(self._api_client)

    @cached_property
    def _api_client(self) -> Any:
        if self._client.is_local:
            raise AttributeError(
                "custom_api and core_api need a cluster, and jobs are running on this machine"
            )
        return self._factory.api_client()

    def create(self, pytorchjob: Any, namespace: str | None = None) -> Manifest:
        document = {"apiVersion": kubeflow.API_VERSION, "kind": kubeflow.KIND} | _as_mapping(pytorchjob)
        with _as_runtime_errors():
            return self._client.create(
                document, namespace=namespace or utils.set_pytorchjob_namespace(document)
            )

    def get(
        self,
        name: str | None = None,
        namespace: str | None = None,
        watch: bool = False,
        timeout_seconds: float = 600,
    ) -> Any:
        """Return the job, or with no name the list of jobs. With `watch`, print each change instead."""
        with _as_runtime_errors():
            if watch:
                return self._print_changes(name, _or_default(namespace), timeout_seconds)
            if name:
                return self._client.manifest(name, namespace=_or_default(namespace))
            items = self._client.backend.jobs(_or_default(namespace))
        return {
            "apiVersion": kubeflow.API_VERSION,
            "kind": f"{kubeflow.KIND}List",
            "metadata": {},
            "items": items,
        }

    def patch(self, name: str, pytorchjob: Any, namespace: str | None = None) -> Manifest:
        patch = _as_mapping(pytorchjob)
        with _as_runtime_errors():
            return self._client.patch(
                name, patch, namespace=namespace or utils.set_pytorchjob_namespace(patch)
            )

    def delete(self, name: str, namespace: str | None = None) -> Manifest:
        with _as_runtime_errors():
            return self._client.delete(name, namespace=_or_default(namespace))

    def wait_for_job(
        self,
        name: str,
        namespace: str | None = None,
        watch: bool = False,
        timeout_seconds: float = 600,
        polling_interval: float = 30,
        status_callback: StatusCallback | None = None,
    ) -> Any:
        """Return the job once it has succeeded or failed. With `watch`, print its changes instead."""
        if watch:
            return self.get(name, namespace, watch=True, timeout_seconds=timeout_seconds)
        return self.wait_for_condition(
            name, [SUCCEEDED, FAILED], namespace, timeout_seconds, polling_interval, status_callback
        )

    def wait_for_condition(
        self,
        name: str,
        expected_condition: Collection[str],
        namespace: str | None = None,
        timeout_seconds: float = 600,
        polling_interval: float = 30,
        status_callback: StatusCallback | None = None,
    ) -> Manifest:
        """Return the job as soon as it has a condition of one of these types, true or not.

        The callback gets the job at each change, and at least every `polling_interval` seconds.
        """
        deadline = time.monotonic() + timeout_seconds
        while True:
            span = max(0, min(max(polling_interval, _SHORTEST_INTERVAL), deadline - time.monotonic()))
            versions = self._client.watch(name, namespace=_or_default(namespace), timeout=span)
            with _as_runtime_errors(), closing(versions):
                for job in without_progress_updates(versions):
                    if status_callback:
                        status_callback(job)
                    if any(each.type in expected_condition for each in read_status(job).conditions):
                        return job
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    f"Timeout waiting for PyTorchJob {name} in namespace {_or_default(namespace)} "
                    f"to enter one of the conditions {expected_condition}.",
                    job,
                )

    def get_job_status(self, name: str, namespace: str | None = None) -> str:
        """Return the job's state. A job with no condition yet is `Created`."""
        with _as_runtime_errors():
            return read_status(self._client.manifest(name, namespace=_or_default(namespace))).state

    def is_job_running(self, name: str, namespace: str | None = None) -> bool:
        return self.get_job_status(name, namespace) == RUNNING

    def is_job_succeeded(self, name: str, namespace: str | None = None) -> bool:
        return self.get_job_status(name, namespace) == SUCCEEDED

    def get_pod_names(
        self,
        name: str,
        namespace: str | None = None,
        master: bool = False,
        replica_type: str | None = None,
        replica_index: int | str | None = None,
    ) -> set[str] | None:
        pods = self._select_pods(name, namespace, master, replica_type, replica_index)
        if not pods:
            logging.warning("Not found Pods of the PyTorchJob %s with the labels asked for.", name)
        return set(pods) or None

    def get_logs(
        self,
        name: str,
        namespace: str | None = None,
        master: bool = True,
        replica_type: str | None = None,
        replica_index: int | str | None = None,
        follow: bool = False,
    ) -> str:
        """Log the output of the training containers, with `follow` as it comes, and return it.

        Naming a type, or an index that the master cannot have, overrides `master`.
        """
        master = master and not replica_type and str(replica_index or 0) == "0"
        pods = self._select_pods(name, namespace, master, replica_type, replica_index, or_to_come=follow)
        if not pods:
            raise RuntimeError(
                f"Not found Pods of the PyTorchJob {name} in namespace {_or_default(namespace)}"
            )
        with _as_runtime_errors():
            if follow:
                return self._follow_logs(name, _or_default(namespace), pods)
            texts = []
            for pod in pods:
                chunks = self._client.logs(name, namespace=_or_default(namespace), instance=pod)
                texts.append(b"".join(chunks).decode(errors="replace"))
                logging.info(_LOG_HEADING, pod, texts[-1])
        return "".join(texts)

    def _follow_logs(self, name: str, namespace: str, pods: list[str]) -> str:
        lines: dict[str, list[str]] = {pod: [] for pod in pods}
        last_pod = None
        for pod, output in self._client.follow_all(name, namespace=namespace, instances=pods):
            line = output.decode(errors="replace")
            lines[pod].append(line)
            if pod == last_pod:
                logging.info("%s", line.rstrip("\r\n"))
            else:
                logging.info(_LOG_HEADING, pod, line.rstrip("\r\n"))
            last_pod = pod
        return "".join(line for pod in pods for line in lines[pod])

    def _select_pods(
        self,
        name: str,
        namespace: str | None,
        master: bool,
        replica_type: str | None,
        index: int | str | None,
        *,
        or_to_come: bool = False,
    ) -> list[str]:
        """Return the matching pods' names. It goes by name, since the Kubeflow operators' labels differ."""
        with _as_runtime_errors():
            try:
                job = self._client.get(name, namespace=_or_default(namespace))
            except JobNotFound:
                return []

        def is_meant(pod: str) -> bool:
            *_, role, number = pod.split("-")
            return (
                (pod == job.chief_name or not master)
                and role == (replica_type or role).lower()
                and (index in (None, "") or number == str(index))
            )

        existing = [instance.name for instance in job.instances]
        return list(filter(is_meant, job.pod_names if or_to_come and not job.finished else existing))

    def _print_changes(self, name: str | None, namespace: str, timeout_seconds: float) -> None:
        _print_row("NAME", "STATE", "TIME")
        rows: dict[str, tuple[str, str]] = {}
        with closing(self._client.backend.watch(namespace, name or None, timeout_seconds)) as changes:
            for change, job in changes:
                if change == "SYNCED":
                    continue
                status = read_status(job)
                moment = status.current.last_transition_time if status.current else None
                stamp = (
                    f"{moment:%Y-%m-%dT%H:%M:%SZ}" if moment else job["metadata"].get("creationTimestamp", "")
                )
                if rows.get(uid := job["metadata"]["uid"]) != (
                    status.state,
                    stamp,
                ):  # Progress changes it too.
                    rows[uid] = status.state, stamp
                    _print_row(job["metadata"]["name"], status.state, stamp)
                if name and (status.finished or change == "DELETED"):
                    return


def _as_mapping(pytorchjob: Any) -> Manifest:
    document = to_wire(pytorchjob)
    if not isinstance(document, dict):
        raise RuntimeError(f"a {type(pytorchjob).__name__} is no job; give a V1PyTorchJob or a dict")
    return document


def _print_row(name: str, state: str, moment: str) -> None:
    print(f"{name:<30} {state:<20} {moment:<30}", flush=True)


def _or_default(namespace: str | None) -> str:
    return namespace or utils.get_default_target_namespace()


@dataclass(frozen=True)
class _ClientFactory:
    """Builds torchrelay's client and the official Kubernetes client from the same arguments."""

    config_file: str | None
    context: str | None
    client_configuration: Any
    persist_config: bool

    def client(self) -> Client:
        with translated_errors():
            kubeconfig = self.config_file or self._adapted_configuration() or self._in_cluster()
        return Client(
            kubeconfig=kubeconfig,
            context=self.context,
            isolate_users=False,
            notify=logging.warning,
            api_versions=[API_VERSION],
        )

    def api_client(self) -> Any:
        if not self.config_file and self._adapted_configuration():
            return kubernetes.client.ApiClient(self.client_configuration)
        settings = self.client_configuration or kubernetes.client.Configuration()
        if not self.config_file and self._in_cluster():
            kubernetes.config.load_incluster_config(settings)
        else:
            # The official loader reads KUBECONFIG once, when it is imported.
            files = self.config_file or os.environ.get("KUBECONFIG")
            kubernetes.config.load_kube_config(files, self.context, settings, self.persist_config)
        return kubernetes.client.ApiClient(settings)

    def _in_cluster(self) -> Config | None:
        return in_cluster_config() if utils.is_running_in_k8s() and not self.context else None

    def _adapted_configuration(self) -> Config | None:
        """Convert `client_configuration` if it names a server. A blank one is filled from the kubeconfig."""
        settings = self.client_configuration
        if settings is None or settings.host in (None, "", _UNSET_HOST):
            return None

        def authorization() -> str | None:
            # The key's name differs between versions of the official client.
            values = map(settings.get_api_key_with_prefix, ("authorization", "BearerToken"))
            return next((str(value) for value in values if value), None)

        return static_config(
            settings.host,
            ca_file=settings.ssl_ca_cert,
            verify=settings.verify_ssl,
            cert_file=settings.cert_file,
            key_file=settings.key_file,
            proxy=settings.proxy,
            tls_server_name=getattr(settings, "tls_server_name", None),
            authorization=authorization,
        )


@contextmanager
def _as_runtime_errors() -> Iterator[None]:
    """Raise torchrelay's errors as the SDK's users expect: a RuntimeError with an ApiException's text."""
    try:
        yield
    except TorchrelayError as error:
        raise RuntimeError(f"{error}{_api_exception_text(error)}") from error


def _api_exception_text(error: TorchrelayError) -> str:
    """Return an ApiException's text, also for a local error. Programs search it for `(404)` and the like."""
    if isinstance(error.__cause__, ApiError):
        return _format_response(error.__cause__.status, error.__cause__.body)
    for kind, code, reason in _AS_THE_SERVER_WOULD:
        if isinstance(error, kind):
            status = {
                "kind": "Status",
                "status": "Failure",
                "message": str(error),
                "reason": reason,
                "code": code,
            }
            return _format_response(code.value, json.dumps(status, separators=(",", ":")))
    return ""


def _format_response(code: int, body: str) -> str:
    phrase = next((each.phrase for each in HTTPStatus if each == code), "")
    return f"\n({code})\nReason: {phrase}\nHTTP response body: {body}"
