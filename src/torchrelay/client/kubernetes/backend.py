"""The backend for a Kubernetes cluster. What needs asyncio or the planner is imported where it is used."""

import os
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, timezone

import msgspec
from msgspec.structs import replace

from torchrelay.client.backend import Feed, LogOptions, NodeInfo, SeenEvent, Write, identity
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.kubernetes import arena, file_secrets, job_index, nodes, service_urls
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional, is_missing, translated_errors
from torchrelay.client.kubernetes.job_resources import JOB_RESOURCES, JobResources, job_resource
from torchrelay.dialects import kubeflow
from torchrelay.dialects.output import declared_output, record_location
from torchrelay.dialects.registry import PYTORCHJOB_DIALECTS, outline
from torchrelay.dialects.trainer import backing
from torchrelay.kube import Api, ApiError, Config, KubeError
from torchrelay.kube.resources import EVENTS, MERGE_PATCH, PODS, PRIORITY_CLASSES, delete_options
from torchrelay.model.errors import InvalidJob, JobExists, JobNotFound
from torchrelay.model.job import Job, Role
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.pod import Pod, restarts_in_place

_UNDO_SECONDS = 5

_STATUS_LAG_SECONDS = 15
"""If a container still reads as running this long after its stream ended, the stream broke."""


class KubernetesBackend:
    """Implements `Backend` and `ClusterAccess`."""

    def __init__(
        self,
        config: Config,
        arena_namespace: str,
        *,
        isolate_users: bool,
        api_versions: Collection[str],
        notify: Callable[[str], None],
    ) -> None:
        self.api = Api(config, notify=notify)
        self._resources = JobResources(self.api, api_versions)
        self.default_namespace = config.namespace
        self._users = arena.UserIsolation(self.api, arena_namespace)
        self._isolate_users, self._api_versions, self._notify = isolate_users, api_versions, notify

    def check(self, job: Job, files: Files) -> list[str]:
        for priority in {role.pod_spec.get("priorityClassName", "") for role in job.roles.values()} - {""}:
            with translated_errors():
                if is_missing(self.api, PRIORITY_CLASSES.path(None, priority)):
                    raise InvalidJob(
                        "", f"there is no priority class {priority!r}; see 'kubectl get priorityclasses'"
                    )
        return []

    def dry_run_create(self, manifest: Manifest, files: Files) -> None:
        namespace, _ = identity(manifest)
        objects = [
            (job_resource(manifest), manifest),
            *(
                (file_secrets.resource_of(each), each)
                for each in file_secrets.render_for_dry_run(manifest, files)
            ),
        ]
        with translated_errors():
            for kind, each in objects:
                try:
                    self.api.request("POST", kind.path(namespace), params=_write_params(True), body=each)
                except ApiError as error:
                    if error.reason != "AlreadyExists":  # Said only of what has passed every other check.
                        raise

    def create(
        self, manifest: Manifest, files: Files | None = None, *, attached: bool = False, dry_run: bool = False
    ) -> Manifest:
        """Create the job and its files, or neither.

        A cluster's job outlives its submitter, `attached` or not.
        """
        namespace, name = identity(manifest)
        kind = job_resource(manifest)
        with translated_errors(namespace, name):
            # Their pods would have the same names.
            others = (
                get_optional(self.api, each.path(namespace, name))
                for each in JOB_RESOURCES.values()
                if each != kind
            )
            if any(other and not backing.owner_uid(other) for other in others):
                raise JobExists(name)
            file_secrets.prepare_create(self.api, manifest, files or {})
            # The server records who wrote the job. That identifies ours if no response comes.
            writer = f"torchrelay-{os.urandom(4).hex()}"
            params = _write_params(dry_run) | {"fieldManager": writer}
            try:
                created = self._resources.joined(
                    self.api.request("POST", kind.path(namespace), params=params, body=manifest)
                )
                file_secrets.create(self.api, created, {} if dry_run else files or {})
                if not dry_run:
                    arena.create_record(self.api, created)
                    self._index(created)
            except BaseException:
                self._undo_create(kind.path(namespace, name), writer)
                raise
        return created

    def patch(self, namespace: str, name: str, patch: Manifest, *, dry_run: bool = False) -> Manifest:
        with translated_errors(namespace, name):
            # Of the job that was read: a refusal to change it is no sign that it is of the other kind.
            kind = self._resources.last_resource(namespace, name)
            options = {"params": _write_params(dry_run), "body": patch, "content_type": MERGE_PATCH}
            return self._resources.request("PATCH", namespace, name, kind, **options)

    def delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        with translated_errors(namespace, name):
            if job := self._resources.get_optional(namespace, name):
                if not self._visible([job]) or uid not in (None, job["metadata"]["uid"]):
                    raise JobNotFound(namespace, name)
                uid = job["metadata"]["uid"]
            # Also when the job is gone: Arena refuses its name for as long as its record is there.
            arena.delete_objects(self.api, namespace, name)
            kind = job_resource(job) if job else None
            status = self._resources.request("DELETE", namespace, name, kind, body=delete_options(uid))
        if job:
            with suppress(KubeError):  # Its record has the status too.
                job_index.store(self.api, job, datetime.now(timezone.utc))
        return status

    def get(self, namespace: str, name: str) -> Manifest:
        with translated_errors(namespace, name):
            visible = self._visible([self._resources.request("GET", namespace, name)])
        if not visible:
            raise JobNotFound(namespace, name)
        return visible[0]

    def jobs(self, namespace: str | None, selector: str = "") -> list[Manifest]:
        with translated_errors():
            return self._visible(self._resources.items(namespace, selector))

    def watch(
        self, namespace: str | None, name: str | None, timeout: float | None
    ) -> Generator[tuple[str, Manifest], None, None]:
        with translated_errors(), closing(self._resources.watch(namespace, name, timeout)) as changes:
            yield from self._users.visible_changes(changes) if self._isolate_users else changes

    def pods(self, namespace: str | None, job_name: str | None) -> list[Pod]:
        # KubeDL labels its pods as the older Kubeflow operator did.
        groups = ",".join(each.GROUP for each in PYTORCHJOB_DIALECTS)
        newer, older = kubeflow.CHILDREN_SELECTOR, f"group-name in ({groups}),!{kubeflow.OPERATOR_LABEL}"
        if job_name:
            newer, older = f"{newer},{kubeflow.JOB_LABEL}={job_name}", f"{older},job-name={job_name}"
        with translated_errors():
            return [
                pod
                for selector in (newer, older)
                for pod in self.api.items(PODS.path(namespace), params={"labelSelector": selector}, shape=Pod)
            ]

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]:
        with translated_errors():
            yield from _read_log(self.api, pod, container, options)

    def attach(self, pod: Pod, container: str, command: Sequence[str]) -> int:
        from torchrelay.client.kubernetes.exec import attach

        with translated_errors():
            return attach(self.api.config, pod, container, command)

    def agent_command(self, pod: Pod, role: Role, verb: str, *arguments: str) -> list[str]:
        from torchrelay.plan.render.supervised import SCRATCH_DIR, agent_command

        return [*agent_command(role), verb, SCRATCH_DIR, *arguments]

    def ask_agent(self, pod: Pod, role: Role, verb: str, *arguments: str) -> bytes:
        from torchrelay.client.kubernetes.exec import capture

        with translated_errors():
            return capture(
                self.api.config, pod, pod.main_name, self.agent_command(pod, role, verb, *arguments)
            )

    def evict(self, pod: Pod) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": delete_options(pod.metadata.uid),
        }
        with translated_errors():
            self.api.request("POST", PODS.path(pod.metadata.namespace, pod.name, "eviction"), body=eviction)

    def past_jobs(self, namespace: str | None, name: str | None) -> list[Manifest]:
        with translated_errors():
            found = job_index.read(self.api, namespace, name)
            return self._visible([each for each in found if each.get("apiVersion") in self._api_versions])

    def forget(self, manifest: Manifest) -> None:
        with translated_errors():
            job_index.remove(self.api, manifest)

    def record(self, manifest: Manifest) -> str:
        return record_location(outline(manifest))

    def output(self, manifest: Manifest) -> str:
        return self.output_for(outline(manifest))

    def output_for(self, job: Job) -> str:
        return declared_output(job)

    def send_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        write: Write,
        script: str = "",
    ) -> None:
        from torchrelay.client.kubernetes.volume_reader import run_on_path

        with translated_errors():
            run_on_path(self.api, outline(job.manifest), instance, path, notify, write, script)

    def write_files(
        self,
        job: JobInfo,
        instance: Instance | None,
        path: str,
        notify: Callable[[str], None],
        script: str,
        feed: Feed,
    ) -> bytes:
        from torchrelay.client.kubernetes.volume_reader import run_on_path

        printed = bytearray()
        with translated_errors():
            run_on_path(self.api, outline(job.manifest), instance, path, notify, printed.extend, script, feed)
        return bytes(printed)

    def events(self, job: JobInfo) -> list[SeenEvent]:
        """Return the events of a job and its pods, in two requests however many pods there are."""
        ours = {job.uid, *(each.pod.metadata.uid for each in job.instances)}
        with translated_errors():
            return [
                to_seen_event(event)
                for selector in (f"involvedObject.uid={job.uid}", "involvedObject.kind=Pod")
                for event in self.api.items(EVENTS.path(job.namespace), params={"fieldSelector": selector})
                if event["involvedObject"].get("uid") in ours
            ]

    def tensorboards(self, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
        with translated_errors():
            return service_urls.tensorboards(self.api, namespace, job_name)

    def nodes(self) -> list[NodeInfo]:
        with translated_errors():
            return nodes.read_nodes(self.api)

    def user(self) -> str:
        with translated_errors():
            return self._users.me

    def close(self) -> None:
        self.api.close()

    def _visible(self, manifests: list[Manifest]) -> list[Manifest]:
        with translated_errors():
            return self._users.visible(manifests) if self._isolate_users else manifests

    def _index(self, created: Manifest) -> None:
        try:
            job_index.store(self.api, created)
        except ApiError as error:
            self._notify(
                f"{identity(created)[1]}: once it is deleted, its name will not find its output: {error}"
            )

    def _undo_create(self, path: str, writer: str) -> None:
        """Delete the job if `writer` created it.

        Its files go with it, even one whose creation was not confirmed.
        """
        with suppress(KubeError):
            metadata = self.api.request("GET", path, timeout=_UNDO_SECONDS)["metadata"]
            if any(entry.get("manager") == writer for entry in metadata.get("managedFields", ())):
                delete_if_there(self.api, path, uid=metadata["uid"])


def _write_params(dry_run: bool) -> dict[str, str]:
    """Return a write's parameters.

    Validation is strict, or another operator's CRD would drop fields silently.
    """
    return {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})


def to_seen_event(event: Manifest) -> SeenEvent:
    subject = event["involvedObject"]
    time = event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"]
    return SeenEvent(
        source=f"{subject['kind'].lower()}/{subject['name']}",
        type=event.get("type", ""),
        reason=event.get("reason", ""),
        message=event.get("message", ""),
        time=msgspec.convert(time, datetime),
    )


def _read_log(api: Api, pod: Pod, container: str, options: LogOptions) -> Iterator[bytes]:
    """Yield a container's log, and follow it across the container's restarts."""
    while True:
        path = PODS.path(pod.metadata.namespace, pod.name, "log")
        yield from api.stream(
            path, params=_log_params(container, options), timeout=None if options.follow else 120
        )
        ended_at = datetime.now(timezone.utc)
        later = _wait_for_more_output(api, pod, container) if options.follow else None
        if later is None:
            return
        restarted = _restarts(later, container) > _restarts(pod, container)
        pod, options = later, replace(options, tail=None, since=None if restarted else ended_at)


def _log_params(container: str, options: LogOptions) -> dict[str, str]:
    params = {"container": container, "follow": str(options.follow), "timestamps": str(options.timestamps)}
    if options.tail is not None:
        params["tailLines"] = str(options.tail)
    if options.since:
        params["sinceTime"] = options.since.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return params


def _wait_for_more_output(api: Api, pod: Pod, container: str) -> Pod | None:
    """Wait until the container runs again and return its pod, or None if it never will."""
    waited, pause = 0.0, 0.1
    while (now := _read_again(api, pod)) and (status := now.container(container)):
        if status.restart_count > _restarts(pod, container):
            return now
        ending, is_init = status.state.terminated, status in now.status.init_container_statuses
        stays_ended = ending and not restarts_in_place(
            now.spec.restart_policy, ending.exit_code, init=is_init
        )
        if stays_ended or now.ended or now.metadata.deleting:
            return None
        if status.state.running and waited > _STATUS_LAG_SECONDS:
            return now
        time.sleep(pause)
        waited, pause = waited + pause, min(pause * 1.5, 2)
    return None


def _read_again(api: Api, pod: Pod) -> Pod | None:
    try:
        now = msgspec.convert(api.request("GET", PODS.path(pod.metadata.namespace, pod.name)), Pod)
    except ApiError as error:
        if error.status == 404:
            return None
        raise
    return now if now.metadata.uid == pod.metadata.uid else None


def _restarts(pod: Pod, container: str) -> int:
    status = pod.container(container)
    return status.restart_count if status else 0
