"""The cluster as a Place."""

import os
from collections.abc import Generator, Sequence
from contextlib import suppress

from torchrelay.client.cluster import addresses, arena_records, config_maps, nodes
from torchrelay.client.cluster.access import delete_if_there, is_missing, peek, translated_errors
from torchrelay.client.cluster.events import read_events
from torchrelay.client.cluster.logs import read_log
from torchrelay.client.cluster.users import Users
from torchrelay.client.place import ClusterError, LogOptions, NodeInfo, SeenEvent, identity
from torchrelay.dialects.kubeflow import names
from torchrelay.kube import Api, Config, KubeError
from torchrelay.kube.resources import JOBS, MERGE_PATCH, PODS, PRIORITY_CLASSES, delete_options
from torchrelay.model.errors import InvalidJob, JobNotFound
from torchrelay.model.job import MAIN_CONTAINER, Job, Role
from torchrelay.model.meta import Files, Manifest, Meta
from torchrelay.model.pod import Pod

_UNDO_SECONDS = 5


class Cluster:
    def __init__(self, config: Config, arena_namespace: str, *, isolate_users: bool) -> None:
        self.api = Api(config)
        self.default_namespace = config.namespace
        self._arena_namespace = arena_namespace
        self._users = Users(self.api, arena_namespace)
        self._isolate_users = isolate_users

    def check(self, job: Job, files: Files) -> list[str]:
        for priority in {role.pod_spec.get("priorityClassName", "") for role in job.roles.values()} - {""}:
            with translated_errors():
                if is_missing(self.api, PRIORITY_CLASSES.path(None, priority)):
                    raise InvalidJob(
                        "", f"there is no priority class {priority!r}; see 'kubectl get priorityclasses'"
                    )
        return []

    def create(
        self, manifest: Manifest, files: Files | None = None, *, attached: bool = False, dry_run: bool = False
    ) -> Manifest:
        """The job and its files, or neither. A cluster's job outlives its submitter, `attached` or not."""
        namespace, name = identity(manifest)
        with translated_errors(namespace, name):
            config_maps.make_room(self.api, manifest, files or {})
            # The server records who wrote the job. That tells ours from a namesake if no answer comes.
            writer = f"torchrelay-{os.urandom(4).hex()}"
            params = _writing(dry_run) | {"fieldManager": writer}
            try:
                created: Manifest = self.api.request(
                    "POST", JOBS.path(namespace), params=params, body=manifest
                )
                config_maps.create(self.api, created, {} if dry_run else files or {})
            except BaseException:
                self._undo_create(namespace, name, writer)
                raise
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

    def delete(self, namespace: str, name: str, uid: str | None = None) -> Manifest:
        with translated_errors(namespace, name):
            if job := peek(self.api, JOBS.path(namespace, name)):
                if not self._visible([job]) or uid not in (None, job["metadata"]["uid"]):
                    raise JobNotFound(namespace, name)
                uid = job["metadata"]["uid"]
            # Also when the job is gone: Arena refuses its name for as long as its record is there.
            arena_records.delete(self.api, namespace, name)
            status: Manifest = self.api.request(
                "DELETE", JOBS.path(namespace, name), body=delete_options(uid)
            )
        return status

    def get(self, namespace: str, name: str) -> Manifest:
        with translated_errors(namespace, name):
            visible = self._visible([self.api.request("GET", JOBS.path(namespace, name))])
        if not visible:
            raise JobNotFound(namespace, name)
        return visible[0]

    def jobs(self, namespace: str | None) -> list[Manifest]:
        with translated_errors():
            return self._visible(self.api.items(JOBS.path(namespace)))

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
            return [
                pod
                for selector in (newer, older)
                for pod in self.api.items(PODS.path(namespace), params={"labelSelector": selector}, shape=Pod)
            ]

    def read_log(self, pod: Pod, container: str, options: LogOptions) -> Generator[bytes, None, None]:
        with translated_errors():
            yield from read_log(self.api, pod, container, options)

    def attach(self, pod: Pod, container: str, command: Sequence[str]) -> int:
        from torchrelay.client.cluster.terminal import attach

        with translated_errors():
            return attach(self.api.config, pod, container, command)

    def dump_stacks(self, pod: Pod, role: Role) -> bytes:
        from torchrelay.client.cluster.terminal import capture
        from torchrelay.plan.objects.supervised import SCRATCH_FOLDER, agent_command

        with translated_errors():
            return capture(
                self.api.config, pod, MAIN_CONTAINER, [*agent_command(role), "stacks", SCRATCH_FOLDER]
            )

    def events(self, job: Meta, pods: Sequence[Pod]) -> list[SeenEvent]:
        with translated_errors():
            return read_events(self.api, job, pods)

    def tensorboards(self, namespace: str | None, job_name: str | None) -> dict[tuple[str, str], str]:
        with translated_errors():
            return addresses.tensorboards(self.api, namespace, job_name)

    def nodes(self) -> list[NodeInfo]:
        with translated_errors():
            return nodes.read_nodes(self.api)

    def has_node(self, labels: dict[str, str]) -> bool:
        with translated_errors():
            return nodes.has_node(self.api, labels)

    def log_viewer(self, pod: Pod) -> str:
        with translated_errors():
            return addresses.log_viewer(self.api, pod, self._arena_namespace)

    def user(self) -> str:
        with translated_errors():
            return self._users.me

    def close(self) -> None:
        self.api.close()

    def _undo_create(self, namespace: str, name: str, writer: str) -> None:
        """What the job owns goes with it, also a ConfigMap whose creation was never confirmed."""
        with suppress(KubeError):
            metadata = self.api.request("GET", JOBS.path(namespace, name), timeout=_UNDO_SECONDS)["metadata"]
            if any(entry.get("manager") == writer for entry in metadata.get("managedFields", ())):
                delete_if_there(self.api, JOBS.path(namespace, name), uid=metadata["uid"])

    def _visible(self, manifests: list[Manifest]) -> list[Manifest]:
        return self._users.visible(manifests) if self._isolate_users else manifests


def _writing(dry_run: bool) -> dict[str, str]:
    """Strict, since another operator's CRD would drop the fields that it lacks in silence."""
    return {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
